"""Levenberg-Marquardt steps in float64, which finish a small least-squares fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from zoo.model import SequenceModel, recurrent_mask, trainable
from zoo.task import Example, Task, with_one_hot
from zoo.training.batches import draw
from zoo.training.losses import predict

MAX_PARAMETERS, MAX_JACOBIAN = 4000, 2**26
"""An exact step is cubic in the parameters and holds the whole Jacobian. A larger fit takes its
steps by conjugate gradients."""

_ITERATIONS, _PROBES, _ATTEMPTS = 50, 8, 12

INITIAL_DAMPING = 1e-6

_ROUNDING = 2e-13
"""A loss of this share of the targets' mean square is float32's rounding, and needs no step."""


class Step(NamedTuple):
    """The model after a step, the next damping, and the batch's loss before the step."""

    model: SequenceModel
    damping: float
    loss: float


@eqx.filter_jit
def _residuals(
    vector: Float[ArrayLike, " parameters"], model: SequenceModel, task: Task, batch: Example
) -> Float[Array, " residuals"]:
    """Scaled so that half their sum of squares is the loss."""
    params, fixed = eqx.partition(model, trainable(model))
    model = eqx.combine(ravel_pytree(params)[1](jnp.asarray(vector)), fixed)
    outputs = jax.vmap(lambda xs: predict(model, task, xs))(batch.inputs)
    scored = outputs.shape[1]
    weights = batch.weights[:, -scored:, None]
    errors = jnp.where(weights != 0, outputs - batch.targets[:, -scored:], 0)
    return (errors * jnp.sqrt(weights / (weights.sum() * task.out_size))).ravel()


@eqx.filter_jit
def _jacobian(
    vector: Float[ArrayLike, " parameters"], model: SequenceModel, task: Task, batch: Example
) -> Float[Array, "parameters residuals"]:
    _, linear = jax.linearize(lambda v: _residuals(v, model, task, batch), jnp.asarray(vector))
    return jax.lax.map(linear, jnp.eye(np.size(vector)), batch_size=4)


@eqx.filter_jit
def _forward(
    tangent: Float[ArrayLike, " parameters"], vector: Float[ArrayLike, " parameters"], *fit: Any
) -> Float[Array, " residuals"]:
    return jax.jvp(lambda v: _residuals(v, *fit), [vector], [tangent])[1]


@eqx.filter_jit
def _backward(
    cotangent: Float[ArrayLike, " residuals"], vector: Float[ArrayLike, " parameters"], *fit: Any
) -> Float[Array, " parameters"]:
    return jax.vjp(lambda v: _residuals(v, *fit), vector)[1](cotangent)[0]


class _Equations(NamedTuple):
    """The normal equations: `Jᵀr`, the diagonal of `JᵀJ`, and `d, b -> (JᵀJ + diag(d))⁻¹ b`."""

    gradient: np.ndarray
    diagonal: np.ndarray
    solve: Callable[[np.ndarray, np.ndarray], np.ndarray]


def _exact(residuals: np.ndarray, vector: np.ndarray, *fit: Any) -> _Equations:
    import scipy.linalg  # Slow to import, and few recipes come here.

    jacobian = np.asarray(_jacobian(vector, *fit))
    curvature = jacobian @ jacobian.T

    def solve(added: np.ndarray, right: np.ndarray) -> np.ndarray:
        try:
            factor = scipy.linalg.cho_factor(curvature + np.diag(added))
        except np.linalg.LinAlgError:
            return np.zeros_like(right)
        return scipy.linalg.cho_solve(factor, right)

    return _Equations(jacobian @ residuals, np.diag(curvature), solve)


def _iterative(residuals: np.ndarray, vector: np.ndarray, *fit: Any) -> _Equations:
    """Without the Jacobian. The diagonal is estimated from products with random signs."""
    from scipy.sparse import diags_array
    from scipy.sparse.linalg import LinearOperator, cg

    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(residuals)))
    diagonal = np.square([_backward(each, vector, *fit) for each in signs]).mean(0)

    def solve(added: np.ndarray, right: np.ndarray) -> np.ndarray:
        def product(x: np.ndarray) -> np.ndarray:
            return np.asarray(_backward(_forward(x, vector, *fit), vector, *fit)) + added * x

        matrix = LinearOperator((len(right),) * 2, matvec=product, dtype=float)  # pyright: ignore[reportCallIssue]
        scaling = diags_array(1 / np.maximum(diagonal + added, 1e-100))
        return cg(matrix, right, maxiter=_ITERATIONS, M=scaling)[0]

    return _Equations(np.asarray(_backward(residuals, vector, *fit)), diagonal, solve)


def levenberg_marquardt_step(
    model: SequenceModel, task: Task, key: PRNGKeyArray, size: int, damping: float, penalty: float
) -> Step:
    """One damped Gauss-Newton step on `size` fresh sequences, kept only if it lowers their loss."""
    batch = with_one_hot(task, eqx.filter_jit(draw)(task, key, size))
    with jax.enable_x64(True):
        wide, batch = _cast((model, batch), np.float64)
        params, fixed = eqx.partition(wide, trainable(wide))
        vector, unravel = ravel_pytree(params)
        vector = np.asarray(vector)
        marks = jax.tree.map(lambda w, mark: np.full(w.shape, mark), params, recurrent_mask(params))
        recurrent = np.concatenate([mark.ravel() for mark in jax.tree.leaves(marks)])
        pull = penalty * ~recurrent

        def cost(vector: np.ndarray) -> float:
            residuals = np.asarray(_residuals(vector, wide, task, batch))
            return float(0.5 * (residuals @ residuals + pull @ vector**2))

        residuals = np.asarray(_residuals(vector, wide, task, batch))
        loss, scale = float(0.5 * residuals @ residuals), np.nanmean(np.square(batch.targets))
        if loss < _ROUNDING * scale:
            return Step(model, damping, loss)
        small = len(vector) <= MAX_PARAMETERS and len(vector) * len(residuals) <= MAX_JACOBIAN
        equations = (_exact if small else _iterative)(residuals, vector, wide, task, batch)
        gradient = equations.gradient + pull * vector
        # A recurrence parameter's effect vanishes as λ nears 0 or 1, and its Newton step grows
        # without bound. Charging a share of the loss for its moves keeps those near 1.
        before = cost(vector)
        charged = pull + 0.01 * before * recurrent
        diagonal = equations.diagonal + charged
        units = np.where(recurrent, diagonal, np.median(diagonal))
        for _ in range(_ATTEMPTS if np.isfinite(diagonal).all() else 0):
            change = equations.solve(charged + damping * units, gradient)
            if cost(vector - change) < before:
                vector, damping = vector - change, max(damping / 5, 1e-14)
                break
            damping = min(damping * 4, 1e4)
        moved = _cast(eqx.combine(unravel(jnp.asarray(vector)), fixed), np.float32)
    return Step(moved, damping, loss)


def _cast(tree: Any, dtype: type) -> Any:
    def cast(leaf: Any) -> Any:
        return jnp.asarray(np.asarray(leaf, dtype)) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(cast, tree)
