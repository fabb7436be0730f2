"""The neural memory of Titans (Behrouz, Zhong and Mirrokni 2025)."""

from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import gelu, log_sigmoid, sigmoid
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo.errors import require_positive
from zoo.layers.heads import (
    NORM_EPS,
    AbstractMatrixLayer,
    head_size,
    l2_normalize,
    make_qkv,
    merge_heads,
)
from zoo.layers.linear import Linear, uniform_linear
from zoo.layers.mini_batches import EPS, Chunks, count_after, slope
from zoo.layers.norm import RMSNorm, standardise
from zoo.model import State, recurrent_field
from zoo.ops import silu
from zoo.ops.triangle import lower_times

Weights: TypeAlias = tuple[Float[Array, "*heads size inner"], Float[Array, "*heads inner size"]]


class TitansLayer(AbstractMatrixLayer):
    """Titans' memory: an MLP that learns as it reads, with momentum (Behrouz et al. 2025).

    In each head the memory is `M(k) = k + norm(W_2ᵀ gelu(W_1ᵀ k))`, and its loss `½ ‖M(k) - v‖²`.
    Its weights follow `S_t = η_t S_{t-1} - θ_t ∇_t` and `W_t = (1 - α_t) W_{t-1} + S_t`, where each
    gradient is taken at the weights with which its mini-batch began. The output is
    `W_out(norm(M_t(q_t)) ⊙ silu(W_side x_t))`.

    Args:
        heads: The number of heads.
        memory_ratio: The MLP's hidden size, as a multiple of a head's.
        conv_size: The kernel size of the short convolution; 0 for none.
        mini_batch: The number of positions in a mini-batch.
    """

    to_gates: Linear
    gate_bias: Float[Array, "heads 3"] = recurrent_field()
    start: Weights
    scale: Float[Array, "heads size"]
    norm: RMSNorm
    to_side: Linear
    to_out: Linear
    mini_batch: int = eqx.field(static=True)

    def __init__(
        self,
        width: int,
        *,
        key: PRNGKeyArray,
        heads: int = 2,
        memory_ratio: int = 4,
        conv_size: int = 4,
        mini_batch: int = 16,
    ) -> None:
        require_positive(memory_ratio=memory_ratio, mini_batch=mini_batch)
        size, keys = head_size(width, heads), iter(jax.random.split(key, 11))
        self.shape = (heads, size, size)
        self.to_qkv, self.convs = make_qkv(width, width, width, conv_size, keys)
        self.to_gates = uniform_linear(width, 3 * heads, key=next(keys))
        # For θ, η and α. Under the norm, shrinking the weights enlarges their steps, so a stronger
        # decay would make the memory chaotic on long sequences.
        self.gate_bias = jnp.tile(jnp.array([0.0, 0.0, -7.0]), (heads, 1))
        first, second = (
            jax.random.normal(next(keys), (heads, rows, columns)) * rows**-0.5
            for rows, columns in ((size, memory_ratio * size), (memory_ratio * size, size))
        )
        self.start, self.scale = (first, second), jnp.ones((heads, size))
        self.norm, self.mini_batch = RMSNorm(size, eps=NORM_EPS), mini_batch
        self.to_side, self.to_out = (uniform_linear(width, width, key=next(keys)) for _ in range(2))

    def init_state(self) -> State:
        """The windows; what `W` has learned, now and before this mini-batch, and `S`; a count."""
        memory = [tuple(jnp.zeros(w.shape, jnp.float32) for w in self.start) for _ in range(3)]
        return tuple(x.init_state() for x in self.convs), tuple(memory), np.zeros((), np.int32)

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        (windows, qkv), (_, memory, done) = self.qkv(state[0], xs), state
        q, k, v = map(silu, qkv)
        logits = self.to_gates(xs).reshape(len(xs), -1, 3) + self.gate_bias[None]
        theta, eta, alpha = jnp.split(logits, 3, axis=2)
        gates = (sigmoid(theta) / q.shape[2], log_sigmoid(eta), log_sigmoid(-alpha))
        chunks = Chunks.of(len(xs), self.mini_batch, done)

        def advance(memory: Any, chunk: tuple[Array, ...]) -> tuple[Any, Array]:
            axes = (0, 0, 0, *[1] * 6, None, None)
            return jax.vmap(_mini_batch, axes, (0, 1))(self.start, self.scale, memory, *chunk)

        sequences = map(chunks.split, (l2_normalize(q), l2_normalize(k), v, *gates))
        memory, ys = jax.lax.scan(advance, memory, (*sequences, chunks.is_real, chunks.ends))
        ys = silu(self.to_side(xs), times=merge_heads(self.norm(chunks.join(ys))))
        return (windows, memory, count_after(done, len(xs), self.mini_batch)), self.to_out(ys)


def _mini_batch(
    start: Weights,
    scale: Float[Array, " size"],
    memory: tuple[Weights, Weights, Weights],
    q: Float[Array, "time size"],
    k: Float[Array, "time size"],
    v: Float[Array, "time size"],
    theta: Float[Array, "time 1"],
    log_eta: Float[Array, "time 1"],
    log_keep: Float[Array, "time 1"],
    is_real: Bool[Array, " time"],
    ends: Bool[Array, ""],
) -> tuple[Any, Float[Array, "time size"]]:
    """One head's positions within one mini-batch, which `ends` with them or not."""
    first, second = map(jnp.add, start, memory[1])
    hidden, back = jax.vjp(gelu, k @ first)
    error = theta * slope(hidden @ second, scale, v - k)
    # Each `θ ∇` is the outer product of a matrix's input and the error at its output.
    inputs, errors = (k, hidden), (back(error @ second.T)[0], error)

    # What is left at each position of `S` and `W` from the start, and from every other position.
    (s_start, s_since), (w_start, w_since) = _products(log_eta), _products(log_keep)
    w_since = jnp.where(is_real[None], w_since, 0)
    from_s, from_gradients = lower_times(w_since, s_start), lower_times(w_since, s_since)
    read, parts = q, []
    for index, (x, e) in enumerate(zip(inputs, errors, strict=True)):
        learned, anchor, s = (part[index] for part in memory)
        w, read = start[index] + learned, gelu(read) if index else read
        written = lower_times(jnp.tril((read @ x.T) * from_gradients), e)
        read = w_start * (read @ w) + from_s * (read @ s) - written
        w = w_start[-1, 0] * w + from_s[-1, 0] * s - (x * from_gradients[-1:].T).T @ e
        s, learned = s_start[-1, 0] * s - (x * s_since[-1:].T).T @ e, w - start[index]
        parts.append((learned, jnp.where(ends, learned, anchor), s))
    return tuple(zip(*parts, strict=True)), q + scale[None] * standardise(read, EPS)[0]


def _products(logs: Float[Array, "time 1"]) -> tuple[Array, Array]:
    """The product of the factors up to each `t`, and that of those after each `s ≤ t`."""
    causal = jnp.tri(len(logs), dtype=bool)
    total = lower_times(causal.astype(logs.dtype), logs)
    return jnp.exp(total), jnp.exp(jnp.where(causal, total - total.T, -jnp.inf))
