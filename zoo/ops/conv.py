"""A short causal depthwise convolution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo.ops.dispatch import run_op

# Up to this many taps are unrolled, so that XLA fuses them. More would compile slowly.
_UNROLLED = 64


def causal_conv(
    kernel: Float[Array, "taps width"],
    bias: Float[Array, " width"] | None,
    window: Float[Array, "taps-1 width"],
    inputs: Float[Array, "time width"],
) -> tuple[Float[Array, "taps-1 width"], Float[Array, "time width"]]:
    """Compute `y_t = bias + Σ_j kernel_j ⊙ x_{t-taps+1+j}`, for `j` from 0 to `taps - 1`.

    Args:
        kernel: The filter, `(taps, width)`, whose last row multiplies the current input.
        bias: `(width,)`, or `None`.
        window: The state: the previous `taps - 1` inputs.
        inputs: `x`, `(time, width)`.

    Returns:
        The next window, and the outputs as `(time, width)`.
    """
    (ys,) = run_op("causal_conv", _pure_jax, (kernel, bias), (window, inputs))
    return jnp.concatenate([window, inputs])[len(inputs) :], ys


def _pure_jax(kernel: Array, bias: Array | None, window: Array, xs: Array) -> tuple[Array]:
    history = jnp.concatenate([window, xs])
    ys = jnp.zeros_like(xs) if bias is None else bias[None]
    if len(kernel) <= _UNROLLED:
        for offset, tap in enumerate(kernel):
            ys = ys + tap[None] * history[offset : offset + len(xs)]
        return (ys,)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def add(ys: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        offset, weights = tap
        return ys + weights[None] * jax.lax.dynamic_slice_in_dim(history, offset, len(xs)), None

    ys = ys + kernel[-1:] * history[len(window) :]
    return (jax.lax.scan(add, ys, (jnp.arange(len(window)), kernel[:-1]))[0],)
