"""Any model beside the task's attention layer and baselines, and whether it is that layer."""

from functools import partial

import jax
import numpy as np

from zoo.analysis import gated, gated_figures
from zoo.analysis.applicability import NotApplicable, require_length
from zoo.analysis.batching import affordable
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.gated import STRETCH
from zoo.analysis.probes import baseline_agreement, linear_probes
from zoo.analysis.weights import attention_weights
from zoo.models.reduction import relative_error
from zoo.task import SquaredError

THRESHOLD = 1e-2
"""The most that the polynomial distance and the long-sequence error may be for a yes."""


def probes(subject: Subject) -> Finding:
    """Linear maps from the whole state to the attention layer's key-values and queries."""
    fits = linear_probes(subject.model, subject.attention(), subject.batch.inputs)
    named = {"state to key-values": fits["kv"], "state to queries": fits["q"]}
    values = {"probe_kv": fits["kv"].score, "probe_q": fits["q"].score}
    return Finding(values, figures={"probes": partial(gated_figures.fits, named)})


def baselines(subject: Subject) -> Finding:
    """How closely the model follows each baseline."""
    few = jax.tree.map(lambda x: x[: affordable(subject.model, 256)], subject.batch)
    return Finding({"baseline_agreement": baseline_agreement(subject.model, subject.task, few)})


def comparison(subject: Subject) -> Finding:
    """The outputs against the attention layer's, at the training length and far beyond."""
    wanted, scored = attention_weights(subject.attention()).outputs(subject.inputs), subject.scored
    error, long, lacks = relative_error(subject.outputs[scored], wanted[scored]), None, None
    try:
        long = _long_error(subject)
    except NotApplicable as reason:
        lacks = str(reason)
    terms = subject.if_applicable(gated.polynomial)
    distance = terms.values["polynomial_distance"] if terms else None
    if subject.miss(wanted) > 1e-4:
        is_attention, words = None, _how_near(subject, distance, error)
    else:
        is_attention, words = _judge(distance, error, long)
    values = {"output_error": error, "long_output_error": long, "is_attention": is_attention}
    return Finding(values, words, decisive=True, lacks=lacks)


def _long_error(subject: Subject) -> float:
    count, layer = min(16, len(subject.inputs) // STRETCH), attention_weights(subject.attention())
    long = subject.inputs[: count * STRETCH].reshape(count, -1, subject.task.in_size)
    require_length("the model", subject.model, subject.batch.inputs[0], long.shape[1])
    scored = subject.scored[: count * STRETCH].reshape(count, -1)
    error = relative_error(subject.run(long)[scored], layer.outputs(long)[scored])
    return error if np.isfinite(error) else np.inf


def _evidence(distance: float | None) -> list[str]:
    return [] if distance is None else [f"polynomial distance {distance:.2g}"]


def _how_near(subject: Subject, distance: float | None, error: float) -> str:
    evidence = _evidence(distance)
    if isinstance(subject.task.objective, SquaredError):
        evidence.append(f"its outputs are {error:.1%} from that layer's")
    elif fits := subject.if_applicable(probes):
        evidence = [f"its state leaves {fits.values['probe_kv']:.1%} of the key-values unexplained"]
    return (
        "The targets are not exactly an attention layer's outputs, so this is a distance "
        f"and not a yes or no: {'; '.join(evidence) or 'see the figures'}."
    )


def _judge(distance: float | None, error: float, long: float | None) -> tuple[bool | None, str]:
    where = "of the training length" if long is None else "ten times as long"
    error = error if long is None else long
    if not (error <= THRESHOLD and (distance or 0.0) <= THRESHOLD):
        answer, opening = False, "No, this is not the task's attention layer"
    elif distance is None or long is None:
        answer = None
        opening = "It behaves like the task's attention layer, but one test does not apply"
    else:
        answer, opening = True, "Yes, this is the task's attention layer"
    evidence = [*_evidence(distance), f"output error {error:.2g} on sequences {where}"]
    return answer, f"{opening}: {'; '.join(evidence)} (the limit is {THRESHOLD})."
