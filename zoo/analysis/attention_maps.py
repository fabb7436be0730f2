"""What a model attends to: the earlier inputs on which each output depends."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from matplotlib.figure import Figure

from zoo._inputs import check_ids, check_input, is_ids, one_hot, vocabulary_size
from zoo.analysis.applicability import require_reverse_mode
from zoo.analysis.batching import affordable, in_batches
from zoo.analysis.contract import Finding, Subject
from zoo.model import SequenceModel
from zoo.report.style import new_figure
from zoo.task import Example, Task, has_ids, with_rows
from zoo.training.compiling import run_often, run_once

_DRAWN_POSITIONS, _QUERIES = 64, 512

# The share of queries from which a test counts as passed, and up to which its control does.
_MOSTLY, _SELDOM = 0.8, 0.2


def attention_map(
    model: SequenceModel, inputs: Float[ArrayLike, "time in"] | Int[ArrayLike, " time"]
) -> Float[np.ndarray, "time time"]:
    """How much the output at each position (a row) depends on each input (a column).

    An entry is the norm of the gradient, by that input's row, of the largest output there: with
    logits, that of the answer. It is zero above the diagonal.
    """
    xs = check_input(model, "inputs", inputs, sequence=True)
    if is_ids(xs):
        xs = one_hot(check_ids(model, xs, size := vocabulary_size(model)), size)
    require_reverse_mode("the model", model, xs)
    compiled = run_once if len(xs) <= _DRAWN_POSITIONS else run_often
    return np.tril(np.asarray(compiled(_map)(model, jnp.asarray(xs)), np.float64))


def _row(model: SequenceModel, xs: Float[Array, "time in"], at: Array) -> Float[Array, " time"]:
    return jnp.linalg.norm(jax.grad(lambda xs: model(xs)[at].max())(xs), axis=1)


def _map(model: SequenceModel, xs: Float[Array, "time in"]) -> Float[Array, "time time"]:
    return in_batches(partial(_row, model, xs), jnp.arange(len(xs)))


def attention(subject: Subject) -> Finding:
    """An attention map, and on a task of recall whether its peak is where the answer came from."""
    count = affordable(subject.model, min(_QUERIES, 2**15 // subject.length))
    compact, task = subject.examples(max(32, count)), subject.task
    first = jax.tree.map(lambda x: x[0, :_DRAWN_POSITIONS], compact)
    rows = with_rows(task, first).inputs
    figures = {"attention": partial(_draw, attention_map(subject.model, rows), first)}
    if task.offers(rows) is None:
        return Finding(
            figures=figures, lacks="the task asks for no recall, so there is only a map."
        )
    if not len((queries := _queries(subject, compact)).at):
        return Finding(figures=figures, lacks="no answer is among three or more that are offered.")
    peaks = _peaks(subject, subject.model, queries)
    values = {
        "hit_rate": _hit_rate(queries, peaks),
        "chance": float((queries.right.sum(1) / queries.offered.sum(1)).mean()),
        "untrained_hit_rate": None,
        **_intervene(subject, queries, peaks),
    }
    if subject.untrained is not None:
        values["untrained_hit_rate"] = _hit_rate(
            queries, _peaks(subject, subject.untrained, queries)
        )
    return Finding({"attention": values}, _words(values), figures, decisive=True)


class _Queries(NamedTuple):
    """One scored position of each sequence, and what the positions before it offer."""

    batch: Example
    at: Int[np.ndarray, " batch"]
    offers: Int[np.ndarray, "batch time"]
    right: Bool[np.ndarray, "batch time"]

    @property
    def offered(self) -> Bool[np.ndarray, "batch time"]:
        return self.offers >= 0


def _pick(allowed: Bool[np.ndarray, "batch time"]) -> Int[np.ndarray, " batch"]:
    return (allowed * (1 + np.random.default_rng(0).random(allowed.shape))).argmax(1)


def _queries(subject: Subject, batch: Example) -> _Queries:
    task, at = subject.task, _pick(np.asarray(batch.weights) != 0)
    offers = jax.lax.map(lambda example: task.offers(with_rows(task, example).inputs), batch)
    offers = np.where(np.arange(subject.length) < at[:, None], offers, -1)
    right = offers == np.asarray(batch.targets)[np.arange(len(at)), at, None]
    usable = right.any(1) & np.array([len(set(row) - {-1}) >= 3 for row in offers.tolist()])
    return jax.tree.map(lambda x: x[usable], _Queries(batch, at, offers, right))


def _peaks(subject: Subject, model: SequenceModel, queries: _Queries) -> Int[np.ndarray, " batch"]:
    rows = np.asarray(_over_queries(_row, model, subject.task, queries.batch, queries.at))
    return np.where(queries.offered, np.nan_to_num(rows), -1).argmax(1)


def _answer(model: SequenceModel, xs: Float[Array, "time in"], at: Array) -> Int[Array, ""]:
    return model(xs)[at].argmax()


@run_once
def _over_queries(
    function: Callable[..., Array], model: SequenceModel, task: Task, batch: Example, at: ArrayLike
) -> Array:
    def one(query: tuple[Example, Array]) -> Array:
        return function(model, with_rows(task, query[0]).inputs, query[1])

    return in_batches(one, (batch, at))


def _hit_rate(queries: _Queries, peaks: Int[np.ndarray, " batch"]) -> float:
    return float(queries.right[np.arange(len(peaks)), peaks].mean())


def _intervene(
    subject: Subject, queries: _Queries, peaks: Int[np.ndarray, " batch"]
) -> dict[str, float]:
    """Overwrite the peak, or another offer, with a third from the same sequence."""
    each, offers = np.arange(len(peaks)), queries.offers
    unlike = queries.offered & (offers != offers[each, peaks, None])
    others = _pick(unlike)
    donors = _pick(unlike & (offers != offers[each, others, None]))

    def answers(replaced: np.ndarray) -> np.ndarray:
        inputs = np.array(queries.batch.inputs)
        inputs[each, replaced] = inputs[each, donors]
        batch = Example(jnp.asarray(inputs), queries.batch.targets, queries.batch.weights)
        return np.asarray(_over_queries(_answer, subject.model, subject.task, batch, queries.at))

    before = answers(donors)
    return {
        "accuracy": float((before == np.asarray(queries.batch.targets)[each, queries.at]).mean()),
        "changed_by_peak": float((answers(peaks) != before).mean()),
        "changed_by_another": float((answers(others) != before).mean()),
    }


def _words(values: dict[str, Any]) -> str:
    # A gradient's norm has no sign, so a model can read the right token and answer another.
    passed = min(values["hit_rate"], values["changed_by_peak"], values["accuracy"]) >= _MOSTLY
    wrong = f" {values['accuracy']:.0%} of its answers are right."
    confirmed = passed and values["changed_by_another"] <= _SELDOM
    untrained = values["untrained_hit_rate"]
    return (
        f"{'It looks the answer up' if confirmed else 'It does not clearly look the answer up'}: "
        f"its attention peaks on the right token {values['hit_rate']:.0%} of the time (chance "
        f"{values['chance']:.0%}{'' if untrained is None else f', untrained {untrained:.0%}'}). "
        f"Replacing the token at the peak changes {values['changed_by_peak']:.0%} of the answers, "
        f"and replacing another {values['changed_by_another']:.0%}."
        f"{wrong if values['accuracy'] < _MOSTLY else ''}"
    )


def _draw(weights: Float[np.ndarray, "time time"], example: Example) -> Figure:
    count, side = len(weights), max(5.0, 1.8 + 0.13 * len(weights))
    figure, (panel,) = new_figure("What each output attends to", size=(side + 1, side))
    past = np.tril(weights, -1)
    shown = np.where(np.tri(count, k=-1), past / (past.max(1, keepdims=True) + 1e-300), np.nan)
    scored = np.asarray(example.weights) != 0
    alpha = np.outer(np.where(scored, 1, 0.3), np.ones(count))
    image = panel.imshow(shown, cmap="Blues", vmin=0, vmax=1, alpha=alpha)
    figure.colorbar(image, shrink=0.7, label="gradient norm / largest earlier one in its row")
    kind, labels = "position", [str(i) for i in range(count)]
    if has_ids(example):
        kind, labels = "token", [str(token) for token in example.inputs.tolist()]
    asks = labels.copy()
    for at in np.flatnonzero(scored) if example.targets.ndim == 1 else ():
        asks[at] += f" → {example.targets[at]}"
    panel.set_xticks(range(count), labels, fontsize=7, rotation=90 * (count > 24))
    panel.set_yticks(range(count), asks, fontsize=7)
    panel.set(xlabel=f"{kind} read", ylabel=f"{kind} at the output (unscored rows are faint)")
    panel.grid(False)
    return figure
