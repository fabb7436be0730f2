"""The paper's reverse engineering of a gated RNN, as four analyses."""

from functools import partial
from typing import NamedTuple

import numpy as np

from zoo.analysis import gated_figures, probes
from zoo.analysis.applicability import NotApplicable
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.minimal import minimise, pruned, unit_kinds
from zoo.analysis.polynomials import polynomial_coefficients, polynomial_distance, spell
from zoo.analysis.recovery import matrix_errors, rnn_to_attention
from zoo.analysis.weights import attention_weights, gated_weights
from zoo.models.reduction import GatedWeights, relative_error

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
    return _Pruned(original, pruned(original, seen, tolerance), tolerance)


def pruning(subject: Subject) -> Finding:
    """Drop dead units, then redundant ones, and sort the rest by λ."""
    original, live, tolerance = subject.once(_pruned)
    seen, unseen = np.array_split(subject.inputs, 2)
    wanted = original.outputs(unseen)
    values = {
        "tolerance": tolerance,
        "pruning_error": relative_error(live.outputs(unseen), wanted),
        "decays": live.decay.tolist(),
        **_counts(live, "pruned_"),
    }
    figures = {
        "weights": partial(gated_figures.matrices, live, "Pruned and sorted"),
        "decays": partial(gated_figures.decays, original, live),
    }
    try:
        minimal = minimise(live, seen, tolerance)
    except NotApplicable as reason:
        return Finding(values, figures=figures, lacks=str(reason))
    values |= {"reduction_error": relative_error(minimal.outputs(unseen), wanted)}
    figures["minimal"] = partial(gated_figures.matrices, minimal, "Minimal network")
    return Finding(values | _counts(minimal, ""), figures=figures)


def _counts(weights: GatedWeights, prefix: str) -> dict[str, int]:
    memory, forget = unit_kinds(weights)
    return {
        f"{prefix}hidden_units": len(weights.nu),
        f"{prefix}memory_units": int(memory.sum()),
        f"{prefix}forget_units": int(forget.sum()),
        f"{prefix}output_units": len(weights.out_gate),
    }


def scores(subject: Subject) -> Finding:
    """How well memory units hold the key-values, and forget units the query."""
    live = subject.once(_pruned).weights
    targets = probes.attention_targets(subject.attention(), subject.inputs)
    states, (memory, forget) = live.states(subject.inputs), unit_kinds(live)
    fit = probes.fit_probe(states[..., memory], targets["kv"])
    values, fits, lacks = {"score_kv": fit.score}, {"memory units to key-values": fit}, None
    if live.side:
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
        errors |= matrix_errors(found, attention_weights(layer))
    matrices = {"value": found.value.tolist(), "key_query": found.key_query.tolist()}
    return Finding({"recovered": {**matrices, "error": found.error, **errors}})
