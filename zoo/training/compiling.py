"""Compiling a function, and how hard XLA works on it for a CPU, by how often it will run."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo.ops.method import current_platform

T = TypeVar("T")

_LEVEL = "xla_backend_optimization_level"

# XLA's older code generator compiles a third faster, and its code runs a fifth slower.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}

# On small arrays, calling XLA's YNNPACK kernels costs more than they save.
_NO_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}

_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}

# A training step compiles 10 to 20% faster with this, and runs as fast or up to a quarter faster.
_FAST_COMPILE = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}

OFTEN = {_LEVEL: 1} | _OLDER_EMITTERS
"""The options of `run_often`."""


def run_once(function: Callable[..., T]) -> Callable[..., T]:
    """`filter_jit` for work that takes longer to compile than to run."""
    return _on_first_call(function, {_LEVEL: 0} | _OLDER_EMITTERS)


def run_often(function: Callable[..., T]) -> Callable[..., T]:
    """`filter_jit` for work that runs some hundred times."""
    return _on_first_call(function, OFTEN)


def run_scoring(function: Callable[..., T]) -> Callable[..., T]:
    """`filter_jit` for a model's forward pass on held-out data, which can take seconds in all."""
    return _on_first_call(function, {_LEVEL: 1} | _FAST_COMPILE)


def run_throughout(function: Callable[..., T], platform: str, small: bool) -> Callable[..., T]:
    """`filter_jit` for training steps."""
    return _jit(function, _step_options(small), platform)


def _step_options(small: bool) -> dict[str, Any]:
    """For training steps. LLVM's higher levels take twice as long and gain nothing."""
    return {_LEVEL: 1} | _WIDE_VECTORS | _FAST_COMPILE | (_NO_YNNPACK if small else {})


def brief_options(small: bool) -> dict[str, Any]:
    """For the steps of a stage that may take no longer to run than to compile.

    The older emitters halve the wait for a small step. A sweep's worker, whose XLA has one thread,
    keeps the faster code, since it runs that again and again.
    """
    is_worker = os.environ.get("PJRT_NPROC") == "1"
    return _step_options(small) | (_OLDER_EMITTERS if small and not is_worker else {})


class Skeleton(NamedTuple):
    """A tree without its arrays, which can be the key of a cache."""

    structure: Any
    leaves: tuple[Any, ...]
    """`None` stands for an array."""

    @classmethod
    def of(cls, tree: PyTree) -> "Skeleton":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(None if _is_shaped(leaf) else leaf for leaf in leaves))

    def fill(self, arrays: Sequence[Any]) -> Any:
        """The tree with these arrays, in the order of `arrays_of`."""
        rest = iter(arrays)
        return self.structure.unflatten(next(rest) if x is None else x for x in self.leaves)


def arrays_of(tree: PyTree) -> list[Any]:
    """A tree's arrays, or the shapes that stand for them."""
    return [leaf for leaf in jax.tree.leaves(tree) if _is_shaped(leaf)]


def _is_shaped(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def run_on_arrays(function: Callable[..., Any], options: dict[str, Any], *like: PyTree) -> Any:
    """`jax.jit` of a function, with `arrays_of` each argument and of the result in their place.

    For code that is called in a loop: `filter_jit` spends half a millisecond on each call's trees.

    Args:
        function: It takes and returns trees.
        options: For the compiler, on a CPU.
        *like: Its arguments, or trees that differ from those only in their arrays.
    """
    known = _known(options, current_platform())
    return _on_arrays(function, tuple(known.items()), *map(Skeleton.of, like))


@functools.lru_cache(256)
def _on_arrays(function: Any, options: Any, *skeletons: Skeleton) -> Any:
    def flat(*lists: list[Any]) -> list[Any]:
        return arrays_of(function(*map(Skeleton.fill, skeletons, lists)))

    flat.__name__ = function.__name__
    return jax.jit(flat, compiler_options=dict(options))


def _on_first_call(function: Callable[..., T], options: dict[str, Any]) -> Callable[..., T]:
    """Asking XLA what it knows starts its backend, which importing must not."""
    jitted = functools.cache(lambda platform: _jit(function, options, platform))
    return lambda *arguments, **keywords: jitted(current_platform())(*arguments, **keywords)


def _jit(function: Callable[..., T], options: dict[str, Any], platform: str) -> Callable[..., T]:
    settings: Any = {"compiler_options": known} if (known := _known(options, platform)) else {}
    return eqx.filter_jit(function, **settings)


def _known(options: dict[str, Any], platform: str) -> dict[str, Any]:
    if platform != "cpu":  # The options were measured on CPUs, and a GPU obeys the level too.
        return {}
    return {name: value for name, value in options.items() if name not in _dropped()}


@functools.cache
def _dropped() -> list[str]:
    """The options that this version of XLA no longer has. Each question is a compilation."""
    options = _OLDER_EMITTERS | _NO_YNNPACK | _WIDE_VECTORS | _FAST_COMPILE
    return [] if _accepts(options) else [x for x in options if not _accepts({x: options[x]})]


def _accepts(options: dict[str, Any]) -> bool:
    try:
        jax.jit(jnp.negative).lower(0.0).compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True
