"""Which algorithm scans a recurrence."""

from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias, get_args

import jax

from zoo.errors import require_choice

ScanMethod: TypeAlias = Literal["auto", "sequential", "associative", "chunked"]

# Part of the key of `jit`'s cache, so that an override also reaches functions already traced.
_override = jax.make_user_context("auto")


def scan_method(method: str) -> AbstractContextManager[Any]:
    """Within this context, ops called with `method="auto"` use `method`."""
    require_choice("scan method", method, get_args(ScanMethod))
    return _override(method)


def requested_method(method: ScanMethod) -> ScanMethod:
    """An op's `method` argument, or the context's when that is `"auto"`."""
    require_choice("scan method", method, get_args(ScanMethod))
    return _override.value if method == "auto" else method


def choose_method(method: ScanMethod, length: int, platform: str | None = None) -> ScanMethod:
    """Resolve `"auto"` for a diagonal recurrence of this length.

    A CPU does best with the least arithmetic. An accelerator pays per kernel launch, so it takes
    the logarithmic-depth scan, in chunks once that scan's temporaries grow large.
    """
    if (method := requested_method(method)) != "auto":
        return method
    if (platform or current_platform()) == "cpu" or length <= 4:
        return "sequential"
    return "associative" if length <= 2048 else "chunked"


def current_platform() -> str:
    """The platform that new computations run on."""
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()
