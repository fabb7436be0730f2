"""Writes that either happen whole or leave the old file, and strict JSON."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.errors import RunError


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace `path` by renaming a complete, flushed file over it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise RunError(
            f"could not write {path}: {error.strerror}. What was saved before is intact."
        ) from None


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON in which NaN and infinities are `null`, and paths are text."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return str(value) if isinstance(value, Path) else value

    return json.dumps(clean(value), indent=indent, allow_nan=False)
