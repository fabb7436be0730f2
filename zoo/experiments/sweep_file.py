"""Sweeps as TOML files, read as generously as is unambiguous."""

import codecs
import re
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.experiments.grid import Sweep, listed
from zoo.options import option_key

_KEYS = [field.name for field in fields(Sweep)]
_TABLES = ("model_options", "task_options", "eval_options")
_SINGULAR = {"model": "models", "task": "tasks"}


def read_sweep(path: str | Path) -> Sweep:
    """The sweep in a TOML file. A `file.py:factory` in it is relative to that file."""
    path = Path(path)
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
        document = tomllib.loads(text)
    except OSError as error:
        raise ZooError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ZooError(f"{path}, line {line}: this is not UTF-8 text.") from None
    except tomllib.TOMLDecodeError as error:
        raise ZooError(f"{path} is not valid TOML: {error}.") from None

    def refuse(key: str, problem: str) -> ZooError:
        found = re.search(rf"""^[ \t\["']*{re.escape(key)}\b""", text, re.MULTILINE)
        line = f", line {text[: found.start()].count(chr(10)) + 1}" if found else ""
        return ZooError(f"{path}{line}: {problem}")

    settings: dict[str, Any] = {}
    for spelled, value in document.items():
        key = _SINGULAR.get(option_key(spelled), option_key(spelled))
        if key not in _KEYS:
            hint = f"{suggest(key, _KEYS)} Options go under [model_options] or [task_options]."
            raise refuse(spelled, f"unknown key '{spelled}'. {hint}")
        if key in settings:
            raise refuse(spelled, f"'{key}' is given twice.")
        if isinstance(value, dict) != (key in _TABLES):
            form = f"a table, as in [{key}]" if key in _TABLES else "a value or a list"
            raise refuse(spelled, f"'{spelled}' must be {form}.")
        settings[key] = value
    for key in ("models", "tasks"):
        if key not in settings:
            raise ZooError(f"{path} has no '{key}'. Add, above any table: {key} = [\"NAME\"]")
        settings[key] = [_beside(path, source) for source in listed(key, settings[key])]
    return Sweep(**settings)


def _beside(file: Path, source: Any) -> Any:
    location, _, factory = str(source).rpartition(":")
    if location.endswith(".py") and (file.parent / location).is_file():
        return f"{file.parent / location}:{factory}"
    return source
