"""Where a model keeps what the task needs: a linear probe of each layer and part of its state."""

from functools import partial

import equinox as eqx
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float, Int
from matplotlib.figure import Figure

from zoo.analysis.applicability import NotApplicable
from zoo.analysis.batching import in_batches
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.probes import MAX_PROBED_UNITS, states_along
from zoo.analysis.state_parts import state_parts
from zoo.hooks import Layered
from zoo.model import SequenceModel
from zoo.report.style import COLOURS, literal, new_figure
from zoo.task import CrossEntropy, Example, SquaredError, Task, has_ids, with_rows

_POINTS, _POSITIONS, _PENALTY, _FOUND, _TIE = 4096, 2**15, 1e-2, 0.2, 0.02


def kept(subject: Subject) -> Finding:
    """Probes for the task's state, or else its answer, by layer and by part of the state."""
    if not isinstance(subject.task.objective, CrossEntropy | SquaredError):
        raise NotApplicable("the task's objective is neither a class nor a number to probe for.")
    batch = subject.examples(count := max(32, min(_POINTS, _POSITIONS // subject.length)))
    scored = np.asarray(batch.weights) != 0
    order = np.argsort(-(scored + np.random.default_rng(0).random(scored.shape) / 2), axis=1)
    at = order[:, : max(1, min(_POINTS // count, scored.sum(1).max()))]
    sought, targets = _targets(subject.task, batch)
    usable, targets = np.take_along_axis(scored, at, 1), targets[np.arange(count)[:, None], at]
    if min(half.sum() for half in np.array_split(usable, 2)) < 16:
        raise NotApplicable("too few positions are scored to fit a probe.")

    def probed(model: SequenceModel) -> dict[str, float]:
        found = _features(model, subject.task, batch, at)
        return {k: _probe(np.asarray(x, np.float64), targets, usable) for k, x in found}

    if not (scores := probed(subject.model)):
        raise NotApplicable(f"the model has no part of at most {MAX_PROBED_UNITS:,} values.")
    untrained = None if subject.untrained is None else probed(subject.untrained)
    if untrained and untrained.keys() != scores.keys():  # It shrank in training.
        untrained = None
    # The earliest leads, since what follows a part can copy from it.
    best, *tied = (name for name, score in scores.items() if score >= max(scores.values()) - _TIE)
    before = "" if untrained is None else f" (untrained {untrained[best]:.2f})"
    score = f"with a score of {scores[best]:.2f}{before}"
    if scores[best] < _FOUND:
        words = f"No part holds the task's {sought} linearly: the best scores {scores[best]:.2f}."
    elif tied:
        words = (
            f"The task's {sought} is first read from {best}, {score}, and about as well from "
            f"{', '.join(tied)}."
        )
    else:
        words = f"The task's {sought} is read best from {best}, {score}."
    values = {"sought": sought, "best": best, "tied": tied}
    values |= {"scores": scores, "untrained": untrained}
    return Finding({"kept": values}, words, {"kept": partial(_draw, sought, scores, untrained)})


def _targets(task: Task, batch: Example) -> tuple[str, np.ndarray]:
    if not has_ids(batch) or (automaton := task.automaton()) is None:
        return "answer", np.asarray(batch.targets)
    states = [np.zeros(len(batch.inputs), int)]
    for tokens in np.asarray(batch.inputs).T:
        states.append(automaton.transitions[states[-1], tokens])
    return "state", np.stack(states[1:], 1)


@eqx.filter_jit
def _features(
    model: SequenceModel, task: Task, batch: Example, at: Int[ArrayLike, "batch points"]
) -> list[tuple[str, Float[Array, "batch points _"]]]:
    """Each part of the state and each layer's output, in the order in which they are computed."""
    parts = [part for part in state_parts(model) if part.size <= MAX_PROBED_UNITS]
    layers = model.layer_names() if isinstance(model, Layered) else []

    def one(pair: tuple[Example, Array]) -> dict[str, Array]:
        xs = with_rows(task, pair[0]).inputs
        found = states_along(model, xs, lambda row: {p.name: row[p.columns] for p in parts})
        if isinstance(model, Layered):
            outputs = zip(layers, model.layer_outputs(xs), strict=True)
            found |= {f"{layer} output": ys for layer, ys in outputs}
        return {name: x[pair[1]] for name, x in found.items()}

    found = in_batches(one, (batch, at), 32)
    names = [
        name
        for layer in layers or [""]
        for name in (*(part.name for part in parts if part.layer == layer), f"{layer} output")
    ]
    return [(name, found[name]) for name in names if name in found]


def _probe(
    features: Float[np.ndarray, "batch points units"], targets: np.ndarray, usable: np.ndarray
) -> float:
    """Ridge regression on half the sequences, scored on the rest from 0, for a constant, to 1."""
    first = np.arange(len(usable))[:, None] < len(usable) // 2
    known, unseen = usable & first, usable & ~first
    features = np.nan_to_num(features - features[known].mean(0), posinf=0, neginf=0)
    features = features / (features[known].std(0) + 1e-3 * features[known].std() + 1e-30)
    if classes := targets.ndim == 2:
        targets = (targets[..., None] == np.unique(targets[usable])).astype(np.float32)
    xs, mean = features[known], targets[known].mean(0)
    gram = xs.T @ xs + _PENALTY * len(xs) * np.eye(xs.shape[1])
    weights = scipy.linalg.solve(gram, xs.T @ (targets[known] - mean), assume_a="pos")

    def error(predicted: np.ndarray) -> float:
        if classes:
            return float((predicted.argmax(-1) != targets[unseen].argmax(-1)).mean())
        return float(np.square(predicted - targets[unseen]).mean())

    return max(0.0, 1 - error(features[unseen] @ weights + mean) / (error(mean) + 1e-300))


def _draw(sought: str, scores: dict[str, float], untrained: dict[str, float] | None) -> Figure:
    title = f"A linear probe for the task's {sought}, on unseen sequences"
    figure, (panel,) = new_figure(title, size=(7.5, 1.9 + 0.27 * len(scores)))
    places = np.arange(len(scores))
    panel.barh(places, list(scores.values()), 0.65, color=COLOURS[0], label="trained")
    if untrained:
        panel.plot(
            untrained.values(), places, "D", color=COLOURS[1], markersize=4, label="untrained"
        )
        figure.legend(frameon=False, ncols=2, loc="outside lower right")
    panel.set_yticks(places, [literal(name) for name in scores], fontsize=8)
    panel.set(xlabel="0 is a constant guess, 1 is perfect", xlim=(-0.02, 1.02))
    panel.invert_yaxis()
    return figure
