"""Jobs and progress as the run directory keeps them."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import equinox as eqx

from zoo.errors import ZooError, summarise
from zoo.model import SequenceModel
from zoo.registry import MODELS, TASKS, Entry, Factory, Registry
from zoo.runs.checkpoint import Checkpoint
from zoo.training.job import Job, blame, shapes_of
from zoo.training.loop import Progress, fresh_state
from zoo.training.recipes import Recipe


def job_to_json(job: Job) -> dict[str, Any]:
    """The part of `run.json` that defines the run."""
    return {
        "model": _entry_to_json(job.model, job.model_options),
        "task": _entry_to_json(job.task, job.task_options),
        "recipe": job.recipe.to_json(),
        "seeds": list(job.seeds),
        "precision": job.precision,
        "scan": job.scan,
    }


def package_versions() -> dict[str, str]:
    packages = ("gated-rnn-zoo", "jax", "jaxlib", "equinox", "optax", "numpy")
    return {name: metadata.version(name) for name in packages}


def job_from_json(
    record: Mapping[str, Any], model: str | Factory | None, task: str | Factory | None
) -> Job:
    """The stored job. Code is found by registered name only, unless the caller names it."""
    try:
        model_entry = _find(MODELS, record["model"], model)
        task_entry = _find(TASKS, record["task"], task)
        return Job(
            model_entry,
            model_entry.resolve(record["model"]["options"]),
            task_entry,
            task_entry.resolve(record["task"]["options"]),
            Recipe.from_json(record["recipe"]),
            tuple(int(seed) for seed in record["seeds"]),
            record["precision"],
            record["scan"],
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ZooError(f"run.json is damaged ({summarise(error)}).") from None


def _entry_to_json(entry: Entry, options: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    for name, value in options.items():
        try:
            stored[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            if value is not entry.options[name].default:
                raise ZooError(
                    f"option '{name}' of {entry} cannot be stored in run.json: {value!r}. "
                    "Bind it with functools.partial instead."
                ) from None
    return {
        "name": entry.name,
        "options": stored,
        "package": entry.package,
        "version": entry.version,
    }


def _find(registry: Registry, stored: Mapping[str, Any], given: str | Factory | None) -> Entry:
    kind, name = registry.kind, stored["name"]
    if given is not None:
        return registry.get(given)
    if name in registry.names():
        return registry.get(name)
    again = f"name its code with --{kind} ({kind}= in Python)"
    if ":" in name:
        raise ZooError(
            f"this run's {kind} is '{name}', and opening a run never imports code by path. "
            f"If you trust it, {again}: --{kind} {name}"
        )
    remedy = f"Install {stored['package']}" if stored["package"] else "Register it again"
    raise ZooError(
        f"this run needs the {kind} plugin '{name}', which is missing. {remedy}, or {again}."
    )


def to_checkpoint(progress: Progress) -> Checkpoint:
    record = {"seed": progress.seed, "step": progress.step, "history": progress.history}
    return Checkpoint.of(progress.state._asdict(), record)


def restore_model(job: Job, checkpoint: Checkpoint) -> SequenceModel:
    """The stored model, which is smaller than a new one if the recipe shrank it."""
    return _restore(job.outline()[0], job.recipe, checkpoint)


def stored_model(
    record: Mapping[str, Any], model: str | Factory | None, checkpoint: Checkpoint
) -> SequenceModel:
    """As `restore_model`, without need of the task's code."""
    entry = _find(MODELS, record["model"], model)
    options, sizes = entry.resolve(record["model"]["options"]), record["footprint"]
    with blame(str(entry)):
        outline = shapes_of(
            lambda key: entry.build(sizes["in_size"], sizes["out_size"], key=key, options=options)
        )
    return _restore(outline, Recipe.from_json(record["recipe"]), checkpoint)


def _restore(outline: SequenceModel, recipe: Recipe, checkpoint: Checkpoint) -> SequenceModel:
    return checkpoint.restore("model", outline, resized=any(s.shrink for s in recipe.stages))


def restore_progress(job: Job, checkpoint: Checkpoint) -> Progress:
    record, model = checkpoint.record, restore_model(job, checkpoint)
    blank = eqx.filter_eval_shape(fresh_state, model, job.recipe.stage_at(record["step"])[1])
    state = blank._replace(
        model=model,
        optimizer=checkpoint.restore("optimizer", blank.optimizer),
        tally=checkpoint.restore("tally", blank.tally),
    )
    return Progress(record["seed"], record["step"], state, tuple(record["history"]))
