"""A language that is new in every sequence."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

import zoo
from zoo.errors import require_positive
from zoo.task import Predictor
from zoo_tasks import _graded as graded
from zoo_tasks._tokens import require

_MAX_CONTEXTS = 4096


class Markov(graded.GradedTask):
    """Predict the next token of a Markov chain that is new in every sequence (Edelman et al. 2024).

    The next token depends on the last `order` tokens, with zeros before the first. Each such
    context has its own probabilities, drawn from a Dirichlet distribution.

    Args:
        length: The number of tokens.
        symbols: How many tokens the language uses.
        order: How many tokens make a context.
        concentration: The Dirichlet distribution's; the smaller, the more predictable the chain.
        vocab_size: The size of the model's vocabulary, of which the symbols are the first.
    """

    length: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    concentration: float = eqx.field(static=True)
    position_label = "earlier tokens"
    recalls = False

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        length: int = 48,
        symbols: int = 16,
        order: int = 1,
        concentration: float = 0.1,
        vocab_size: int = graded.VOCAB_SIZE,
    ) -> None:
        require_positive(order=order, concentration=concentration)
        rule = f"symbols must be from 2 to {graded.CLASSES}"
        require(2 <= symbols <= graded.CLASSES, rule, symbols=symbols)
        rule = f"symbols to the power of order must be at most {_MAX_CONTEXTS:,}"
        require(symbols ** min(order, 13) <= _MAX_CONTEXTS, rule, symbols=symbols, order=order)
        self.length, self.order = graded.count_rounds(length, 1), order
        self.concentration = concentration
        self._set_sizes(vocab_size, symbols)

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        # Drawing each token from the posterior so far gives the same sequences as drawing a chain
        # first (Pólya's urn), and needs no slow Dirichlet sampler.
        def advance(
            carry: tuple[Array, Array], uniform: Array
        ) -> tuple[tuple[Array, Array], Array]:
            counts, context = carry
            bounds = jnp.cumsum(counts[context])
            token = (bounds[:-1] <= uniform * bounds[-1]).sum(dtype=jnp.int32)
            return self._observe(counts, context, token), token

        _, tokens = jax.lax.scan(
            advance, self._prior(), jax.random.uniform(key, (self.length + 1,))
        )
        return graded.in_rounds(tokens=[tokens[:-1]], targets=[tokens[1:]], weights=[1])

    def baselines(self) -> dict[str, Predictor]:
        """`bayes` counts what followed each context, which is the best possible prediction."""

        def advance(carry: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Array]:
            counts, context = self._observe(*carry, token)
            return (counts, context), jnp.log(counts[context])

        def bayes(inputs: Float[Array, "time vocab"]) -> Float[Array, "time classes"]:
            logits = jax.lax.scan(advance, self._prior(), inputs.argmax(1).astype(jnp.int32))[1]
            unused = self.out_size - len(self.answers)
            return jnp.pad(logits, [(0, 0), (0, unused)], constant_values=-1e9)

        return super().baselines() | {"bayes": bayes}

    def _prior(self) -> tuple[Float[Array, "contexts symbols"], Int[Array, ""]]:
        symbols = len(self.answers)
        return jnp.full((symbols**self.order, symbols), self.concentration), jnp.int32(0)

    def _observe(
        self,
        counts: Float[Array, "contexts symbols"],
        context: Int[Array, ""],
        token: Int[Array, ""],
    ) -> tuple[Float[Array, "contexts symbols"], Int[Array, ""]]:
        """The counts and the context after one more token."""
        return counts.at[context, token].add(1), (context * len(self.answers) + token) % len(counts)
