"""Conformance checks for the authors of plugins. `zoo check NAME` runs the same ones."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo.errors import ZooError
from zoo.registry import LAYERS, MODELS, TASKS, Entry, Factory, loading
from zoo.testing._models import ModelChecks
from zoo.testing._tasks import TaskChecks
from zoo.training.building import blame, shapes_of, size_in_bytes
from zoo.training.devices import memory_limit
from zoo.training.lapack import unbatched_lapack
from zoo.training.vetting import bytes_to_train, require_room

__all__ = ["check_layer", "check_model", "check_task"]

LENGTHS = (13, 64, 131, 256)
"""Within one chunk, a whole number of the usual chunks, just past that, and long."""

_WIDTH = 16
_SIZES = {"model": (5, 3), "layer": (_WIDTH,), "task": ()}


def check_model(
    model: str | Factory,
    in_size: int = 5,
    out_size: int = 3,
    *,
    lengths: Iterable[int] = LENGTHS,
    **options: Any,
) -> None:
    """Raise an `AssertionError` that lists each way in which a model breaks its contract."""
    entry = MODELS.get(model)
    _raise_any(entry, run_checks(entry, options, (in_size, out_size), lengths))


def check_layer(
    layer: str | Factory, width: int = _WIDTH, *, lengths: Iterable[int] = LENGTHS, **options: Any
) -> None:
    """Raise an `AssertionError` that lists each way in which a layer breaks its contract."""
    entry = LAYERS.get(layer)
    _raise_any(entry, run_checks(entry, options, (width,), lengths))


def check_task(task: str | Factory, **options: Any) -> None:
    """Raise an `AssertionError` that lists each way in which a task breaks its contract."""
    entry = TASKS.get(task)
    _raise_any(entry, run_checks(entry, options))


def run_checks(
    entry: Entry,
    options: Mapping[str, Any],
    sizes: tuple[int, ...] | None = None,
    lengths: Iterable[int] = LENGTHS,
) -> dict[str, str | None]:
    """What is wrong, or `None`, for each check. If the first fails, the others cannot run."""
    resolved, sizes = entry.resolve(options), sizes or _SIZES[entry.kind]
    if resolved.get("tie") is True:
        sizes = sizes[:1] * len(sizes)

    def build(key: PRNGKeyArray) -> Any:
        return entry.build(*sizes, key=key, options=resolved)

    def build_again(key: PRNGKeyArray) -> Any:
        """From a second reading of the factory's file, if a path names it."""
        if entry.registered or not entry.home:
            return build(key)
        again = replace(entry, factory=loading.load_again(entry.name, entry.home))
        return again.build(*sizes, key=key, options=again.resolve(options))

    # Options that the factory refuses, or that leave no room, are bad input.
    needed = 0
    try:
        built = shapes_of(build)
        needed = size_in_bytes(built) if entry.kind == "task" else bytes_to_train(built)
    except ZooError:
        if options:
            raise
    except Exception:
        pass  # The first check says what is wrong.
    require_room(needed, memory_limit(jax.devices()[0]))
    if entry.kind == "task":
        suite = TaskChecks(build, build_again)
    else:
        suite = ModelChecks(build, build_again, sizes[0], sizes[-1], sorted(set(lengths)))
    problems: dict[str, str | None] = {}
    for title, check in suite.checks().items():
        try:
            with jax.default_matmul_precision("highest"), unbatched_lapack(), blame("it"):
                problems[title] = check()
        except ZooError as error:
            problems[title] = str(error).removeprefix("it: ")
        if next(iter(problems.values())):
            break
    return problems


def failures(problems: Mapping[str, str | None]) -> str:
    """A line for each check that failed."""
    return "\n".join(f"- {title}: {problem}" for title, problem in problems.items() if problem)


def _raise_any(entry: Entry, problems: Mapping[str, str | None]) -> None:
    if lines := failures(problems):
        raise AssertionError(f"{entry} breaks its contract:\n{lines}")
