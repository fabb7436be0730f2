"""Jobs and progress as the run directory keeps them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import equinox as eqx
import numpy as np

from zoo.errors import ZooError, summarise
from zoo.model import SequenceModel
from zoo.ops.dispatch import choices
from zoo.recipe import Recipe
from zoo.registry import LAYERS, MODELS, OPTIMIZERS, TASKS, Entry, Factory, Registry, loading
from zoo.registry.data_file import DataFile
from zoo.registry.pattern import Pattern
from zoo.registry.provenance import LIBRARY
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory
from zoo.training.building import blame, shapes_of
from zoo.training.fingerprint import fingerprint, verify
from zoo.training.identity import digest, edited, entry_to_json, identity, is_default
from zoo.training.job import Job
from zoo.training.optimizers import Optimizer
from zoo.training.progress import Best, Progress, fresh_state
from zoo.training.sameness import require_same_model
from zoo.training.steps import TrainState
from zoo.training.validation import Target


@dataclass(frozen=True)
class Code:
    """The code of a stored run, where its user names it again. A run never loads any by itself."""

    model: str | Factory | None = None
    task: str | Factory | None = None
    layer: Any = None
    optimizer: Any = None


def job_to_json(job: Job) -> dict[str, Any]:
    """The part of `run.json` that defines the run."""
    record = {
        "model": entry_to_json(job.model, job.model_options),
        "task": entry_to_json(job.task, job.task_options),
        "recipe": job.recipe.to_json(),
        "seeds": list(job.seeds),
        "precision": job.precision,
        "scan": job.scan,
        "library": LIBRARY,
    }
    optimizers = {
        name: {"name": name, "package": entry.package, "version": entry.version, "code": entry.code}
        | {"takes_rate": Optimizer.of(entry.factory).takes_rate}
        for name, entry in job.optimizers.items()
    }
    target = job.stop_at and str(job.stop_at)
    optional = {
        "optimizers": optimizers,
        "stop_at": target,
        "eval_size": job.eval_size,
        "initial": job.initial,
        "kernels": job.kernels != "auto" and job.kernels,
    }
    record |= {name: value for name, value in optional.items() if value}
    return record | {"identity": digest(identity(record))}


def package_versions() -> dict[str, str]:
    packages = ("gated-rnn-zoo", "jax", "jaxlib", "equinox", "optax", "numpy")
    return {name: metadata.version(name) for name in packages}


def stored_job(run: RunDirectory, code: Code, *, training: bool = False) -> Job:
    """The stored job. Code is found by registered name only, unless the caller names it.

    Only `training` needs the code of the optimisers.
    """
    record = run.read()
    optimizers = record.get("optimizers", {}) if training else {}
    try:
        return Job(
            *_restore_entry(MODELS, run, record["model"], code.model, code.layer),
            *_restore_entry(TASKS, run, record["task"], code.task),
            Recipe.from_json(record["recipe"]),
            tuple(int(seed) for seed in record["seeds"]),
            record["precision"],
            record["scan"],
            {
                name: _find(OPTIMIZERS, stored, code.optimizer)
                for name, stored in optimizers.items()
            },
            Target.of(record["stop_at"]) if "stop_at" in record else None,
            record.get("eval_size"),
            record.get("initial"),
            # A run never depends on a plugin's kernels: where they are missing, it goes on without.
            kernels if (kernels := record.get("kernels")) in choices() else "auto",
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ZooError(f"run.json is damaged ({summarise(error)}).") from None


def edited_code(record: Mapping[str, Any], job: Job) -> list[str]:
    """The files, or plugins' versions, that have changed since the run was made."""
    now = job_to_json(job)
    found = [*edited(record["model"], now["model"]), *edited(record["task"], now["task"])]
    for name, optimizer in now.get("optimizers", {}).items():
        found += edited(record["optimizers"][name], optimizer)
    return list(dict.fromkeys(found))


def _restore_entry(
    registry: Registry, run: RunDirectory, stored: Mapping[str, Any], given: Any, layer: Any = None
) -> tuple[Entry, dict[str, Any]]:
    entry = _find(registry, stored, given)
    known = entry.options
    # JSON may not tell a default from a look-alike, such as a tuple from a list.
    options = {
        k: v for k, v in stored["options"].items() if not (k in known and is_default(v, known[k]))
    }
    if layers := stored.get("layers"):
        pattern, text = _restore_pattern(layers, layer), "+".join(x["name"] for x in layers)
        options |= {name: pattern for name, value in stored["options"].items() if value == text}
        options = {name: option.default for name, option in pattern.options().items()} | options
    elif layer is not None:
        raise ZooError(f"this run's model, '{stored['name']}', has no pattern of layers to name.")
    with loading.forbidden():
        options = entry.resolve(options)
    digests = stored.get("code", {}).values()
    files = {name: file for name, file in options.items() if isinstance(file, DataFile)}
    return entry, options | {name: file.moved(run.path, digests) for name, file in files.items()}


def _restore_pattern(stored: list[Mapping[str, Any]], given: Any) -> Pattern:
    """`given` is the whole pattern, or only those of its layers that have no registered name."""
    named = list(Pattern.of(given).layers) if given is not None else []
    if len(named) == len(stored):
        return Pattern(tuple(named))
    unknown = list(dict.fromkeys(x["name"] for x in stored if x["name"] not in LAYERS.names()))
    if named and len(named) != len(unknown):
        whole = "+".join(x["name"] for x in stored)
        raise ZooError(f"this run has another pattern. Name it with: --layer {shlex.quote(whole)}")
    found = dict(zip(unknown, named, strict=False))
    again = "+".join(unknown)
    return Pattern(tuple(found.get(x["name"]) or _find(LAYERS, x, None, again) for x in stored))


def _find(registry: Registry, stored: Mapping[str, Any], given: Any, spelled: str = "") -> Entry:
    kind, name = registry.kind, stored["name"]
    if given is not None:
        return registry.get(given)
    if name in registry.names():
        return registry.get(name)
    again = f"name its code with --{kind} ({kind}= in Python)"
    if ":" in name:
        raise ZooError(
            f"this run's {kind} is '{name}', and opening a run never imports code by path. "
            f"If you trust it, {again}: --{kind} {shlex.quote(spelled or name)}"
        )
    remedy = f"Install {stored['package']}" if stored["package"] else "Register it again"
    raise ZooError(
        f"this run needs the {kind} plugin '{name}', which is missing. {remedy}, or {again}."
    )


def to_checkpoint(job: Job, progress: Progress) -> Checkpoint:
    record = {"seed": progress.seed, "step": progress.step, "history": progress.history}
    record["fingerprint"] = fingerprint(progress.reported, job.task_outline)
    trees = progress.state._asdict()
    if best := progress.best:
        record["best"], trees["best"] = {"step": best.step, "loss": best.loss}, best.model
    return Checkpoint.of(trees, record | ({"stopped": True} if progress.stopped else {}))


def reported_prefix(checkpoint: Checkpoint) -> str:
    """Which of a checkpoint's models is scored and loaded."""
    return "best" if "best" in checkpoint.record else "model"


def restore_model(job: Job, checkpoint: Checkpoint) -> SequenceModel:
    """The reported model, which is smaller than a new one if the recipe shrank it."""
    return _restore(job.outline()[0], job.recipe, checkpoint)


def stored_model(run: RunDirectory, code: Code, checkpoint: Checkpoint) -> SequenceModel:
    """As `restore_model`, without need of the task's code."""
    record = run.read()
    entry, options = _restore_entry(MODELS, run, record["model"], code.model, code.layer)
    require_same_model(record, entry, options)
    sizes = record["footprint"]
    with blame(str(entry)):
        outline = shapes_of(
            lambda key: entry.build(sizes["in_size"], sizes["out_size"], key=key, options=options)
        )
    return _restore(outline, Recipe.from_json(record["recipe"]), checkpoint)


def _restore(
    outline: SequenceModel, recipe: Recipe, checkpoint: Checkpoint, prefix: str | None = None
) -> SequenceModel:
    shrinks, reported = any(stage.shrink for stage in recipe.stages), reported_prefix(checkpoint)
    model = checkpoint.restore(prefix or reported, outline, resized=shrinks)
    if prefix in (None, reported) and "fingerprint" in checkpoint.record:
        verify(model, checkpoint.record["fingerprint"])
    return model


def restore_progress(job: Job, checkpoint: Checkpoint) -> Progress:
    # Format 1 did not count unscored steps.
    arrays = {"tally.unscored": np.zeros((), np.int32)} | checkpoint.arrays
    checkpoint, record, outline = (
        replace(checkpoint, arrays=arrays),
        checkpoint.record,
        job.outline()[0],
    )
    model, (origin, stage) = (
        _restore(outline, job.recipe, checkpoint, "model"),
        job.recipe.stage_at(record["step"]),
    )
    blank = eqx.filter_eval_shape(fresh_state, model, optimizer := job.optimizer(stage))
    tally = checkpoint.restore("tally", blank.tally)
    if record["step"] == origin:  # A stage may have been added since this was the end.
        state = fresh_state(model, optimizer, tally)
    else:
        state = TrainState(model, checkpoint.restore("optimizer", blank.optimizer), tally)
    best = record.get("best") and Best(
        **record["best"], model=_restore(outline, job.recipe, checkpoint)
    )
    stopped = bool(job.stop_at and record.get("stopped"))
    return Progress(
        record["seed"], record["step"], state, tuple(record["history"]), None, best, stopped
    )


def initial_progress(job: Job, weights: Checkpoint, seed: int) -> Progress:
    """A seed at step 0, with the weights that `--init-from` gave it."""
    model = weights.restore(f"seed-{seed}", job.outline()[0])
    return Progress(seed, 0, fresh_state(model, job.optimizer(job.recipe.stages[0])))
