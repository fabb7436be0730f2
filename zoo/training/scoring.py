"""Scores with standard errors: on held-out data, and on validation data as a seed trains."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from zoo.config import Config
from zoo.model import SequenceModel
from zoo.runs.schema import ByPosition
from zoo.task import Example, Objective, Split, Task, is_finite, with_one_hot
from zoo.training.batches import held_out, key_for
from zoo.training.compiling import run_often, run_scoring
from zoo.training.examples import BadExample, count_fault, value_fault
from zoo.training.losses import (
    Sums,
    baseline_sums,
    model_sums,
    position_metrics,
)

Scores: TypeAlias = dict[str, float]
"""Each metric's mean, and its standard error as `NAME_stderr`."""

EVALUATION_POSITIONS = 32_768

_model_sums = run_scoring(model_sums)


@run_often
def _baseline_sums(task: Task, batch: Example) -> list[Sums]:
    return [baseline_sums(baseline, task, batch) for baseline in task.baselines().values()]


def held_out_size(task: Task, positions: int | None = None) -> int:
    """How many scored positions a held-out set has."""
    return positions or task.held_out_size or EVALUATION_POSITIONS


def score(
    model: SequenceModel,
    task: Task,
    key: PRNGKeyArray,
    *,
    split: Split = "test",
    positions: int | None = None,
    progress: Callable[[float], None] = lambda _share: None,
    watch: Callable[[Example], None] = lambda _batch: None,
) -> Scores:
    """The model's scores on a held-out set.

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

    scores = score_batches(model, task, batches())
    if not math.isfinite(scores["loss"]):
        for batch in batches():
            if fault := value_fault(task, batch) or count_fault(task, batch):
                raise BadExample(fault)
    return scores


def score_batches(model: SequenceModel, task: Task, batches: Iterable[Example]) -> Scores:
    parts = [jax.device_get(_model_sums(model, task, batch)) for batch in batches]
    return _summarise(task.objective, parts)


def score_baselines(
    task: Task, key: PRNGKeyArray, positions: int | None = None
) -> dict[str, Scores]:
    """Each baseline's scores on the sequences that `score` uses for the test split."""
    names = list(task.baselines())
    if not names:
        return {}
    size, exact = held_out_size(task, positions), positions is not None
    batches = held_out(task, key, "test", size, exact=exact)
    parts = [jax.device_get(_baseline_sums(task, batch)) for batch in batches]
    by_baseline = zip(names, zip(*parts, strict=True), strict=True)
    return {name: _summarise(task.objective, own) for name, own in by_baseline}


def sequence_losses(model: SequenceModel, task: Task, batch: Example) -> np.ndarray:
    """Each sequence's weighted loss, summed over its positions."""
    return np.asarray(_model_sums(model, task, batch)[0]["loss"], np.float64)


def by_position(
    model: SequenceModel, task: Task, key: PRNGKeyArray, positions: int | None = None
) -> ByPosition | None:
    """The mean loss and any accuracy at each scored position, if the task has a label for those."""
    if not task.position_label:
        return None
    batches = held_out(task, key, "test", held_out_size(task, positions))
    parts = jax.device_get([_position_sums(model, task, batch) for batch in batches])
    own, *others = (
        {name: (x[weights > 0] / weights[weights > 0]).tolist() for name, x in sums.items()}
        for sums, weights in jax.tree.map(lambda *xs: np.sum(xs, axis=0), *parts)
    )
    losses = {name: curves["loss"] for name, curves in zip(task.baselines(), others, strict=True)}
    return ByPosition(task.position_label, own["loss"], losses, own.get("accuracy"))


@run_often
def _position_sums(model: SequenceModel, task: Task, batch: Example) -> list[Sums]:
    def sums(predictor: Callable[[Array], Array]) -> Sums:
        each = jax.vmap(lambda example: position_metrics(task, predictor(example.inputs), example))
        return jax.tree.map(lambda x: x.sum(0), each(with_one_hot(task, batch)))

    return [sums(predictor) for predictor in (model, *task.baselines().values())]


def _summarise(objective: Objective, parts: Iterable[Any]) -> Scores:
    """From each batch's sums. The standard error takes sequences, not positions, as independent."""
    sums, weights = jax.tree.map(lambda *xs: np.concatenate(xs, dtype=np.float64), *parts)
    totals = {name: (sums[name], weights) for name in sorted(sums, key=lambda name: name != "loss")}
    for name, metric in objective.throughout().items():
        perfect = np.isclose(sums[metric], weights, rtol=1e-6, atol=0)
        totals[name] = (perfect & (weights > 0), weights > 0)
    scores, count = {}, len(weights)
    with np.errstate(all="ignore"):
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
        return score_batches(model, self.task, self.batches)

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
        larger = score_batches(model, self.task, batches)
        return sign * (larger[metric] - value) >= 2 * larger[f"{metric}_stderr"]
