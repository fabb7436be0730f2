"""What can be wrong with the values in a task's examples."""

import jax
import numpy as np

from zoo.errors import ZooError
from zoo.task import CrossEntropy, Example, Task, has_ids


class BadExample(ZooError):
    """An example that cannot be scored, which the check before training did not meet."""

    def __str__(self) -> str:
        return f"the task is at fault: {self.args[0]}"


def value_fault(task: Task, batch: Example) -> str | None:
    """Why a batch cannot be learned from or scored, if there is a reason."""
    batch = jax.device_get(batch)
    weights = np.asarray(batch.weights, float)
    if (bad := weights[~(np.isfinite(weights) & (weights >= 0))]).size:
        return f"weights must be finite and not negative, but one is {bad[0]}."
    if not np.isfinite(inputs := np.asarray(batch.inputs)).all():
        return "an input is not finite."
    if has_ids(batch) and (bad := inputs[(inputs < 0) | (inputs.astype(int) >= task.in_size)]).size:
        return f"the token id {bad[0]} lies outside 0 to {task.in_size - 1}."
    if batch.targets.shape[:2] != weights.shape:
        return None  # Only an objective of the task's own knows what such targets mean.
    targets = np.asarray(batch.targets)[weights != 0]
    if not np.isfinite(targets).all():
        return "a scored target is not finite."
    if not isinstance(task.objective, CrossEntropy):
        return None
    if targets.ndim > 1:
        sound = (targets >= 0).all() and targets.any(-1).all()
        return None if sound else "a scored target's probabilities are negative or all zero."
    if (bad := targets[(targets < 0) | (targets >= task.out_size)]).size:
        return (
            f"the label {bad[0]} lies outside the classes 0 to {task.out_size - 1}. "
            "To leave a position unscored, give it the weight 0."
        )
    return None


def count_fault(task: Task, batch: Example) -> str | None:
    """Why a batch scores more than its task declares, if it does."""
    suffix = task.scored_suffix
    if suffix and np.asarray(batch.weights)[:, :-suffix].any():
        return f"scored_suffix is {suffix}, but an earlier position has a weight."
    most, found = task.max_scored, np.count_nonzero(batch.weights, axis=1).max()
    if most and found > most:
        return f"max_scored is {most}, but an example has {found} weights."
    return None
