"""SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight matrix's gradient covariances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

MAX_SIDE = 512
"""A longer side of a matrix is left unrotated."""


class _Moments(NamedTuple):
    """One parameter's state. `second` is in the rotated basis. The tuples are left and right."""

    first: Array
    second: Array
    covariances: tuple[Array | None, Array | None]
    bases: tuple[Array | None, Array | None]


def scale_by_soap(
    b1: float = 0.95, b2: float = 0.99, eps: float = 1e-12, refresh: int = 20
) -> optax.GradientTransformationExtraArgs:
    """The SOAP direction. Arrays of more than two axes count as matrices over their last axis.

    `update` takes the number of earlier updates as `count`. Were it part of the state, `vmap`
    over seeds would batch it and so compute the eigenbases at every step.
    """

    def init(params: PyTree) -> list[_Moments]:
        def moments(param: Array) -> _Moments:
            zeros = jnp.zeros_like(_as_matrix(param))
            sides = [n if 1 not in zeros.shape and n <= MAX_SIDE else 0 for n in zeros.shape]
            left, right = (jnp.eye(n, dtype=zeros.dtype) if n else None for n in sides)
            return _Moments(zeros, zeros, jax.tree.map(jnp.zeros_like, (left, right)), (left, right))

        return [moments(param) for param in jax.tree.leaves(params)]

    def accumulate(m: _Moments, g: Array) -> _Moments:
        left, right = m.covariances
        covariances = (
            None if left is None else b2 * left + (1 - b2) * g @ g.T,
            None if right is None else b2 * right + (1 - b2) * g.T @ g,
        )
        return m._replace(first=b1 * m.first + (1 - b1) * g, covariances=covariances)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, count: Int[Array, ""], **_: Any
    ) -> tuple[PyTree, Any]:
        leaves, structure = jax.tree.flatten(updates)
        grads = [_as_matrix(leaf) for leaf in leaves]
        state = [accumulate(m, g) for m, g in zip(state, grads, strict=True)]
        bases = jax.lax.cond(
            count % refresh == 0,
            lambda: jax.tree.map(_eigenbasis, [m.covariances for m in state]),
            lambda: [m.bases for m in state],
        )
        time = count.astype(jnp.float32) + 1
        correction = jnp.sqrt(1 - b2**time) / (1 - b1**time)
        directions = []
        for index, (m, g, basis) in enumerate(zip(state, grads, bases, strict=True)):
            second = b2 * m.second + (1 - b2) * jnp.square(_rotate(g, *basis))
            # Just after a refresh the two moments can disagree; in a fixed basis this never binds.
            ratio = jnp.clip(correction * _rotate(m.first, *basis) / (jnp.sqrt(second) + eps), -3, 3)
            back = jax.tree.map(jnp.transpose, basis)
            directions.append(_rotate(ratio, *back).reshape(leaves[index].shape))
            state[index] = m._replace(second=second, bases=basis)
        return structure.unflatten(directions), state

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _as_matrix(x: Array) -> Float[Array, "rows columns"]:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1)


def _rotate(x: Array, left: Array | None, right: Array | None) -> Array:
    x = x if left is None else left.T @ x
    return x if right is None else x @ right


def _eigenbasis(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    scaled = covariance / (jnp.trace(covariance) + 1e-30)
    identity = jnp.eye(len(scaled), dtype=scaled.dtype)
    vectors = jnp.linalg.eigh(scaled + 1e-9 * identity, symmetrize_input=False)[1]
    return jnp.where(jnp.isfinite(vectors).all(), vectors, identity)
