"""Held-out scores with standard errors."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from zoo.model import SequenceModel
from zoo.runs.schema import ByPosition
from zoo.task import Example, Objective, Split, Task, with_one_hot
from zoo.training.batches import held_out
from zoo.training.compiling import run_often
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

_model_sums = run_often(model_sums)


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
    with_baselines: bool = True,
    progress: Callable[[float], None] = lambda _share: None,
    watch: Callable[[Example], None] = lambda _batch: None,
) -> tuple[Scores, dict[str, Scores]]:
    """The scores of the model and of each baseline, all on the same sequences.

    Those are a finite task's whole split. Otherwise they depend on the task and key alone, and
    hold at least `positions` scored positions, or the task's usual number. `watch` is shown each
    batch of them.
    """
    wanted, total = held_out_size(task, positions), task.split_size(split)

    def batches() -> Iterable[Example]:
        done = 0
        for batch in held_out(task, key, split, wanted, exact=positions is not None):
            progress(done / (total or wanted))
            watch(batch)
            yield batch
            done += len(batch.weights) if total else int(np.count_nonzero(batch.weights))

    scores = score_batches(model, task, batches(), with_baselines=with_baselines)
    if not math.isfinite(scores[0]["loss"]):
        for batch in batches():
            if fault := value_fault(task, batch) or count_fault(task, batch):
                raise BadExample(fault)
    return scores


def score_batches(
    model: SequenceModel, task: Task, batches: Iterable[Example], *, with_baselines: bool = False
) -> tuple[Scores, dict[str, Scores]]:
    """The scores of the model, and if asked of each baseline, on these batches."""
    parts = []
    for batch in batches:
        others = _baseline_sums(task, batch) if with_baselines else []
        parts.append(jax.device_get([_model_sums(model, task, batch), *others]))
    sums = jax.tree.map(lambda *xs: np.concatenate(xs, dtype=np.float64), *parts)
    own, *others = (_summarise(task.objective, *entry) for entry in sums)
    return own, dict(zip(task.baselines(), others, strict=True)) if others else {}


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


def _summarise(objective: Objective, sums: dict[str, np.ndarray], weights: np.ndarray) -> Scores:
    """Sequences, not positions, are the independent draws behind the standard error."""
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
