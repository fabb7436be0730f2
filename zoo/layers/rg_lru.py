"""Griffin's recurrent block (De et al. 2024)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.layers.conv import CausalConv
from zoo.layers.gates import Linear, random_weight
from zoo.layers.heads import blockwise, head_size
from zoo.model import SequenceModel, State, recurrent_field
from zoo.ops import linear_recurrence

_POWER = 8.0


def _decay(
    logit: Float[Array, " width"], gate: Float[Array, "time width"]
) -> tuple[Float[Array, "time width"], Float[Array, "time width"]]:
    """`a = σ(logit)^(8 σ(gate))` and `√(1 - a²)`."""
    log_a = _POWER * jax.nn.sigmoid(gate) * jax.nn.log_sigmoid(logit)[None]
    # The floor bounds the square root's gradient as a nears 1.
    return jnp.exp(log_a), jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), 1e-8))


def _logit(log_base: Float[Array, " width"]) -> Float[Array, " width"]:
    return log_base - jnp.log(-jnp.expm1(log_base))


class RGLRULayer(SequenceModel):
    """`W_out(h ⊙ gelu(W_side x))`, where `u = conv(W_in x)` drives

    `h_t = a_t ⊙ h_{t-1} + √(1 - a_t²) ⊙ σ(W_i u_t + b_i) ⊙ u_t` with
    `a_t = σ(Λ)^(8 σ(W_r u_t + b_r))`. At first `σ(Λ)^8` is uniform on [0.9, 0.999]. The gates'
    matrices are dense, where the paper's are block-diagonal.
    """

    to_inner: Linear
    to_side: Linear
    conv: CausalConv
    recurrence_gate: Linear
    input_gate: Linear
    logit: Float[Array, " width"] = recurrent_field()
    to_out: Linear

    def __init__(self, width: int, *, key: PRNGKeyArray, conv_size: int = 4) -> None:
        keys = jax.random.split(key, 7)
        self.to_inner, self.to_side, self.to_out = (Linear(width, width, key=k) for k in keys[:3])
        self.conv = CausalConv(width, conv_size, key=keys[3])
        self.recurrence_gate = Linear(width, width, key=keys[4], use_bias=True)
        self.input_gate = Linear(width, width, key=keys[5], use_bias=True)
        log_base = jnp.log(jax.random.uniform(keys[6], (width,), minval=0.9, maxval=0.999)) / _POWER
        self.logit = _logit(log_base)

    @property
    def in_size(self) -> int:
        return len(self.logit)

    def init_state(self) -> State:
        return self.conv.init_state(), jnp.zeros(self.in_size, jnp.float32)

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        window, u = self.conv.scan(state[0], self.to_inner(xs))
        a, normaliser = _decay(self.logit, self.recurrence_gate(u))
        inputs = normaliser * jax.nn.sigmoid(self.input_gate(u)) * u
        h, hs = linear_recurrence(a, inputs, state[1])
        return (window, h), self.to_out(hs * jax.nn.gelu(self.to_side(xs)))


class BlockDiagonal(eqx.Module):
    """`W x + b`, where `W` has one square block per head and entries of variance `1 / width`."""

    weight: Float[Array, "heads size size"]
    bias: Float[Array, " width"]

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray) -> None:
        size = head_size(width, heads)
        self.weight = random_weight(key, heads, size, size) * heads**-0.5
        self.bias = jnp.zeros(width)

    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        return blockwise(self.weight, xs) + self.bias[None]


class GriffinBlock(SequenceModel):
    """`RGLRULayer`'s equations as its authors' code has them.

    The gates are block-diagonal, every map has a bias, and the first position is not multiplied
    by `√(1 - a²)`; the state says whether that one is past. At first `σ(Λ)²` is uniform on
    `[0.9², 0.999²]`, and the convolution is small.
    """

    to_inner: Linear
    to_side: Linear
    conv: CausalConv
    recurrence_gate: BlockDiagonal
    input_gate: BlockDiagonal
    logit: Float[Array, " inner"] = recurrent_field()
    to_out: Linear

    def __init__(
        self, width: int, inner: int, *, key: PRNGKeyArray, heads: int, conv_size: int
    ) -> None:
        keys = jax.random.split(key, 7)
        self.to_inner = Linear(width, inner, key=keys[0], use_bias=True)
        self.to_side = Linear(width, inner, key=keys[1], use_bias=True)
        conv = CausalConv(inner, conv_size, key=keys[2])
        kernel = 0.1 * random_weight(keys[2], inner, conv_size).T
        self.conv = eqx.tree_at(lambda conv: conv.kernel, conv, kernel)
        self.recurrence_gate = BlockDiagonal(inner, heads, key=keys[3])
        self.input_gate = BlockDiagonal(inner, heads, key=keys[4])
        squared = jax.random.uniform(keys[5], (inner,), minval=0.9**2, maxval=0.999**2)
        self.logit = _logit(jnp.log(squared) / 2)
        self.to_out = Linear(inner, width, key=keys[6], use_bias=True)

    @property
    def in_size(self) -> int:
        return len(self.to_out.weight)

    def init_state(self) -> State:
        h, started = jnp.zeros(len(self.logit), jnp.float32), jnp.zeros((), jnp.int32)
        return self.conv.init_state(), h, started

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        window, h, started = state
        window, u = self.conv.scan(window, self.to_inner(xs))
        a, normaliser = _decay(self.logit, self.recurrence_gate(u))
        first = (jnp.arange(len(xs)) == 0) & (started == 0)
        inputs = jnp.where(first[:, None], 1, normaliser) * jax.nn.sigmoid(self.input_gate(u)) * u
        h, hs = linear_recurrence(a, inputs, h)
        return (window, h, jnp.ones_like(started)), self.to_out(hs * jax.nn.gelu(self.to_side(xs)))


def rg_lru_layer(
    width: int, *, key: PRNGKeyArray, heads: int = 2, expand: int = 1, conv_size: int = 4
) -> GriffinBlock:
    """Griffin's recurrent block: a real-gated linear recurrent unit (De et al. 2024).

    Args:
        heads: The number of blocks in each gate's matrix.
        expand: The number of recurrent units per unit of width.
        conv_size: How many positions the short convolution sees.
    """
    head_size(width, heads, expand)
    return GriffinBlock(width, expand * width, key=key, heads=heads, conv_size=conv_size)
