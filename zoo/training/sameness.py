"""Refusing a stored run whose code or data is not what trained it."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np

from zoo.errors import ZooError
from zoo.registry import Entry
from zoo.registry.data_file import DataFile
from zoo.training.batches import held_out, key_for
from zoo.training.building import blame
from zoo.training.fingerprint import WAY_OUT
from zoo.training.identity import edited, entry_to_json
from zoo.training.job import Job


def require_same_model(record: Mapping[str, Any], entry: Entry, options: Mapping[str, Any]) -> None:
    """Refuse edited files where the run is from before checkpoints had a fingerprint to go by."""
    files = edited(record["model"], entry_to_json(entry, options))
    if "library" not in record and (files := [x for x in files if x != entry.release]):
        raise ZooError(
            f"{' and '.join(files)} changed after this run was made, and it stored no outputs by "
            f"which to test the model. {WAY_OUT}"
        )


def require_data(job: Job) -> None:
    """Refuse a stored job whose data was not found."""
    for file in _data_files(job):
        if file.digest is None:
            raise ZooError(
                f"this run's data, {file}, is missing. If it has moved, run this command from the "
                "folder that holds it."
            )


def require_same_task(record: Mapping[str, Any], job: Job) -> None:
    """Refuse a task whose data is not the run's. Its code may change if its examples do not."""
    require_data(job)
    files = edited(record["task"], entry_to_json(job.task, job.task_options))
    changed = f"{' and '.join(files)} changed after this run was made"
    if "examples" not in record or any(file.name in files for file in _data_files(job)):
        if set(files) - {job.task.release}:
            raise ZooError(f"{changed}, so the task is not the one that it trained on. {WAY_OUT}")
    # Another version of JAX may draw other examples from the same code.
    elif files or record.get("versions", {}).get("jax") == metadata.version("jax"):
        wanted, found = np.array(record["examples"]), np.array(examples_summary(job))
        if (np.abs(found - wanted) > 1e-3 * wanted[:, :1]).any():
            cause = changed if files else "its code has changed, or draws numbers without its key"
            raise ZooError(
                f"the task is not the one that this run trained on, since its examples differ: "
                f"{cause}. {WAY_OUT}"
            )


def examples_summary(job: Job) -> list[list[float]]:
    """The norm and three projections of each array of the first seed's first validation batch."""
    with job.settings(), blame(str(job.task)):
        task, key = job.build_task(job.seeds[0]), key_for(job.seeds[0], "validation")
        batch = jax.device_get(next(held_out(task, key, "validation", 2**30)))
    summary = []
    for array in (batch.inputs, batch.targets, batch.weights):
        values = np.nan_to_num(np.asarray(array, float).ravel(), posinf=0, neginf=0)
        waves = (np.sin(rate * np.arange(1, len(values) + 1)) for rate in (1, 2**0.5, 3**0.5))
        summary.append([float(np.linalg.norm(values)), *(float(wave @ values) for wave in waves)])
    return summary


def _data_files(job: Job) -> list[DataFile]:
    return [file for file in job.task_options.values() if isinstance(file, DataFile)]
