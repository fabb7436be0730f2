"""The steps that a `Team` takes together: as its first process asks for them, and in the others."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from zoo import interrupts
from zoo._validation import dump, parse
from zoo.config import Stage, digest
from zoo.errors import RunError, ZooError, summarise
from zoo.task import Task
from zoo.training.batches import key_for
from zoo.training.compiling import Skeleton, arrays_of
from zoo.training.distributed import Team, TeamError
from zoo.training.job import Job
from zoo.training.optimizers import Optimizer
from zoo.training.step import Span, TrainState, hyperparameters, run_steps, state_outline
from zoo.training.steppers import Stepper

# A signal usually reaches every process. The others wait this long for the first one to end them.
_GRACE_SECONDS = 15


def lead(team: Team, job: Job, stage_start: int, stage: Stage, seed: int, task: Task) -> Stepper:
    """One seed's steps in a stage. The state stays on the devices, and is sent when it is new."""
    task, latest = team.replicated(task), None
    about = {"code": _code(job), "seed": seed, "stage": dump(stage), "stage_start": stage_start}

    def advance(states: Sequence[TrainState], start: int, stop: int) -> list[TrainState]:
        nonlocal latest
        message = about | {"span": [start, stop], "new": states[0].model is not latest}
        state = team.together(message, lambda: _take(team, job, task, states[0], message))
        latest = state.model
        return [state]

    return advance


def follow(team: Team, job: Job) -> Path:
    """Take the steps that the first process asks for, and return its run's folder."""
    tasks, state, deadline = dict[int, Task](), None, None
    with job.jax_context(team.mesh.local_devices[0]), interrupts.deferred():
        while "span" in (message := team.listen()):
            if interrupts.received:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if time.monotonic() > deadline:
                    interrupts.check()
            if message["code"] != _code(job):
                raise ZooError("this process has other options, code or data than the first one.")
            if (seed := message["seed"]) not in tasks:
                tasks = {seed: team.replicated(job.build_task(seed))}
            if message["new"] or state is None:
                optimizer = job.optimizer(parse(Stage, message["stage"]))
                state = state_outline(job.model_outline, optimizer)
            state = _take(team, job, tasks[seed], state, message)
    if not message["run"]:
        raise RunError("the first process of this run has stopped, and says why.")
    return Path(message["run"])


def _take(team: Team, job: Job, task: Task, state: TrainState, message: Any) -> TrainState:
    stage = parse(Stage, message["stage"])
    if message["new"]:
        state = Skeleton.of(state).fill(team.first_one_of(arrays_of(state)))
    span = Span.of(message["stage_start"], *message["span"])
    key = key_for(message["seed"], "training")
    trees = (state, task, key, span, hyperparameters(stage))
    run = _compiled(team.mesh, Skeleton.of(trees), job.optimizer(stage), stage.batch_size)
    try:
        arrays = jax.block_until_ready(run(team.replicated(arrays_of(trees))))
    except jax.errors.JaxRuntimeError as error:
        raise TeamError(f"a step on several devices failed: {summarise(error)}") from error
    state = Skeleton.of(state).fill([x.addressable_data(0) for x in arrays])
    return state._replace(tally=jax.device_get(state.tally))


@functools.lru_cache(8)
def _compiled(mesh: Mesh, skeleton: Skeleton, optimizer: Optimizer, batch_size: int) -> Any:
    """`run_steps` on arrays. Left to itself, XLA would also sum inside a loop over time."""

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def steps(arrays: list[Any]) -> list[Any]:
        state, task, key, span, numbers = skeleton.fill(arrays)
        share = batch_size // mesh.size
        return arrays_of(run_steps(state, task, key, span, numbers, optimizer, share))

    return jax.jit(steps)


def _code(job: Job) -> str:
    """A digest of what each process builds for itself."""
    config = job.config
    settings = [config.dtype, config.precision, config.scan, sorted(config.optimizers)]
    return digest([config.model.identity_fields(), config.task.identity_fields(), settings])
