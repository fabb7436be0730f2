"""One positive definite system for each position, solved without forming its matrix."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Vectors: TypeAlias = Float[Array, "*batch size"]

# Exact arithmetic would need one iteration per unknown; rounding can ask for some more.
_ITERATIONS_PER_UNKNOWN = 4


def solve_each(apply: Callable[[Vectors], Vectors], right: Vectors) -> Vectors:
    """The `x` with `apply(x) = right`, by conjugate gradients, to the precision of its type.

    `apply` multiplies each vector by a symmetric positive definite matrix of its own. A derivative
    takes one more solve, so no iterate is kept. `jax.scipy.sparse.linalg.cg` would take all the
    vectors for one system, which converges more slowly and lets a later position move an earlier.
    """
    return jax.lax.custom_linear_solve(apply, right, _conjugate_gradients, symmetric=True)


def _conjugate_gradients(apply: Callable[[Vectors], Vectors], right: Vectors) -> Vectors:
    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(-1, keepdims=True)

    # At this scale no square underflows, as those of a small gradient would.
    limits = jnp.finfo(right.dtype)
    scale = jnp.maximum(jnp.abs(right).max(-1, keepdims=True), limits.tiny**0.5)
    right, enough = right / scale, (4 * limits.eps) ** 2

    def unfinished(carry: tuple[Array, ...]) -> Array:
        count, _, residual, _ = carry
        return (count < _ITERATIONS_PER_UNKNOWN * right.shape[-1]) & jnp.any(
            dot(residual, residual) > enough
        )

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, direction = carry
        error, image = dot(residual, residual), apply(direction)
        step = jnp.where(error > enough, error / dot(direction, image), 0)
        residual = residual - step * image
        kept = jnp.where(error > enough, dot(residual, residual) / error, 0)
        return count + 1, x + step * direction, residual, residual + kept * direction

    # A count made from `right` lies on the same mesh.
    start = (jnp.zeros_like(right, int).sum(), 0 * right, right, right)
    return scale * jax.lax.while_loop(unfinished, improve, start)[1]
