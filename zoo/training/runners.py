"""Running spans of one stage on the devices, for seeds whose states come and go as host arrays."""

import threading
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zoo.recipe import Stage
from zoo.task import Task
from zoo.training import second_order
from zoo.training.batches import key_for
from zoo.training.optimizers import Optimizer
from zoo.training.progress import Progress
from zoo.training.steps import Span, TrainState, compiled_steps, is_small
from zoo.training.update import Schedule

# Threads take turns at a first call, so that a function is traced and compiled once.
compiling = threading.Lock()


class FirstOrder:
    """Runs the compiled steps, for several seeds at once if there are several.

    Each seed has its own stage, and those differ in nothing but the rate.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        optimizer: Optimizer,
        origin: int,
        group: Sequence[Progress],
        tasks: Sequence[Task],
        devices: Sequence[Any],
    ) -> None:
        self.origin, self.count, self.devices = origin, len(group), devices[: len(group)]
        size = stages[0].batch_size
        self.rule = (self._gather([Schedule.of(stage) for stage in stages]), optimizer, size)
        self.task = self._gather(tasks) if self.count == 1 else self._apart(tasks)
        self.key = self._gather([key_for(seed.seed, "training") for seed in group])
        small = is_small(group[0].state.model, tasks[0], size)
        with compiling:
            self.run = compiled_steps(devices[0].platform, self.count > 1, small)
            self([seed.state for seed in group], 0, 0)

    def __call__(self, states: Sequence[TrainState], start: int, stop: int) -> list[TrainState]:
        span = Span(*(np.asarray(step, np.int32) for step in (self.origin, start, stop)))
        # The call itself moves host arrays to one device several times faster than `device_put`.
        state = states[0] if self.count == 1 else self._gather(states)
        state = self.run(state, self.task, self.key, span, *self.rule)
        arrays, rest = eqx.partition(state, eqx.is_array)
        arrays = jax.device_get(arrays)
        if self.count == 1:
            return [eqx.combine(arrays, rest)]
        return [
            eqx.combine(jax.tree.map(lambda x, i=i: x[i, ...], arrays), rest)
            for i in range(self.count)
        ]

    def _apart(self, tasks: Sequence[Task]) -> tuple[Any, Any]:
        """The seeds' own arrays, stacked, and the rest, such as a data set that all hold."""

        def is_own(first: Any, *others: Any) -> bool:
            return eqx.is_array(first) and any(other is not first for other in others)

        own = jax.tree.map(is_own, *tasks)
        arrays, rest = eqx.partition(eqx.filter(tasks[0], own, inverse=True), eqx.is_array)
        shared = eqx.combine(jax.device_put(arrays, self._sharding()), rest)
        return self._gather([eqx.filter(task, own) for task in tasks]), shared

    def _sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), ("seeds",)), PartitionSpec(*axes))

    def _gather(self, trees: Sequence[Any]) -> Any:
        """One tree on the devices. The last seed is repeated until every device has as many."""
        arrays = [eqx.filter(tree, eqx.is_array) for tree in trees]
        if self.count == 1:
            return eqx.combine(jax.device_put(arrays[0], self.devices[0]), trees[0])
        arrays += arrays[-1:] * (-self.count % len(self.devices))
        stacked = jax.tree.map(
            lambda *xs: np.stack(xs) if isinstance(xs[0], np.ndarray) else jax.numpy.stack(xs),
            *arrays,
        )
        return eqx.combine(jax.device_put(stacked, self._sharding("seeds")), trees[0])


class SecondOrder:
    """Runs Levenberg-Marquardt steps for a single seed. Its optimiser state is the damping."""

    def __init__(self, stage: Stage, origin: int, seed: int, task: Task) -> None:
        self.stage, self.origin, self.task = stage, origin, task
        self.key = key_for(seed, "training")

    def __call__(self, states: Sequence[TrainState], start: int, stop: int) -> list[TrainState]:
        ((model, damping, tally),) = states
        for step in range(start, stop):
            penalty = float(Schedule.of(self.stage).at(step - self.origin)[1])
            key = jax.random.fold_in(self.key, step)
            model, damping, loss = second_order.levenberg_marquardt_step(
                model, self.task, key, self.stage.batch_size, float(damping), penalty
            )
            damping, tally = np.asarray(damping, np.float32), tally.add(np.float32(loss), step)
        return [TrainState(model, damping, jax.device_get(tally))]
