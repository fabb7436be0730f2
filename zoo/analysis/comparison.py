"""Compare a model's outputs with those of the task's baselines and of its attention layer."""

from contextlib import suppress

import jax
import numpy as np
from jaxtyping import Array

from zoo._typing import typed
from zoo.analysis.contract import (
    Finding,
    NotApplicable,
    Subject,
    capability_test,
    map_in_batches,
    require_length,
    scale_for_model,
)
from zoo.analysis.polynomials import polynomial_distance
from zoo.analysis.probes import linear_probes
from zoo.analysis.weights import AttentionWeights, attention_weights, task_attention
from zoo.model import SequenceModel
from zoo.models.reduction import relative_error
from zoo.task import Example, Predictor, SquaredError, Task

LENGTH_FACTOR = 10
"""The long test sequences have this many times the training length."""

THRESHOLD = 1e-2
"""A model is the attention layer if its polynomial distance and its error are at most this."""


@typed
def baseline_agreement(
    model: SequenceModel, task: Task, batch: Example
) -> dict[str, dict[str, float | None]]:
    """How closely a model agrees with each of a task's baselines, at the last scored position.

    Args:
        model: Any model with forward-mode derivatives.
        task: The task. Its attention layer, if it has one, counts as the baseline `reference`.
        batch: Examples of the task, with one-hot vectors in place of token ids.

    Returns:
        For each baseline, `prediction_error` and `sensitivity_cosine`. The first is the distance
            between the two outputs, relative to the model's. The second is the mean cosine between
            their Jacobians with respect to the input at that position, or `None` if one is always
            zero. Features that are always zero there, such as a query's answer slot, are left out.
    """
    positions = -1 - np.argmax(np.asarray(batch.weights)[:, ::-1] != 0, axis=1)
    queries = np.asarray(batch.inputs)[np.arange(len(positions)), positions]
    features = np.flatnonzero(queries.any(0))[:64]
    directions = jax.nn.one_hot(features, queries.shape[1], dtype=batch.inputs.dtype)

    def linearise(name: str, predictor: Predictor) -> tuple[np.ndarray, np.ndarray]:
        def one(xs: Array, at: Array) -> tuple[Array, Array]:
            output, tangent = jax.linearize(lambda x: predictor(xs.at[at].set(x))[at], xs[at])
            return output, jax.vmap(tangent)(directions).ravel()

        _require_forward_mode(name, predictor, batch.inputs[0])
        run = jax.jit(lambda xs, at: map_in_batches(one, xs, at, size=8))
        return jax.tree.map(lambda x: np.asarray(x, np.float64), run(batch.inputs, positions))

    predictors = dict(task.baselines())
    layer = task.reference()
    if layer is not None:
        predictors["reference"] = layer
    outputs, jacobians = linearise("the model", model)
    agreement = {}
    for name, predictor in predictors.items():
        their_outputs, their_jacobians = linearise(f"the baseline '{name}'", predictor)
        norms = np.linalg.norm(jacobians, axis=1) * np.linalg.norm(their_jacobians, axis=1)
        cosines = (jacobians * their_jacobians).sum(1)[norms > 0] / norms[norms > 0]
        agreement[name] = {
            "prediction_error": relative_error(their_outputs, outputs),
            "sensitivity_cosine": float(cosines.mean()) if len(cosines) else None,
        }
    return agreement


def _require_forward_mode(name: str, predictor: Predictor, xs: Array) -> None:
    # JAX refuses a `custom_vjp` only once the derivative is batched, and a kernel once lowered.
    batched = jax.vmap(lambda dxs: jax.jvp(lambda xs: predictor(xs), (xs,), (dxs,)))
    with capability_test(predictor, xs, f"{name} has no forward-mode derivative"):
        jax.jit(batched).lower(xs[None])


def baselines(subject: Subject) -> Finding:
    """Measure how closely the model's outputs and Jacobians agree with each baseline's."""
    count = scale_for_model(256, subject.model)
    batch = jax.tree.map(lambda x: x[:count], subject.batch)
    return Finding({"baseline_agreement": baseline_agreement(subject.model, subject.task, batch)})


def comparison(subject: Subject) -> Finding:
    """Decide whether the model is the task's attention layer, also on much longer sequences."""
    attention = task_attention(subject.task)
    layer = attention_weights(attention)
    expected = layer.outputs(subject.inputs)
    error = relative_error(subject.outputs[subject.scored], expected[subject.scored])
    long_error = distance = lacks = None
    try:
        long_error = _long_sequence_error(subject, layer)
    except NotApplicable as reason:
        lacks = str(reason)
    with suppress(NotApplicable):
        distance = polynomial_distance(subject.model, attention)
    if subject.target_error(expected) > 1e-4:
        answer, words = None, _describe_distance(subject, distance, error)
    else:
        answer, words = _decide(distance, error, long_error)
    values = {"output_error": error, "long_output_error": long_error, "is_attention": answer}
    return Finding(values, words, decisive=True, lacks=lacks)


def _long_sequence_error(subject: Subject, layer: AttentionWeights) -> float:
    """The model's error against the layer, on sequences of the batch that are joined end to end."""
    count = min(16, len(subject.inputs) // LENGTH_FACTOR)
    inputs = subject.inputs[: count * LENGTH_FACTOR].reshape(count, -1, subject.task.in_size)
    scored = subject.scored[: count * LENGTH_FACTOR].reshape(count, -1)
    require_length(subject.model, subject.batch.inputs[0], inputs.shape[1])
    error = relative_error(subject.run(inputs)[scored], layer.outputs(inputs)[scored])
    return error if np.isfinite(error) else np.inf


def _describe_distance(subject: Subject, distance: float | None, error: float) -> str:
    evidence = [] if distance is None else [f"polynomial distance {distance:.2g}"]
    if isinstance(subject.task.objective, SquaredError):
        evidence.append(f"its outputs are {error:.1%} from that layer's")
    else:
        with suppress(NotApplicable):
            fits = linear_probes(subject.model, task_attention(subject.task), subject.batch.inputs)
            evidence = [f"its state leaves {fits['kv'].score:.1%} of the key-values unexplained"]
    return (
        "The targets are not exactly an attention layer's outputs, so this is a distance "
        f"and not a yes or no: {'; '.join(evidence) or 'see the figures'}."
    )


def _decide(
    distance: float | None, error: float, long_error: float | None
) -> tuple[bool | None, str]:
    sequences = "of the training length"
    if long_error is not None:
        error, sequences = long_error, "ten times as long"
    evidence = f"output error {error:.2g} on sequences {sequences} (the limit is {THRESHOLD})"
    if distance is not None:
        evidence = f"polynomial distance {distance:.2g}; {evidence}"
    if not (error <= THRESHOLD and (distance or 0.0) <= THRESHOLD):
        return False, f"No, this is not the task's attention layer: {evidence}."
    if distance is None or long_error is None:
        return None, (
            f"It behaves like the task's attention layer, but one test does not apply: {evidence}."
        )
    return True, f"Yes, this is the task's attention layer: {evidence}."
