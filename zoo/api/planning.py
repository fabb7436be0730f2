"""From what a user asks for to a job."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from zoo.errors import ZooError, require_positive
from zoo.hooks import Caching, parts
from zoo.model import state_size
from zoo.ops import ScanMethod
from zoo.recipe import SECOND_ORDER, Recipe, special_recipes
from zoo.registry import MODELS, OPTIMIZERS, OURS, TASKS, Factory
from zoo.registry.options import option_key
from zoo.registry.values import MAX_INTEGER, convert, positive_count
from zoo.training.building import blame
from zoo.training.job import Job
from zoo.training.recipes import choose_recipe
from zoo.training.validation import Target

MAX_SEEDS = 1024

BACKBONE = "stack"
"""The model that `--layer` is short for."""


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
    optimizer: Any = None,
    stop_at: Any = None,
    eval_size: Any = None,
    kernels: str = "auto",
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
    job = Job(
        model_entry,
        model_entry.resolve(model_options or {}),
        task_entry,
        task_entry.resolve(task_options or {}),
        Recipe("", ()),
        tuple(range(seed, seed + seeds)),
        str(precision).strip().lower(),
        str(scan).strip().lower(),
        stop_at=None if stop_at is None else Target.of(stop_at),
        eval_size=positive_count("eval_size", eval_size),
        kernels=str(kernels).strip().lower(),
    )
    name = TASKS.name_of(task_entry)
    special = [own for own in special_recipes(model_entry.factory) if own.task == name]
    changed = (
        [k for k, v in model_entry.options.items() if job.model_options[k] != v.default]
        if special
        else []
    )
    given = None if optimizer is None else OPTIMIZERS.get(optimizer)
    chosen = choose_recipe(
        recipe,
        job.task_outline,
        special,
        changed,
        optimizer=given,
        only_caches=lambda: _only_caches(job),
        **overrides,
    )
    names = {stage.optimizer for stage in chosen.stages} - {SECOND_ORDER}
    optimizers = {name: given or OPTIMIZERS.get(name) for name in sorted(names)}
    if chosen.model_options:
        given_keys = set(map(option_key, model_options or {}))
        assumed = {k: v for k, v in chosen.model_options.items() if option_key(k) not in given_keys}
        options = model_entry.resolve({**assumed, **(model_options or {})})
        job = replace(job, model_options=options)
    return replace(
        job, recipe=chosen, optimizers={k: v for k, v in optimizers.items() if v.package != OURS}
    )


def _only_caches(job: Job) -> bool:
    """Whether the model's whole state is a cache. A fault in it is for the checks to name."""
    # A sweep may choose the width later, and any usual number of heads divides this one.
    for width in ({}, {"hidden_size": 840}):
        with suppress(ZooError), blame(str(job.model)):
            model = replace(job, model_options=job.model_options | width).outline()[0]
            caches = parts(model, Caching)
            return bool(caches) and state_size(model, 1) == sum(cache.held(1) for cache in caches)
    return False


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


def centre_of_search(job: Job) -> float:
    """The rate around which `lr="auto"` searches."""
    if job.lr is None:
        raise ZooError("this optimiser has a rate of its own, so there is none to search for.")
    return job.lr
