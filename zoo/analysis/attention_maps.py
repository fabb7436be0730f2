"""Attention maps for any model, from gradients, and a test of whether it recalls by lookup."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from matplotlib.figure import Figure

from zoo._inputs import check_ids, check_input, is_ids, one_hot, vocabulary_size
from zoo.analysis.contract import (
    Finding,
    Subject,
    map_in_batches,
    require_reverse_mode,
    scale_for_model,
)
from zoo.model import SequenceModel
from zoo.report.style import new_figure
from zoo.task import Example, Task, has_ids, with_one_hot
from zoo.training.compiling import run_often, run_once

DRAWN_POSITIONS = 64

PASS_RATE, CONTROL_RATE = 0.8, 0.2
"""A lookup passes each test on at least the first share of queries. Its control stays below."""


def attention_map(
    model: SequenceModel, inputs: Float[ArrayLike, "time in"] | Int[ArrayLike, " time"]
) -> Float[np.ndarray, "time time"]:
    """How much the output at each position depends on each input.

    Entry `(t, s)` is `‖∂ max(y_t) / ∂x_s‖`, which is zero for `s > t`. If the outputs are logits,
    `max(y_t)` is the logit of the model's answer.

    Args:
        model: Any model with reverse-mode derivatives.
        inputs: One sequence of vectors or token ids. For ids, `x_s` is the one-hot vector.
    """
    xs = check_input(model, "inputs", inputs, sequence=True)
    if is_ids(xs):
        size = vocabulary_size(model)
        xs = one_hot(check_ids(model, xs, size), size)
    require_reverse_mode(model, xs)
    jit = run_once if len(xs) <= DRAWN_POSITIONS else run_often
    return np.tril(np.asarray(jit(_map)(model, jnp.asarray(xs)), np.float64))


def _map(model: SequenceModel, xs: Float[Array, "time in"]) -> Float[Array, "time time"]:
    return map_in_batches(partial(_map_row, model, xs), jnp.arange(len(xs)))


def _map_row(model: SequenceModel, xs: Float[Array, "time in"], at: Array) -> Float[Array, " time"]:
    return jnp.linalg.norm(jax.grad(lambda xs: model(xs)[at].max())(xs), axis=1)


def _answer(model: SequenceModel, xs: Float[Array, "time in"], at: Array) -> Int[Array, ""]:
    return model(xs)[at].argmax()


@run_once
def _at_queries(
    function: Callable[..., Array], model: SequenceModel, task: Task, batch: Example, at: ArrayLike
) -> Array:
    def one(example: Example, at: Array) -> Array:
        return function(model, with_one_hot(task, example).inputs, at)

    return map_in_batches(one, batch, at)


class _Queries(NamedTuple):
    """One scored position in each sequence of a recall task.

    Attributes:
        candidates: The answer that each earlier position offers, or -1 where it offers none.
        correct: Where that is the query's target.
    """

    batch: Example
    positions: Int[np.ndarray, " batch"]
    candidates: Int[np.ndarray, "batch time"]
    correct: Bool[np.ndarray, "batch time"]

    def peaks(self, model: SequenceModel, task: Task) -> Int[np.ndarray, " batch"]:
        """The position of the candidate on which the attention map is largest."""
        rows = np.asarray(_at_queries(_map_row, model, task, self.batch, self.positions))
        return np.where(self.candidates >= 0, np.nan_to_num(rows), -1).argmax(1)

    def hit_rate(self, peaks: Int[np.ndarray, " batch"]) -> float:
        return float(self.correct[np.arange(len(peaks)), peaks].mean())


def attention(subject: Subject) -> Finding:
    """Plot an attention map and, on a recall task, test whether it peaks on the right token."""
    model, task = subject.model, subject.task
    batch = subject.examples(max(32, scale_for_model(min(512, 2**15 // subject.length), model)))
    drawn = jax.tree.map(lambda x: x[0, :DRAWN_POSITIONS], batch)
    xs = with_one_hot(task, drawn).inputs
    figures = {"attention": partial(_draw, attention_map(model, xs), drawn)}
    if task.offers(xs) is None:
        return Finding(figures=figures, lacks="this is no recall task, so there is only a map.")
    queries = _choose_queries(task, batch)
    if not len(queries.positions):
        return Finding(figures=figures, lacks="no query has its answer among 3 or more candidates.")
    peaks = queries.peaks(model, task)
    values = {
        "hit_rate": queries.hit_rate(peaks),
        "chance": float((queries.correct.sum(1) / (queries.candidates >= 0).sum(1)).mean()),
        "untrained_hit_rate": None,
        **_intervene(subject, queries, peaks),
    }
    if subject.untrained is not None:
        values["untrained_hit_rate"] = queries.hit_rate(queries.peaks(subject.untrained, task))
    return Finding({"attention": values}, _describe(values), figures, decisive=True)


def _random_position(allowed: Bool[np.ndarray, "batch time"]) -> Int[np.ndarray, " batch"]:
    return (allowed * (1 + np.random.default_rng(0).random(allowed.shape))).argmax(1)


def _choose_queries(task: Task, batch: Example) -> _Queries:
    """Queries with at least three different candidates, as the intervention needs."""
    positions = _random_position(np.asarray(batch.weights) != 0)
    offers = jax.lax.map(lambda example: task.offers(with_one_hot(task, example).inputs), batch)
    candidates = np.where(np.arange(batch.weights.shape[1]) < positions[:, None], offers, -1)
    correct = candidates == np.asarray(batch.targets)[np.arange(len(positions)), positions, None]
    usable = correct.any(1) & np.array([len(set(row) - {-1}) >= 3 for row in candidates.tolist()])
    return jax.tree.map(lambda x: x[usable], _Queries(batch, positions, candidates, correct))


def _intervene(
    subject: Subject, queries: _Queries, peaks: Int[np.ndarray, " batch"]
) -> dict[str, float]:
    """Overwrite the peak with a donor candidate. As a control, overwrite a third candidate."""
    batch, positions, candidates, _ = queries
    each = np.arange(len(peaks))
    not_peak = (candidates >= 0) & (candidates != candidates[each, peaks, None])
    controls = _random_position(not_peak)
    donors = _random_position(not_peak & (candidates != candidates[each, controls, None]))

    def answers(inputs: ArrayLike) -> np.ndarray:
        edited = Example(jnp.asarray(inputs), batch.targets, batch.weights)
        return np.asarray(_at_queries(_answer, subject.model, subject.task, edited, positions))

    def changed_by(overwritten: np.ndarray) -> float:
        inputs = np.array(batch.inputs)
        inputs[each, overwritten] = inputs[each, donors]
        return float((answers(inputs) != before).mean())

    before = answers(batch.inputs)
    return {
        "accuracy": float((before == np.asarray(batch.targets)[each, positions]).mean()),
        "changed_by_peak": changed_by(peaks),
        "changed_by_another": changed_by(controls),
    }


def _describe(values: dict[str, Any]) -> str:
    # Accuracy counts too: a norm has no sign, so a model can read one token and answer another.
    passed = min(values["hit_rate"], values["changed_by_peak"], values["accuracy"]) >= PASS_RATE
    verdict = "It does not clearly look the answer up"
    if passed and values["changed_by_another"] <= CONTROL_RATE:
        verdict = "It looks the answer up"
    controls = f"chance {values['chance']:.0%}"
    if values["untrained_hit_rate"] is not None:
        controls += f", untrained {values['untrained_hit_rate']:.0%}"
    words = (
        f"{verdict}: its attention peaks on the right token {values['hit_rate']:.0%} of the time "
        f"({controls}). Replacing the token at the peak changes {values['changed_by_peak']:.0%} "
        f"of the answers, and replacing another {values['changed_by_another']:.0%}."
    )
    if values["accuracy"] < PASS_RATE:
        words += f" {values['accuracy']:.0%} of its answers are right."
    return words


def _draw(weights: Float[np.ndarray, "time time"], example: Example) -> Figure:
    length = len(weights)
    side = max(5.0, 1.8 + 0.13 * length)
    figure, (panel,) = new_figure("What each output attends to", size=(side + 1, side))
    past = np.tril(weights, -1)
    shown = np.where(np.tri(length, k=-1), past / (past.max(1, keepdims=True) + 1e-300), np.nan)
    scored = np.asarray(example.weights) != 0
    alpha = np.outer(np.where(scored, 1, 0.3), np.ones(length))
    image = panel.imshow(shown, cmap="Blues", vmin=0, vmax=1, alpha=alpha)
    figure.colorbar(image, shrink=0.7, label="gradient norm / largest earlier one in its row")
    kind, labels = "position", range(length)
    if has_ids(example):
        kind, labels = "token", example.inputs.tolist()
    row_labels = [
        f"{label} → {target}" if is_scored and target.ndim == 0 else label
        for label, target, is_scored in zip(labels, example.targets, scored, strict=True)
    ]
    panel.set_xticks(range(length), labels, fontsize=7, rotation=90 if length > 24 else 0)
    panel.set_yticks(range(length), row_labels, fontsize=7)
    panel.set(xlabel=f"{kind} read", ylabel=f"{kind} at the output (unscored rows are faint)")
    panel.grid(False)
    return figure
