"""M²RNN (arXiv 2603.14360)."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.layers.decays import HeadDecay
from zoo.layers.heads import (
    NORM_EPS,
    AbstractMatrixLayer,
    make_qkv,
    merge_heads,
    state_shape,
)
from zoo.layers.linear import Linear, uniform_linear
from zoo.layers.norm import RMSNorm
from zoo.model import State, loop_over_positions, recurrent_field
from zoo.ops import silu
from zoo.segments import Segments


class M2RNNLayer(AbstractMatrixLayer):
    """M²RNN: a nonlinear recurrence on a matrix state (2026).

    In each head, `S_t = α_t S_{t-1} + (1 - α_t) tanh(S_{t-1} U + k_t v_tᵀ)`, with Mamba-2's decay.
    The heads share the queries and keys. The output is
    `W_out norm((S_tᵀ q_t + D ⊙ v_t) ⊙ silu(W_side x_t))`.

    Args:
        heads: The number of heads.
        state_size: The size of the keys; `width / heads` by default.
        expand: The size of all heads' values together, as a multiple of the width.
        conv_size: The kernel size of the short convolution; 0 for none.
    """

    decay: HeadDecay
    transition: Float[Array, "heads values values"]
    d: Float[Array, "heads values"] = recurrent_field()
    to_side: Linear
    norm: RMSNorm
    to_out: Linear

    def __init__(
        self,
        width: int,
        *,
        key: PRNGKeyArray,
        heads: int = 2,
        state_size: int | None = None,
        expand: int = 1,
        conv_size: int = 4,
    ) -> None:
        self.shape = state_shape(width, heads, state_size, expand)
        _, key_size, value_size = self.shape
        inner = expand * width
        keys = iter(jax.random.split(key, 9))
        self.to_qkv, self.convs = make_qkv(width, key_size, inner, conv_size, keys)
        self.decay = HeadDecay(width, heads, key=next(keys))
        self.transition = jnp.tile(jnp.eye(value_size)[None], (heads, 1, 1))
        self.d = jnp.ones((heads, value_size))
        self.to_side = uniform_linear(width, inner, key=next(keys))
        self.norm = RMSNorm(inner, eps=NORM_EPS)
        self.to_out = uniform_linear(inner, width, key=next(keys))

    def scan(
        self, state: State, xs: Float[Array, "time width"], segments: Segments | None = None
    ) -> tuple[State, Float[Array, "time width"]]:
        windows, qkv = self.qkv(state[0], xs, segments)
        q, k, v = map(silu, qkv)
        decay = jnp.exp(self.decay(xs))[..., None, None]
        decay = segments.at_padding(1, decay) if segments else decay

        # Computing a position again for the gradient is faster than storing its matrices.
        @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        def advance(matrices: Array, position: tuple[Array, ...]) -> tuple[Array, Array]:
            _, q, k, v, decay, *reset = position
            matrices = jnp.where(reset[0], 0, matrices) if reset else matrices
            new = jnp.tanh(matrices @ self.transition + k[:, :, None] * v[:, None])
            matrices = new + decay * (matrices - new)
            return matrices, (q[:, :, None] * matrices).sum(1)

        resets = [segments.reset] if segments else []
        matrices, ys = loop_over_positions(advance, state[1], q, k, v, decay, *resets)
        ys = silu(self.to_side(xs), times=merge_heads(ys + self.d[None] * v))
        return (windows, matrices), self.to_out(self.norm(ys))
