"""The parts of the layers whose state is one matrix per head."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.errors import ZooError, require_positive
from zoo.layers.conv import CausalConv, require_conv_size
from zoo.layers.gates import Linear
from zoo.layers.mamba import step_bias
from zoo.layers.uniform import uniform_conv, uniform_linear
from zoo.model import SequenceModel, State, recurrent_field

Windows: TypeAlias = tuple[Float[Array, "past _"], ...]

NORM_EPS = 1e-5

NEAR_ZERO = 1e-6
"""Where a range of `A` that starts at 0 does so here, since `A` is kept as a logarithm."""


def head_size(width: int, heads: int, expand: int = 1) -> int:
    """`expand * width / heads`, which must be whole."""
    require_positive(hidden_size=width, heads=heads, expand=expand)
    if expand * width % heads:
        times = f" times expand ({expand})" if expand > 1 else ""
        raise ZooError(f"heads must divide the width{times}, got {heads} heads and width {width}.")
    return expand * width // heads


def blockwise(
    weight: Float[Array, "blocks size size"], xs: Float[Array, "time inner"]
) -> Float[Array, "time inner"]:
    """A block-diagonal linear map."""
    blocks = xs.reshape(len(xs), len(weight), -1)
    return jnp.einsum("boi,tbi->tbo", weight, blocks).reshape(xs.shape)


def state_shape(
    width: int, heads: int, state_size: int | None, expand: int
) -> tuple[int, int, int]:
    """The number of heads, and the sizes of each one's keys and values."""
    require_positive(state_size=state_size)
    return heads, state_size or head_size(width, heads), head_size(width, heads, expand)


def make_qkv(
    width: int,
    key_width: int,
    value_width: int,
    conv_size: int,
    keys: Iterator[PRNGKeyArray],
    linear: Callable[..., Linear] = uniform_linear,
    conv: Callable[..., CausalConv] = uniform_conv,
) -> tuple[tuple[Linear, ...], tuple[CausalConv, ...]]:
    """The maps to queries, keys and values and, unless `conv_size` is 0, a convolution of each."""
    require_conv_size(conv_size)
    sizes = (key_width, key_width, value_width)
    maps = tuple(linear(width, size, key=next(keys)) for size in sizes)
    return maps, tuple(conv(size, conv_size, key=next(keys)) for size in sizes if conv_size)


class HeadLayer(SequenceModel):
    """A layer that makes queries, keys and values, and keeps one matrix per head.

    Its state is the convolutions' windows and the matrices. A subclass writes `scan`.
    """

    to_qkv: tuple[Linear, ...]
    convs: tuple[CausalConv, ...]
    shape: tuple[int, int, int] = eqx.field(static=True)

    @property
    def in_size(self) -> int:
        return self.to_qkv[0].weight.shape[1]

    def init_state(self) -> State:
        return tuple(conv.init_state() for conv in self.convs), jnp.zeros(self.shape, jnp.float32)

    def qkv(
        self, windows: Windows, xs: Float[Array, "time width"]
    ) -> tuple[Windows, tuple[Float[Array, "time _ _"], ...]]:
        """The new windows, and the convolved queries, keys and values, split into heads."""
        streams = [linear(xs) for linear in self.to_qkv]
        if self.convs:  # Values may go without one.
            windows, mixed = zip(*map(CausalConv.scan, self.convs, windows, streams), strict=True)
            streams[: len(mixed)] = mixed
        _, key_size, value_size = self.shape
        pairs = zip(streams, (key_size, key_size, value_size), strict=True)
        return tuple(windows), tuple(x.reshape(len(xs), -1, size) for x, size in pairs)


def merge_heads(x: Float[Array, "time heads size"]) -> Float[Array, "time inner"]:
    """The heads side by side."""
    return x.reshape(len(x), -1)


def unit(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    """`x / ‖x‖` over the last axis, and 0 at 0."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def write_strength(logits: Float[Array, "*shape"], negative: bool) -> Float[Array, "*shape"]:
    """The delta rule's `β`. A unit key's transition `I - β k kᵀ` has the eigenvalue `1 - β`."""
    return 2 * jax.nn.sigmoid(logits) if negative else jax.nn.sigmoid(logits)


class HeadDecay(eqx.Module):
    """One decay per head: `log α = -Δ A` with `Δ = softplus(W x + b)`.

    At first `A` is uniform on `[a_min, 16]`, and `softplus(b)` log-uniform on `[dt_min, dt_max]`.
    """

    to_step: Linear
    dt_bias: Float[Array, " heads"] = recurrent_field()
    a_log: Float[Array, " heads"] = recurrent_field()

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key: PRNGKeyArray,
        a_min: float = 1.0,
        dt_min: float = 1e-3,
        dt_max: float = 1e-1,
        linear: Callable[..., Linear] = Linear,
    ) -> None:
        keys = jax.random.split(key, 3)
        self.to_step = linear(width, heads, key=keys[0])
        self.dt_bias = step_bias(keys[1], heads, dt_min, dt_max)
        self.a_log = jnp.log(jax.random.uniform(keys[2], (heads,), minval=a_min, maxval=16.0))

    def step_size(self, xs: Float[Array, "time width"]) -> Float[Array, "time heads"]:
        """`Δ`."""
        return jax.nn.softplus(self.to_step(xs) + self.dt_bias[None])

    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time heads"]:
        return -self.step_size(xs) * jnp.exp(self.a_log)[None]
