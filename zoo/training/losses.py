"""A predictor's metrics on a batch, computed at the scored positions alone."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real

from zoo.errors import ShapeError
from zoo.hooks import Caching, parts
from zoo.model import SequenceModel, as_inputs, has_dropout, outputs_at, with_dropout
from zoo.task import Example, Predictor, Task, with_one_hot

Sums: TypeAlias = tuple[dict[str, Float[Array, "*batch"]], Float[Array, "*batch"]]
"""Each metric's weighted sum over a sequence, and the sum of the weights."""


def predict(
    model: SequenceModel, task: Task, inputs: Real[Array, " time ..."]
) -> Float[Array, "scored out"]:
    """The outputs over the task's scored suffix.

    The prefix is scanned apart and its outputs dropped, so that XLA deletes all that makes them.
    That does not suit a cache, which only a whole sequence may outgrow, or one mask of dropout.
    """
    length, state = len(inputs), model.init_state()
    suffix = min(task.scored_suffix or length, length)
    if suffix < length and (parts(model, Caching) or has_dropout(model)):
        return outputs_at(model, inputs, jnp.arange(length - suffix, length), task.in_size)
    xs = jnp.asarray(as_inputs(model, inputs, task.in_size))
    if suffix < length:
        state, _ = model.scan(state, xs[:-suffix])
    return _checked(model.scan(state, xs[-suffix:])[1], suffix, task)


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
    # A negative weight would reward a wrong answer.
    factors = jnp.where(weights < 0, jnp.nan, weights)
    return {name: jnp.where(weights != 0, factors * x, 0) for name, x in metrics.items()}, weights


def model_sums(
    model: SequenceModel, task: Task, batch: Example, key: PRNGKeyArray | None = None
) -> Sums:
    """The sums of each sequence. With a key, the model runs as in training, with its dropout."""

    def one(example: Example, key: PRNGKeyArray | None) -> Sums:
        own = model if key is None else with_dropout(model, key)
        if (positions := _positions(task, example)) is None:
            return _sums(task, predict(own, task, example.inputs), example)
        outputs = outputs_at(own, example.inputs, positions, task.in_size)
        return _sums(task, _checked(outputs, len(positions), task), _at(example, positions))

    if key is None or not has_dropout(model):
        return jax.vmap(one)(batch, None)
    return jax.vmap(one)(batch, jax.random.split(key, len(batch.weights)))


def baseline_sums(baseline: Predictor, task: Task, batch: Example) -> Sums:
    """The same for a baseline, which reads a whole sequence of vectors."""

    def one(example: Example) -> Sums:
        outputs = baseline(with_one_hot(task, example).inputs)
        if (positions := _positions(task, example)) is None:
            return _sums(task, outputs, example)
        return _sums(task, jnp.asarray(outputs)[positions], _at(example, positions))

    return jax.vmap(one)(batch)


def batch_loss(
    model: SequenceModel, task: Task, batch: Example, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """The weighted mean loss over the scored positions of a batch."""
    sums, weights = model_sums(model, task, batch, key)
    return sums["loss"].sum() / jnp.maximum(weights.sum(), 1e-12)


def _positions(task: Task, example: Example) -> Int[Array, " scored"] | None:
    """`max_scored` positions, the scored ones first; `None` if `predict` gives no more."""
    count = task.max_scored
    if count is None or count >= (task.scored_suffix or len(example.weights)):
        return None
    return jax.lax.top_k((example.weights != 0).astype(jnp.float32), count)[1]


def _at(example: Example, positions: Int[Array, " scored"]) -> Example:
    """The example at these positions, with NaN weights if a scored one is not among them."""
    whole = jnp.count_nonzero(example.weights) <= len(positions)
    weights = jnp.where(whole, example.weights[positions], jnp.nan)
    return Example(example.inputs[positions], example.targets[positions], weights)


def _sums(task: Task, predictions: Float[Array, "scored out"], example: Example) -> Sums:
    return jax.tree.map(jnp.sum, position_metrics(task, predictions, example))


def _checked(outputs: Array, count: int, task: Task) -> Float[Array, "scored out"]:
    if outputs.shape != (expected := (count, task.out_size)):
        raise ShapeError(f"scan must return outputs of shape {expected}, not {outputs.shape}.")
    return outputs
