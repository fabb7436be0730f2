"""The paper's reverse engineering of a gated RNN, as four analyses."""

from functools import partial
from typing import NamedTuple

import numpy as np

from zoo.analysis import gated_figures, probes
from zoo.analysis.minimal import minimise, sort_units, unit_kinds
from zoo.analysis.part import Finding, Subject
from zoo.analysis.polynomials import polynomial_coefficients, polynomial_distance, spell
from zoo.analysis.recovery import error_up_to_scale, rnn_to_attention
from zoo.analysis.weights import attention_weights, gated_weights
from zoo.models.reduction import GatedWeights, relative_error, without_dead_units

STRETCH = 10
"""How many times the training length a long sequence has."""


class _Pruned(NamedTuple):
    original: GatedWeights
    weights: GatedWeights
    tolerance: float


def _pruned(subject: Subject) -> _Pruned:
    original = gated_weights(subject.model)
    # A change well inside the network's own error says nothing about what it computes.
    tolerance = float(np.clip(3 * subject.miss(subject.outputs), 1e-5, 1e-3))
    seen = np.array_split(subject.inputs, 2)[0]
    return _Pruned(original, sort_units(without_dead_units(original, seen, tolerance)), tolerance)


def pruning(subject: Subject) -> Finding:
    """Drop dead units, then redundant ones, and sort the rest by λ."""
    original, pruned, tolerance = subject.once(_pruned)
    seen, unseen = np.array_split(subject.inputs, 2)
    minimal = minimise(pruned, seen, tolerance)
    values = {
        "tolerance": tolerance,
        "pruning_error": relative_error(pruned.outputs(unseen), original.outputs(unseen)),
        "reduction_error": relative_error(minimal.outputs(unseen), original.outputs(unseen)),
        "decays": pruned.decay.tolist(),
    }
    for prefix, weights in (("", minimal), ("pruned_", pruned)):
        memory, forget = (int(kind.sum()) for kind in unit_kinds(weights))
        counts = {"hidden": len(weights.nu), "memory": memory, "forget": forget}
        counts["output"] = len(weights.out_gate)
        values |= {f"{prefix}{kind}_units": count for kind, count in counts.items()}
    figures = {
        "weights": partial(gated_figures.matrices, pruned, "Pruned and sorted"),
        "minimal": partial(gated_figures.matrices, minimal, "Minimal network"),
        "decays": partial(gated_figures.decays, original, pruned),
    }
    return Finding(values, figures=figures)


def scores(subject: Subject) -> Finding:
    """How well memory units hold the key-values, and forget units the query."""
    pruned = subject.once(_pruned).weights
    targets = probes.attention_targets(subject.attention(), subject.inputs)
    states, (memory, forget) = pruned.states(subject.inputs), unit_kinds(pruned)
    fit = probes.fit_probe(states[..., memory], targets["kv"])
    values, fits, lacks = {"score_kv": fit.score}, {"memory units to key-values": fit}, None
    if pruned.side:
        lacks = "a side gate takes the query from the input, so there is no Score Q."
    else:
        fit = fits["forget units to queries"] = probes.fit_probe(states[..., forget], targets["q"])
        values["score_q"] = fit.score
    return Finding(values, figures={"scores": partial(gated_figures.fits, fits)}, lacks=lacks)


def polynomial(subject: Subject) -> Finding:
    """The first step as a polynomial, beside that of the task's attention layer."""
    own, layer, task = polynomial_coefficients(subject.model), subject.attention(), subject.task
    distance, theirs = polynomial_distance(subject.model, layer), polynomial_coefficients(layer)
    count = max(1, min(8, sum(abs(value[0]) > 0 for value in theirs.values())))
    ranked = sorted(own, key=lambda monomial: -abs(own[monomial][0]))
    names = task.input_names or [f"x{i + 1}" for i in range(task.in_size)]
    terms = [
        {"term": spell(m, names), "coefficient": own[m][0], "reference": theirs[m][0]}
        for m in sorted(ranked[:count])
    ]
    rest = float(np.linalg.norm([own[m][0] for m in ranked[count:]]))
    return Finding({"polynomial_distance": distance, "leading_terms": terms, "rest_norm": rest})


def recovery(subject: Subject) -> Finding:
    """The attention layer that the weights spell out."""
    gated_weights(subject.model)
    found = rnn_to_attention(subject.model, length=STRETCH * subject.length)  # pyright: ignore[reportArgumentType]
    errors: dict[str, float | None] = dict.fromkeys(("value_error", "key_query_error"))
    if (layer := subject.if_applicable(Subject.attention)) and len(layer.value) == 1:
        weights = attention_weights(layer)
        errors["value_error"] = error_up_to_scale(found.value, weights.value[0])
        errors["key_query_error"] = error_up_to_scale(found.key_query, weights.key_query[0])
    matrices = {"value": found.value.tolist(), "key_query": found.key_query.tolist()}
    return Finding({"recovered": {**matrices, "error": found.error, **errors}})
