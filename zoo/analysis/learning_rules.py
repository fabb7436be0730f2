"""Which learning rule a model applies in context.

Every rule here predicts `ŷ = Σ_s w_s y_s`, and differs in the weight `w_s` that it gives example
`s`. A model's own weight is `∂ŷ/∂y_s`.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from zoo.analysis.applicability import NotApplicable, require_reverse_mode
from zoo.analysis.batching import in_batches
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.rule_family import Learner, Weights, fit
from zoo.model import SequenceModel
from zoo.report.style import new_figure
from zoo.task import Task
from zoo.training.compiling import run_once

FITS = 0.8
"""The R² from which a rule fits."""

CLEARLY = 2.0
"""A fit beats another clearly if the other leaves this many times as much unexplained."""

NEGLIGIBLE = 1e-3
"""Two fits are the same if each leaves no more than this of the other unexplained."""

LEARNS = 0.1
"""A model learns if it removes this share of the error that the best gradient step removes."""

MAX_RANK = 128


class _Rule(NamedTuple):
    """A part of the family: where its fit may start, and what may move from there."""

    title: str
    starts: list[Learner]
    free: Mapping[str, tuple[float, float]]
    special_cases: tuple[str, ...] = ()


_STEP, _SHARE = {"step": (0.0, np.inf)}, (0.0, 1.0)
_ANY_DECAY = (0.0, 1.25)
_RULES = {
    "gd": _Rule("one step of gradient descent", [Learner(1.0)], _STEP),
    "decayed-sum": _Rule(
        "a decayed sum with no error term",
        [Learner(1.0)],
        _STEP | {"decay": _ANY_DECAY, "normalised": _SHARE},
        ("gd",),
    ),
    "online-delta": _Rule(
        "the online delta rule",
        [Learner(1.0, error=1.0), Learner(1.0, error=1.0, normalised=1.0)],
        _STEP | {"decay": _SHARE, "normalised": _SHARE},
        ("gd", "decayed-sum"),
    ),
    "gd-steps": _Rule(
        "several steps of gradient descent",
        [Learner(1.0, preconditioning=1.0, steps=k) for k in (2, 3, 4, 5, 6, 8, 12, 32)],
        _STEP,
        ("gd", "least-squares"),
    ),
    "ridge": _Rule(
        "ridge regression",
        [Learner(1.0, preconditioning=1.0)],
        _STEP | {"decay": _SHARE},
        ("gd", "decayed-sum", "least-squares"),
    ),
    "least-squares": _Rule("least squares", [Learner(1e9, preconditioning=1.0)], {}),
}
_FAMILY = {
    "step": (-np.inf, np.inf),
    "decay": _ANY_DECAY,
    "error": (0.0, np.inf),
    "preconditioning": (0.0, np.inf),
    "normalised": _SHARE,
}


class _Observed(NamedTuple):
    """Sequences, and what the model does with them."""

    xs: Float[np.ndarray, "batch pairs size"]
    ys: Float[np.ndarray, "batch pairs out"]
    query: Float[np.ndarray, "batch size"]
    answers: Float[np.ndarray, "batch out"]
    weights: Weights
    targets: Float[np.ndarray, "batch out"]

    def answers_of(self, learner: Learner) -> Float[np.ndarray, "batch out"]:
        return np.einsum("bs,bso->bo", learner.weights(self.xs, self.query), self.ys)

    def r2(self, learner: Learner) -> float:
        return _r2(learner.weights(self.xs, self.query), self.weights)


def _r2(predicted: np.ndarray, wanted: np.ndarray) -> float:
    """Zero where there is nothing to explain."""
    if not (variance := wanted.var()):
        return 0.0
    return float(np.nan_to_num(1 - np.square(predicted - wanted).mean() / variance, nan=-np.inf))


@run_once
def _differentiate(model: SequenceModel, task: Task, inputs: Array) -> tuple[Array, ...]:
    def one(xs: Float[Array, "time in"]) -> tuple[Array, ...]:
        shown: Any = task.demonstration
        by_target = jax.vmap(shown)(jax.jacrev(lambda xs: model(xs)[-1])(xs))[1]
        return *shown(xs), model(xs)[-1], jnp.einsum("oso->s", by_target) / task.out_size

    return in_batches(one, inputs)


def _observe(subject: Subject) -> _Observed:
    inputs, targets = subject.batch.inputs[:512], subject.batch.targets[:512, -1]
    if (shown := subject.task.demonstration(inputs[0])) is None or not len(shown[0]):
        raise NotApplicable("the task shows no examples of a function.")
    pairs, size = shown[0].shape
    if min(pairs, size) > MAX_RANK:
        raise NotApplicable(
            f"this takes at most {MAX_RANK} examples or at most {MAX_RANK} dimensions, and the "
            f"task has {pairs} and {size}."
        )
    require_reverse_mode("the model", subject.model, inputs[0])
    arrays = (*_differentiate(subject.model, subject.task, inputs), targets)
    seen = _Observed(*(np.asarray(x, np.float64) for x in arrays))
    if not all(np.isfinite(x).all() for x in seen):
        raise NotApplicable("the model's outputs or gradients are not finite.")
    if size <= pairs:
        return seen
    # No learner leaves the span of the examples, and a basis of that is smaller.
    basis = np.linalg.qr(seen.xs.transpose(0, 2, 1)).Q
    return seen._replace(xs=seen.xs @ basis, query=np.einsum("bi,bij->bj", seen.query, basis))


def algorithm(subject: Subject) -> Finding:
    """On regression, the learning rule that weighs the examples as the model does."""
    seen = _observe(subject)
    known = _Observed(*(x[: len(x) // 2] for x in seen))
    unseen = _Observed(*(x[len(x) // 2 :] for x in seen))
    learners = {name: _fit_rule(rule, known) for name, rule in _RULES.items()}
    r2 = {name: unseen.r2(learner) for name, learner in learners.items()}
    candidates = _unbeaten(learners, r2, unseen)
    family = _fit_family(learners[candidates[0]], known)
    values = {
        "r2": r2,
        "constants": {name: _constants(_RULES[name], x) for name, x in learners.items()},
        # The weights are slopes. A model can have a rule's slopes and answer something else.
        "output_r2": _r2(unseen.answers_of(learners[candidates[0]]), unseen.answers),
        "family": asdict(family) | {"r2": unseen.r2(family)},
        "relative_loss": _relative_loss(seen.answers, seen.targets),
    }
    if objection := _objection(seen, candidates[0], values):
        name, candidates, words = None, [], objection
    elif len(candidates) > 1:
        name, words = None, _tie(candidates, r2)
    else:
        name, words = _winner(candidates[0], values)
    values = {"name": name, "candidates": candidates, **values}
    figures = {"algorithm": partial(_draw, learners, unseen)}
    return Finding({"algorithm": values}, words, figures, decisive=True)


def _projection(found: np.ndarray, wanted: np.ndarray) -> float:
    """The factor that brings `found` nearest to `wanted`."""
    return float(np.vdot(found, wanted) / (np.vdot(found, found) + 1e-300))


def _fit_rule(rule: _Rule, known: _Observed) -> Learner:
    """Each start is tried at several steps, about the one that its weights' size suggests."""
    fits = []
    for start in rule.starts:
        if rule.free:
            plain = Learner(1.0, normalised=start.normalised).weights(known.xs, known.query)
            step = abs(_projection(plain, known.weights)) / (start.steps or 1)
            starts = [replace(start, step=step * factor) for factor in (1, 1.5, 2.5, 5, 20)]
        else:
            starts = [replace(start, step=start.step / (np.square(known.xs).mean() + 1e-30))]
        fits.append(fit(starts, rule.free, known.xs, known.query, known.weights))
    return max(fits, key=known.r2)


def _fit_family(best: Learner, known: _Observed) -> Learner:
    """From the best rule, or from a plain step of either sign."""
    plain = Learner(_projection(Learner(1.0).weights(known.xs, known.query), known.weights))
    fits = [fit([x], _FAMILY, known.xs, known.query, known.weights) for x in (best, plain)]
    return max(fits, key=known.r2)


def _constants(rule: _Rule, learner: Learner) -> dict[str, float]:
    names = [*rule.free, "steps"] if learner.steps else rule.free
    return {name: getattr(learner, name) for name in names}


def _beats(r2: float, rival: float) -> bool:
    return 1 - rival > CLEARLY * (1 - r2) + 1e-6  # The last term is the weights' rounding.


def _unbeaten(learners: dict[str, Learner], r2: dict[str, float], unseen: _Observed) -> list[str]:
    """The rules that no other beats clearly, the best first.

    A rule whose fit has become one of its special cases, as a decay of 1 does, is no rival to that.
    """
    weights = {name: learner.weights(unseen.xs, unseen.query) for name, learner in learners.items()}
    distinct = [
        name
        for name, rule in _RULES.items()
        if all(1 - _r2(weights[name], weights[case]) > NEGLIGIBLE for case in rule.special_cases)
    ]
    distinct.sort(key=lambda name: -r2[name])
    return [name for name in distinct if not _beats(r2[distinct[0]], r2[name])]


def _relative_loss(answers: np.ndarray, targets: np.ndarray) -> float:
    return float(np.square(answers - targets).sum() / (np.square(targets).sum() + 1e-300))


def _objection(seen: _Observed, best: str, values: dict[str, Any]) -> str | None:
    """Why not even the best rule describes the model, if it does not."""
    one_step = seen.answers_of(Learner(1.0))
    attainable = 1 - _relative_loss(_projection(one_step, seen.targets) * one_step, seen.targets)
    if 1 - values["relative_loss"] <= LEARNS * attainable:
        return (
            "No learning rule fits: it gains little or nothing from its examples. Its loss is "
            f"{values['relative_loss']:.2f} times that of always answering zero."
        )
    r2, family = values["r2"][best], values["family"]
    if family["r2"] >= FITS and family["r2"] - r2 > NEGLIGIBLE and _beats(family["r2"], r2):
        return (
            f"No learning rule fits as well as a mixture with a decay of {family['decay']:.2f}, an "
            f"error term of {family['error']:.2f} and preconditioning of "
            f"{family['preconditioning']:.2f}: R² is {family['r2']:.3f} on the weights that it "
            f"gives its examples, and {r2:.3f} for the best rule."
        )
    if min(r2, values["output_r2"]) < FITS:
        return f"No learning rule fits: for the best, {_evidence(best, values)}."
    return None


def _evidence(name: str, values: dict[str, Any]) -> str:
    return (
        f"R² is {values['r2'][name]:.3f} on the weights that it gives its examples, and "
        f"{values['output_r2']:.3f} on its answers"
    )


def _tie(candidates: list[str], r2: dict[str, float]) -> str:
    *others, last = (f"{_RULES[name].title} ({r2[name]:.3f})" for name in candidates)
    return (
        "No learning rule stands out. By R² on the weights that it gives its examples, these "
        f"cannot be told apart: {', '.join(others)} and {last}."
    )


def _winner(name: str, values: dict[str, Any]) -> tuple[str | None, str]:
    """The rule's name, unless it is the sum that is only there as a rival, and the verdict."""
    decay, evidence = values["constants"][name].get("decay", 1.0), _evidence(name, values)
    if name == "decayed-sum":
        return None, (
            f"No learning rule is named: it sums its examples with a decay of {decay:.2f} and no "
            f"error term. For that sum, {evidence}."
        )
    with_decay = f", with a decay of {decay:.2f}" if decay < 0.995 else ""
    return name, f"Its learning rule is {_RULES[name].title}{with_decay}: {evidence}."


def _draw(learners: dict[str, Learner], unseen: _Observed) -> Figure:
    title = "The weight of each example, on sequences that the rules were not fitted to"
    figure, panels = new_figure(title, 2, len(learners) // 2, (2.9, 3.0))
    shown = slice(None, None, max(1, unseen.weights.size // 1500))
    reach = 1.2 * np.quantile(abs(unseen.weights), 0.999) + 1e-30
    for panel, (name, learner) in zip(panels, learners.items(), strict=True):
        own = learner.weights(unseen.xs, unseen.query)
        panel.axline((0, 0), slope=1, color="0.6", linewidth=1)
        panel.plot(own.flat[shown], unseen.weights.flat[shown], ".", markersize=2, alpha=0.4)
        panel.set_title(f"{name}\nR² = {unseen.r2(learner):.3f}", fontsize=10)
        panel.set(xlim=(-reach, reach), ylim=(-reach, reach))
    figure.supxlabel("by the rule", fontsize=10)
    figure.supylabel("by the model, ∂ŷ/∂y", fontsize=10)
    return figure
