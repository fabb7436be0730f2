"""Opening a stored run, unless its code or data is not what trained it.

To load a model, it must give the outputs in its checkpoint. To score or analyse it, the task must
also draw the same examples. To train on, no file of the user's may have changed at all.
"""

import warnings
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.errors import WAY_OUT, ZooError
from zoo.model import SequenceModel
from zoo.ops.dispatch import choices
from zoo.registry import MODELS, OPTIMIZERS, TASKS, Entry, Factory
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory
from zoo.runs.migrations.verification import verify_older_run
from zoo.runs.schema import Record
from zoo.training.batches import held_out, key_for
from zoo.training.building import blame
from zoo.training.components import describe, describe_optimizer, edits, find, restore
from zoo.training.devices import free_compiled_code
from zoo.training.job import Job, outline
from zoo.training.scoring import measure
from zoo.training.snapshots import restore_model


@dataclass(frozen=True, kw_only=True)
class Code:
    """The code of a stored run, where its user names it again. A run never loads any by itself."""

    model: str | Factory | None = None
    task: str | Factory | None = None
    layer: Any = None
    optimizer: Any = None


def load(
    run_dir: str | Path,
    *,
    seed: int | None = None,
    model: str | Factory | None = None,
    layer: Any = None,
) -> SequenceModel:
    """A run's trained model. It is refused if it no longer gives the outputs that it gave then.

    Args:
        run_dir: The run directory.
        seed: Which seed's model; optional where the run has one seed.
        model: The model's code, for a run that was not made from a registered name.
        layer: The same for the layers of its pattern.
    """
    run = RunDirectory(run_dir)
    record = run.read()
    if seed is None and len(record.seeds) == 1:
        seed = record.seeds[0]
    if seed is None or seed not in record.seeds:
        raise ZooError(f"{run.path} has seeds {[*record.seeds]}. Pass one as seed=, not {seed}.")
    if failure := record.failure(seed):
        raise ZooError(f"in {run.path}, {failure}{run.earlier_note()}")
    checkpoint = newest_checkpoint(run, seed)
    entry, options = restore(MODELS, record.model, run.path, model, layer)
    verify_older_run(record, _edited_files(record, entry, options), rescore=None)
    template = outline(entry, options, record.footprint.in_size, record.footprint.out_size)
    return restore_model(checkpoint, template, record.recipe)


def stored_job(run: RunDirectory, code: Code, *, training: bool = False) -> Job:
    """The run's job. Only `training` needs the code of its optimisers."""
    free_compiled_code()
    record = run.read()
    model, model_options = restore(MODELS, record.model, run.path, code.model, code.layer)
    task, task_options = restore(TASKS, record.task, run.path, code.task)
    plugins = record.optimizers if training else {}
    optimizers = {name: find(OPTIMIZERS, x, code.optimizer) for name, x in plugins.items()}
    if record.kernels not in choices():  # A run goes on without kernels that are not installed.
        record = replace(record, kernels="auto")
    return Job(record, model, model_options, task, task_options, optimizers)


def open_job(run: RunDirectory, code: Code) -> Job:
    """The job of a run that is to be scored or analysed."""
    job = stored_job(run, code)
    require_same_results(run, job)
    return job


def started_seeds(run: RunDirectory) -> list[int]:
    """The seeds that there is something to say about, with a warning for the others."""
    record = run.read()
    started = [seed for seed in record.seeds if run.checkpoint_files(seed) or record.failure(seed)]
    if not started:
        raise ZooError(f"{run.path} has no checkpoint. Train it with: {run.resume_command()}")
    if waiting := [seed for seed in record.seeds if seed not in started]:
        warnings.warn(
            f"seeds {waiting} have not started. See: {run.resume_command()}", stacklevel=2
        )
    return started


def newest_checkpoint(run: RunDirectory, seed: int) -> Checkpoint:
    """The seed's newest whole checkpoint, with a warning if that is not the last step's."""
    record, checkpoint = run.read(), Checkpoint.newest(run, seed)
    again = f"Finish it with: {run.resume_command()}"
    if checkpoint is None:
        raise ZooError(f"seed {seed} of {run.path} has no whole checkpoint. {again}")
    if not is_last(checkpoint, record):
        where = f"step {checkpoint.step} of {record.recipe.steps}"
        warnings.warn(f"seed {seed} stands at {where}. {again}", stacklevel=2)
    return checkpoint


def is_last(checkpoint: Checkpoint, record: Record) -> bool:
    stopped = record.stop_at and checkpoint.metadata.get("stopped")
    return bool(stopped) or checkpoint.step == record.recipe.steps


def require_unedited(run: RunDirectory, job: Job) -> None:
    """Refuse to train on after an edit: one result must not come from two versions of the code."""
    record = run.read()
    _require_data(job)
    files = edits(record.model, describe(job.model, job.model_options))
    files += edits(record.task, describe(job.task, job.task_options))
    for name, entry in job.optimizers.items():
        files += edits(record.optimizers[name], describe_optimizer(entry))
    if files:
        changed = f"{' and '.join(dict.fromkeys(files))} changed after {run.path} was made"
        raise ZooError(f"{changed}, so it cannot go on. {WAY_OUT}")


def require_same_results(run: RunDirectory, job: Job) -> None:
    """Refuse another task than the run's. Its model is tested when a checkpoint is restored."""
    record = run.read()

    def rescore(seed: int) -> float | None:
        checkpoint = Checkpoint.newest(run, seed)
        if checkpoint is None or not is_last(checkpoint, record):
            return None
        with job.jax_context():
            model = restore_model(checkpoint, job.model_outline, record.recipe)
            task, key = job.build_task(seed), key_for(seed, "evaluation")
            return measure(model, task, key, positions=record.eval_size).scores["loss"]

    require_same_task(record, job)
    verify_older_run(record, _edited_files(record, job.model, job.model_options), rescore)


def require_same_task(record: Record, job: Job) -> None:
    """Refuse a task whose data is not the run's. Its code may change if its examples do not."""
    _require_data(job)
    files = edits(record.task, describe(job.task, job.task_options))
    changed = f"{' and '.join(files)} changed after this run was made"
    if record.examples is None or any(file.name in files for file in job.data_files):
        if set(files) - {job.task.release}:
            raise ZooError(f"{changed}, so the task is not the one that it trained on. {WAY_OUT}")
    # Another version of JAX may draw other examples from the same code.
    elif files or record.versions.get("jax") == metadata.version("jax"):
        wanted, found = np.array(record.examples), np.array(examples_summary(job))
        if (np.abs(found - wanted) > 1e-3 * wanted[:, :1]).any():
            cause = changed if files else "its code has changed, or draws numbers without its key"
            raise ZooError(
                "the task is not the one that this run trained on, since its examples differ: "
                f"{cause}. {WAY_OUT}"
            )


def examples_summary(job: Job) -> list[list[float]]:
    """The norm and three projections of each array of the first seed's first validation batch."""
    seed, summary = job.config.seeds[0], []
    with job.jax_context(), blame(str(job.task)):
        batches = held_out(job.build_task(seed), key_for(seed, "validation"), "validation", 2**30)
        batch = jax.device_get(next(batches))
    for array in (batch.inputs, batch.targets, batch.weights):
        values = np.nan_to_num(np.asarray(array, float).ravel(), posinf=0, neginf=0)
        waves = (np.sin(speed * np.arange(1, len(values) + 1)) for speed in (1, 2**0.5, 3**0.5))
        summary.append([float(np.linalg.norm(values)), *(float(wave @ values) for wave in waves)])
    return summary


def _require_data(job: Job) -> None:
    for file in job.data_files:
        if file.digest is None:
            raise ZooError(
                f"this run's data, {file}, is missing. If it has moved, run this command from the "
                "folder that holds it."
            )


def _edited_files(record: Record, model: Entry, options: dict[str, Any]) -> list[str]:
    return [x for x in edits(record.model, describe(model, options)) if x != model.release]
