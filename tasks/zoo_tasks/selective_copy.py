"""Selective copying."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import zoo
from zoo.errors import require_positive
from zoo_tasks._tokens import TokenTask, distinct, require


class SelectiveCopy(TokenTask):
    """Repeat, in order, the tokens scattered among blanks, after MAD (Poli et al. 2024).

    A copy marker follows them, then one blank per token, at which that token is the target.

    Args:
        vocab_size: The last two tokens are the blank and the marker; the rest are copied.
        length: The number of positions.
        tokens: How many tokens are to be copied.
    """

    length: int = eqx.field(static=True)
    scored_suffix: int = eqx.field(static=True)

    def __init__(
        self, *, key: PRNGKeyArray, vocab_size: int = 16, length: int = 32, tokens: int = 6
    ) -> None:
        require_positive(length=length, tokens=tokens)
        require(vocab_size >= 4, "vocab_size must be at least 4", vocab_size=vocab_size)
        rule = "length must be more than 2 × tokens"
        require(length > 2 * tokens, rule, length=length, tokens=tokens)
        self.in_size = self.out_size = vocab_size
        self.answers, self.length, self.scored_suffix = range(vocab_size - 2), length, tokens

    def training_defaults(self) -> dict[str, dict[str, float]]:
        return {"general": super().training_defaults()["general"] | {"lr": 1e-2}}

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        content_key, place_key = jax.random.split(key)
        count, blank = self.scored_suffix, len(self.answers)
        marker_at = self.length - count - 1
        content = jax.random.randint(content_key, (count,), 0, blank)
        places = jnp.sort(distinct(place_key, count, range(marker_at)))
        tokens = jnp.full(self.length, blank).at[places].set(content).at[marker_at].set(blank + 1)
        targets = jnp.pad(content, (marker_at + 1, 0))
        return self._example(tokens, targets, jnp.arange(self.length) > marker_at)
