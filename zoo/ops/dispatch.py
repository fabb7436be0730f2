"""How every op chooses between its reference, which is pure JAX, and a plugin's kernel."""

import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp

from zoo.errors import ZooError, require_choice, summarise
from zoo.ops.kernel import Arguments, Arrays, Kernel, apply_kernel
from zoo.ops.method import ScanMethod, current_platform, requested_method

AUTO, REFERENCE, NATIVE = "auto", "reference", "native"

# Part of the key of `jit`'s cache, so that a choice also reaches functions already traced.
_chosen = jax.make_user_context(None)


def kernels(choice: str) -> AbstractContextManager[Any]:
    """Within this context, ops run on a plugin's kernels where it has them.

    Args:
        choice: A plugin's name, such as `native`; `auto` for all that are installed; or
            `reference` for none, which is how ops run outside any context.
    """
    return _chosen(tuple(chosen_plugins(choice)))


def in_kernels_context() -> bool:
    """Whether any `kernels` context is active, as it is throughout training."""
    return _chosen.value is not None


def choices() -> tuple[str, ...]:
    """What `kernels` takes here."""
    return (AUTO, *_installed(), REFERENCE)


def chosen_plugins(choice: str, platform: str | None = None) -> dict[str, str]:
    """The version of each plugin that this choice means, if it has a kernel for the platform."""
    installed = _installed()
    if choice == NATIVE and choice not in installed:
        raise ZooError(
            "the native kernels are not installed. In a clone, with a C++ compiler: "
            "pip install ./plugins/zoo-kernels"
        )
    require_choice("kernels", choice, choices())
    found = {}
    for name, point in installed.items():
        if choice not in (AUTO, name):
            continue
        if isinstance(table := _load(name), ZooError):
            if choice == name:
                raise table
            warnings.warn(f"{table} Going on without them.", stacklevel=2)
        elif any(platform in (None, kernel.platform) for kernel in table.values()):
            found[name] = point.dist.version if point.dist else ""
    return found


@functools.cache
def _installed() -> dict[str, metadata.EntryPoint]:
    points = metadata.entry_points(group="zoo.kernels")
    return {name: points[name] for name in sorted(points.names)}


@functools.cache
def _load(name: str) -> Mapping[str, Kernel] | ZooError:
    try:
        table = dict(_installed()[name].load())
        if not all(isinstance(kernel, Kernel) for kernel in table.values()):
            raise TypeError("they must map the names of ops to zoo.ops.Kernel")
    except Exception as error:
        return ZooError(f"the kernels '{name}' failed to load: {summarise(error)}.")
    return table


def run_op(
    op: str,
    reference: Callable[..., Arrays],
    weights: Arguments,
    inputs: Arguments,
    method: ScanMethod | None = None,
    **options: Any,
) -> Arrays:
    """`reference(*weights, *inputs, **options)`, or the same from a chosen plugin's kernel.

    An op that has a `method` passes it on to its reference. Any but `"auto"` asks for that.
    """
    if method is not None:
        method = requested_method(method)
    if method in (None, "auto") and (kernel := _kernel_for(op, (*weights, *inputs))):
        return apply_kernel(kernel, reference, weights, inputs, options)
    return reference(*weights, *inputs, **options, **({"method": method} if method else {}))


def _kernel_for(op: str, arguments: Arguments) -> Kernel | None:
    arrays = [x for x in arguments if x is not None]
    if not jax.sharding.get_abstract_mesh().empty:
        return None
    if any(x.dtype != jnp.float32 or x.size == 0 for x in arrays):
        return None
    tables: Any = map(_load, _chosen.value or ())
    found = (table[op] for table in tables if op in table)
    return next((kernel for kernel in found if kernel.platform == current_platform()), None)
