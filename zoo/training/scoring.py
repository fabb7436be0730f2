"""Scores with standard errors: on held-out data, and on validation data as a seed trains."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.config import Config
from zoo.model import SequenceModel
from zoo.task import Example, Objective, Split, Task, is_finite, sequence_length
from zoo.training.batches import held_out, key_for
from zoo.training.compiling import run_often, run_scoring
from zoo.training.examples import BadExample, count_fault, value_fault
from zoo.training.losses import Criterion, Metrics, baseline_metrics, model_metrics

Scores: TypeAlias = dict[str, float]
"""Each metric's mean, and its standard error as `NAME_stderr`."""

EVALUATION_POSITIONS = 32_768

# Validation, held-out scores, scores by position and the test of causality all call this one.
_model_metrics = run_scoring(model_metrics)


class Measurement(NamedTuple):
    """A predictor's scores and, if the task has a `position_label`, its metrics by position."""

    scores: Scores
    by_position: dict[str, list[float | None]]


@run_often
def _baseline_metrics(task: Task, batch: Example) -> list[Metrics]:
    return [baseline_metrics(baseline, task, batch) for baseline in task.baselines().values()]


def held_out_size(task: Task, positions: int | None = None) -> int:
    """How many scored positions a held-out set has."""
    return positions or task.held_out_size or EVALUATION_POSITIONS


def measure(
    model: SequenceModel,
    task: Task,
    key: PRNGKeyArray,
    *,
    split: Split = "test",
    positions: int | None = None,
    progress: Callable[[float], None] = lambda _share: None,
    watch: Callable[[Example], None] = lambda _batch: None,
) -> Measurement:
    """Score the model on a held-out set.

    That is a finite task's whole split. Otherwise it depends on the task and key alone, and holds
    at least `positions` scored positions, or the task's usual number. `watch` is shown each batch.
    """
    wanted, total = held_out_size(task, positions), task.split_size(split)

    def batches() -> Iterable[Example]:
        done = 0
        for batch in held_out(task, key, split, wanted, exact=positions is not None):
            progress(done / (total or wanted))
            watch(batch)
            yield batch
            done += len(batch.weights) if total else int(np.count_nonzero(batch.weights))

    found = _measure_batches(model, task, batches())
    if not math.isfinite(found.scores["loss"]):
        for batch in batches():
            if fault := value_fault(task, batch) or count_fault(task, batch):
                raise BadExample(fault)
    return found


def measure_baselines(
    task: Task, key: PRNGKeyArray, positions: int | None = None
) -> dict[str, Measurement]:
    """Score each baseline on the sequences that `measure` uses for the test split."""
    names = list(task.baselines())
    if not names:
        return {}
    size, exact = held_out_size(task, positions), positions is not None
    batches = held_out(task, key, "test", size, exact=exact)
    parts = [[_sums(task, x) for x in _baseline_metrics(task, batch)] for batch in batches]
    by_baseline = zip(names, zip(*parts, strict=True), strict=True)
    return {name: _summarise(task, own) for name, own in by_baseline}


def sequence_losses(model: SequenceModel, task: Task, batch: Example) -> np.ndarray:
    """Each sequence's weighted loss, summed over its positions."""
    return _by_sequence(_model_metrics(model, Criterion.of(task), batch).values["loss"])


def _measure_batches(model: SequenceModel, task: Task, batches: Iterable[Example]) -> Measurement:
    criterion = Criterion.of(task)
    return _summarise(task, [_sums(task, _model_metrics(model, criterion, x)) for x in batches])


_Sums: TypeAlias = tuple[dict[str, np.ndarray], np.ndarray]
"""Sums of each weighted metric, and of the weights."""


def _sums(task: Task, metrics: Metrics) -> tuple[_Sums, _Sums | None]:
    """A batch's sums for each sequence, and for each position if the task has a label for those."""
    arrays, positions = (metrics.values, metrics.weights), np.ravel(np.asarray(metrics.positions))
    by_sequence = jax.tree.map(_by_sequence, arrays)
    if not task.position_label:
        return by_sequence, None
    length = sequence_length(task)
    by_position = jax.tree.map(
        lambda x: np.bincount(positions, np.asarray(x).ravel(), length), arrays
    )
    return by_sequence, by_position


def _by_sequence(values: Float[Array, "batch scored"]) -> Float[np.ndarray, " batch"]:
    with np.errstate(all="ignore"):
        return np.asarray(values).sum(1, np.float64)


@np.errstate(all="ignore")
def _summarise(task: Task, parts: Iterable[tuple[_Sums, _Sums | None]]) -> Measurement:
    by_sequence, by_position = zip(*parts, strict=True)
    curves = {}
    if task.position_label:
        sums, weights = jax.tree.map(lambda *xs: np.sum(xs, axis=0), *by_position)
        curves = {name: (x / weights)[weights > 0].tolist() for name, x in sums.items()}
    sums, weights = jax.tree.map(lambda *xs: np.concatenate(xs), *by_sequence)
    return Measurement(_scores(task.objective, sums, weights), curves)


def _scores(objective: Objective, sums: dict[str, np.ndarray], weights: np.ndarray) -> Scores:
    """From each sequence's sums. The standard error takes sequences as independent."""
    totals = {name: (sums[name], weights) for name in sorted(sums, key=lambda name: name != "loss")}
    for name, metric in objective.throughout().items():
        perfect = np.isclose(sums[metric], weights, rtol=1e-6, atol=0)
        totals[name] = (perfect & (weights > 0), weights > 0)
    scores, count = {}, len(weights)
    for name, (own, weight) in totals.items():
        scores[name] = mean = float(own.sum() / weight.sum())
        variance = np.square(own - mean * weight).sum() * count / (count - 1)
        scores[f"{name}_stderr"] = float(np.sqrt(variance) / weight.sum())
    return scores


# Each log reads at most about this share of the sequences of the first stage, without a gradient.
_SHARE_OF_TRAINING = 1 / 800

_SAMPLE_POSITIONS, _CONFIRMING_POSITIONS = 4096, 8192

# A finite task's final weights are chosen by this sample, so it is never very small.
_FINITE_BATCHES = 4


class Validator:
    """Scores a seed on the first few of its validation batches, the same ones every time."""

    def __init__(self, config: Config, task: Task, seed: int) -> None:
        self.task, self.target, self.key = task, config.stop_at, key_for(seed, "validation")
        first = config.recipe.stages[0]
        budget = round(_SHARE_OF_TRAINING * first.batch_size * first.steps)
        least = _FINITE_BATCHES if is_finite(task) else 1
        self.batches, positions = [], 0
        for batch in held_out(task, self.key, "validation", _SAMPLE_POSITIONS):
            self.batches.append(batch)
            budget -= len(batch.weights)
            positions += np.count_nonzero(batch.weights)
            if len(self.batches) >= least and (budget <= 0 or positions >= _SAMPLE_POSITIONS):
                break

    def scores(self, model: SequenceModel) -> Scores:
        return _measure_batches(model, self.task, self.batches).scores

    def meets_target(self, model: SequenceModel, scores: Scores) -> bool:
        """Whether these scores meet `stop_at`, and a larger sample does by two standard errors.

        Among a hundred looks at a small sample, one would meet it by luck.
        """
        if self.target is None:
            return False
        metric, value = self.target.metric, self.target.value
        sign = 1 if metric in self.task.objective.maximised else -1
        if not sign * (scores[metric] - value) >= 0:
            return False
        positions = min(_CONFIRMING_POSITIONS, held_out_size(self.task))
        batches = held_out(self.task, self.key, "validation", positions)
        larger = _measure_batches(model, self.task, batches).scores
        return sign * (larger[metric] - value) >= 2 * larger[f"{metric}_stderr"]
