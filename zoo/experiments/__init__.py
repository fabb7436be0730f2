"""Sweeps, the ways to execute them, and the paper's experiments as data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.experiments.grid import Sweep
    from zoo.experiments.reproducing import reproduce
    from zoo.experiments.slurm import Slurm
    from zoo.experiments.sweep_file import read_sweep
    from zoo.experiments.sweeping import run_sweep

__all__ = ["Slurm", "Sweep", "read_sweep", "reproduce", "run_sweep"]

# Names resolve on first use: a worker must watch its parent and take its core before JAX starts.
_HOMES = dict(zip(__all__, ("slurm", "grid", "sweep_file", "reproducing", "sweeping"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'zoo.experiments' has no attribute {name!r}")
    return getattr(import_module(f"zoo.experiments.{_HOMES[name]}"), name)
