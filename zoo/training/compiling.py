"""How hard XLA works on a function for a CPU, by how often that will run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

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


def run_once(function: Callable[..., T]) -> Callable[..., T]:
    """`filter_jit` for work that takes longer to compile than to run."""
    return _on_first_call(function, {_LEVEL: 0} | _OLDER_EMITTERS)


def run_often(function: Callable[..., T]) -> Callable[..., T]:
    """`filter_jit` for work that runs some hundred times."""
    return _on_first_call(function, {_LEVEL: 1} | _OLDER_EMITTERS)


def run_scoring(function: Callable[..., T]) -> Callable[..., T]:
    """`filter_jit` for a model's forward pass on held-out data, which can take seconds in all."""
    return _on_first_call(function, {_LEVEL: 1} | _FAST_COMPILE)


def run_throughout(function: Callable[..., T], platform: str, small: bool) -> Callable[..., T]:
    """`filter_jit` for training steps. LLVM's higher levels take twice as long and gain nothing."""
    options = {_LEVEL: 1} | _WIDE_VECTORS | _FAST_COMPILE | (_NO_YNNPACK if small else {})
    return _jit(function, options, platform)


def _on_first_call(function: Callable[..., T], options: dict[str, Any]) -> Callable[..., T]:
    """Asking XLA what it knows starts its backend, which importing must not."""
    jitted = functools.cache(lambda platform: _jit(function, options, platform))
    return lambda *arguments, **keywords: jitted(current_platform())(*arguments, **keywords)


def _jit(function: Callable[..., T], options: dict[str, Any], platform: str) -> Callable[..., T]:
    if platform != "cpu":  # The options were measured on CPUs, and a GPU obeys the level too.
        return eqx.filter_jit(function)
    known = {name: value for name, value in options.items() if name not in _dropped()}
    settings: Any = {"compiler_options": known}
    return eqx.filter_jit(function, **settings)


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
