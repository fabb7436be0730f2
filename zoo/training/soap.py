"""SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight matrix's gradient covariances."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

MAX_SIDE = 512
"""A longer side of a matrix is left unrotated."""


class _Moments(NamedTuple):
    """One matrix's state. `second` is in the rotated basis. The tuples are left and right."""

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

    def start(param: Array) -> _Moments:
        zeros = jnp.zeros_like(param)
        sides = [n if 1 not in param.shape and n <= MAX_SIDE else 0 for n in param.shape]
        left, right = (jnp.eye(n, dtype=param.dtype) if n else None for n in sides)
        return _Moments(zeros, zeros, jax.tree.map(jnp.zeros_like, (left, right)), (left, right))

    def init(params: PyTree) -> dict[str, _Moments]:
        return {name: jax.vmap(start)(stack) for name, stack in _gather(params).items()}

    def accumulate(m: _Moments, g: Array) -> _Moments:
        left, right = m.covariances
        covariances = (
            None if left is None else b2 * left + (1 - b2) * (g @ g.T),
            None if right is None else b2 * right + (1 - b2) * (g.T @ g),
        )
        return m._replace(first=b1 * m.first + (1 - b1) * g, covariances=covariances)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, count: Int[Array, ""], **_: Any
    ) -> tuple[PyTree, Any]:
        grads = _gather(updates)
        state = {name: jax.vmap(accumulate)(state[name], grads[name]) for name in grads}
        # A loop of one turn or none leaves the bases in place, where a `cond` would copy them.
        bases = jax.lax.fori_loop(
            0,
            jnp.int32(count % refresh == 0),
            lambda *_: jax.tree.map(_eigenbases, {n: m.covariances for n, m in state.items()}),
            {name: m.bases for name, m in state.items()},
        )
        time = count.astype(jnp.float32) + 1
        correction = jnp.sqrt(1 - b2**time) / (1 - b1**time)

        def step(m: _Moments, g: Array) -> tuple[Array, _Moments]:
            second = b2 * m.second + (1 - b2) * jnp.square(_rotate(g, *m.bases))
            ratio = correction * _rotate(m.first, *m.bases) / (jnp.sqrt(second) + eps)
            # Just after a refresh the two moments can disagree; in a fixed basis this never binds.
            direction = _rotate(ratio.clip(-3, 3), *jax.tree.map(jnp.transpose, m.bases))
            return direction, m._replace(second=second)

        directions = {}
        for name, g in grads.items():
            moments = state[name]._replace(bases=bases[name])
            directions[name], state[name] = jax.vmap(step)(moments, g)
        return _scatter(directions, updates), state

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _sides(x: Array) -> tuple[int, int]:
    """The shape of `x` as a matrix. A vector's entries count as so many 1 × 1 matrices."""
    columns = x.shape[-1] if x.ndim else 1
    return (1, 1) if columns in (1, x.size) or not x.size else (x.size // columns, columns)


def _gather(tree: PyTree) -> dict[str, Float[Array, "stack rows columns"]]:
    """Matrices of one shape in one stack, so that there are few kernels to compile and launch."""
    stacks: dict[str, list[Array]] = {}
    for leaf in jax.tree.leaves(tree):
        stacks.setdefault(_group(leaf), []).append(leaf.reshape(-1, *_sides(leaf)))
    return {name: jnp.concatenate(parts) for name, parts in stacks.items()}


def _scatter(stacks: dict[str, Array], like: PyTree) -> PyTree:
    used = dict.fromkeys(stacks, 0)

    def take(leaf: Array) -> Array:
        start = used[name := _group(leaf)]
        used[name] += leaf.size // math.prod(_sides(leaf))
        return stacks[name][start : used[name]].reshape(leaf.shape)

    return jax.tree.map(take, like)


def _group(x: Array) -> str:
    return "{}x{}".format(*_sides(x))


def _rotate(x: Array, left: Array | None, right: Array | None) -> Array:
    x = x if left is None else left.T @ x
    return x if right is None else x @ right


def _eigenbases(covariances: Float[Array, "stack n n"]) -> Float[Array, "stack n n"]:
    """One at a time on a CPU, where a batch can deadlock; see `zoo.training.lapack`."""
    looped = partial(jax.lax.map, _eigenbasis)
    return jax.lax.platform_dependent(covariances, cpu=looped, default=jax.vmap(_eigenbasis))


def _eigenbasis(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    scaled = covariance / (jnp.trace(covariance) + 1e-30)
    identity = jnp.eye(len(scaled), dtype=scaled.dtype)
    vectors = jnp.linalg.eigh(scaled + 1e-9 * identity, symmetrize_input=False)[1]
    return jnp.where(jnp.isfinite(vectors).all(), vectors, identity)
