"""Levenberg-Marquardt steps in float64, which finish a small least-squares fit."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from zoo.model import SequenceModel, parameter_count, recurrent_mask, trainable
from zoo.task import Example, SquaredError, Task, scored_suffix, sequence_length
from zoo.training.batches import draw
from zoo.training.losses import predict

MAX_PARAMETERS, MAX_JACOBIAN = 4000, 2**26
"""A step is cubic in the parameters and holds the whole Jacobian; a larger fit is left as it is."""

INITIAL_DAMPING = 1e-6

_ROUNDING = 2e-13
"""A loss of this share of the targets' mean square is float32's rounding, and needs no step."""


def applies(model: SequenceModel, task: Task, size: int) -> bool:
    """Whether this is a least-squares problem that is small enough."""
    parameters = parameter_count(model)
    residuals = size * (scored_suffix(task) or sequence_length(task)) * task.out_size
    small = parameters <= MAX_PARAMETERS and parameters * residuals <= MAX_JACOBIAN
    return small and isinstance(task.objective, SquaredError)


class Outcome(NamedTuple):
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


def levenberg_marquardt_step(
    model: SequenceModel, task: Task, key: PRNGKeyArray, size: int, damping: float, penalty: float
) -> Outcome:
    """One damped Gauss-Newton step on `size` fresh sequences, kept only if it lowers their loss."""
    import scipy.linalg  # Slow to import, and few recipes come here.

    batch = eqx.filter_jit(draw)(task, key, size)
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
        if not applies(model, task, size) or loss < _ROUNDING * scale:
            return Outcome(model, damping, loss)
        jacobian = np.asarray(_jacobian(vector, wide, task, batch))
        curvature = jacobian @ jacobian.T + np.diag(pull)
        gradient = jacobian @ residuals + pull * vector
        # A recurrence parameter's effect vanishes as λ nears 0 or 1, and its Newton step grows
        # without bound. Charging a share of the loss for its moves keeps those near 1.
        before = cost(vector)
        curvature += np.diag(0.01 * before * recurrent)
        diagonal = np.diag(curvature)
        units = np.where(recurrent, diagonal, np.median(diagonal))
        for _ in range(12 * np.isfinite(curvature).all()):
            try:
                factor = scipy.linalg.cho_factor(curvature + damping * np.diag(units))
                change = scipy.linalg.cho_solve(factor, gradient)
            except np.linalg.LinAlgError:
                change = np.zeros_like(vector)
            if cost(vector - change) < before:
                vector, damping = vector - change, max(damping / 5, 1e-14)
                break
            damping = min(damping * 4, 1e4)
        moved = _cast(eqx.combine(unravel(jnp.asarray(vector)), fixed), np.float32)
    return Outcome(moved, damping, loss)


def _cast(tree: Any, dtype: type) -> Any:
    def cast(leaf: Any) -> Any:
        return jnp.asarray(np.asarray(leaf, dtype)) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(cast, tree)
