"""Matrix-free conjugate gradients, with a separate linear system at each position."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Vectors: TypeAlias = Float[Array, "*batch size"]

# Exact arithmetic would need one iteration per unknown; rounding can need a few more.
_ITERATIONS_PER_UNKNOWN = 4


def solve_each(apply: Callable[[Vectors], Vectors], right: Vectors) -> Vectors:
    """Solve `A_i x_i = right_i` for each batch index `i`, to machine precision.

    `jax.scipy.sparse.linalg.cg` would treat the batch as one system, which converges more slowly
    and is not causal. A derivative takes one more solve, so no iterate is stored.

    Args:
        apply: Multiplies each vector by its own symmetric positive definite matrix `A_i`.
        right: The right-hand sides, `(*batch, size)`.
    """
    return jax.lax.custom_linear_solve(apply, right, _conjugate_gradients, symmetric=True)


def _conjugate_gradients(apply: Callable[[Vectors], Vectors], right: Vectors) -> Vectors:
    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(-1, keepdims=True)

    # Rescaling keeps the squares of a small right-hand side from underflowing.
    limits = jnp.finfo(right.dtype)
    scale = jnp.maximum(jnp.abs(right).max(-1, keepdims=True), limits.tiny**0.5)
    right, tolerance = right / scale, (4 * limits.eps) ** 2

    def unfinished(carry: tuple[Array, ...]) -> Array:
        count, _, residual, _ = carry
        return (count < _ITERATIONS_PER_UNKNOWN * right.shape[-1]) & jnp.any(
            dot(residual, residual) > tolerance
        )

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, direction = carry
        error, image = dot(residual, residual), apply(direction)
        step = jnp.where(error > tolerance, error / dot(direction, image), 0)
        residual = residual - step * image
        beta = jnp.where(error > tolerance, dot(residual, residual) / error, 0)
        return count + 1, x + step * direction, residual, residual + beta * direction

    # Deriving the counter from `right` puts it on the same mesh.
    start = (jnp.zeros_like(right, int).sum(), 0 * right, right, right)
    return scale * jax.lax.while_loop(unfinished, improve, start)[1]
