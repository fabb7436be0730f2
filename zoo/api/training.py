"""Starting and continuing runs."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from zoo.api.results import Result, Status
from zoo.api.session import Session, require_tensorboard
from zoo.errors import ZooError, require_positive
from zoo.ops import ScanMethod
from zoo.options import MAX_INTEGER, convert
from zoo.registry import MODELS, TASKS, Factory
from zoo.runs.directory import RunDirectory, exclusive
from zoo.training.devices import memory_limit, select_devices
from zoo.training.job import Footprint, Job
from zoo.training.recipes import Recipe, choose_recipe
from zoo.training.storage import job_from_json, job_to_json, package_versions

MAX_SEEDS = 1024

# A model's special recipe is tuned for its own architecture at any width, not for an ablation.
_WIDTHS = ("hidden_size", "gate_size")


def plan(
    model: str | Factory,
    task: str | Factory,
    *,
    model_options: Mapping[str, Any] | None = None,
    task_options: Mapping[str, Any] | None = None,
    recipe: str | Recipe = "fast",
    seed: int = 0,
    seeds: int = 1,
    precision: str = "highest",
    scan: ScanMethod = "auto",
    **overrides: Any,
) -> Job:
    """Resolve the arguments of `train` into a job. `overrides` go to `choose_recipe`."""
    model_entry, task_entry = MODELS.get(model), TASKS.get(task)
    seed, seeds = convert("seed", seed, int), convert("seeds", seeds, int)
    require_positive(seeds=seeds)
    if seeds > MAX_SEEDS:
        raise ZooError(f"seeds is {seeds}, past the limit of {MAX_SEEDS} in one run.")
    if not 0 <= seed <= MAX_INTEGER - seeds:
        raise ZooError(f"seed must be between 0 and {MAX_INTEGER - seeds}, got {seed}.")
    options = model_entry.resolve(model_options or {})
    defaults = model_entry.options
    special = all(options[k] == defaults[k].default for k in options if k not in _WIDTHS)
    chosen = choose_recipe(recipe, model_entry.name, task_entry.name, special=special, **overrides)
    return Job(
        model_entry,
        model_entry.resolve({**chosen.model_options, **(model_options or {})}),
        task_entry,
        task_entry.resolve(task_options or {}),
        chosen,
        tuple(range(seed, seed + seeds)),
        str(precision).strip().lower(),
        str(scan).strip().lower(),
    )


def train(
    model: str | Factory,
    task: str | Factory,
    *,
    model_options: Mapping[str, Any] | None = None,
    task_options: Mapping[str, Any] | None = None,
    recipe: str | Recipe = "fast",
    steps: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    seed: int = 0,
    seeds: int = 1,
    device: str = "auto",
    out: str | Path | None = None,
    precision: str = "highest",
    scan: ScanMethod = "auto",
    tensorboard: bool = False,
    progress: Callable[[Status], None] | None = None,
) -> Result:
    """Train a model on a task, score it beside the task's baselines, and store the run.

    Bad input raises `ZooError` before any file is made. A `KeyboardInterrupt` saves the run for
    `resume` on its way out.

    Args:
        model: A registered name, `module:factory`, `file.py:factory`, or a factory.
        task: The same for the task.
        model_options: Keyword arguments of the model's factory.
        task_options: Keyword arguments of the task's factory.
        recipe: `fast`, `general`, `paper`, or a `zoo.training.Recipe`.
        steps: Replaces the recipe's, as do `batch_size`, `optimizer`, `lr` and `weight_decay`.
        seed: The first seed.
        seeds: How many consecutive seeds train, independently.
        device: `auto`, `cpu` or `gpu`.
        out: The run directory; a new one under `runs/` by default.
        precision: Of matrix products. `high` and `default` allow TF32 on a GPU.
        scan: Overrides the ops' choice of algorithm.
        tensorboard: Also write TensorBoard events into the run directory.
        progress: Called as training goes.
    """
    job = plan(
        model,
        task,
        model_options=model_options,
        task_options=task_options,
        recipe=recipe,
        seed=seed,
        seeds=seeds,
        precision=precision,
        scan=scan,
        steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
    )
    if tensorboard:
        require_tensorboard()
    devices = select_devices(device)
    run = create_run(job, job.check(memory_limit(devices[0])), out, tensorboard=tensorboard)
    with exclusive(run.path, "run"):
        return Session(run, job, devices, progress).run()


def create_run(
    job: Job, footprint: Footprint, out: str | Path | None, *, tensorboard: bool = False
) -> RunDirectory:
    """A run directory that holds the job and no progress yet."""
    record = job_to_json(job) | {
        "tensorboard": tensorboard,
        "footprint": asdict(footprint),
        "versions": package_versions(),
        "device": None,
        "result": {"seconds": 0.0, "seeds": []},
    }
    return RunDirectory.create(out, f"{job.model.name}-{job.task.name}", record)


def resume(
    run_dir: str | Path,
    *,
    model: str | Factory | None = None,
    task: str | Factory | None = None,
    device: str = "auto",
    progress: Callable[[Status], None] | None = None,
) -> Result:
    """Continue a run from its checkpoints. A finished run returns its result.

    `model` and `task` name the code of a run that was not made from registered names.
    """
    run = RunDirectory(run_dir)
    job = job_from_json(run.read(), model, task)
    devices = select_devices(device)
    with exclusive(run.path, "run"):
        return Session(run, job, devices, progress).run()
