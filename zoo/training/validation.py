"""Watching a seed on validation data as it trains, and stopping it at a target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.model import SequenceModel
from zoo.registry.values import convert
from zoo.task import Objective, Task, is_finite
from zoo.training.batches import held_out, key_for
from zoo.training.scoring import Scores, held_out_size, score_batches

_WATCHED_POSITIONS, _CONFIRMING_POSITIONS = 4096, 8192

# A finite task's weights are chosen by this sample, so it is never very small.
_FINITE_BATCHES = 4


@dataclass(frozen=True)
class Target:
    """A value of a validation metric that is good enough."""

    metric: str
    value: float

    @classmethod
    def of(cls, given: "str | Mapping[str, Any] | Target") -> "Target":
        """From `accuracy=0.99`, or a mapping with that one entry."""
        if isinstance(given, Target):
            return given
        pairs = list(given.items()) if isinstance(given, Mapping) else [str(given).split("=")]
        if len(pairs) != 1 or len(pairs[0]) != 2:
            raise ZooError(f"stop_at takes METRIC=VALUE, as in accuracy=0.99, but got {given!r}.")
        metric, value = pairs[0]
        target = cls(metric.strip().lower(), convert(f"the {metric} to stop at", value, float))
        if target.metric == "accuracy" and not 0 <= target.value <= 1:
            raise ZooError(f"accuracy is a share between 0 and 1, but stop_at has {value}.")
        return target

    def __str__(self) -> str:
        return f"{self.metric}={self.value}"

    def is_met(self, scores: Scores, objective: Objective, margin: float = 0) -> bool:
        """Whether the score is at least as good, by `margin` standard errors."""
        sign = 1 if self.metric in objective.maximised else -1
        return sign * (scores[self.metric] - self.value) >= margin * scores[f"{self.metric}_stderr"]


class Watcher:
    """Scores a seed on the first few of its validation batches, the same ones every time.

    Args:
        budget: About how many sequences that may take.
    """

    def __init__(self, task: Task, seed: int, budget: int) -> None:
        self.task, self.key, self.batches = task, key_for(seed, "validation"), []
        least, positions = _FINITE_BATCHES if is_finite(task) else 1, 0
        for batch in held_out(task, self.key, "validation", _WATCHED_POSITIONS):
            self.batches.append(batch)
            budget, positions = (
                budget - len(batch.weights),
                positions + np.count_nonzero(batch.weights),
            )
            if len(self.batches) >= least and (budget <= 0 or positions >= _WATCHED_POSITIONS):
                break

    def scores(self, model: SequenceModel) -> Scores:
        return score_batches(model, self.task, self.batches)[0]

    def confirms(self, target: Target, model: SequenceModel, scores: Scores) -> bool:
        """Whether a target that the small sample meets also holds, with a margin, on a larger one.

        Among a hundred looks at a small sample, one would meet it by luck.
        """
        if not target.is_met(scores, self.task.objective):
            return False
        positions = min(_CONFIRMING_POSITIONS, held_out_size(self.task))
        batches = held_out(self.task, self.key, "validation", positions)
        larger = score_batches(model, self.task, batches)[0]
        return target.is_met(larger, self.task.objective, margin=2)


def as_row(scores: Scores) -> dict[str, float | None]:
    """Scores as `metrics.jsonl` holds them."""
    return {
        f"validation_{name}": value if math.isfinite(value) else None
        for name, value in scores.items()
        if not name.endswith("_stderr")
    }
