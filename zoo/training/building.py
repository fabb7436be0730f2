"""Calling a plugin's code: quickly, on shapes alone, and with its faults put into words."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from zoo.errors import Attributed, ZooError, summarise
from zoo.forms import place_of
from zoo.training.compiling import run_once

T = TypeVar("T")


@contextmanager
def blame(who: str) -> Iterator[None]:
    """Turn whatever a plugin's code raises into one line that says where."""
    try:
        yield
    except Attributed:
        raise
    except ZooError as error:
        raise Attributed(f"{who}: {error}") from error
    except Exception as error:
        cause = summarise(error)
        if isinstance(error, StopIteration):
            cause = "an iterator ran out. If it is one of PRNG keys, split off more."
        raise Attributed(f"{who} failed{place_of(error)}: {cause}") from error


_UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def at_once(build: Callable[..., T], *arguments: Any) -> T:
    """Build in one compiled call, not one per operation, unless the factory needs real values."""
    try:
        return run_once(build)(*arguments)
    except _UNTRACEABLE:
        return build(*arguments)


def shapes_of(build: Callable[[PRNGKeyArray], T], seed: int = 0) -> T:
    """What `build(key)` returns, with shapes in place of its arrays."""
    try:
        return eqx.filter_eval_shape(lambda: _without_static_arrays(build(jax.random.key(seed))))
    except _UNTRACEABLE:
        built = build(jax.random.key(seed))
        return eqx.filter_eval_shape(lambda: built)


def _without_static_arrays(built: T) -> T:
    """An array outside a tree's leaves is neither trained nor saved, and outlives its trace."""

    def search(value: Any, path: str, static: bool) -> None:
        if isinstance(value, jax.core.Tracer) and static:  # pyright: ignore[reportAttributeAccessIssue]
            raise ZooError(
                f"'{path[1:]}' keeps a JAX array in a static field or a closure. "
                "Make it an ordinary field."
            )
        if isinstance(value, eqx.Module):
            for field in dataclasses.fields(value):
                hidden = static or field.metadata.get("static", False)
                search(getattr(value, field.name, None), f"{path}.{field.name}", hidden)
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                search(item, path, static)
        elif isinstance(value, functools.partial):
            search((value.args, value.keywords), path, True)
        elif isinstance(value, FunctionType):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            search([item for item in held if eqx.is_array(item)], path, True)

    search(built, "", False)
    return built


def size_in_bytes(tree: Any) -> int:
    """Of a tree's arrays, or of their shapes."""
    shaped = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return sum(leaf.size * leaf.dtype.itemsize for leaf in shaped)
