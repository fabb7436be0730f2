"""Sequence models, synthetic tasks, and a trainer for any pair of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo import analysis, experiments, hooks, layers, models, ops, testing, training
    from zoo.api import Result, SeedResult, analyze, evaluate, load, resume, train
    from zoo.automaton import Automaton
    from zoo.data_file import DataFile
    from zoo.errors import ZooError
    from zoo.model import SequenceModel, frozen_field, recurrent_field, scan_masked
    from zoo.ranking.placing import rank
    from zoo.recipe import special_recipe
    from zoo.registry import (
        create_layer,
        create_model,
        create_task,
        list_layers,
        list_models,
        list_tasks,
        register_analysis,
        register_layer,
        register_model,
        register_optimizer,
        register_task,
    )
    from zoo.report.rows import results
    from zoo.task import CrossEntropy, Example, SquaredError, Task

__all__ = [
    "Automaton",
    "CrossEntropy",
    "DataFile",
    "Example",
    "Result",
    "SeedResult",
    "SequenceModel",
    "SquaredError",
    "Task",
    "ZooError",
    "analysis",
    "analyze",
    "create_layer",
    "create_model",
    "create_task",
    "evaluate",
    "experiments",
    "frozen_field",
    "hooks",
    "layers",
    "list_layers",
    "list_models",
    "list_tasks",
    "load",
    "models",
    "ops",
    "rank",
    "recurrent_field",
    "register_analysis",
    "register_layer",
    "register_model",
    "register_optimizer",
    "register_task",
    "results",
    "resume",
    "scan_masked",
    "special_recipe",
    "testing",
    "train",
    "training",
]

# Names resolve on first use, so that `zoo --help` does not wait for JAX. This file imports next to
# nothing, since the command cannot take a signal until it has run.
_HOMES = {
    "api": "Result SeedResult analyze evaluate load resume train",
    "automaton": "Automaton",
    "data_file": "DataFile",
    "errors": "ZooError",
    "model": "SequenceModel frozen_field recurrent_field scan_masked",
    "ranking.placing": "rank",
    "recipe": "special_recipe",
    "registry": "create_layer create_model create_task list_layers list_models list_tasks "
    "register_analysis register_layer register_model register_optimizer register_task",
    "report.rows": "results",
    "task": "CrossEntropy Example SquaredError Task",
}


def __getattr__(name: str) -> Any:
    from importlib.util import find_spec

    if name.isidentifier() and not name.startswith("_") and find_spec(f"zoo.{name}"):
        return import_module(f"zoo.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(import_module(f"zoo.{home}"), name))
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
