"""Choosing the algorithm that scans a recurrence."""

from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias, get_args

import jax

from zoo.errors import require_choice

ScanMethod: TypeAlias = Literal["auto", "sequential", "associative", "chunked"]
"""A loop over time, a parallel prefix scan, or a loop over chunks that are each parallel."""

# Part of the key of `jit`'s cache, so that an override also reaches functions already traced.
_override = jax.make_user_context("auto")


def scan_method(method: str) -> AbstractContextManager[Any]:
    """Return a context in which ops called with `method="auto"` use this algorithm.

    Args:
        method: `"sequential"`, `"associative"`, `"chunked"` or `"auto"`.
    """
    require_choice("scan method", method, get_args(ScanMethod))
    return _override(method)


def requested_method(method: ScanMethod) -> ScanMethod:
    """An op's `method` argument, or the context's when that is `"auto"`."""
    require_choice("scan method", method, get_args(ScanMethod))
    return _override.value if method == "auto" else method


def choose_method(method: ScanMethod, length: int, platform: str | None = None) -> ScanMethod:
    """Resolve `"auto"` for a diagonal recurrence of this length.

    A CPU is fastest with the least arithmetic. An accelerator pays per kernel launch, so it gets
    the logarithmic-depth scan, in chunks once that scan's temporaries grow large.
    """
    method = requested_method(method)
    if method != "auto":
        return method
    if (platform or current_platform()) == "cpu" or length <= 4:
        return "sequential"
    return "associative" if length <= 2048 else "chunked"


def current_platform() -> str:
    """The platform that new computations run on."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()
