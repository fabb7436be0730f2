"""The host side of training: stages, spans of about a second, logging and validation."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from zoo.hooks import Prunable, Shrinkable
from zoo.model import spectral_radius
from zoo.recipe import Stage
from zoo.task import Task, is_finite, sequence_length
from zoo.training.batches import draw, key_for
from zoo.training.job import Job
from zoo.training.progress import Best, Progress, fresh_state
from zoo.training.runners import FirstOrder, SecondOrder
from zoo.training.validation import Watcher, as_row

SPAN_SECONDS = 0.7
LOGS_PER_STAGE = 100

# Validation reads about this share of the sequences that training does, and without a gradient.
_WATCHED_SHARE = 1 / 8

# Counting live units takes a pass for each, which only a long stage can afford at every log.
_COUNTED_STEPS, _LIVE_SHARE = 100_000, 1e-3


def train_seeds(
    jobs: Sequence[Job], group: Sequence[Progress], tasks: Sequence[Task], devices: Sequence[Any]
) -> Iterator[list[Progress]]:
    """Train seeds that stand at one step to the end, yielding them after every span.

    Several seeds are vmapped and sharded over the devices. Their jobs differ at most in the rate.
    A seed that has diverged, or met the job's target, stays as it was then.
    """
    job, group, step = jobs[0], list(group), group[0].step
    first = job.recipe.stages[0]
    budget = round(_WATCHED_SHARE * first.batch_size * first.steps / LOGS_PER_STAGE)
    watchers = [Watcher(task, seed.seed, budget) for seed, task in zip(group, tasks, strict=True)]
    while step < job.recipe.steps and not all(seed.ended_early for seed in group):
        origin, stage = job.recipe.stage_at(step)
        end, interval = origin + stage.steps, math.ceil(stage.steps / LOGS_PER_STAGE)
        if optimizer := job.optimizer(stage):
            stages = [own.recipe.stage_at(step)[1] for own in jobs]
            advance = FirstOrder(stages, optimizer, origin, group, tasks, devices)
        else:
            advance = SecondOrder(stage, origin, group[0].seed, tasks[0])
        allowance = 1
        while step < end and not all(seed.ended_early for seed in group):
            last_log = step - (step - origin) % interval
            next_log = min(last_log + interval, end)
            stop, began = min(step + allowance, next_log), time.perf_counter()
            states = advance([seed.state for seed in group], step, stop)
            pace = (stop - step) / (time.perf_counter() - began)
            allowance, step = max(1, int(SPAN_SECONDS * pace)), stop
            for index, (seed, state, task) in enumerate(zip(group, states, tasks, strict=True)):
                if seed.ended_early:
                    continue
                seed = replace(seed, step=step, state=state, pace=pace)
                if step == next_log and not seed.diverged_at:
                    seed = _log(seed, step - last_log)
                if step == next_log and not seed.diverged_at:
                    seed = _validate(job, seed, watchers[index])
                    if stage.steps >= _COUNTED_STEPS:
                        seed = _count_units(seed, task)
                if step == end and not seed.diverged_at:
                    seed = _end_stage(job, stage, seed, task)
                group[index] = seed
            yield list(group)


def _log(seed: Progress, steps: int) -> Progress:
    model, tally = seed.state.model, seed.state.tally
    weights = jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))
    steps -= int(np.asarray(tally.unscored))
    loss = float(np.asarray(tally.loss_sum)) / steps if steps else None
    row = {"seed": seed.seed, "step": seed.step, "loss": loss}
    if not all(np.isfinite(np.asarray(weight)).all() for weight in weights):
        tally = tally._replace(diverged_at=np.asarray(seed.step, np.int32))
    elif (radius := spectral_radius(model)) is not None:
        row["spectral_radius"] = radius
    state = seed.state._replace(
        tally=tally._replace(loss_sum=np.zeros((), np.float32), unscored=np.zeros((), np.int32))
    )
    return replace(seed, state=state, history=(*seed.history, row))


def _validate(job: Job, seed: Progress, watcher: Watcher) -> Progress:
    """Add validation scores to the last row, and act on them."""
    model, best = seed.state.model, seed.best
    scores = watcher.scores(model)
    stopped = bool(job.stop_at and watcher.confirms(job.stop_at, model, scores))
    if is_finite(watcher.task) and (stopped or scores["loss"] < (best.loss if best else math.inf)):
        best = Best(seed.step, scores["loss"], model)
    history = (*seed.history[:-1], seed.history[-1] | as_row(scores))
    return replace(seed, history=history, best=best, stopped=stopped)


def _next_inputs(seed: Progress, task: Task) -> Float[Array, "batch time in"]:
    """The examples of the next step: pruning sees nothing that training does not."""
    key = jax.random.fold_in(key_for(seed.seed, "training"), seed.step)
    return eqx.filter_jit(draw)(task, key, max(2, min(128, 8192 // sequence_length(task)))).inputs


def _count_units(seed: Progress, task: Task) -> Progress:
    if not isinstance(model := seed.state.model, Prunable):
        return seed
    counts = model.live_units(_next_inputs(seed, task), _LIVE_SHARE)
    row = seed.history[-1] | {f"live_{kind}_units": count for kind, count in counts.items()}
    return replace(seed, history=(*seed.history[:-1], row))


def _end_stage(job: Job, stage: Stage, seed: Progress, task: Task) -> Progress:
    model = seed.state.model
    if stage.shrink and isinstance(model, Shrinkable):
        model = model.shrink(_next_inputs(seed, task), stage.shrink)
    elif seed.step == job.recipe.steps:
        return seed
    following = job.optimizer(job.recipe.stage_at(seed.step)[1])
    return replace(seed, state=fresh_state(model, following, seed.state.tally))
