"""Sequence models, synthetic tasks, and a trainer for any pair of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo import analysis, experiments, layers, models, ops, testing
    from zoo.api import Result, SeedResult, analyze, evaluate, load, resume, train
    from zoo.errors import ZooError
    from zoo.model import SequenceModel, recurrent_field, scan_masked
    from zoo.registry import (
        create_model,
        create_task,
        list_models,
        list_tasks,
        register_model,
        register_task,
    )
    from zoo.task import CrossEntropy, Example, SquaredError, Task

__all__ = [
    "CrossEntropy",
    "Example",
    "Result",
    "SeedResult",
    "SequenceModel",
    "SquaredError",
    "Task",
    "ZooError",
    "analysis",
    "analyze",
    "create_model",
    "create_task",
    "evaluate",
    "experiments",
    "layers",
    "list_models",
    "list_tasks",
    "load",
    "models",
    "ops",
    "recurrent_field",
    "register_model",
    "register_task",
    "resume",
    "scan_masked",
    "testing",
    "train",
]

# Names resolve on first use, so that `zoo --help` does not wait for JAX.
_SUBPACKAGES = ("analysis", "experiments", "layers", "models", "ops", "testing")
_HOMES = ("errors", "model", "task", "registry", "api")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"zoo.{name}")
    if name in __all__:
        for home in _HOMES:
            members = vars(import_module(f"zoo.{home}"))
            if name in members:
                globals()[name] = members[name]
                return members[name]
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
