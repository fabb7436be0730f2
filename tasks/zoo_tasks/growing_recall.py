"""Associative recall under a load that grows along the sequence."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

import zoo
from zoo_tasks import _graded as graded
from zoo_tasks._tokens import distinct, require

_VALUES = 16

# With fewer keys before the first overwrite, some seeds settle for repeating the latest value.
_FIRST_KEYS = 4


class GrowingRecall(graded.GradedTask):
    """Store one pair after another, and after each give the latest value of an earlier key.

    A round is a key, its value and a query, which is any key so far. With `n` keys stored, a
    query's loss has the weight `1 / (n + 2)`, so that learning starts from the light loads.

    Args:
        length: The number of tokens, three for each round.
        overwrites: From the fourth key on, this many rounds after each new key give an earlier
            key a new value.
        vocab_size: Tokens 0 to 15 are values, and those from 32 on are keys.
    """

    rounds: int = eqx.field(static=True)
    overwrites: int = eqx.field(static=True)
    position_label = "earlier writes"

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        length: int = 48,
        overwrites: int = 0,
        vocab_size: int = graded.VOCAB_SIZE,
    ) -> None:
        require(
            0 <= overwrites <= length, "overwrites must be from 0 to length", overwrites=overwrites
        )
        self.rounds, self.overwrites = graded.count_rounds(length, 3), overwrites
        self._set_sizes(vocab_size, _VALUES)
        needed = graded.CLASSES + int(self._new_keys().sum())
        rule = f"keys are distinct, so at this length vocab_size must be at least {needed}"
        require(vocab_size >= needed, rule, length=length, vocab_size=vocab_size)

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        name_key, write_key, value_key, query_key = jax.random.split(key, 4)
        is_new = self._new_keys()
        stored = is_new.cumsum()
        names = distinct(name_key, int(stored[-1]), range(graded.CLASSES, self.in_size))
        written = jnp.where(is_new, stored - 1, graded.below(write_key, stored))
        values = jax.random.randint(value_key, (self.rounds,), 0, _VALUES)
        asked = graded.below(query_key, stored)
        return graded.in_rounds(
            tokens=[names[written], values, names[asked]],
            targets=[0, 0, values[graded.latest_write(written, asked)]],
            weights=[0, 0, 1 / (stored + 2)],
        )

    def _new_keys(self) -> Bool[np.ndarray, " rounds"]:
        """Which rounds write a new key."""
        later = np.arange(1, self.rounds + 1) - _FIRST_KEYS
        return (later <= 0) | (later % (self.overwrites + 1) == 0)
