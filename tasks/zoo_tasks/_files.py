"""Loading a user's data file once per process, with a clear error if it is unusable."""

import copy
import functools
import stat
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax

import zoo

T = TypeVar("T")


def load(read: Callable[..., T], path: str | Path, limit: int, *options: Hashable) -> T:
    """`read(path, *options)` with its arrays on the device, cached until the file changes.

    Args:
        read: Makes a tree of NumPy arrays from the file, or raises a `ZooError`.
        path: The file, which every error names.
        limit: The largest allowed file size, in bytes.
    """
    file = zoo.DataFile(path)
    try:
        _check(Path(file), limit)
        return _read_once(read, file, file.stamp, *options)
    except OSError as error:
        raise zoo.ZooError(f"cannot read {file}: {error.strerror or error}.") from None
    except zoo.ZooError as error:
        raise zoo.ZooError(f"cannot use {file}: {error}") from None


def replaced(task: T, **fields: Any) -> T:
    """Copy a task with some fields replaced. Unlike `eqx.tree_at`, this handles static fields."""
    task = copy.copy(task)
    vars(task).update(fields)
    return task


def _check(path: Path, limit: int) -> None:
    if not path.exists():
        raise zoo.ZooError("the file does not exist.")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if path.is_dir() else "a pipe or a device"
        raise zoo.ZooError(f"it is {kind}, not a file.")
    if not status.st_size:
        raise zoo.ZooError("the file is empty.")
    if status.st_size > limit:
        raise zoo.ZooError(f"it has {status.st_size:,} bytes, past the limit of {limit:,}.")


@functools.lru_cache(2)
def _read_once(read: Callable[..., T], path: str, _stamp: tuple[int, ...], *options: Hashable) -> T:
    arrays, rest = eqx.partition(read(Path(path), *options), eqx.is_array)
    # A task is also built under `jit` and `eval_shape`, whose tracers must not enter the cache.
    with jax.ensure_compile_time_eval():
        return eqx.combine(jax.device_put(arrays), rest)
