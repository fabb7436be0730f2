"""From what a user asks for to a job: names resolved, a recipe chosen, and defaults filled in."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Annotated, Any

from pydantic import Field

from zoo._validation import MAX_INTEGER, Count, Integer, parse
from zoo.config import (
    SECOND_ORDER,
    SETTINGS,
    Config,
    OptimizerPlugin,
    Recipe,
    Settings,
    Stage,
    special_recipes,
)
from zoo.errors import ZooError, require_choice
from zoo.hooks import Caching, parts
from zoo.model import state_size
from zoo.ops.dispatch import chosen_plugins
from zoo.registry import MODELS, OPTIMIZERS, OURS, TASKS, Entry, Factory
from zoo.registry.options import option_key
from zoo.registry.provenance import LIBRARY
from zoo.training.building import blame
from zoo.training.components import describe
from zoo.training.job import Job
from zoo.training.optimizers import Optimizer

MAX_SEEDS = 1024

BACKBONE = "stack"
"""The model that `--layer` is short for."""

_GENERAL = Stage("soap", 4000, lr=1e-2, warmup=0.05, recurrent_lr=3.0, clip=1.0)
_PAPER = Stage("adamw", 300_000, lr=1e-3, floor=1e-3, weight_decay=1e-4)

# A stage with these settings leaves the updates of its optimiser as they are.
_UNTOUCHED = {"lr": 1, "warmup": 0, "floor": 1, "recurrent_lr": 1, "weight_decay": 0, "clip": None}


def plan(
    model: str | Factory | None,
    task: str | Factory | None,
    *,
    layer: Any = None,
    model_options: Mapping[str, Any] | None = None,
    task_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    seeds: int = 1,
    **settings: Any,
) -> Job:
    """The job that these arguments of `zoo.train` ask for. A setting of `None` is not given."""
    if task is None:
        raise ZooError("name a task. See: zoo list tasks")
    for name in settings:
        require_choice("setting", name, SETTINGS)
    settings = {name: value for name, value in settings.items() if value is not None}
    names = settings.keys() & {member.name for member in fields(Settings)}
    whole_run = Settings(**{name: settings.pop(name) for name in names})
    chosen_plugins(whole_run.kernels)
    search = str(settings.get("lr")).strip().lower() == "auto"
    if search:
        del settings["lr"]
    optimizer = OPTIMIZERS.get(settings.pop("optimizer")) if "optimizer" in settings else None

    model, given = with_layer(model, layer, model_options)
    model_entry, task_entry = MODELS.get(model), TASKS.get(task)
    model_options, task_options = model_entry.resolve(given), task_entry.resolve(task_options or {})
    config = Config(
        **vars(replace(whole_run, recipe=Recipe("general", (_GENERAL,)))),
        model=describe(model_entry, model_options),
        task=describe(task_entry, task_options),
        seeds=_consecutive(seed, seeds),
        library=LIBRARY,
    )
    job = Job(config, model_entry, model_options, task_entry, task_options, search=search)

    # Only now can the task be built, and asked for its training defaults.
    recipe = whole_run.recipe
    if isinstance(recipe, str):
        recipe = _named_recipe(recipe, job, optimizer)
    job = _with_recipe(job, _overridden(recipe, optimizer, settings), optimizer)
    if search and job.config.lr is None:
        raise ZooError("this optimiser has its own learning rate, so there is none to search for.")
    spelled = set(map(option_key, given))
    assumed = {k: v for k, v in recipe.model_options.items() if option_key(k) not in spelled}
    if assumed:
        options = model_entry.resolve(assumed | given)
        job = replace(job, model_options=options).with_config(model=describe(model_entry, options))
    return job


def with_layer(
    model: str | Factory | None, layer: Any, options: Mapping[str, Any] | None
) -> tuple[str | Factory, dict[str, Any]]:
    """The model and its options, where `layer` is short for the backbone with that pattern."""
    options = dict(options or {})
    if layer is None:
        if model is None:
            raise ZooError(
                "name a model with --model, or a layer with --layer (model= or layer= in Python)."
            )
        return model, options
    if "pattern" in map(option_key, options):
        raise ZooError("--layer sets the option pattern, so give only one of the two.")
    return model or BACKBONE, options | {"pattern": layer}


def _consecutive(first: Any, count: Any) -> tuple[int, ...]:
    first = parse(Annotated[Integer, Field(ge=0)], first, "seed")
    count = parse(Count, count, "seeds")
    if count > MAX_SEEDS:
        raise ZooError(f"seeds is {count}, past the limit of {MAX_SEEDS} in one run.")
    if first > MAX_INTEGER - count:
        raise ZooError(f"seed must be between 0 and {MAX_INTEGER - count}, got {first}.")
    return tuple(range(first, first + count))


def _named_recipe(name: str, job: Job, optimizer: Entry | None) -> Recipe:
    """The recipe as the task adapts it, unless the model has its own version for this task."""
    require_choice("recipe", name, ("fast", "general", "paper"))
    defaults = job.task_outline.training_defaults()
    changes = dict(defaults.get("paper" if name == "paper" else "general", {}))
    if name != "paper" and "caching" in defaults and _only_caches(job):
        changes |= defaults["caching"]
    try:
        stage = replace(_PAPER if name == "paper" else _GENERAL, **changes)
    except ZooError as error:
        raise ZooError(
            f"the task's training_defaults() must hold fields of Stage: {error}"
        ) from None
    if name != "paper" and optimizer and optimizer.name != stage.optimizer:
        stage = replace(stage, lr=Optimizer.of(optimizer.factory).lr)
    recipe = Recipe(name, (stage,))
    for task, special, free in special_recipes(job.model.factory):
        fits = free is None or job.config.model.changed.keys() <= set(free)
        # Naming an optimiser asks for the usual stages.
        wanted = special.name == name and not (optimizer and special.stages)
        if task == TASKS.name_of(job.task) and fits and wanted:
            recipe = replace(special, stages=special.stages or recipe.stages)
    return recipe


def _only_caches(job: Job) -> bool:
    """Whether the model's whole state is a cache. A fault in it is for the checks to name."""
    # A sweep may choose the width later, and any usual number of heads divides this one.
    for width in ({}, {"hidden_size": 840}):
        with suppress(ZooError), blame(str(job.model)):
            model = job.with_model_options(width).model_outline
            caches = parts(model, Caching)
            return bool(caches) and state_size(model, 1) == sum(cache.held(1) for cache in caches)
    return False


def _overridden(recipe: Recipe, optimizer: Entry | None, given: Mapping[str, Any]) -> Recipe:
    """`steps` is shared among the stages in proportion. Other settings hold in each stage."""
    changes = {name: value for name, value in given.items() if name != "steps"}
    if optimizer:
        changes["optimizer"] = optimizer.name
        if not Optimizer.of(optimizer.factory).takes_lr:
            if unreachable := changes.keys() & _UNTOUCHED.keys():
                raise ZooError(
                    f"{optimizer} is applied as it is, so {min(unreachable)} cannot reach it. "
                    "Give a function of the learning rate instead, such as optax.adam."
                )
            changes |= _UNTOUCHED
    recipe = recipe.changed(**changes)
    if "steps" not in given or not recipe.stages:
        return recipe
    steps = parse(Count, given["steps"], "steps")
    shares = [stage.steps * steps // recipe.steps for stage in recipe.stages]
    shares[0] += steps - sum(shares)
    stages = (replace(s, steps=n) for s, n in zip(recipe.stages, shares, strict=True) if n)
    return replace(recipe, stages=tuple(stages))


def _with_recipe(job: Job, recipe: Recipe, optimizer: Entry | None) -> Job:
    names = sorted({stage.optimizer for stage in recipe.stages} - {SECOND_ORDER})
    entries = {name: optimizer or OPTIMIZERS.get(name) for name in names}
    entries = {name: entry for name, entry in entries.items() if entry.package != OURS}
    plugins = {name: describe_optimizer(entry) for name, entry in entries.items()}
    return replace(job, optimizers=entries).with_config(recipe=recipe, optimizers=plugins)


def describe_optimizer(entry: Entry) -> OptimizerPlugin:
    return OptimizerPlugin(
        name=entry.name,
        package=entry.package,
        version=entry.version,
        code=entry.code,
        takes_lr=Optimizer.of(entry.factory).takes_lr,
    )
