"""Scoring a stored run again, under one setting of its task or several."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxtyping import PRNGKeyArray

from zoo.api.session import describe_run
from zoo.api.stored import failed, is_last, newest_checkpoint, open_job, started_seeds
from zoo.errors import ZooError
from zoo.registry import Factory
from zoo.registry.data_file import DataFile
from zoo.registry.options import settings
from zoo.registry.values import positive_count
from zoo.runs.directory import RunDirectory
from zoo.task import Task, is_finite
from zoo.training.assessment import assess, position_scores
from zoo.training.devices import memory_limit, select_devices
from zoo.training.identity import entry_to_json
from zoo.training.job import Footprint, Job
from zoo.training.results import Result, SeedResult, Status
from zoo.training.storage import (
    Code,
    restore_model,
)
from zoo.training.vetting import check_for_scoring

MAX_SETTINGS = 256


def evaluate(
    run_dir: str | Path,
    *,
    task_options: Mapping[str, Any] | None = None,
    model: str | Factory | None = None,
    task: str | Factory | None = None,
    layer: Any = None,
    eval_size: int | None = None,
    device: str = "auto",
    progress: Callable[[Status], None] | None = None,
) -> Result:
    """Score a run's models beside the baselines, on its task with some options changed.

    An option may have several values, as in `{"length": [32, 64]}`; see `Result.curve`.
    Another file of data is scored whole, beside baselines fitted to the run's own training data.
    `model`, `layer` and `task` name the code of a run that was not made from registered names.
    """
    began, run = time.monotonic(), RunDirectory(run_dir)
    record = run.read()
    devices = select_devices(device)
    job, memory = open_job(run, Code(model, task, layer)), memory_limit(devices[0])
    job = replace(job, eval_size=positive_count("eval_size", eval_size) or job.eval_size)
    points = scored_settings(job, task_options or {}, Footprint(**record["footprint"]), memory)
    ended = {entry["seed"]: entry["step"] for entry in record["result"]["seeds"]}
    positions = [dict[str, Any]() for _ in points]

    def one(seed: int) -> list[SeedResult]:
        """The seed under each setting."""
        if entry := failed(record, seed):
            return [SeedResult(**entry)] * len(points)
        checkpoint = newest_checkpoint(run, record, seed)
        network, step = restore_model(points[0].job, checkpoint), checkpoint.record["step"]
        error = None
        if step < ended.get(seed, 0):
            error = (
                f"its last checkpoint is lost, so these are the scores of step {step:,}. "
                f"Train the rest again with: {run.resume_command()}"
            )
        status = "done" if is_last(record, checkpoint) else "unfinished"
        best_step, results = checkpoint.record.get("best", {}).get("step"), []
        trained_on = job.build_task(seed)
        for (options, own, _), curves in zip(points, positions, strict=True):

            def report(share: float) -> None:
                if progress:
                    share = (len(results) + share) / len(points)
                    progress(Status(run.path, step, job.recipe.steps, seed, step, scored=share))

            built = own.build_task(seed) if options else trained_on
            result = assess(own, network, built, seed, step, report, trained_on)
            if result.status == "done":
                result = replace(result, status=status, error=error, best_step=best_step)
                if curve := position_scores(own, network, built, seed):
                    curves[str(seed)] = curve
            results.append(result)
        return results

    with job.settings(devices[0]):
        by_setting = list(zip(*map(one, started_seeds(run, record)), strict=True))
    curve = [
        {
            "options": point.options,
            "seeds": [s.to_json() for s in seeds],
            "state_size": point.state_size,
        }
        | ({"by_position": curves} if curves else {})
        for point, seeds, curves in zip(points, by_setting, positions, strict=True)
    ]
    result = describe_run(run, job, round(time.monotonic() - began, 2), list(by_setting[0]))
    return replace(result, curve=curve, trials=None)


@dataclass(frozen=True, eq=False)
class _Rescored(Job):
    """A job whose task is the one that the trained task names for scoring, if it names one."""

    trained: Job = field(kw_only=True)
    changed: Mapping[str, Any] = field(kw_only=True)

    def _task(self, key: PRNGKeyArray) -> Task:
        task = self.trained._task(key).for_scoring(self.changed)
        return super()._task(key) if task is None else task


def _rescored(job: Job, options: Mapping[str, Any]) -> Job:
    """The job that scores this one's models under other task options."""

    def content(value: Any) -> Any:
        return value.digest if isinstance(value, DataFile) else value

    own = job.with_task_options(options)
    if not options or not is_finite(job.task_outline):
        return own
    changed = {
        name: value
        for name, value in own.task_options.items()
        if name in options and content(value) != content(job.task_options[name])
    }
    same = {member.name: getattr(own, member.name) for member in fields(own)}
    return _Rescored(**same, trained=job, changed=changed) if changed else own


class Setting(NamedTuple):
    """Task options under which trained models are scored, as JSON, and the job with those."""

    options: dict[str, Any]
    job: Job
    state_size: int


def scored_settings(
    job: Job, given: Mapping[str, Any], trained: Footprint, memory: int
) -> list[Setting]:
    """Each combination of the given task options, checked for scoring the job's models."""
    if len(combinations := settings(job.task.options, given)) > MAX_SETTINGS:
        raise ZooError(
            f"these are {len(combinations):,} settings, past the limit of {MAX_SETTINGS}."
        )
    found = []
    for options in combinations:
        own = _rescored(job, options)
        size = check_for_scoring(own, trained, memory).state_size
        stored = entry_to_json(own.task, own.task_options)["options"]
        found.append(Setting({name: stored.get(name) for name in options}, own, size))
    return found
