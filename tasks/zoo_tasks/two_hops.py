"""Recall through a link: two lookups, of which the first gives the key of the second."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

import zoo
from zoo_tasks import _graded as graded
from zoo_tasks._tokens import distinct, require

_VALUES, _QUERIES = 8, 8


class TwoHops(graded.GradedTask):
    """Follow a name to its key, and that key to its value.

    A round has 12 tokens: a new key and its value, a new name and the earlier key that it stands
    for, and 8 queries, each for any name so far. The value is also the target at the key after a
    name, which is a single hop and gives learning a start. In round `n` the loss has the weight
    `1 / (n + 2)`.

    Args:
        length: The number of tokens, 12 for each round.
        names: How many names there are, and how many keys.
        vocab_size: Tokens 0 to 7 are values. The keys start at 32, and the names follow them.
    """

    rounds: int = eqx.field(static=True)
    names: int = eqx.field(static=True)
    position_label = "earlier answers"

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        length: int = 48,
        names: int = 12,
        vocab_size: int = graded.VOCAB_SIZE,
    ) -> None:
        self.rounds, self.names = graded.count_rounds(length, 4 + _QUERIES), names
        self._set_sizes(vocab_size, _VALUES)
        rule = (
            f"each round takes a new name, so at this length names must be at least {self.rounds}"
        )
        require(names >= self.rounds, rule, length=length, names=names)
        rule = f"vocab_size must be at least {graded.CLASSES} + 2 × names"
        require(vocab_size >= graded.CLASSES + 2 * names, rule, vocab_size=vocab_size, names=names)

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        key_key, name_key, value_key, link_key, query_key = jax.random.split(key, 5)
        tokens, stored = range(graded.CLASSES, self.in_size), np.arange(self.rounds) + 1
        keys = distinct(key_key, self.rounds, tokens[: self.names])
        names = distinct(name_key, self.rounds, tokens[self.names : 2 * self.names])
        values = jax.random.randint(value_key, (self.rounds,), 0, _VALUES)
        links = graded.below(link_key, stored)
        asked = graded.below(query_key, np.tile(stored, (_QUERIES, 1)))
        return graded.in_rounds(
            tokens=[keys, values, names, keys[links], *names[asked]],
            targets=[0, 0, 0, values[links], *values[links[asked]]],
            weights=[0, 0, 0] + [1 / (stored + 2)] * (1 + _QUERIES),
        )

    def training_defaults(self) -> dict[str, dict[str, float]]:
        # Recurrent layers find the second hop late.
        return {"general": super().training_defaults()["general"] | {"steps": 2000}}
