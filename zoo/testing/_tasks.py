"""The checks of a task."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from zoo.task import is_finite, validate_example, with_one_hot
from zoo.testing._models import differ_anywhere
from zoo.training.batches import held_out
from zoo.training.building import at_once
from zoo.training.compiling import run_once
from zoo.training.examples import count_fault, value_fault
from zoo.training.losses import position_metrics


class TaskChecks:
    """Each check returns a problem or `None`."""

    def __init__(self, build: Callable[[Any], Any], build_again: Callable[[Any], Any]) -> None:
        self.build, self.build_again = build, build_again

    def checks(self) -> dict[str, Callable[[], str | None]]:
        return {
            "shapes under jit": self.shapes,
            "values": self.values,
            "keys": self.keys,
            "scored suffix": lambda: count_fault(self.task, self.batch),
            "splits": self.splits,
            "baselines and reference": self.predictors,
        }

    def draw(self, task: Any) -> Any:
        # A new function each time, so that the task's Python code runs again.
        sample = run_once(lambda key: jax.vmap(task.sample)(jax.random.split(key, 32)))
        return jax.device_get(sample(jax.random.key(1)))

    def shapes(self) -> None:
        self.task = at_once(self.build, jax.random.key(0))
        validate_example(self.task, jax.eval_shape(self.task.sample, jax.random.key(0)))
        self.batch = self.draw(self.task)

    def values(self) -> str | None:
        if not self.batch.weights.any():
            return "all weights are 0, so nothing is scored: some must be positive."
        return value_fault(self.task, self.batch)

    def keys(self) -> str | None:
        rebuilt = at_once(self.build_again, jax.random.key(0))
        if differ_anywhere(self.batch, self.draw(rebuilt), 0):
            return "the same keys give other examples. All randomness must come from the keys."
        if (self.batch.inputs == self.batch.inputs[0]).all():
            return "every key gives the same inputs. Draw them from the key that sample is given."
        return None

    def splits(self) -> str | None:
        if not is_finite(self.task):
            return None
        for split in ("validation", "test"):
            batch = next(held_out(self.task, jax.random.key(0), split, 1))
            validate_example(self.task, jax.tree.map(lambda x: x[0], batch))
            fault = value_fault(self.task, batch)
            if fault:
                return f"in the {split} split, {fault}"
        return None

    def predictors(self) -> str | None:
        named = {
            f"baseline '{name}'": predictor for name, predictor in self.task.baselines().items()
        }
        layer = self.task.reference()
        if layer is not None:
            named["reference()"] = layer
        example = with_one_hot(self.task, jax.tree.map(lambda x: x[0], self.batch))
        for name, predictor in named.items():
            outputs = run_once(lambda xs, predictor=predictor: predictor(xs))(example.inputs)
            expected = (len(example.inputs), self.task.out_size)
            if outputs.shape != expected:
                return f"{name} must return shape {expected}, not {outputs.shape}."
            metrics, _ = run_once(position_metrics)(self.task, outputs, example)
            if not np.isfinite(metrics["loss"]).all():
                return f"the loss of {name} is not finite."
        return None
