"""Which learning rule a model applies in context.

A linear learner predicts `ŷ = Σ_s w_s y_s` for a query `x`, and a model's own weight `w_s` is
`∂ŷ/∂y_s`. Every rule here belongs to one family, which gives example `s` of `n` the weight

    w_s = η c_s γ^(n-s) x_sᵀ Π_{t>s} (I - ε |η| c_t x_t x_tᵀ) P x,    c_s = ‖x_s‖^(-2ν).

With `G = Σ_s c_s γ^(n-s) x_s x_sᵀ`, the preconditioner `P` is `(I + p |η| G)⁻¹`, or for `k` steps
of gradient descent `Σ_{j<k} (I - p |η| G)^j`.
"""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float
from matplotlib.figure import Figure

from zoo.analysis.contract import (
    Finding,
    NotApplicable,
    Subject,
    map_in_batches,
    require_reverse_mode,
)
from zoo.model import SequenceModel
from zoo.report.style import new_figure
from zoo.task import Task
from zoo.training.compiling import run_once

MAX_RANK = 128

MIN_R2 = 0.8
"""A rule with a lower R² does not fit."""

CLEAR_RATIO = 2.0
"""A fit beats another clearly if the other's `1 - R²` is this many times its own."""

NEGLIGIBLE = 1e-3
"""Two fits count as the same if they differ by no more than this in R²."""

MIN_GAIN = 0.1
"""A model learns if it removes this share of the loss that the best gradient step removes."""

Bounds: TypeAlias = dict[str, tuple[float, float]]


class _Data(NamedTuple):
    """Regression problems, with the model's prediction for each and its weight on each example."""

    xs: Float[np.ndarray, "batch pairs size"]
    ys: Float[np.ndarray, "batch pairs out"]
    query: Float[np.ndarray, "batch size"]
    predictions: Float[np.ndarray, "batch out"]
    weights: Float[np.ndarray, "batch pairs"]
    targets: Float[np.ndarray, "batch out"]


@dataclass(frozen=True)
class _Learner:
    """A member of the family. The defaults give one step of gradient descent.

    Attributes:
        step: The step size η.
        decay: γ, the factor by which it forgets at each example.
        error: ε, the strength of the error term, which is 1 in the delta rule.
        preconditioning: p, which is 1 in ridge regression and in several steps of descent.
        normalised: ν, which is 1 if each example's step is divided by `‖x‖²`.
        steps: k, or `None` for the inverse.
    """

    step: float = 1.0
    decay: float = 1.0
    error: float = 0.0
    preconditioning: float = 0.0
    normalised: float = 0.0
    steps: int | None = None

    def weights(self, data: _Data) -> Float[np.ndarray, "batch pairs"]:
        xs, query = data.xs, data.query
        scales = (np.einsum("bsi,bsi->bs", xs, xs) + 1e-30) ** -self.normalised
        decayed = scales * self.decay ** np.arange(xs.shape[1])[::-1]
        if self.preconditioning:
            gram = (xs * decayed[..., None]).mT @ xs
            query = self._precondition(self.preconditioning * abs(self.step) * gram, query)
        if not self.error:
            return self.step * decayed * np.einsum("bsi,bi->bs", xs, query)
        overlaps, erased = np.empty_like(scales), self.error * abs(self.step) * scales
        for s in reversed(range(xs.shape[1])):
            overlaps[:, s] = np.einsum("bi,bi->b", xs[:, s], query)
            query = query - (erased[:, s] * overlaps[:, s])[:, None] * xs[:, s]
        return self.step * decayed * overlaps

    def predictions(self, data: _Data) -> Float[np.ndarray, "batch out"]:
        return np.einsum("bs,bso->bo", self.weights(data), data.ys)

    def r2(self, data: _Data) -> float:
        return _r2(self.weights(data), data.weights)

    def _precondition(
        self, gram: Float[np.ndarray, "batch size size"], query: Float[np.ndarray, "batch size"]
    ) -> Float[np.ndarray, "batch size"]:
        if self.steps is None:
            # The second term keeps the identity from being lost to rounding beside a huge `G`.
            ridge = 1 + 1e-13 * np.linalg.trace(gram)[:, None, None]
            return np.linalg.solve(gram + ridge * np.eye(gram.shape[1]), query[..., None])[..., 0]
        total = query
        for _ in range(self.steps - 1):
            total = query + total - np.einsum("bij,bj->bi", gram, total)
        return total


class _Rule(NamedTuple):
    """A named part of the family: the initial values of its fit, and its free parameters."""

    title: str
    initial: list[_Learner]
    free: Bounds
    special_cases: tuple[str, ...] = ()


_POSITIVE, _FRACTION, _ANY_DECAY = (0.0, np.inf), (0.0, 1.0), (0.0, 1.25)
_RULES = {
    "gd": _Rule("one step of gradient descent", [_Learner()], free={"step": _POSITIVE}),
    "decayed-sum": _Rule(
        "a decayed sum with no error term",
        [_Learner()],
        free={"step": _POSITIVE, "decay": _ANY_DECAY, "normalised": _FRACTION},
        special_cases=("gd",),
    ),
    "online-delta": _Rule(
        "the online delta rule",
        [_Learner(error=1.0), _Learner(error=1.0, normalised=1.0)],
        free={"step": _POSITIVE, "decay": _FRACTION, "normalised": _FRACTION},
        special_cases=("gd", "decayed-sum"),
    ),
    "gd-steps": _Rule(
        "several steps of gradient descent",
        [_Learner(preconditioning=1.0, steps=k) for k in (2, 3, 4, 5, 6, 8, 12, 32)],
        free={"step": _POSITIVE},
        special_cases=("gd", "least-squares"),
    ),
    "ridge": _Rule(
        "ridge regression",
        [_Learner(preconditioning=1.0)],
        free={"step": _POSITIVE, "decay": _FRACTION},
        special_cases=("gd", "decayed-sum", "least-squares"),
    ),
    "least-squares": _Rule("least squares", [_Learner(step=1e9, preconditioning=1.0)], free={}),
}
_WHOLE_FAMILY = {
    "step": (-np.inf, np.inf),
    "decay": _ANY_DECAY,
    "error": _POSITIVE,
    "preconditioning": _POSITIVE,
    "normalised": _FRACTION,
}


def algorithm(subject: Subject) -> Finding:
    """On in-context regression, find the learning rule that weighs examples as the model does."""
    data = _measure(subject)
    train = _Data(*(x[: len(x) // 2] for x in data))
    test = _Data(*(x[len(x) // 2 :] for x in data))
    learners = {name: _fit_rule(rule, train) for name, rule in _RULES.items()}
    r2 = {name: learner.r2(test) for name, learner in learners.items()}
    candidates = _unbeaten(learners, r2, test)
    best = learners[candidates[0]]
    family = _fit_family(best, train)
    values = {
        "r2": r2,
        "constants": {name: _constants(_RULES[name], x) for name, x in learners.items()},
        # The weights are derivatives, which a model can share with a rule that predicts otherwise.
        "output_r2": _r2(best.predictions(test), test.predictions),
        "family": asdict(family) | {"r2": family.r2(test)},
        "relative_loss": _relative_loss(data.predictions, data.targets),
    }
    name, candidates, words = _conclude(candidates, values, data)
    values = {"name": name, "candidates": candidates, **values}
    figures = {"algorithm": partial(_draw, learners, test)}
    return Finding({"algorithm": values}, words, figures, decisive=True)


def _measure(subject: Subject) -> _Data:
    inputs, targets = subject.batch.inputs[:512], subject.batch.targets[:512, -1]
    shown = subject.task.demonstration(inputs[0])
    if shown is None or not len(shown[0]):
        raise NotApplicable("the task shows no examples of a function.")
    pairs, size = shown[0].shape
    if min(pairs, size) > MAX_RANK:
        raise NotApplicable(
            f"this takes at most {MAX_RANK} examples or at most {MAX_RANK} dimensions, and the "
            f"task has {pairs} and {size}."
        )
    require_reverse_mode(subject.model, inputs[0])
    arrays = (*_differentiate(subject.model, subject.task, inputs), targets)
    data = _Data(*(np.asarray(x, np.float64) for x in arrays))
    if not all(np.isfinite(x).all() for x in data):
        raise NotApplicable("the model's outputs or gradients are not finite.")
    if size <= pairs:
        return data
    # No learner leaves the span of the examples, so a basis of that span is enough.
    basis = np.linalg.qr(data.xs.mT).Q
    return data._replace(xs=data.xs @ basis, query=np.einsum("bi,bij->bj", data.query, basis))


@run_once
def _differentiate(model: SequenceModel, task: Task, inputs: Array) -> tuple[Array, ...]:
    demonstration: Any = task.demonstration

    def one(sequence: Float[Array, "time in"]) -> tuple[Array, ...]:
        xs, ys, query = demonstration(sequence)
        jacobian = jax.jacrev(lambda sequence: model(sequence)[-1])(sequence)
        _, by_ys, _ = jax.vmap(demonstration)(jacobian)
        return xs, ys, query, model(sequence)[-1], jnp.einsum("oso->s", by_ys) / task.out_size

    return map_in_batches(one, inputs)


def _r2(predicted: np.ndarray, observed: np.ndarray) -> float:
    if not observed.var():
        return 0.0
    r2 = 1 - np.square(predicted - observed).mean() / observed.var()
    return float(np.nan_to_num(r2, nan=-np.inf))


def _relative_loss(predictions: np.ndarray, targets: np.ndarray) -> float:
    return float(np.square(predictions - targets).sum() / (np.square(targets).sum() + 1e-300))


def _best_scale(x: np.ndarray, target: np.ndarray) -> float:
    return float(np.vdot(x, target) / (np.vdot(x, x) + 1e-300))


def _fit(initial: list[_Learner], free: Bounds, data: _Data) -> _Learner:
    """Fit the free parameters to the model's weights by least squares, from the best of `initial`.

    Step sizes span orders of magnitude, so `step` is fitted as a multiple of its initial value.
    """
    norm = np.linalg.norm(data.weights) or 1.0

    def residuals(learner: _Learner) -> Float[np.ndarray, " weights"]:
        differences = (learner.weights(data) - data.weights).ravel() / norm
        return np.nan_to_num(differences, nan=1e6).clip(-1e6, 1e6)  # A large step overflows.

    def learner_at(point: Float[np.ndarray, " free"]) -> _Learner:
        values = dict(zip(free, point.tolist(), strict=True))
        values["step"] *= start.step
        return replace(start, **values)

    start = min(initial, key=lambda learner: np.square(residuals(learner)).sum())
    solution = scipy.optimize.least_squares(
        lambda point: residuals(learner_at(point)),
        x0=[1.0 if name == "step" else getattr(start, name) for name in free],
        bounds=np.transpose(list(free.values())),
        method="dogbox",  # It can start on a bound, and stay there.
        ftol=1e-4,
        max_nfev=30,
    )
    return learner_at(solution.x)


def _fit_rule(rule: _Rule, data: _Data) -> _Learner:
    if not rule.free:
        (learner,) = rule.initial
        return replace(learner, step=learner.step / (np.square(data.xs).mean() + 1e-30))
    fits = []
    for learner in rule.initial:
        # Try several step sizes, from the one that the size of the model's weights suggests.
        unit_step = _Learner(normalised=learner.normalised).weights(data)
        step = abs(_best_scale(unit_step, data.weights)) / (learner.steps or 1)
        initial = [replace(learner, step=step * factor) for factor in (1, 1.5, 2.5, 5, 20)]
        fits.append(_fit(initial, rule.free, data))
    return max(fits, key=lambda learner: learner.r2(data))


def _fit_family(best_rule: _Learner, data: _Data) -> _Learner:
    """Fit every parameter, from the best rule and from one gradient step of either sign."""
    one_step = _Learner(step=_best_scale(_Learner().weights(data), data.weights))
    fits = [_fit([learner], _WHOLE_FAMILY, data) for learner in (best_rule, one_step)]
    return max(fits, key=lambda learner: learner.r2(data))


def _constants(rule: _Rule, learner: _Learner) -> dict[str, float]:
    names = [*rule.free, "steps"] if learner.steps else rule.free
    return {name: getattr(learner, name) for name in names}


def _beats(r2: float, rival: float) -> bool:
    return 1 - rival > CLEAR_RATIO * (1 - r2) + 1e-6  # The last term allows for rounding.


def _unbeaten(learners: dict[str, _Learner], r2: dict[str, float], data: _Data) -> list[str]:
    """The rules that no other beats clearly, the best first.

    A rule whose fit has become one of its special cases, as with a decay of 1, is left out.
    """
    weights = {name: learner.weights(data) for name, learner in learners.items()}
    distinct = [
        name
        for name, rule in _RULES.items()
        if all(1 - _r2(weights[name], weights[case]) > NEGLIGIBLE for case in rule.special_cases)
    ]
    distinct.sort(key=lambda name: -r2[name])
    return [name for name in distinct if not _beats(r2[distinct[0]], r2[name])]


def _conclude(
    candidates: list[str], values: dict[str, Any], data: _Data
) -> tuple[str | None, list[str], str]:
    """The rule's name if one wins, the candidates that remain, and the verdict."""
    best, family = candidates[0], values["family"]
    r2, decay = values["r2"][best], values["constants"][best].get("decay", 1.0)
    evidence = (
        f"R² is {r2:.3f} on the weights that it gives its examples, and "
        f"{values['output_r2']:.3f} on its answers"
    )
    one_step = _Learner().predictions(data)
    one_step_loss = _relative_loss(_best_scale(one_step, data.targets) * one_step, data.targets)
    if 1 - values["relative_loss"] <= MIN_GAIN * (1 - one_step_loss):
        words = (
            "No learning rule fits: it gains little or nothing from its examples. Its loss is "
            f"{values['relative_loss']:.2f} times that of always answering zero."
        )
        return None, [], words
    if family["r2"] >= MIN_R2 and family["r2"] - r2 > NEGLIGIBLE and _beats(family["r2"], r2):
        words = (
            f"No learning rule fits as well as a mixture with a decay of {family['decay']:.2f}, an "
            f"error term of {family['error']:.2f} and preconditioning of "
            f"{family['preconditioning']:.2f}: R² is {family['r2']:.3f} on the weights that it "
            f"gives its examples, and {r2:.3f} for the best rule."
        )
        return None, [], words
    if min(r2, values["output_r2"]) < MIN_R2:
        return None, [], f"No learning rule fits: for the best, {evidence}."
    if len(candidates) > 1:
        *others, last = (f"{_RULES[name].title} ({values['r2'][name]:.3f})" for name in candidates)
        words = (
            "No learning rule stands out. By R² on the weights that it gives its examples, these "
            f"cannot be told apart: {', '.join(others)} and {last}."
        )
        return None, candidates, words
    if best == "decayed-sum":  # This is a control for the delta rule, and no rule of its own.
        words = (
            f"No learning rule is named: it sums its examples with a decay of {decay:.2f} and no "
            f"error term. For that sum, {evidence}."
        )
        return None, candidates, words
    with_decay = f", with a decay of {decay:.2f}" if decay < 0.995 else ""
    return best, candidates, f"Its learning rule is {_RULES[best].title}{with_decay}: {evidence}."


def _draw(learners: dict[str, _Learner], data: _Data) -> Figure:
    title = "The weight of each example, on sequences that the rules were not fitted to"
    figure, panels = new_figure(title, rows=2, columns=len(learners) // 2, size=(2.9, 3.0))
    shown = slice(None, None, max(1, data.weights.size // 1500))
    limit = 1.2 * np.quantile(abs(data.weights), 0.999) + 1e-30
    for panel, (name, learner) in zip(panels, learners.items(), strict=True):
        fitted = learner.weights(data)
        panel.axline((0, 0), slope=1, color="0.6", linewidth=1)
        panel.plot(fitted.flat[shown], data.weights.flat[shown], ".", markersize=2, alpha=0.4)
        panel.set_title(f"{name}\nR² = {learner.r2(data):.3f}", fontsize=10)
        panel.set(xlim=(-limit, limit), ylim=(-limit, limit))
    figure.supxlabel("by the rule", fontsize=10)
    figure.supylabel("by the model, ∂ŷ/∂y", fontsize=10)
    return figure
