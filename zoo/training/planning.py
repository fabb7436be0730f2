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
    Recipe,
    Settings,
    Stage,
    special_recipes,
)
from zoo.errors import ZooError, require_choice
from zoo.hooks import Caching, Shrinkable, parts
from zoo.model import state_size, streams
from zoo.ops.dispatch import chosen_plugins
from zoo.registry import MODELS, OPTIMIZERS, OURS, TASKS, Entry, Factory
from zoo.registry.options import option_key
from zoo.registry.provenance import LIBRARY
from zoo.task import Task
from zoo.training.building import blame
from zoo.training.components import describe, describe_optimizer
from zoo.training.job import Job, outline
from zoo.training.optimizers import Optimizer

MAX_SEEDS = 1024

BACKBONE = "stack"
"""The model that `--layer` is short for."""

_GENERAL = Stage("soap", 4000, lr=1e-2, warmup=0.05, recurrent_lr=3.0, clip=1.0)
_PAPER = Stage("adamw", 300_000, lr=1e-3, floor=1e-3, weight_decay=1e-4)

# A stage with these settings leaves the updates of its optimiser as they are.
_UNTOUCHED = {"lr": 1, "warmup": 0, "floor": 1, "recurrent_lr": 1, "weight_decay": 0, "clip": None}

# For a model whose default width does not suit its heads, because a sweep will choose the width.
_DIVISIBLE_WIDTH = 840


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
    chosen_plugins(whole_run.kernels)  # Refuses kernels that are not installed.
    search = str(settings.get("lr")).strip().lower() == "auto"
    if search:
        del settings["lr"]
    optimizer = OPTIMIZERS.get(settings.pop("optimizer")) if "optimizer" in settings else None

    model, given = with_layer(model, layer, model_options)
    model_entry, task_entry = MODELS.get(model), TASKS.get(task)
    model_options, task_options = model_entry.resolve(given), task_entry.resolve(task_options or {})

    recipe = whole_run.recipe
    if isinstance(recipe, str):
        task_outline = outline(task_entry, task_options)
        usual = _usual_recipe(recipe, task_outline, model_entry, model_options, optimizer)
        recipe = _special_recipe(usual, task_entry, model_entry, model_options, optimizer)
    recipe = _overridden(recipe, optimizer, settings)
    spelled = set(map(option_key, given))
    assumed = {k: v for k, v in recipe.model_options.items() if option_key(k) not in spelled}
    model_options = model_entry.resolve(assumed | given)
    used = sorted({stage.optimizer for stage in recipe.stages} - {SECOND_ORDER})
    optimizers = {name: optimizer or OPTIMIZERS.get(name) for name in used}
    plugins = {name: entry for name, entry in optimizers.items() if entry.package != OURS}

    config = Config(
        **vars(replace(whole_run, recipe=recipe)),
        model=describe(model_entry, model_options),
        task=describe(task_entry, task_options),
        seeds=_consecutive(seed, seeds),
        optimizers={name: describe_optimizer(entry) for name, entry in plugins.items()},
        library=LIBRARY,
    )
    job = Job(config, model_entry, model_options, task_entry, task_options, plugins, search)
    if search and config.lr is None:
        raise ZooError("this optimiser has its own learning rate, so there is none to search for.")
    if recipe.shrinks and not isinstance(job.model_outline, Shrinkable):
        raise ZooError(f"shrink needs a model that can drop units, which {model_entry} cannot.")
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


def _usual_recipe(
    name: str, task: Task, model: Entry, options: Mapping[str, Any], optimizer: Entry | None
) -> Recipe:
    """The named recipe, as the task adapts it."""
    require_choice("recipe", name, ("fast", "general", "paper"))
    defaults = task.training_defaults()
    changes = dict(defaults.get("paper" if name == "paper" else "general", {}))
    if name != "paper" and "caching" in defaults and _only_caches(task, model, options):
        changes |= defaults["caching"]
    try:
        stage = replace(_PAPER if name == "paper" else _GENERAL, **changes)
    except ZooError as error:
        raise ZooError(
            f"the task's training_defaults() must hold fields of Stage: {error}"
        ) from None
    if name != "paper" and optimizer and optimizer.name != stage.optimizer:
        stage = replace(stage, lr=Optimizer.of(optimizer.factory).lr)
    return Recipe(name, (stage,))


def _special_recipe(
    usual: Recipe, task: Entry, model: Entry, options: Mapping[str, Any], optimizer: Entry | None
) -> Recipe:
    """The model's own version of the recipe for this task, if it has one, or else the usual one."""
    for task_name, special, free in reversed(special_recipes(model.factory)):
        changed = {name for name, own in model.options.items() if options[name] != own.default}
        matches = (task_name, special.name) == (TASKS.name_of(task), usual.name)
        holds = free is None or changed <= set(free)
        # Naming an optimiser asks for the usual stages.
        if matches and holds and not (optimizer and special.stages):
            return replace(special, stages=special.stages or usual.stages)
    return usual


def _only_caches(task: Task, model: Entry, options: Mapping[str, Any]) -> bool:
    """Whether the model's whole state is a cache. A fault in it is for the checks to name."""
    for width in ({}, {"hidden_size": _DIVISIBLE_WIDTH}):
        with suppress(ZooError), blame(str(model)):
            built = outline(model, {**options, **width}, task.in_size, task.out_size)
            caches = parts(built, Caching)
            held = sum(cache.held(1) for cache in caches)
            return streams(built) and bool(caches) and state_size(built, 1) == held
    return False


def _overridden(recipe: Recipe, optimizer: Entry | None, given: Mapping[str, Any]) -> Recipe:
    """`steps` is shared among the stages in proportion. The rest hold in each first-order stage."""
    changes = {name: value for name, value in given.items() if name != "steps"}
    if "penalty" in changes:  # It stays as given, unless its end is given too.
        changes.setdefault("final_penalty", None)
    if optimizer:
        changes["optimizer"] = optimizer.name
        if not Optimizer.of(optimizer.factory).takes_lr:
            if unreachable := changes.keys() & _UNTOUCHED.keys():
                raise ZooError(
                    f"{optimizer} is applied as it is, so {min(unreachable)} cannot reach it. "
                    "Give a function of the learning rate instead, such as optax.adam."
                )
            changes |= _UNTOUCHED
    recipe = recipe.with_stage_fields(**changes)
    if "steps" not in given or not recipe.stages:
        return recipe
    steps = parse(Count, given["steps"], "steps")
    shares = [stage.steps * steps // recipe.steps for stage in recipe.stages]
    shares[0] += steps - sum(shares)
    stages = (replace(s, steps=n) for s, n in zip(recipe.stages, shares, strict=True) if n)
    return replace(recipe, stages=tuple(stages))
