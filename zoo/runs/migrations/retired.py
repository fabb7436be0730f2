"""The five models of formats 1 and 2 whose equations no layer has today.

They keep their initialisation too, for the seeds of an unfinished run that had not yet begun.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import sigmoid, silu
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import layers
from zoo.layers import CausalConv, ChannelDecay, HeadDecay, Linear, RMSNorm, merge_heads
from zoo.model import SequenceModel, State, recurrent_field
from zoo.models.stack import backbone_around
from zoo.ops import each_head, linear_recurrence


class _MatrixLayer(layers.AbstractMatrixLayer):
    """GLA, DeltaNet, Gated DeltaNet or Mamba-2.

    Unlike today's, all have biased convolutions and ε = 1e-6, the delta rules do not scale their
    queries, and GLA has no SiLU.
    """

    decay: HeadDecay | ChannelDecay | None
    to_beta: Linear | None
    to_side: Linear | None
    d: Float[Array, " heads"] | None = recurrent_field()
    norm: RMSNorm
    to_out: Linear
    negative: bool = eqx.field(static=True)

    def __init__(
        self,
        rule: str,
        width: int,
        *,
        key: PRNGKeyArray,
        heads: int = 2,
        state_size: int | None = None,
        expand: int = 1,
        conv_size: int = 4,
        negative: bool = False,
    ) -> None:
        self.shape = layers.state_shape(width, heads, state_size, expand)
        _, key_size, value_size = self.shape
        channels = key_size if rule == "mamba2" else heads * key_size
        inner = expand * width
        sizes, keys = (channels, channels, inner), iter(jax.random.split(key, 10))
        self.to_qkv = tuple(Linear(width, size, key=next(keys)) for size in sizes)
        self.convs = tuple(CausalConv(n, conv_size, key=next(keys)) for n in sizes if conv_size)
        self.decay = None
        if rule != "deltanet":
            self.decay = _decay(rule, width, heads, channels, next(keys))
        self.to_beta = Linear(width, heads, key=next(keys)) if "deltanet" in rule else None
        self.to_side = None if rule == "deltanet" else Linear(width, inner, key=next(keys))
        self.d = jnp.ones(heads) if rule == "mamba2" else None
        self.norm = RMSNorm(inner if rule == "mamba2" else value_size)
        self.to_out = Linear(inner, width, key=next(keys))
        self.negative = negative

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        windows, (q, k, v) = self.qkv(state[0], xs)
        log_decay = self.decay(xs).reshape(*v.shape[:2], -1) if self.decay else None
        side = silu(self.to_side(xs)) if self.to_side else 1
        if self.d is not None and isinstance(self.decay, HeadDecay):  # Mamba-2
            q, k = (jnp.broadcast_to(silu(x), (len(xs), *self.shape[:2])) for x in (q, k))
            v, delta = silu(v), self.decay.step_size(xs)[..., None]
            matrices, ys = each_head(q, k, delta * v, state[1], log_decay=log_decay)
            ys = self.norm(merge_heads(ys + self.d[None, :, None] * v) * side)
            return (windows, matrices), self.to_out(ys)
        if self.to_beta:
            q, k, v = layers.l2_normalize(silu(q)), layers.l2_normalize(silu(k)), silu(v)
            beta = layers.write_strength(self.to_beta(xs), self.negative)
        else:
            q, beta = q * q.shape[-1] ** -0.5, None
        matrices, ys = each_head(q, k, v, state[1], log_decay=log_decay, beta=beta)
        return (windows, matrices), self.to_out(merge_heads(self.norm(ys)) * side)


def _decay(
    rule: str, width: int, heads: int, channels: int, key: PRNGKeyArray
) -> HeadDecay | ChannelDecay:
    """Today's decay, with Gaussian linear layers."""
    if rule != "gla":
        to_step = Linear(width, heads, key=jax.random.split(key, 3)[0])
        return eqx.tree_at(
            lambda d: d.to_step, HeadDecay(width, heads, key=key, a_min=1.0), to_step
        )
    rank, (down_key, up_key) = min(16, width), jax.random.split(key)
    linears = Linear(width, rank, key=down_key), Linear(rank, channels, key=up_key, use_bias=True)
    return eqx.tree_at(lambda d: (d.down, d.up), ChannelDecay(width, channels, key=key), linears)


class _DenseRGLRU(SequenceModel):
    """The RG-LRU with dense gates, fewer biases, and the square root at the first position too."""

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
        log_base = jnp.log(jax.random.uniform(keys[6], (width,), minval=0.9, maxval=0.999)) / 8
        self.logit = log_base - jnp.log(-jnp.expm1(log_base))

    def init_state(self) -> State:
        return self.conv.init_state(), jnp.zeros(len(self.logit), jnp.float32)

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        window, u = self.conv.scan(state[0], self.to_inner(xs))
        log_a = 8.0 * sigmoid(self.recurrence_gate(u)) * jax.nn.log_sigmoid(self.logit)[None]
        normaliser = jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), 1e-8))
        inputs = normaliser * sigmoid(self.input_gate(u)) * u
        h, hs = linear_recurrence(jnp.exp(log_a), inputs, state[1])
        return (window, h), self.to_out(hs * jax.nn.gelu(self.to_side(xs)))


gla = backbone_around(partial(_MatrixLayer, "gla"))
deltanet = backbone_around(partial(_MatrixLayer, "deltanet"))
gated_deltanet = backbone_around(partial(_MatrixLayer, "gated-deltanet"))
mamba2 = backbone_around(partial(_MatrixLayer, "mamba2"))
rg_lru = backbone_around(_DenseRGLRU)
