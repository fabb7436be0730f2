"""Writes that happen whole or not at all, writes that spare a user's files, and strict JSON."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.errors import RunError, ZooError

_LEDGER = ".zoo-files"
"""A line for each file that `write_outputs` put in its folder: the SHA-256, then the name."""


def write_atomically(path: Path, data: bytes | str) -> None:
    """Replace `path` by renaming a complete, flushed file over it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(_as_bytes(data))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise RunError(
            f"could not write {path}: {error.strerror}. What was saved before is intact."
        ) from None


def write_json(path: Path, value: Any) -> None:
    """Replace `path` by a JSON document."""
    write_atomically(path, to_json(value, indent=2) + "\n")


def write_outputs(
    folder: Path,
    files: Mapping[str, bytes | str],
    *,
    remove: Iterable[str] = (),
    overwrite: bool = False,
) -> None:
    """Write files, by name, into a folder that may hold a user's own.

    Only what an earlier call wrote, and nobody has edited since, is replaced. If anything else is
    in the way, nothing is written, unless `overwrite` is set. The files named in `remove` are then
    deleted, if they too are as an earlier call wrote them.
    """
    present = set[str]() if overwrite else check_outputs(folder, files)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(f"cannot write to {folder}: {error.strerror}. Choose an --out.") from None
    others = {line for line in _ledger(folder) if line.partition("  ")[2] not in files}
    new = {_line(name, _as_bytes(data)) for name, data in files.items()}
    # The ledger goes first and names both versions, so that a kill leaves no file unaccounted for.
    write_atomically(folder / _LEDGER, "\n".join(sorted(others | present | new)))
    for name, data in files.items():
        write_atomically(folder / name, data)
    for name in remove:
        with suppress(OSError):
            if _line(name, (folder / name).read_bytes()) in others:
                (folder / name).unlink()


def check_outputs(folder: Path, names: Iterable[str]) -> set[str]:
    """Refuse names that `write_outputs` would refuse. Return the ledger's lines for the rest."""
    ledger, present = _ledger(folder), set[str]()
    for name in names:
        if not os.path.lexists(path := folder / name):
            continue
        line = None
        with suppress(OSError):
            if path.is_file() and not path.is_symlink():
                line = _line(name, path.read_bytes())
        if line is None or line not in ledger:
            raise ZooError(
                f"{path} would be overwritten, but zoo has no record of writing it as it is now. "
                "Move or delete it, or choose another --out."
            )
        present.add(line)
    return present


def _ledger(folder: Path) -> set[str]:
    with suppress(OSError, ValueError):
        return set((folder / _LEDGER).read_text("utf-8").splitlines())
    return set()


def _line(name: str, data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}  {name}"


def _as_bytes(data: bytes | str) -> bytes:
    """Text may quote a file name that is not UTF-8, which Python holds as lone surrogates."""
    return data.encode(errors="backslashreplace") if isinstance(data, str) else data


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
