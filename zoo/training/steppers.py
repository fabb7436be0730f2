"""Taking a span of steps on the devices, for seeds whose states come and go as host arrays."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zoo.config import Stage
from zoo.task import Task, example_outline
from zoo.training.batches import key_for, training_batches
from zoo.training.compiling import Skeleton, arrays_of, brief_options, run_on_arrays
from zoo.training.losses import Criterion
from zoo.training.optimizers import Optimizer
from zoo.training.second_order import levenberg_marquardt_step
from zoo.training.step import (
    Span,
    TrainState,
    compiled_steps,
    hyperparameters,
    is_small,
    penalty,
    take_steps,
)

Stepper: TypeAlias = Callable[[Sequence[TrainState], int, int], list[TrainState]]
"""From each seed's state, a first step and a last, to the states after those steps."""

compiling = threading.Lock()
"""Threads take turns at a first call, so that a function is traced and compiled once."""

_MOST_FED_STEPS = 5000

# The host feeds at most so many steps in one call, with at most so many values in all.
_FED_STEPS, _FED_VALUES = 64, 2**22


def is_fed(stage: Stage, seeds: int, device: Any) -> bool:
    """Whether a stage's batches are drawn apart from its steps, by `fed`.

    That saves seconds of compiling, and costs about a tenth of a millisecond at each step.
    """
    return device.platform == "cpu" and seeds == 1 and stage.steps <= _MOST_FED_STEPS


def fed(
    optimizer: Optimizer, stage_start: int, stage: Stage, seed: int, state: TrainState, task: Task
) -> Stepper:
    """One seed's steps on a CPU, in a compiled loop that the host feeds with blocks of batches.

    That loop holds none of the task's code, so tasks of one criterion and shape share it.
    """
    key, skeleton = key_for(seed, "training"), Skeleton.of(state)
    run, shapes = compile_fed(optimizer, stage, state, task)
    block, batches = shapes[0].shape[0], training_batches(task, key, stage.batch_size)
    constants = map(arrays_of, (Criterion.of(task), key, hyperparameters(stage), optimizer))
    constants = jax.device_put(list(constants))

    def advance(states: Sequence[TrainState], start: int, stop: int) -> list[TrainState]:
        arrays = arrays_of(states)
        for origin in range(start - start % block, stop, block):
            first, last = max(origin, start), min(origin + block, stop)
            data = [np.zeros(x.shape, x.dtype) for x in shapes]
            for whole, part in zip(data, batches(first, last), strict=True):
                whole[first - origin : last - origin] = part
            arrays = run(arrays, data, list(Span.of(stage_start, first, last)), *constants)
        return [skeleton.fill(jax.device_get(arrays))]

    return advance


def compile_fed(
    optimizer: Optimizer, stage: Stage, state: TrainState, task: Task
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """`take_steps` on arrays, and the shapes of its batches. The state and task may be outlines."""
    example = example_outline(task)
    values = stage.batch_size * sum(x.size for x in jax.tree.leaves(example))
    leading = (max(1, min(_FED_STEPS, _FED_VALUES // values)), stage.batch_size)
    batches = jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape, x.dtype), example)
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    numbers = hyperparameters(stage)
    like = (state, batches, Span.of(0, 0, 0), Criterion.of(task), key, numbers, optimizer)
    options = brief_options(is_small(state.model, task, stage.batch_size))
    with compiling:
        run = run_on_arrays(take_steps, options, *like).lower(*map(arrays_of, like)).compile()
    return run, arrays_of(batches)


def first_order(
    optimizer: Optimizer,
    stage_start: int,
    stages: Sequence[Stage],
    seeds: Sequence[int],
    states: Sequence[TrainState],
    tasks: Sequence[Task],
    devices: Sequence[Any],
) -> Stepper:
    """Steps that draw their own batches. Several seeds are vmapped, and sharded over the devices.

    Each seed has its own stage, and those differ in nothing but the learning rate.
    """
    many, devices, batch_size = len(seeds) > 1, devices[: len(seeds)], stages[0].batch_size
    task = _share_tasks(tasks, devices) if many else _stack(tasks, devices)
    keys = _stack([key_for(seed, "training") for seed in seeds], devices)
    numbers = _stack([hyperparameters(stage) for stage in stages], devices)
    run = compiled_steps(devices[0].platform, many, is_small(states[0].model, tasks[0], batch_size))

    def advance(states: Sequence[TrainState], start: int, stop: int) -> list[TrainState]:
        span = Span.of(stage_start, start, stop)
        # The call itself moves host arrays to one device several times faster than `device_put`.
        state = _stack(states, devices) if many else states[0]
        state = run(state, task, keys, span, numbers, optimizer, batch_size)
        arrays, rest = eqx.partition(state, eqx.is_array)
        arrays = jax.device_get(arrays)
        if not many:
            return [eqx.combine(arrays, rest)]
        rows = (jax.tree.map(lambda x, i=i: x[i, ...], arrays) for i in range(len(seeds)))
        return [eqx.combine(row, rest) for row in rows]

    with compiling:
        advance(states, 0, 0)
    return advance


def second_order(stage_start: int, stage: Stage, seed: int, task: Task) -> Stepper:
    """Levenberg-Marquardt steps, for a single seed."""

    def advance(states: Sequence[TrainState], start: int, stop: int) -> list[TrainState]:
        ((model, damping, tally),) = states
        for step in range(start, stop):
            key = jax.random.fold_in(key_for(seed, "training"), step)
            l2 = float(penalty(hyperparameters(stage), step - stage_start))
            model, damping, loss = levenberg_marquardt_step(
                model, task, key, stage.batch_size, float(damping), l2
            )
            damping, tally = np.asarray(damping, np.float32), tally.add(np.float32(loss), step)
        return [TrainState(model, damping, jax.device_get(tally))]

    return advance


def _stack(trees: Sequence[Any], devices: Sequence[Any]) -> Any:
    """One tree on the devices. The last seed is repeated until every device has as many."""
    arrays = [eqx.filter(tree, eqx.is_array) for tree in trees]
    if len(trees) == 1:
        return eqx.combine(jax.device_put(arrays[0], devices[0]), trees[0])
    arrays += arrays[-1:] * (-len(trees) % len(devices))
    stacked = jax.tree.map(
        lambda *xs: np.stack(xs) if isinstance(xs[0], np.ndarray) else jnp.stack(xs), *arrays
    )
    return eqx.combine(jax.device_put(stacked, _sharding(devices, "seeds")), trees[0])


def _share_tasks(tasks: Sequence[Task], devices: Sequence[Any]) -> tuple[Any, Any]:
    """The seeds' own arrays, stacked, and the rest, such as a data set that all of them hold."""

    def is_own(first: Any, *others: Any) -> bool:
        return eqx.is_array(first) and any(other is not first for other in others)

    own = jax.tree.map(is_own, *tasks)
    arrays, rest = eqx.partition(eqx.filter(tasks[0], own, inverse=True), eqx.is_array)
    shared = eqx.combine(jax.device_put(arrays, _sharding(devices)), rest)
    return _stack([eqx.filter(task, own) for task in tasks], devices), shared


def _sharding(devices: Sequence[Any], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("seeds",)), PartitionSpec(*axes))
