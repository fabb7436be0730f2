"""Opening a stored run, without changing it."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.model import SequenceModel
from zoo.registry import Factory
from zoo.registry.provenance import IN_MEMORY
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory
from zoo.training.batches import key_for
from zoo.training.devices import free_compiled_code
from zoo.training.fingerprint import WAY_OUT
from zoo.training.identity import KINDS, code_digest
from zoo.training.job import Job
from zoo.training.results import failure
from zoo.training.sameness import require_same_model, require_same_task
from zoo.training.scoring import score
from zoo.training.storage import Code, restore_model, stored_job, stored_model


def load(
    run_dir: str | Path,
    *,
    seed: int | None = None,
    model: str | Factory | None = None,
    layer: Any = None,
) -> SequenceModel:
    """A run's trained model. It is refused if it does not give the outputs that it gave then.

    Args:
        run_dir: The run directory.
        seed: The seed's value; optional where the run has one seed.
        model: The model's code, for a run that was not made from a registered name.
        layer: The same for the layers of its pattern.
    """
    run = RunDirectory(run_dir)
    record = run.read()
    if seed is None and len(record["seeds"]) == 1:
        seed = int(record["seeds"][0])
    if seed is None or seed not in record["seeds"]:
        raise ZooError(f"{run.path} has seeds {record['seeds']}. Pass one as seed=, not {seed}.")
    if entry := failed(record, seed):
        raise ZooError(f"in {run.path}, {failure(entry)}{run.earlier_note()}")
    if "library" not in record and IN_MEMORY in record["model"].get("code", ()):
        warnings.warn(
            f"{run.path} stored no outputs by which to test the code that you gave. "
            "zoo.evaluate tests it by the stored score.",
            stacklevel=2,
        )
    return stored_model(run, Code(model, layer=layer), newest_checkpoint(run, record, seed))


def open_job(run: RunDirectory, code: Code) -> Job:
    """A stored run's job, unless its model or task is seen not to be the one that trained."""
    free_compiled_code()
    job, record = stored_job(run, code), run.read()
    require_same_model(record, job.model, job.model_options)
    require_same_task(record, job)
    require_same_score(run, job)
    return job


def require_same_score(run: RunDirectory, job: Job) -> None:
    """Test a user's code by a stored score, where the run is from before fingerprints."""
    record = run.read()
    if "library" in record or not any(code_digest(record[kind]) for kind in KINDS):
        return
    for result in record["result"]["seeds"]:
        seed, checkpoint = result["seed"], run.load_checkpoint(result["seed"])
        if result["status"] == "done" and checkpoint and is_last(record, checkpoint):
            with job.settings():
                model, task = restore_model(job, checkpoint), job.build_task(seed)
                key = key_for(seed, "evaluation")
                found = score(model, task, key, positions=job.eval_size, with_baselines=False)[0]
            then, now = result["eval"]["loss"], found["loss"]
            if not math.isclose(now, then, rel_tol=1e-2, abs_tol=1e-6):
                raise ZooError(
                    f"this run's held-out loss was {then:.4g} and is now {now:.4g}, so its code is "
                    f"not what trained it. {WAY_OUT}"
                )
            return


def failed(record: Mapping[str, Any], seed: int) -> dict[str, Any] | None:
    """The seed's stored result, if it ended without a score."""
    entries = record["result"]["seeds"]
    return next((e for e in entries if e["seed"] == seed and e["status"] != "done"), None)


def started_seeds(run: RunDirectory, record: Mapping[str, Any]) -> list[int]:
    """The seeds that there is something to say about, with a warning for the others."""
    started = [s for s in record["seeds"] if run.has_checkpoint(s) or failed(record, s)]
    if not started:
        raise ZooError(f"{run.path} has no checkpoint. Train it with: {run.resume_command()}")
    if waiting := [seed for seed in record["seeds"] if seed not in started]:
        warnings.warn(
            f"seeds {waiting} have not started. See: {run.resume_command()}", stacklevel=2
        )
    return started


def newest_checkpoint(run: RunDirectory, record: Mapping[str, Any], seed: int) -> Checkpoint:
    """The seed's newest whole checkpoint, with a warning if that is not the last step's."""
    again = f"Finish it with: {run.resume_command()}"
    if not (checkpoint := run.load_checkpoint(seed)):
        raise ZooError(f"seed {seed} of {run.path} has no whole checkpoint. {again}")
    if not is_last(record, checkpoint):
        step = checkpoint.record["step"]
        warnings.warn(
            f"seed {seed} stands at step {step} of {_steps(record)}. {again}", stacklevel=2
        )
    return checkpoint


def _steps(record: Mapping[str, Any]) -> int:
    return sum(stage["steps"] for stage in record["recipe"]["stages"])


def is_last(record: Mapping[str, Any], checkpoint: Checkpoint) -> bool:
    stopped = "stop_at" in record and checkpoint.record.get("stopped", False)
    return stopped or checkpoint.record["step"] == _steps(record)
