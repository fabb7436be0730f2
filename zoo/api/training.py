"""Starting and continuing runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from zoo.api.planning import centre_of_search, plan, with_layer
from zoo.api.search import search_rate
from zoo.api.session import Session, refuse_edited_code, require_tensorboard, train_sessions
from zoo.api.warm_start import initial_weights, lengthen
from zoo.errors import ZooError
from zoo.ops import ScanMethod
from zoo.recipe import Recipe
from zoo.registry import Factory
from zoo.registry.provenance import one_version
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory, exclusive, pattern_of
from zoo.training.devices import free_compiled_code, memory_limit, select_devices
from zoo.training.job import Footprint, Job
from zoo.training.rates import is_auto
from zoo.training.results import Result, Status
from zoo.training.storage import Code, job_to_json, package_versions, stored_job
from zoo.training.vetting import check_decay, check_shapes, check_values
from zoo.training.workers import compiling_ahead


@one_version()
def train(
    model: str | Factory | None = None,
    task: str | Factory | None = None,
    *,
    layer: Any = None,
    model_options: Mapping[str, Any] | None = None,
    task_options: Mapping[str, Any] | None = None,
    recipe: str | Recipe = "fast",
    steps: int | None = None,
    batch_size: int | None = None,
    optimizer: Any = None,
    lr: float | str | None = None,
    weight_decay: float | None = None,
    stop_at: str | Mapping[str, float] | None = None,
    init_from: str | Path | None = None,
    eval_size: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    device: str = "auto",
    out: str | Path | None = None,
    precision: str = "highest",
    scan: ScanMethod = "auto",
    kernels: str = "auto",
    tensorboard: bool = False,
    progress: Callable[[Status], None] | None = None,
) -> Result:
    """Train a model on a task, score it beside the task's baselines, and store the run.

    Bad input raises `ZooError` before any file is made. A `KeyboardInterrupt` saves the run for
    `resume` on its way out.

    Args:
        model: A registered name, `module:factory`, `file.py:factory`, or a factory.
        task: The same for the task.
        layer: Instead of `model`, a layer or a pattern of layers for the model `stack`: names or
            paths joined by `+`, a factory, or a list of those.
        model_options: Keyword arguments of the model's factory.
        task_options: Keyword arguments of the task's factory.
        recipe: `fast`, `general`, `paper`, or a `zoo.training.Recipe`.
        steps: Replaces the recipe's, as do `batch_size` and `weight_decay`.
        optimizer: A name, a path, a function from the learning rate to an Optax transformation,
            or such a transformation.
        lr: The peak rate, or `auto` to search for the one that does best on validation data.
        stop_at: A validation score at which a seed is done, such as `accuracy=0.99`.
        init_from: A run whose weights this one starts from.
        eval_size: The number of scored positions in the held-out set.
        seed: The first seed.
        seeds: How many consecutive seeds train, independently.
        device: `auto`, `cpu` or `gpu`.
        out: The run directory; a new one under `runs/` by default.
        precision: Of matrix products. `high` and `default` allow TF32 on a GPU.
        scan: Overrides the ops' choice of algorithm.
        kernels: `auto` for any that are installed, a plugin's name, or `reference` for none.
        tensorboard: Also write TensorBoard events into the run directory.
        progress: Called as training goes.
    """
    if task is None:
        raise ZooError("name a task. See: zoo list tasks")
    model, model_options = with_layer(model, layer, model_options)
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
        kernels=kernels,
        steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=None if is_auto(lr) else lr,
        stop_at=stop_at,
        eval_size=eval_size,
        weight_decay=weight_decay,
    )
    if tensorboard:
        require_tensorboard()
    devices = select_devices(device)
    free_compiled_code()
    search = {"search": {"centre": centre_of_search(job)}} if is_auto(lr) else {}
    footprint = check_shapes(job, memory_limit(devices[0]), device=devices[0])
    with compiling_ahead(job, devices[0]):
        check_values(job, devices[0])
    check_decay(job)
    weights = None if init_from is None else initial_weights(job, init_from)
    job = replace(job, initial=weights.record["source"]) if weights else job
    run = create_run(job, footprint, out, weights, tensorboard=tensorboard, **search)
    with exclusive(run.path, "run"):
        return _finish(run, job, devices, progress)


def create_run(
    job: Job,
    footprint: Footprint,
    out: str | Path | None,
    weights: Checkpoint | None = None,
    **extra: Any,
) -> RunDirectory:
    """A run directory that holds the job, any initial weights, and no progress yet."""
    record = job_to_json(job) | {
        "tensorboard": False,
        "footprint": asdict(footprint),
        "versions": package_versions(),
        "device": None,
        "result": {"seconds": 0.0, "seeds": []},
    }
    name = f"{pattern_of(record) or job.model.name}-{job.task.name}"
    return RunDirectory.create(out, name, record | extra, weights.to_bytes() if weights else None)


def _finish(
    run: RunDirectory, job: Job, devices: Sequence[Any], progress: Callable[[Status], None] | None
) -> Result:
    if _is_searching(run):
        job = search_rate(run, job, devices, progress)
    return Session(run, job, devices, progress).run()


def _is_searching(run: RunDirectory) -> bool:
    return "rates" not in run.read().get("search", {"rates": ()})


def resume(
    run_dir: str | Path,
    *,
    model: str | Factory | None = None,
    task: str | Factory | None = None,
    layer: Any = None,
    optimizer: Any = None,
    steps: int | None = None,
    device: str = "auto",
    progress: Callable[[Status], None] | None = None,
) -> Result:
    """Continue a run from its checkpoints. A finished run returns its result.

    `model`, `layer`, `task` and `optimizer` name the code of a run that was not made from
    registered names. If that code has been edited, training on is refused. With `steps`, the run
    goes on to that many steps in all: past any `stop_at`, and in a new stage from its end. Any
    result that it had is kept, as a run under `earlier/`.
    """
    run = RunDirectory(run_dir)
    job = stored_job(run, Code(model, task, layer, optimizer), training=True)
    devices = select_devices(device)
    free_compiled_code()
    with exclusive(run.path, "run"):
        if steps is not None:
            if _is_searching(run):
                raise ZooError(f"first finish the search for a rate: {run.resume_command()}")
            refuse_edited_code(run, job)
            job = lengthen(run, job, steps)
        return _finish(run, job, devices, progress)


def resume_together(runs: Sequence[Path], code: Code, devices: Sequence[Any]) -> None:
    """Train runs that differ at most in rate and seeds as one batch, as far as memory allows."""
    with ExitStack() as locks:
        sessions = []
        for run in map(RunDirectory, runs):
            locks.enter_context(exclusive(run.path, "run"))
            job = stored_job(run, code, training=True)
            sessions.append(Session(run, job, devices, None))
        train_sessions(sessions)
