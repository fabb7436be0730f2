"""The word problem of a group, in the shape of the other graded tasks."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

import zoo
from zoo_tasks import _graded as graded
from zoo_tasks._groups import Generators
from zoo_tasks._tokens import require
from zoo_tasks.word_problem import WordProblem


class RunningProduct(graded.GradedTask):
    """Give the running product of a group's elements, with most weight on the shortest products.

    The examples are those of `word-problem`. The loss after `n` elements has the weight
    `1 / (n + 2)`, so that learning starts from the short products of a long sequence.

    Args:
        group: A group of `word-problem` with at most 32 elements. `Z2` is parity.
        generators: Which elements occur: `all`, `swaps` or `steps`, as in `word-problem`.
        length: The number of elements.
        vocab_size: The size of the model's vocabulary, of which the elements are the first.
    """

    problem: WordProblem
    position_label = "elements before this one"
    recalls = False

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        group: str = "Z2",
        generators: Generators = "all",
        length: int = 48,
        vocab_size: int = graded.VOCAB_SIZE,
    ) -> None:
        self.problem = WordProblem(key=key, group=group, generators=generators, length=length)
        elements = self.problem.out_size
        rule = f"the group must have at most {graded.CLASSES} elements"
        require(elements <= graded.CLASSES, rule, elements=elements)
        self._set_sizes(vocab_size, elements)

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        example = self.problem.sample(key)
        weights = 1 / (jnp.arange(self.problem.length) + 3)
        return graded.in_rounds([example.inputs], [example.targets], [weights])

    def automaton(self) -> zoo.Automaton:
        """Its states are the elements."""
        own = self.problem.automaton()
        unused = [(0, 0), (0, self.in_size - self.problem.in_size)]
        return zoo.Automaton(np.pad(own.transitions, unused, constant_values=-1), own.outputs)
