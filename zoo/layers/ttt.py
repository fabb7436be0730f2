"""TTT-Linear (Sun et al. 2024)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo._inputs import take_rows
from zoo.errors import require_positive
from zoo.layers.conv import CausalConv
from zoo.layers.heads import head_size, merge_heads
from zoo.layers.linear import Linear, uniform_linear, with_constant
from zoo.layers.mini_batches import EPS, Chunks, count_after, slope
from zoo.layers.norm import HeadNorm, standardise
from zoo.layers.rotary import frequencies, rotate
from zoo.model import SequenceModel, State
from zoo.ops import gelu
from zoo.ops.triangle import lower_times


class TTTLayer(SequenceModel):
    """TTT-Linear: the state is a linear model that learns by gradient descent (Sun et al. 2024).

    In each head that model is `f(k) = k + norm(Wᵀ [k; 1])`, and its loss `½ ‖f(k) - v‖²`. Within a
    mini-batch of positions, all gradients are taken at the `W` that it began with, and its `i`-th
    position reads `f(q)` after a step of `c_i Σ_{s≤i} η_s ∇_s`. The output is
    `W_out(norm(f(q_t)) ⊙ gelu(W_side x_t))`.

    Args:
        heads: The number of heads.
        conv_size: The kernel size of the convolutions that make queries and keys of one projection.
        mini_batch: The number of positions in a mini-batch.
    """

    to_shared: Linear
    convs: tuple[CausalConv, ...]
    to_value: Linear
    to_lr: Linear
    start: Float[Array, "heads size+1 size"]
    share_offset: Float[Array, " mini_batch"]
    scale: Float[Array, "heads size"]
    bias: Float[Array, "heads size"]
    norm: HeadNorm
    to_side: Linear
    to_out: Linear

    def __init__(
        self,
        width: int,
        *,
        key: PRNGKeyArray,
        heads: int = 2,
        conv_size: int = 4,
        mini_batch: int = 16,
    ) -> None:
        require_positive(mini_batch=mini_batch)
        size, keys = head_size(width, heads), jax.random.split(key, 8)
        self.to_shared, self.to_value, self.to_side, self.to_out = (
            uniform_linear(width, width, key=key) for key in keys[:4]
        )
        self.convs = tuple(CausalConv(width, conv_size, key=key) for key in keys[4:6])
        self.to_lr = uniform_linear(width, heads, key=keys[6], use_bias=True)
        weight = 0.02 * jax.random.normal(keys[7], (heads, size, size))
        self.start = jnp.pad(weight, [(0, 0), (0, 1), (0, 0)])
        self.share_offset = jnp.zeros(mini_batch)
        self.scale, self.bias = jnp.ones((heads, size)), jnp.zeros((heads, size))
        self.norm = HeadNorm(width, eps=EPS, use_bias=True)

    @property
    def in_size(self) -> int:
        return self.scale.size

    def init_state(self) -> State:
        """The windows, what `W` has learned, this mini-batch's `Σ η ∇`, and its length so far."""
        learned, pending = (jnp.zeros(self.start.shape, jnp.float32) for _ in range(2))
        windows = tuple(conv.init_state() for conv in self.convs)
        return windows, learned, pending, np.zeros((), np.int32)

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        (heads, size), batch, count = self.scale.shape, len(self.share_offset), state[3]
        shared, at = self.to_shared(xs), count + jnp.arange(len(xs), dtype=jnp.int32)
        windows, qk = zip(
            *map(CausalConv.scan, self.convs, state[0], (shared, shared)), strict=True
        )
        angles = (at % batch).astype(xs.dtype)[:, None, None] * frequencies(size, xs.dtype)[
            None, None
        ]
        q, k = (rotate(x.reshape(-1, heads, size), angles) for x in qk)
        v, lr = self.to_value(xs).reshape(k.shape), sigmoid(self.to_lr(xs))[..., None] / size
        shares = jnp.maximum(1 / jnp.arange(1, batch + 1, dtype=xs.dtype) + self.share_offset, 0)

        chunks = Chunks.of(len(xs), batch, count)
        steps = take_rows(shares, chunks.places.reshape(-1)).reshape(*chunks.places.shape, 1)

        def advance(carry: tuple[Array, Array], chunk: tuple[Array, ...]) -> tuple[Any, Array]:
            axes = (0, 0, 0, 0, 0, 1, 1, 1, 1, None, None)
            weights = (self.start, self.scale, self.bias)
            return jax.vmap(_mini_batch, axes, (0, 1))(*weights, *carry, *chunk)

        sequences = (*map(chunks.split, (q, k, v, lr)), steps, chunks.ends)
        carry, ys = jax.lax.scan(advance, state[1:3], sequences)
        ys = gelu(self.to_side(xs), times=self.norm(merge_heads(chunks.join(ys))[:, None]))
        return (windows, *carry, count_after(count, len(xs), batch)), self.to_out(ys)


def _mini_batch(
    start: Float[Array, "extended size"],
    scale: Float[Array, " size"],
    bias: Float[Array, " size"],
    learned: Float[Array, "extended size"],
    pending: Float[Array, "extended size"],
    q: Float[Array, "time size"],
    k: Float[Array, "time size"],
    v: Float[Array, "time size"],
    lr: Float[Array, "time 1"],
    shares: Float[Array, "time 1"],
    ends: Bool[Array, ""],
) -> tuple[tuple[Array, Array], Float[Array, "time size"]]:
    """One head's positions within one mini-batch, which `ends` with them or not."""
    weight, queries, keys = start + learned, with_constant(q), with_constant(k)
    # `η ∇` is the outer product of a key and this.
    steps = lr * slope(keys @ weight, scale, v - k - bias[None])
    read = queries @ pending + lower_times(jnp.tril(queries @ keys.T), steps)
    ys = q + scale[None] * standardise(queries @ weight - shares * read, EPS)[0] + bias[None]
    pending += keys.T @ steps
    learned -= jnp.where(ends, shares[-1, 0] * pending, 0)
    return (learned, jnp.where(ends, 0, pending)), ys
