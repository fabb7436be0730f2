"""SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight matrix's gradient covariances."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

Sides: TypeAlias = Callable[[Array], tuple[int, int]]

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

    The first gradient only sets the eigenbases, and its update is zero, as in the authors' code. In
    its own eigenbases a matrix is diagonal, and Adam would scale the rounding errors off the
    diagonal up to full steps.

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
        return m._replace(covariances=covariances)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, *, count: Int[Array, ""], **_: Any
    ) -> tuple[PyTree, Any]:
        grads = _gather(updates)
        state = {name: jax.vmap(accumulate)(state[name], grads[name]) for name in grads}

        def refreshed(turn: Array, _bases: Any) -> Any:
            # `turn` is 0. Unless the work depends on it, XLA hoists that into every step.
            covariances = {name: m.covariances for name, m in state.items()}
            stacks = _gather(covariances, _last_two)
            bases = {name: _eigenbases(c + turn.astype(c.dtype)) for name, c in stacks.items()}
            return _scatter(bases, covariances, _last_two)

        # A loop of one turn or none leaves the bases in place, where a `cond` would copy them.
        turns, bases = jnp.int32(count % refresh == 0), {name: m.bases for name, m in state.items()}
        bases = jax.lax.fori_loop(0, turns, refreshed, bases)
        time = count.astype(jnp.float32) + 1
        correction = jnp.sqrt(1 - b2**time) / (1 - b1**time)

        def step(m: _Moments, g: Array) -> tuple[Array, _Moments]:
            g = jnp.where(count == 0, 0, g)
            first = b1 * m.first + (1 - b1) * g
            second = b2 * m.second + (1 - b2) * jnp.square(_rotate(g, *m.bases))
            ratio = correction * _rotate(first, *m.bases) / (jnp.sqrt(second) + eps)
            # Just after a refresh the two moments can disagree; in a fixed basis this never binds.
            direction = _rotate(ratio.clip(-3, 3), *jax.tree.map(jnp.transpose, m.bases))
            return direction, m._replace(first=first, second=second)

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


def _last_two(x: Array) -> tuple[int, int]:
    return x.shape[-2], x.shape[-1]


def _gather(tree: PyTree, sides: Sides = _sides) -> dict[str, Float[Array, "stack rows columns"]]:
    """Matrices of one shape in one stack, so that there are few kernels to compile and launch."""
    stacks: dict[str, list[Array]] = {}
    for leaf in jax.tree.leaves(tree):
        stacks.setdefault(_group(*sides(leaf)), []).append(leaf.reshape(-1, *sides(leaf)))
    return {name: jnp.concatenate(parts) for name, parts in stacks.items()}


def _scatter(stacks: dict[str, Array], like: PyTree, sides: Sides = _sides) -> PyTree:
    used = dict.fromkeys(stacks, 0)

    def take(leaf: Array) -> Array:
        start = used[name := _group(*sides(leaf))]
        used[name] += leaf.size // math.prod(sides(leaf))
        return stacks[name][start : used[name]].reshape(leaf.shape)

    return jax.tree.map(take, like)


def _group(rows: int, columns: int) -> str:
    return f"{rows}x{columns}"


def _rotate(x: Array, left: Array | None, right: Array | None) -> Array:
    x = x if left is None else left.T @ x
    return x if right is None else x @ right


def _eigenbases(covariances: Float[Array, "stack n n"]) -> Float[Array, "stack n n"]:
    identity = jnp.eye(covariances.shape[1], dtype=covariances.dtype)[None]
    traces = jnp.trace(covariances, axis1=1, axis2=2)[:, None, None]
    scaled = covariances / (traces + 1e-30) + 1e-9 * identity
    # One at a time on a CPU, where a batch can deadlock; see `zoo.training.lapack`.
    looped = partial(jax.lax.map, _eigenvectors)
    vectors = jax.lax.platform_dependent(scaled, cpu=looped, default=_eigenvectors)
    return jnp.where(jnp.isfinite(vectors).all((1, 2), keepdims=True), vectors, identity)


def _eigenvectors(matrices: Float[Array, "*stack n n"]) -> Float[Array, "*stack n n"]:
    return jnp.linalg.eigh(matrices, symmetrize_input=False)[1]
