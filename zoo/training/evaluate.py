"""`zoo.evaluate`: scoring a stored run again, under one setting of its task or several."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo._validation import dump
from zoo.errors import ZooError
from zoo.registry import Factory
from zoo.registry.options import option_grid
from zoo.runs.directory import RunDirectory
from zoo.runs.result import Result, Status
from zoo.runs.schema import ByPosition, Footprint, ScoredSetting, SeedResult
from zoo.training.assessment import assess
from zoo.training.batches import key_for
from zoo.training.checks import check_shapes
from zoo.training.devices import memory_limit, select_devices
from zoo.training.job import Job
from zoo.training.scoring import measure_baselines
from zoo.training.snapshots import restore_model
from zoo.training.stored import Code, is_last, newest_checkpoint, open_job, started_seeds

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

    Args:
        run_dir: The run directory.
        task_options: The options to change. One may have several values, as in
            `{"length": [32, 64]}`; `Result.curve` then has each combination. Another file of data
            is scored whole, beside baselines fitted to the run's own training data.
        model: The model's code, for a run that was not made from a registered name.
        task: The same for the task.
        layer: The same for the layers of its pattern.
        eval_size: The number of scored positions in the held-out set.
        device: `auto`, `cpu` or `gpu`.
        progress: Called as the scoring goes.
    """
    began, run = time.monotonic(), RunDirectory(run_dir)
    record, where = run.read(), select_devices(device)[0]
    job = open_job(run, Code(model=model, task=task, layer=layer))
    if eval_size is not None:
        job = job.with_config(eval_size=eval_size)
    planned = scoring_jobs(job, task_options or {}, record.footprint, memory_limit(where))
    with job.jax_context(where):
        by_seed = {
            seed: _score_seed(run, job, [own for own, _ in planned], seed, progress)
            for seed in started_seeds(run)
        }
    curve = []
    for index, (_, setting) in enumerate(planned):
        scored = {seed: each[index] for seed, each in by_seed.items()}
        seeds = tuple(result for result, _ in scored.values())
        by_position = {seed: found for seed, (_, found) in scored.items() if found}
        curve.append(replace(setting, seeds=seeds, by_position=by_position))
    result = Result.of(run, list(curve[0].seeds), round(time.monotonic() - began, 2))
    return replace(result, curve=[dump(setting) for setting in curve], trials=None)


def scoring_jobs(
    job: Job, given: Mapping[str, Any], trained: Footprint, memory: int
) -> list[tuple[Job, ScoredSetting]]:
    """For each combination of the given task options, its checked job, and no scores yet."""
    combinations, planned = option_grid(job.task.options, given), []
    if len(combinations) > MAX_SETTINGS:
        raise ZooError(
            f"these are {len(combinations):,} settings, past the limit of {MAX_SETTINGS}."
        )
    for options in combinations:
        own = job.for_scoring(options)
        found = check_shapes(own, memory)
        before, after = (trained.in_size, trained.out_size), (found.in_size, found.out_size)
        if before != after:
            raise ZooError(
                f"these task options give input and output sizes {after}, but the model has "
                f"{before}."
            )
        stored = {name: own.config.task.options.get(name) for name in options}
        planned.append((own, ScoredSetting(stored, (), found.state_size)))
    return planned


def _score_seed(
    run: RunDirectory,
    trained: Job,
    jobs: list[Job],
    seed: int,
    progress: Callable[[Status], None] | None,
) -> list[tuple[SeedResult, ByPosition | None]]:
    """One seed under each job's task."""
    record = run.read()
    if record.failure(seed):
        return [(record.ended[seed], None)] * len(jobs)
    checkpoint = newest_checkpoint(run, seed)
    model, step = restore_model(checkpoint, trained.model_outline, record.recipe), checkpoint.step
    trained_on, scored = trained.build_task(seed), []
    about = {
        "status": "done" if is_last(checkpoint, record) else "unfinished",
        "best_step": checkpoint.metadata.get("best", {}).get("step"),
    }
    if seed in record.ended and step < record.ended[seed].step:
        about["error"] = (
            f"its last checkpoint is lost, so these are the scores of step {step:,}. "
            f"Train the rest again with: {run.resume_command()}"
        )

    def report(share: float) -> None:
        if progress:
            share = (len(scored) + share) / len(jobs)
            progress(Status(run.path, step, record.recipe.steps, seed, step, scored=share))

    for job in jobs:
        task = job.build_task(seed)
        baselines = measure_baselines(task, key_for(seed, "evaluation"), job.config.eval_size)
        result, by_position = assess(
            job.config, model, task, seed, step, baselines, report, trained_on
        )
        scored.append((result if result.failure else replace(result, **about), by_position))
    return scored
