"""Linear probes: what can be read from a model's state, and from which part of it."""

from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from matplotlib.figure import Figure

from zoo._typing import typed
from zoo.analysis.contract import Finding, NotApplicable, Subject, map_in_batches
from zoo.analysis.dynamics import scan_states, state_parts
from zoo.analysis.pruning import pruned_weights
from zoo.analysis.weights import attention_weights, memory_and_forget_units, task_attention
from zoo.hooks import Layered
from zoo.model import SequenceModel, streams
from zoo.models import LinearAttention
from zoo.models.reduction import Inputs
from zoo.report.style import COLOURS, literal, new_figure
from zoo.task import CrossEntropy, Example, SquaredError, Task, has_ids, with_one_hot

Features: TypeAlias = Float[np.ndarray, "batch points _"]

MAX_FEATURES = 2048
MAX_POINTS = 4096
RIDGE_PENALTY = 1e-2

MIN_SCORE = 0.2
"""With a lower probe score, a part of the model does not count as holding the target."""

TIE = 0.02
"""Parts whose probe scores are this near to the highest are named together."""


@dataclass(frozen=True)
class Probe:
    """A linear probe's result on held-out sequences. `score` is `1 - R²`, so 0 is perfect."""

    score: float
    wanted: Float[np.ndarray, "points targets"]
    predicted: Float[np.ndarray, "points targets"]


@typed
def linear_probes(
    model: SequenceModel, attention: LinearAttention, inputs: Float[ArrayLike, "batch time in"]
) -> dict[str, Probe]:
    """Fit linear probes from a model's whole state to what a linear attention layer computes.

    Args:
        model: Any model.
        attention: The layer whose key-values `Σ v kᵀ` and queries `q` are the probes' targets.
        inputs: Sequences. The probes are fitted on the first half, and scored on the second.

    Returns:
        The probes `kv` and `q`. The `score` of each is `1 - R²`.
    """
    xs = jnp.asarray(inputs)
    if len(xs) < 2:
        raise NotApplicable("a probe needs at least two sequences, to fit it and to score it.")
    size = eqx.filter_eval_shape(scan_states, model, xs[0]).shape[1]
    limit = min(MAX_FEATURES, len(xs) * xs.shape[1] // 4)
    if size > limit:
        raise NotApplicable(f"this data can probe a state of {limit} values, and not of {size}.")
    states = np.asarray(jax.vmap(partial(scan_states, model))(xs), np.float64)
    if not np.isfinite(states).all():
        raise NotApplicable("the model's state is not finite.")
    key_values, queries = _attention_targets(attention, np.asarray(xs, np.float64))
    return {"kv": _least_squares(states, key_values), "q": _least_squares(states, queries)}


def probes(subject: Subject) -> Finding:
    """Probe the whole state for the key-values and queries of the task's attention layer."""
    fits = linear_probes(subject.model, task_attention(subject.task), subject.batch.inputs)
    values = {"probe_kv": fits["kv"].score, "probe_q": fits["q"].score}
    titled = {"state to key-values": fits["kv"], "state to queries": fits["q"]}
    return Finding(values, figures={"probes": partial(_draw_fits, titled)})


def scores(subject: Subject) -> Finding:
    """Probe a gated RNN's memory units for the key-values, and its forget units for the query."""
    weights, _ = pruned_weights(subject)
    key_values, queries = _attention_targets(task_attention(subject.task), subject.inputs)
    states = weights.states(subject.inputs)
    memory, forget = memory_and_forget_units(weights)
    fit = _least_squares(states[..., memory], key_values)
    values, titled, lacks = {"score_kv": fit.score}, {"memory units to key-values": fit}, None
    if weights.side:
        lacks = "a side gate takes the query from the input, so there is no Score Q."
    else:
        fit = _least_squares(states[..., forget], queries)
        values["score_q"], titled["forget units to queries"] = fit.score, fit
    return Finding(values, figures={"scores": partial(_draw_fits, titled)}, lacks=lacks)


def _attention_targets(attention: LinearAttention, inputs: Inputs) -> tuple[Features, Features]:
    """The layer's `Σ v kᵀ` and `q` at each position, flattened."""
    layer = attention_weights(attention)
    v, k, q = (np.einsum("bti,hoi->btho", inputs, w) for w in (layer.value, layer.key, layer.query))
    key_values = (v[..., :, None] * k[..., None, :]).cumsum(1)
    return key_values.reshape(*inputs.shape[:2], -1), q.reshape(*inputs.shape[:2], -1)


def _least_squares(features: Features, targets: Features) -> Probe:
    """An affine probe with no penalty, which can resolve errors near machine precision."""
    features = np.concatenate([features, np.ones((*features.shape[:2], 1))], axis=-1)
    features = features / (np.sqrt(np.square(features).mean((0, 1))) + 1e-300)
    train_x, test_x = map(np.concatenate, np.array_split(features, 2))
    train_y, test_y = map(np.concatenate, np.array_split(targets, 2))
    predicted = test_x @ np.linalg.lstsq(train_x, train_y, rcond=1e-7)[0]
    variance = max(np.square(test_y - test_y.mean(0)).sum(), 1e-300)
    return Probe(float(np.square(predicted - test_y).sum() / variance), test_y, predicted)


def _draw_fits(fits: dict[str, Probe]) -> Figure:
    figure, panels = new_figure("Linear probes on unseen sequences", 1, len(fits), size=(3.6, 3.9))
    for panel, (title, fit) in zip(panels, fits.items(), strict=True):
        shown = np.random.default_rng(0).integers(fit.wanted.size, size=1500)
        panel.axline((0, 0), slope=1, color="0.6", linewidth=1)
        panel.plot(fit.wanted.flat[shown], fit.predicted.flat[shown], ".", markersize=3, alpha=0.5)
        panel.set_title(f"{title}\n1 − R² = {fit.score:.2g}", fontsize=10)
        panel.set(xlabel="attention layer", ylabel="probe")
    return figure


def kept(subject: Subject) -> Finding:
    """Probe each layer's output and each array of the state for the task's state or answer."""
    if not isinstance(subject.task.objective, CrossEntropy | SquaredError):
        raise NotApplicable("the task's objective is neither a class nor a number to probe for.")
    count = max(32, min(MAX_POINTS, 2**15 // subject.length))
    batch = subject.examples(count)
    # Take a few positions of each sequence, at random but with the scored ones first.
    scored = np.asarray(batch.weights) != 0
    order = np.argsort(-(scored + np.random.default_rng(0).random(scored.shape) / 2), axis=1)
    positions = order[:, : max(1, min(MAX_POINTS // count, scored.sum(1).max()))]
    usable = np.take_along_axis(scored, positions, 1)
    if min(half.sum() for half in np.array_split(usable, 2)) < 16:
        raise NotApplicable("too few positions are scored to fit a probe.")
    sought, targets = _task_targets(subject.task, batch)
    targets = targets[np.arange(count)[:, None], positions]

    def probe_parts(model: SequenceModel) -> dict[str, float]:
        parts = _part_features(model, subject.task, batch, positions)
        return {name: _ridge_score(np.asarray(x, np.float64), targets, usable) for name, x in parts}

    trained = probe_parts(subject.model)
    if not trained:
        raise NotApplicable(f"the model has no part of at most {MAX_FEATURES:,} values.")
    untrained = None if subject.untrained is None else probe_parts(subject.untrained)
    if untrained and untrained.keys() != trained.keys():  # The model shrank in training.
        untrained = None
    # Of tied parts the earliest counts as the best, since later ones can copy from it.
    best, *tied = (name for name, score in trained.items() if score >= max(trained.values()) - TIE)
    source = f"{best}, with a score of {trained[best]:.2f}"
    if untrained:
        source += f" (untrained {untrained[best]:.2f})"
    if trained[best] < MIN_SCORE:
        words = f"No part holds the task's {sought} linearly: the best scores {trained[best]:.2f}."
    elif tied:
        others = ", ".join(tied)
        words = f"The task's {sought} is first read from {source}, and about as well from {others}."
    else:
        words = f"The task's {sought} is read best from {source}."
    values = {"sought": sought, "best": best, "tied": tied}
    values |= {"scores": trained, "untrained": untrained}
    figures = {"kept": partial(_draw_scores, sought, trained, untrained)}
    return Finding({"kept": values}, words, figures)


def _task_targets(task: Task, batch: Example) -> tuple[str, np.ndarray]:
    """The state of the task's automaton at each position or, without one, the task's answer."""
    automaton = task.automaton() if has_ids(batch) else None
    if automaton is None:
        return "answer", np.asarray(batch.targets)
    states = [np.zeros(len(batch.inputs), int)]
    for tokens in np.asarray(batch.inputs).T:
        states.append(automaton.transitions[states[-1], tokens])
    return "state", np.stack(states[1:], 1)


@eqx.filter_jit
def _part_features(
    model: SequenceModel, task: Task, batch: Example, positions: Int[ArrayLike, "batch points"]
) -> list[tuple[str, Float[Array, "batch points _"]]]:
    """Each array of the state and each layer's output, in the order in which they are computed."""
    parts = state_parts(model) if streams(model) else []
    parts = [part for part in parts if part.size <= MAX_FEATURES]
    layers = model.layer_names() if isinstance(model, Layered) else []

    def select(state: Array) -> dict[str, Array]:
        return {part.name: state[part.columns] for part in parts}

    def one(example: Example, positions: Array) -> dict[str, Array]:
        xs = with_one_hot(task, example).inputs
        features = scan_states(model, xs, select) if parts else {}
        if isinstance(model, Layered):
            outputs = zip(layers, model.layer_outputs(xs), strict=True)
            features |= {f"{layer} output": ys for layer, ys in outputs}
        return {name: x[positions] for name, x in features.items()}

    features = map_in_batches(one, batch, positions, size=32)
    names = []
    for layer in layers or [""]:
        names += [part.name for part in parts if part.layer == layer] + [f"{layer} output"]
    return [(name, features[name]) for name in names if name in features]


def _ridge_score(
    features: Features, targets: np.ndarray, usable: Bool[np.ndarray, "batch points"]
) -> float:
    """Fit ridge regression on half of the sequences. On the rest, 0 is a constant and 1 perfect."""
    first_half = np.arange(len(usable))[:, None] < len(usable) // 2
    train, test = usable & first_half, usable & ~first_half
    features = np.nan_to_num(features - features[train].mean(0), posinf=0, neginf=0)
    features = features / (features[train].std(0) + 1e-3 * features[train].std() + 1e-30)
    are_classes = targets.ndim == 2
    if are_classes:
        targets = (targets[..., None] == np.unique(targets[usable])).astype(np.float32)
    xs, mean = features[train], targets[train].mean(0)
    gram = xs.T @ xs + RIDGE_PENALTY * len(xs) * np.eye(xs.shape[1])
    weights = scipy.linalg.solve(gram, xs.T @ (targets[train] - mean), assume_a="pos")

    def error(predicted: np.ndarray) -> float:
        if are_classes:
            return float((predicted.argmax(-1) != targets[test].argmax(-1)).mean())
        return float(np.square(predicted - targets[test]).mean())

    return max(0.0, 1 - error(features[test] @ weights + mean) / (error(mean) + 1e-300))


def _draw_scores(
    sought: str, trained: dict[str, float], untrained: dict[str, float] | None
) -> Figure:
    title = f"A linear probe for the task's {sought}, on unseen sequences"
    figure, (panel,) = new_figure(title, size=(7.5, 1.9 + 0.27 * len(trained)))
    rows = np.arange(len(trained))
    panel.barh(rows, list(trained.values()), height=0.65, color=COLOURS[0], label="trained")
    if untrained:
        panel.plot(untrained.values(), rows, "D", color=COLOURS[1], markersize=4, label="untrained")
        figure.legend(frameon=False, ncols=2, loc="outside lower right")
    panel.set_yticks(rows, [literal(name) for name in trained], fontsize=8)
    panel.set(xlabel="0 is a constant guess, 1 is perfect", xlim=(-0.02, 1.02))
    panel.invert_yaxis()
    return figure
