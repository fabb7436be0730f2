"""Dropout that holds its own PRNG key, so that a model's `scan` takes none."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.errors import ZooError
from zoo.hooks import Stochastic


class Dropout(eqx.Module, Stochastic):
    """Zero each value with probability `rate`, and scale the others to keep the mean.

    It is the identity until `zoo.model.with_dropout` gives it a key, as the trainer does for each
    example. The key fixes the mask, so every call with one key and shape drops the same entries:
    a loop over `step` needs a new key for each position, which `zoo.scan_masked` provides.

    Args:
        rate: The probability, at least 0 and less than 1.
        key: The PRNG key of the mask; `None` for no mask.
    """

    rate: float = eqx.field(static=True)
    key: PRNGKeyArray | None

    def __init__(self, rate: float, *, key: PRNGKeyArray | None = None) -> None:
        if not 0 <= rate < 1:
            raise ZooError(f"dropout must be at least 0 and less than 1, got {rate}.")
        self.rate, self.key = float(rate), key

    def is_random(self) -> bool:
        return self.rate > 0

    def with_key(self, key: PRNGKeyArray) -> "Dropout":
        return eqx.tree_at(lambda dropout: dropout.key, self, key, is_leaf=lambda x: x is None)

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if self.key is None:
            return x
        # Drawn in float32, so that turning on 64-bit types leaves the mask as it is.
        kept = jax.random.uniform(self.key, x.shape, jnp.float32) >= self.rate
        return jnp.where(kept, x / (1 - self.rate), 0)
