"""Parity, the simplest test of state tracking."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

import zoo
from zoo.task import Predictor


class Parity(zoo.Task):
    """After each bit, say whether the number of ones so far is odd.

    No size depends on the length, so `zoo eval RUN -t length=256` tests longer sequences.

    Args:
        length: The number of bits.
    """

    length: int = eqx.field(static=True)
    in_size = 2
    out_size = 2
    objective = zoo.CrossEntropy()
    position_label = "bits before this one"

    def __init__(self, *, key: PRNGKeyArray, length: int = 16) -> None:
        self.length = length

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        bits = jax.random.randint(key, (self.length,), 0, 2)
        return zoo.Example(jax.nn.one_hot(bits, 2), bits.cumsum() % 2, jnp.ones(self.length))

    def baselines(self) -> dict[str, Predictor]:
        return {"chance": jnp.zeros_like}
