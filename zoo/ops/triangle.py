"""Lower-triangular products and solves, in which a NaN never reaches an earlier row.

JAX's own solver calls LAPACK on a CPU, and jaxlib 0.10 deadlocks when as many batched calls run at
once as it has threads. So systems are solved with matrix products alone. Every intermediate is a
block of the inverse, whereas the powers in a Neumann series can overflow float32 even when the
inverse is small.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo.ops.method import current_platform


def lower_times(
    lower: Float[Array, "size size"], right: Float[Array, "size columns"], precision: Any = None
) -> Float[Array, "size columns"]:
    """`lower @ right`, where `lower` is zero above its diagonal.

    In a plain product those zeros would carry a NaN or an infinity in `right` to earlier rows.
    """
    finite, rows = jnp.isfinite(right), jnp.arange(len(right))[:, None]
    tainted = rows >= jnp.where(finite, len(right), rows).min(0, keepdims=True)
    product = jnp.matmul(lower, jnp.where(finite, right, 0), precision=precision)
    return product + jnp.where(tainted, jnp.nan, 0)


@jax.custom_jvp
def solve_unit_lower(
    lower: Float[Array, "size size"], right: Float[Array, "size columns"]
) -> Float[Array, "size columns"]:
    """`(I + lower)⁻¹ right`, where `lower` is zero on and above its diagonal."""
    return lower_times(_inverse(lower), right, "highest")


@solve_unit_lower.defjvp
def _solve_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """One inverse serves the solution, its tangent and, transposed, the gradient."""
    (lower, right), (lower_dot, right_dot) = primals, tangents
    inverse = _inverse(lower)
    solution = lower_times(inverse, right, "highest")
    return solution, _times(inverse, right_dot - _times(lower_dot, solution))


def _times(a: Array, b: Array) -> Array:
    # These sums cancel heavily, so an accelerator's default precision (TF32) is not enough.
    return jnp.matmul(a, b, precision="highest")


def _inverse(lower: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """A CPU is fastest with the least arithmetic, an accelerator with the fewest kernels."""
    return _by_rows(lower) if current_platform() == "cpu" else _by_blocks(lower)


def _by_rows(lower: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Forward substitution: each row of the inverse is a linear combination of those above it."""
    # Adding zeros gives the loop's state the sharding of its input.
    identity = jnp.eye(len(lower), dtype=lower.dtype) + jnp.zeros_like(lower)
    coefficients = identity - lower

    def substitute(row: Array, inverse: Array) -> Array:
        weights = jax.lax.dynamic_slice_in_dim(coefficients, row, 1)
        return jax.lax.dynamic_update_slice_in_dim(inverse, weights @ inverse, row, 0)

    return jax.lax.fori_loop(1, len(lower), substitute, identity)


def _by_blocks(lower: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Invert diagonal blocks of 2, 4, 8, …: the corner between two halves is `-D⁻¹ C A⁻¹`."""
    index = np.arange(len(lower))
    apart = index[:, None] ^ index[None]
    inverse = jnp.eye(len(lower), dtype=lower.dtype) - jnp.where(apart == 1, lower, 0)
    for level in range(1, (len(lower) - 1).bit_length()):
        corners = jnp.where(apart >> level == 1, lower, 0)
        below = lower_times(corners, inverse, "highest")
        inverse = inverse - lower_times(inverse, below, "highest")
    return inverse
