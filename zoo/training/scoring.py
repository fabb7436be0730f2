"""A model's loss on a batch, and held-out scores with standard errors."""

from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from zoo.errors import ShapeError
from zoo.model import SequenceModel
from zoo.task import Example, Task, baselines, scored_suffix, sequence_length

Scores: TypeAlias = dict[str, float]
"""Each metric's mean, and its standard error as `NAME_stderr`."""

Sums: TypeAlias = tuple[dict[str, Float[Array, "*batch"]], Float[Array, "*batch"]]
"""Each metric's weighted sum over a sequence, and the sum of the weights."""

EVALUATION_POSITIONS = 32_768


def draw(task: Task, key: PRNGKeyArray, count: int) -> Example:
    """A batch of examples."""
    return jax.vmap(task.sample)(jax.random.split(key, count))


def predict(
    model: SequenceModel, task: Task, inputs: Float[Array, "time in"]
) -> Float[Array, "scored out"]:
    """The outputs over the task's scored suffix.

    The prefix is scanned apart and its outputs dropped, so that XLA deletes all that makes them.
    """
    suffix = min(scored_suffix(task) or len(inputs), len(inputs))
    state = model.init_state()
    if suffix < len(inputs):
        state, _ = model.scan(state, inputs[:-suffix])
    outputs = model.scan(state, inputs[-suffix:])[1]
    if outputs.shape != (expected := (suffix, task.out_size)):
        raise ShapeError(f"scan must return outputs of shape {expected}, not {outputs.shape}.")
    return outputs


def position_metrics(
    task: Task, predictions: Float[Array, "scored out"], example: Example
) -> tuple[dict[str, Float[Array, " scored"]], Float[Array, " scored"]]:
    """Weighted metrics and weights at the trailing positions that `predictions` covers."""
    targets = example.targets[-len(predictions) :]
    weights = example.weights[-len(predictions) :].astype(predictions.dtype)

    def scored(x: Array) -> Array:
        # A zero weight alone would let a NaN at an unscored position through.
        return jnp.where((weights != 0).reshape(-1, *[1] * (x.ndim - 1)), x, 0)

    metrics = task.objective(scored(predictions), scored(targets))
    return {name: weights * values for name, values in metrics.items()}, weights


def _sums(task: Task, predict: Callable[[Array], Array], batch: Example) -> Sums:
    def one(example: Example) -> Sums:
        return jax.tree.map(jnp.sum, position_metrics(task, predict(example.inputs), example))

    return jax.vmap(one)(batch)


def batch_loss(model: SequenceModel, task: Task, batch: Example) -> Float[Array, ""]:
    """The weighted mean loss over the scored positions of a batch."""
    sums, weights = _sums(task, lambda inputs: predict(model, task, inputs), batch)
    return sums["loss"].sum() / jnp.maximum(weights.sum(), 1e-12)


@eqx.filter_jit
def _held_out(task: Task, key: PRNGKeyArray, index: Int[ArrayLike, ""], count: int) -> Example:
    return draw(task, jax.random.fold_in(key, index), count)


@eqx.filter_jit
def _model_sums(model: SequenceModel, task: Task, batch: Example) -> Sums:
    return _sums(task, lambda inputs: predict(model, task, inputs), batch)


@eqx.filter_jit
def _baseline_sums(task: Task, batch: Example) -> list[Sums]:
    return [_sums(task, baseline, batch) for baseline in baselines(task).values()]


def score(
    model: SequenceModel, task: Task, key: PRNGKeyArray, *, with_baselines: bool = True
) -> tuple[Scores, dict[str, Scores]]:
    """The scores of the model and of each baseline, all on the same sequences.

    Those depend on the task and key alone, and hold at least `EVALUATION_POSITIONS` scored
    positions.
    """
    length = sequence_length(task)
    count = max(2, min(256, 4096 // length, 2**22 // (length * task.in_size)))
    parts, positions = [], 0
    while positions < EVALUATION_POSITIONS and len(parts) * count < 64 * EVALUATION_POSITIONS:
        batch = _held_out(task, key, np.asarray(len(parts)), count)
        others = _baseline_sums(task, batch) if with_baselines else []
        parts.append(jax.device_get([_model_sums(model, task, batch), *others]))
        positions += np.count_nonzero(batch.weights)
    sums = jax.tree.map(lambda *xs: np.concatenate(xs, dtype=np.float64), *parts)
    own, *others = (_summarise(*entry) for entry in sums)
    return own, dict(zip(baselines(task), others, strict=False))


def loss_by_position(model: SequenceModel, task: Task, key: PRNGKeyArray) -> dict[str, Any] | None:
    """The mean loss at each scored position, for a task that has a `position_label`."""
    if not (label := getattr(task, "position_label", None)):
        return None
    parts = [
        _position_sums(model, task, _held_out(task, key, np.asarray(i), 64)) for i in range(32)
    ]
    curves = {}
    for name, sums in zip(("model", *baselines(task)), zip(*parts, strict=True), strict=True):
        losses, weights = np.sum(sums, axis=0)
        curves[name] = (losses[weights > 0] / weights[weights > 0]).tolist()
    return {"label": label, "model": curves.pop("model"), "baselines": curves}


@eqx.filter_jit
def _position_sums(model: SequenceModel, task: Task, batch: Example) -> list[Float[Array, "2 _"]]:
    def sums(predictor: Callable[[Array], Array]) -> Array:
        metrics, weights = jax.vmap(lambda e: position_metrics(task, predictor(e.inputs), e))(batch)
        return jnp.stack([metrics["loss"].sum(0), weights.sum(0)])

    return [sums(predictor) for predictor in (model, *baselines(task).values())]


def _summarise(sums: dict[str, np.ndarray], weights: np.ndarray) -> Scores:
    """Sequences, not positions, are the independent draws behind the standard error."""
    scores, count = {}, len(weights)
    with np.errstate(all="ignore"):
        for name in sorted(sums, key=lambda name: name != "loss"):
            scores[name] = mean = float(sums[name].sum() / weights.sum())
            variance = np.square(sums[name] - mean * weights).sum() * count / (count - 1)
            scores[f"{name}_stderr"] = float(np.sqrt(variance) / weights.sum())
    return scores
