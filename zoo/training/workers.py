"""Spreading a job's seeds over cores or devices, while the caller's thread stays free."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import jax

from zoo import interrupts
from zoo.errors import RunError, summarise
from zoo.model import on_device
from zoo.task import Task
from zoo.training.assessment import assess, position_scores, refusal, unscored
from zoo.training.batches import draw_compact, held_out, key_for
from zoo.training.compiling import run_once
from zoo.training.devices import cores
from zoo.training.examples import count_fault, value_fault
from zoo.training.job import Job
from zoo.training.loop import train_seeds
from zoo.training.progress import Progress, fresh_state
from zoo.training.results import SeedResult
from zoo.training.runners import compiling
from zoo.training.scoring import score_batches

_WORTH_PREPARING = 3
"""Seconds of training left, from which work for the end is done ahead."""


@dataclass(frozen=True)
class Finished:
    """A seed that has ended, with its result and any loss by position."""

    progress: Progress
    result: SeedResult
    by_position: dict[str, Any] | None = None


@dataclass(frozen=True)
class Scoring:
    """A seed that has trained, and the share of its scoring that is done."""

    progress: Progress
    share: float


class Pending(NamedTuple):
    """A seed that is still to train, from its progress or else from the start."""

    job: Job
    seed: int
    progress: Progress | None

    @property
    def step(self) -> int:
        return self.progress.step if self.progress else 0


Event: TypeAlias = Progress | Scoring | Finished


class _Stopped(Exception):
    """Ends a thread whose events nobody reads any more."""


def side_by_side(devices: Sequence[Any]) -> bool:
    """Whether seeds are vmapped. Small steps gain little from a second core, so not on one CPU."""
    return len(devices) > 1 or devices[0].platform != "cpu"


def run_seeds(
    pending: Sequence[Pending], devices: Sequence[Any], room: int
) -> Generator[tuple[Job, Event], None, None]:
    """Train and score these seeds, whose jobs differ at most in the rate.

    At most `room` seeds train at once. Closing the iterator stops them after their current span.
    """
    # Networks that shrink differ in shape and cannot be vmapped; each device then takes a seed.
    alone = pending[0].job.recipe.guided or not side_by_side(devices)
    if alone:
        groups = [[seed] for seed in pending]
        threads = len(cores()) if devices[0].platform == "cpu" else len(devices)
    else:
        step = attrgetter("step")
        level = [list(seeds) for _, seeds in groupby(sorted(pending, key=step), step)]
        groups = [seeds[i : i + room] for seeds in level for i in range(0, len(seeds), room)]
        threads = 1
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stop = threading.Event()

    def tell(job: Job, event: Event) -> None:
        events.put((job, event))
        if stop.is_set():
            raise _Stopped

    def work(index: int, seeds: list[Pending]) -> None:
        own = [devices[index % len(devices)]] if alone else devices
        try:
            with seeds[0].job.settings(own[0]):
                _run_group(seeds, own, tell)
        except BaseException as error:
            events.put(error)

    pool, spare = ThreadPoolExecutor(min(threads, room)), len(groups) < min(threads, room)
    try:
        for index, seeds in enumerate(groups):
            pool.submit(work, index, seeds)
        remaining = len(pending)
        while remaining:
            interrupts.check()
            try:
                message = events.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(message, BaseException):
                raise RunError(f"training failed: {summarise(message)}") from message
            job, event = message
            if spare and isinstance(event, Progress) and event.history:
                spare = False
                if job.recipe.steps - event.step > _WORTH_PREPARING * (event.pace or 0):
                    pool.submit(_prepare_scoring, job, event, devices[0])
            remaining -= isinstance(event, Finished)
            yield job, event
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _run_group(
    pending: Sequence[Pending], devices: Sequence[Any], tell: Callable[[Job, Event], None]
) -> None:
    jobs, group, tasks = list[Job](), list[Progress](), list[Task]()
    with compiling:
        # One for each seed, whatever the rate, so that its arrays are held once.
        built = {seed: pending[0].job.build_task(seed) for seed in {x.seed for x in pending}}
        for job, seed, progress in pending:
            progress = progress or _start(job, seed, built[seed])
            if not progress.step and (result := refusal(progress.state.model, built[seed], seed)):
                tell(job, Finished(progress, result))
                continue
            jobs.append(job)
            group.append(progress)
            tasks.append(built[seed])
    if not group:
        return
    latest = group
    for latest in train_seeds(jobs, group, tasks, devices):
        for job, seed in zip(jobs, latest, strict=True):
            tell(job, seed)
    for job, seed, task in zip(jobs, latest, tasks, strict=True):
        tell(job, _conclude(job, seed, task, partial(tell, job)))


@contextmanager
def compiling_ahead(job: Job, device: Any) -> Iterator[None]:
    """During the block, compile a seed's start on another core. Any fault shows again later."""
    with ThreadPoolExecutor(1) as pool:

        def start() -> None:
            with job.settings(device):
                _start(job, job.seeds[0], job.build_task(job.seeds[0]))

        pool.submit(start)
        yield


def _start(job: Job, seed: int, task: Task) -> Progress:
    optimizer = job.optimizer(job.recipe.stages[0])
    return Progress(seed, 0, fresh_state(job.build_model(seed, task), optimizer))


def _prepare_scoring(job: Job, seed: Progress, device: Any) -> None:
    """Compile the baselines on a core that training leaves idle. Any fault shows again later."""
    with job.settings(device):
        task = job.build_task(seed.seed)
        batch = next(held_out(task, key_for(seed.seed, "validation"), "test", 1))
        score_batches(on_device(seed.state.model), task, [batch], with_baselines=True)


def _conclude(job: Job, seed: Progress, task: Task, tell: Callable[[Event], None]) -> Finished:
    model = on_device(seed.reported)
    if step := seed.diverged_at:
        key = jax.random.fold_in(key_for(seed.seed, "training"), step - 1)
        batch = run_once(draw_compact)(task, key, job.recipe.stage_at(step - 1)[1].batch_size)
        fault = value_fault(task, batch) or count_fault(task, batch)
        error = fault and f"the task is at fault: {fault}"
        return Finished(seed, unscored(seed.seed, "diverged", step, model, error))
    result = assess(job, model, task, seed.seed, seed.step, lambda x: tell(Scoring(seed, x)))
    if result.status != "done":
        return Finished(seed, result)
    result = replace(result, best_step=seed.best.step if seed.best else None)
    return Finished(seed, result, position_scores(job, model, task, seed.seed))
