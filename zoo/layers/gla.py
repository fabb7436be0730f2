"""Gated linear attention (Yang et al. 2024)."""

from collections.abc import Callable

import equinox as eqx
import jax
from jax.nn import silu
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.layers.gates import Linear
from zoo.layers.heads import NORM_EPS, HeadLayer, make_qkv, merge_heads, state_shape
from zoo.layers.norm import RMSNorm
from zoo.layers.uniform import uniform_linear
from zoo.model import State
from zoo.ops import each_head


class ChannelDecay(eqx.Module):
    """One decay per key channel: `log α = log σ(W_2 W_1 x + b) / 16`, with `W_1` of low rank."""

    down: Linear
    up: Linear

    def __init__(
        self,
        width: int,
        channels: int,
        *,
        key: PRNGKeyArray,
        rank: int | None = None,
        linear: Callable[..., Linear] = Linear,
    ) -> None:
        rank = rank or min(16, width)
        down_key, up_key = jax.random.split(key)
        self.down = linear(width, rank, key=down_key)
        self.up = linear(rank, channels, key=up_key, use_bias=True)

    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time channels"]:
        return jax.nn.log_sigmoid(self.up(self.down(xs))) / 16


class GLALayer(HeadLayer):
    """Gated linear attention: a learned decay for each key channel (Yang et al. 2024).

    In each head, `S_t = diag(α_t) S_{t-1} + k_t v_tᵀ`. The output is
    `W_out(norm(S_tᵀ q_t / √K) ⊙ silu(W_side x_t))`, where `K` is the size of the keys.

    Args:
        heads: The number of heads.
        state_size: The size of each head's keys; half of `width / heads` by default.
        expand: The number of value channels per unit of width.
        conv_size: How many positions the short convolution, which ends in a SiLU, sees; 0 for none.
    """

    decay: ChannelDecay
    to_side: Linear
    norm: RMSNorm
    to_out: Linear
    query_scale: float = eqx.field(static=True)
    activates: bool = eqx.field(static=True)

    def __init__(
        self,
        width: int,
        *,
        key: PRNGKeyArray,
        heads: int = 2,
        state_size: int | None = None,
        expand: int = 1,
        conv_size: int = 0,
    ) -> None:
        _, key_size, value_size = state_shape(width, heads, state_size, expand)
        key_size = state_size or max(1, key_size // 2)
        channels, inner, keys = heads * key_size, expand * width, iter(jax.random.split(key, 9))
        self.shape = heads, key_size, value_size
        self.to_qkv, self.convs = make_qkv(width, channels, inner, conv_size, keys)
        self.decay = ChannelDecay(width, channels, key=next(keys), rank=16, linear=uniform_linear)
        self.to_side = uniform_linear(width, inner, key=next(keys))
        self.norm = RMSNorm(value_size, eps=NORM_EPS)
        self.to_out = uniform_linear(inner, width, key=next(keys))
        self.query_scale, self.activates = key_size**-0.5, conv_size > 0

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        windows, qkv = self.qkv(state[0], xs)
        q, k, v = map(silu, qkv) if self.activates else qkv
        log_decay = self.decay(xs).reshape(k.shape)
        matrices, ys = each_head(q * self.query_scale, k, v, state[1], log_decay=log_decay)
        return (windows, matrices), self.to_out(merge_heads(self.norm(ys)) * silu(self.to_side(xs)))
