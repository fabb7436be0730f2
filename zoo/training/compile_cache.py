"""The command's cache of compiled code: where it is, how large it gets, and mending it."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_BYTES = 2**28

# JAX reports a cache entry that it cannot use only through these warnings.
_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.-]+)'")


def use_cache() -> None:
    """Point JAX at our cache, cut to its limit, unless the user has chosen another."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError, RuntimeError):  # No home, or none to write in: compile every time.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gated-rnn-zoo"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the entries used longest ago. JAX's own limit reads the whole folder at each write."""
    # On a GPU, JAX keeps a folder of autotuning results among them.
    entries, total = [(path.stat(), path) for path in folder.rglob("*") if path.is_file()], 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
        if (total := total + status.st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Print a warning as one line, or mend the cache if that is what it is about.

    JAX never replaces an entry that was cut short. Its warning names only the function, so all of
    that function's entries are deleted.
    """
    if not (trouble := _TROUBLE.match(str(message))):
        print(f"Warning: {message}", file=sys.stderr)
    elif trouble[1] == "reading" and (folder := os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        with suppress(OSError):
            for entry in Path(folder).glob(f"{trouble[2]}*-cache"):
                entry.unlink(missing_ok=True)
