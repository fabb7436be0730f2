"""Spreading a job's seeds over cores or devices, while the caller's thread stays free."""

import math
import queue
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from zoo.errors import RunError, summarise
from zoo.model import on_device
from zoo.training.devices import cores
from zoo.training.job import Job, key_for
from zoo.training.loop import Progress, compiling, fresh_state, train_seeds
from zoo.training.scoring import Scores, loss_by_position, score


@dataclass(frozen=True)
class Finished:
    """A seed that has ended. One that diverged has no scores."""

    progress: Progress
    diverged_at: int | None
    evaluation: Scores
    validation: Scores
    baselines: dict[str, Scores]
    by_position: dict[str, Any] | None = None


def run_job(
    job: Job, pending: Mapping[int, Progress | None], devices: Sequence[Any], room: int
) -> Generator[Progress | Finished, None, None]:
    """Train and score the pending seeds, each from its progress or from the start.

    At most `room` seeds train at once. Closing the iterator stops them after their current chunk.
    """
    # Small steps gain nothing from a second core, so on a CPU each core takes a seed. Networks
    # that shrink differ in shape and cannot be vmapped; each device then takes a seed.
    alone = job.recipe.guided or (len(devices) == 1 and devices[0].platform == "cpu")
    if alone:
        groups = [[seed] for seed in pending]
        threads = len(cores()) if devices[0].platform == "cpu" else len(devices)
    else:
        step = {seed: progress.step if progress else 0 for seed, progress in pending.items()}
        level = [list(g) for _, g in groupby(sorted(step, key=step.__getitem__), step.__getitem__)]
        groups = [seeds[i : i + room] for seeds in level for i in range(0, len(seeds), room)]
        threads = 1
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stop = threading.Event()

    def work(index: int, seeds: list[int]) -> None:
        own = [devices[index % len(devices)]] if alone else devices
        try:
            with job.settings(own[0]):
                for event in _run_group(job, {seed: pending[seed] for seed in seeds}, own):
                    events.put(event)
                    if stop.is_set():
                        return
        except BaseException as error:
            events.put(error)

    pool = ThreadPoolExecutor(min(threads, room))
    try:
        for index, seeds in enumerate(groups):
            pool.submit(work, index, seeds)
        remaining = len(pending)
        while remaining:
            try:
                # A signal that lands on another thread is handled only once this one wakes.
                event = events.get(timeout=0.2)
            except queue.Empty:
                continue
            if isinstance(event, BaseException):
                raise RunError(f"training failed: {summarise(event)}") from event
            remaining -= isinstance(event, Finished)
            yield event
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _run_group(
    job: Job, pending: Mapping[int, Progress | None], devices: Sequence[Any]
) -> Iterator[Progress | Finished]:
    with compiling:
        tasks = [job.build_task(seed) for seed in pending]
        group = [
            progress
            or Progress(seed, 0, fresh_state(job.build_model(seed, task), job.recipe.stages[0]))
            for (seed, progress), task in zip(pending.items(), tasks, strict=True)
        ]
    latest = group
    for latest in train_seeds(job, group, tasks, devices):
        yield from latest
    for seed, task in zip(latest, tasks, strict=True):
        if not seed.diverged_at:
            model = on_device(seed.state.model)
            evaluation, baselines = score(model, task, key_for(seed.seed, "evaluation"))
            if math.isfinite(evaluation["loss"]):
                key = key_for(seed.seed, "validation")
                validation, _ = score(model, task, key, with_baselines=False)
                curves = loss_by_position(model, task, key_for(seed.seed, "evaluation"))
                yield Finished(seed, None, evaluation, validation, baselines, curves)
                continue
        yield Finished(seed, seed.diverged_at or seed.step, {}, {}, {})
