"""A short causal convolution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.errors import ZooError, require_positive
from zoo.model import SequenceModel
from zoo.ops.conv import causal_conv


def require_conv_size(conv_size: int) -> None:
    """For a layer whose convolution is optional."""
    if conv_size < 0:
        raise ZooError(f"conv_size must be 0 (for none) or positive, got {conv_size}.")


class CausalConv(SequenceModel):
    """A depthwise convolution over the last `conv_size` inputs, which its state remembers."""

    kernel: Float[Array, "window width"]
    bias: Float[Array, " width"] | None

    def __init__(
        self, width: int, conv_size: int, *, key: PRNGKeyArray, use_bias: bool = True
    ) -> None:
        require_positive(width=width, conv_size=conv_size)
        self.kernel = jax.random.uniform(key, (conv_size, width), minval=-1.0) * conv_size**-0.5
        self.bias = jnp.zeros(width) if use_bias else None

    @property
    def in_size(self) -> int:
        return self.kernel.shape[1]

    def init_state(self) -> Float[Array, "past width"]:
        return jnp.zeros((len(self.kernel) - 1, self.in_size), jnp.float32)

    def scan(
        self, state: Float[Array, "past width"], xs: Float[Array, "time width"]
    ) -> tuple[Float[Array, "past width"], Float[Array, "time width"]]:
        return causal_conv(self.kernel, self.bias, state, xs)
