"""Which devices a run uses, and how much memory they have."""

import gc
import os
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from zoo.errors import ZooError, require_choice, summarise

_FIX = (
    'Install the extra cuda (pip install ".[cuda]" in a clone), or cuda12 for a V100 or a driver '
    "before 580, and unset JAX_PLATFORMS if it is set."
)
_SHARE_OF_MAPS = 0.5


def select_devices(device: str) -> list[Any]:
    """The devices meant by `auto`, `cpu` or `gpu`."""
    require_choice("device", device := str(device).lower(), ("auto", "cpu", "gpu"))
    try:
        found = jax.local_devices(backend=None if device == "auto" else device)
    except RuntimeError as error:
        if device != "gpu":
            raise ZooError(f"JAX could not start: {summarise(error)}") from None
        if card := _nvidia_card():
            raise ZooError(f"JAX cannot use this machine's GPU ({card}). {_FIX}") from None
        raise ZooError("a GPU was asked for, but none was found. Use --device cpu.") from None
    if device == "auto" and found[0].platform == "cpu" and (card := _nvidia_card()):
        warnings.warn(f"JAX cannot use this machine's GPU ({card}). {_FIX}", stacklevel=2)
    return found


def _nvidia_card() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=10)
        if listing.returncode == 0 and listing.stdout.startswith("GPU"):
            return listing.stdout.splitlines()[0].split(": ", 1)[-1].split(" (UUID")[0]
    return None


def memory_limit(device: Any) -> int:
    """The bytes that arrays on the device may take."""
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    limit = 2**40
    with suppress(AttributeError, ValueError, OSError):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(ValueError, OSError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def vmaps_seeds(devices: Sequence[Any]) -> bool:
    """Whether seeds take their steps as one batch. On a CPU, a thread for each is faster."""
    return len(devices) > 1 or devices[0].platform != "cpu"


def free_compiled_code() -> None:
    """Drop what JAX has compiled, once it holds half of the memory maps that Linux allows.

    Each kernel takes a few, and XLA crashes when there are no more.
    """
    with suppress(OSError):
        allowed = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > allowed * _SHARE_OF_MAPS:
            jax.clear_caches()
            gc.collect()


def cores() -> list[int]:
    """The CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
