"""Choosing a run's recipe from its name, the task's defaults, the model's own and overrides."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from zoo.errors import ZooError, require_choice, require_positive
from zoo.recipe import SECOND_ORDER, Recipe, SpecialRecipe, Stage
from zoo.registry import Entry
from zoo.registry.values import convert
from zoo.task import Task
from zoo.training.optimizers import Optimizer

__all__ = ["RECIPES", "Recipe", "Stage", "choose_recipe"]

RECIPES = ("fast", "general", "paper")

_STAGES = {
    "general": Stage("soap", 4000, lr=1e-2, warmup=0.05, recurrent_lr=3.0, clip=1.0),
    "paper": Stage("adamw", 300_000, lr=1e-3, floor=1e-3, weight_decay=1e-4),
}

# What leaves the updates of an optimiser with a rate of its own as they are.
_UNTOUCHED = {
    "lr": 1.0,
    "warmup": 0.0,
    "floor": 1.0,
    "recurrent_lr": 1.0,
    "weight_decay": 0.0,
    "clip": None,
}


def choose_recipe(
    recipe: str | Recipe,
    task: Task,
    special: Sequence[SpecialRecipe] = (),
    changed: Collection[str] = (),
    *,
    steps: Any = None,
    batch_size: Any = None,
    optimizer: Entry | None = None,
    lr: Any = None,
    weight_decay: Any = None,
    only_caches: Callable[[], bool] = lambda: False,
) -> Recipe:
    """The named recipe, with the user's overrides.

    `steps` is shared among the stages in proportion, and the others apply to each first-order
    stage. Naming an optimiser asks for a recipe's usual stages, not a model's special ones.

    Args:
        recipe: One of `RECIPES`, or a recipe to take as it is.
        task: The task, or its shapes.
        special: The model's own recipes for this task.
        changed: The model's options that are not at their defaults.
        only_caches: Says whether the model's whole state is a cache, if the task asks.
    """
    changes = {
        name: convert(name, value, kind)
        for name, value, kind in (
            ("batch_size", batch_size, int),
            ("lr", lr, float),
            ("weight_decay", weight_decay, float),
        )
        if value is not None
    }
    if optimizer:
        if not Optimizer.of(optimizer.factory).takes_rate:
            if given := changes.keys() & _UNTOUCHED.keys():
                raise ZooError(
                    f"{optimizer} is applied as it is, so {min(given)} cannot reach it. "
                    "Give a function of the learning rate instead, such as optax.adam."
                )
            changes |= _UNTOUCHED
        changes["optimizer"] = optimizer.name
    if not isinstance(recipe, Recipe):
        require_choice("recipe", name := str(recipe).strip().lower(), RECIPES)
        usual, defaults = "general" if name == "fast" else name, task.training_defaults()
        settings = dict(defaults.get(usual, {}))
        if usual == "general" and defaults.get("caching", {}).keys() - changes and only_caches():
            settings |= defaults["caching"]
        recipe = Recipe(name, (_usual_stage(usual, settings, optimizer),))
        for own in special:
            fits = own.free is None or set(changed) <= set(own.free)
            if own.recipe.name == name and fits and not (optimizer and own.recipe.stages):
                recipe = replace(own.recipe, stages=own.recipe.stages or recipe.stages)
    stages = [s if s.optimizer == SECOND_ORDER else replace(s, **changes) for s in recipe.stages]
    if steps is not None:
        require_positive(steps=(steps := convert("steps", steps, int)))
        shares = [stage.steps * steps // recipe.steps for stage in stages]
        shares[0] += steps - sum(shares)
        stages = [replace(s, steps=n) for s, n in zip(stages, shares, strict=True) if n]
    return replace(recipe, stages=tuple(stages))


def _usual_stage(name: str, settings: Mapping[str, Any], optimizer: Entry | None) -> Stage:
    stage = _with_settings(_STAGES[name], settings)
    if name == "general" and optimizer and optimizer.name != stage.optimizer:
        return replace(stage, lr=Optimizer.of(optimizer.factory).lr)
    return stage


def _with_settings(stage: Stage, settings: Mapping[str, Any]) -> Stage:
    try:
        return replace(stage, **settings)
    except TypeError as error:
        raise ZooError(
            f"the task's training_defaults() must hold fields of Stage: {error}"
        ) from None
