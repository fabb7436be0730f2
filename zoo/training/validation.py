"""Scoring a seed on validation data as it trains, and deciding whether it has met `stop_at`."""

import numpy as np

from zoo.config import Config
from zoo.model import SequenceModel
from zoo.task import Task, is_finite
from zoo.training.batches import held_out, key_for
from zoo.training.scoring import Scores, held_out_size, score_batches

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
        return score_batches(model, self.task, self.batches)[0]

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
        larger, _ = score_batches(model, self.task, batches)
        return sign * (larger[metric] - value) >= 2 * larger[f"{metric}_stderr"]
