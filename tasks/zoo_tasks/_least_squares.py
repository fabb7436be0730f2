"""Least squares without LAPACK, whose batched calls can deadlock XLA's thread pool on a CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_TIE_BREAK = 1e-6
"""The square root of a ridge penalty so small that it only picks the minimum-norm solution."""


def least_squares(
    xs: Float[Array, "points size"], ys: Float[Array, "points out"]
) -> Float[Array, "size out"]:
    """The minimum-norm `W` that minimises `‖xs @ W - ys‖`, for `xs` of order 1.

    This is Gram-Schmidt on the columns of `[[xs, ys], [εI, 0]]`. What remains of the last ones is
    the residual `[ys - xs @ W, -εW]`, so no triangular solve is needed.
    """
    (points, size), count = xs.shape, xs.shape[1] + ys.shape[1]
    top = jnp.concatenate([xs, ys], axis=1)
    columns = jnp.concatenate([top, _TIE_BREAK * jnp.eye(size, count, dtype=xs.dtype)]).T

    def orthogonalise(step: Int[Array, ""], columns: Array) -> Array:
        # Each column is orthogonalised twice, which removes the first pass's rounding error.
        index = step // 2
        column = jax.lax.dynamic_index_in_dim(columns, index, allow_negative_indices=False)
        basis = columns[:size]
        overlaps = (basis * column).sum(1) / jnp.square(basis).sum(1)
        column -= (jnp.where(jnp.arange(size) < index, overlaps, 0) @ basis)[None]
        return jax.lax.dynamic_update_index_in_dim(
            columns, column, index, 0, allow_negative_indices=False
        )

    return jax.lax.fori_loop(2, 2 * count, orthogonalise, columns)[size:, points:].T / -_TIE_BREAK


def running_ridge(
    xs: Float[Array, "points size"], ys: Float[Array, " points"], penalty: float
) -> Float[Array, " points"]:
    """At each `x`, the prediction of ridge regression on the examples before it.

    Recursive least squares in Potter's form: it carries a square root of `(XᵀX + penalty I)⁻¹`,
    which loses half as many digits to a small penalty as the inverse itself.
    """

    def learn(fit: tuple[Array, Array], example: tuple[Array, Array]) -> tuple[tuple, Array]:
        (weight, root), (x, y) = fit, example
        prediction, whitened = x @ weight, x @ root
        variance = 1 + whitened @ whitened
        gain = root @ whitened
        root -= jnp.outer(gain, whitened) / (variance + jnp.sqrt(variance))
        return (weight + gain * (y - prediction) / variance, root), prediction

    start = jnp.zeros_like(xs[0]), jnp.eye(xs.shape[1], dtype=xs.dtype) * penalty**-0.5
    return jax.lax.scan(learn, start, (xs, ys))[1]
