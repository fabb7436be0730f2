"""Sweeps as TOML files, read as generously as is unambiguous."""

import codecs
import re
import tomllib
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from zoo.errors import ZooError, suggest
from zoo.experiments.grid import Sweep, listed
from zoo.registry import TASKS
from zoo.registry.data_file import DataFile
from zoo.registry.options import option_key
from zoo.registry.values import split_pattern

_KEYS = [field.name for field in fields(Sweep)]
_TABLES = ("model_options", "task_options", "eval_options")
_SINGULAR = {"model": "models", "layer": "layers", "task": "tasks"}


def read_sweep(path: str | Path) -> Sweep:
    """The sweep in a TOML file. Paths of code and data in it are relative to that file."""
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
        if key == "model_options":
            pairs = _dotted(value)
            if doubled := [
                name for name, count in Counter(x for x, _ in pairs).items() if count > 1
            ]:
                raise refuse(doubled[0], f"'{doubled[0]}' is given twice.")
            value = dict(pairs)
        settings[key] = value
    for key in ("tasks", "layers" if "layers" in settings else "models"):
        if key not in settings:
            raise ZooError(f"{path} has no '{key}'. Add, above any table: {key} = [\"NAME\"]")
    if any(type(layer) is int for layer in listed("layers", settings.get("layers"))):
        raise refuse("layers", "'layers' names layers. Their number goes under [model_options].")
    for key in settings.keys() & {"models", "tasks"}:
        settings[key] = [_beside(path, source) for source in listed(key, settings[key])]
    for table, wanted in ((settings, "layers"), (settings.get("model_options", {}), "pattern")):
        for key in [key for key in table if option_key(key) == wanted]:
            parts = (split_pattern(str(x), path.parent) for x in listed(key, table[key]))
            table[key] = ["+".join(_beside(path, x) for x in layers) for layers in parts]
    if "optimizer" in settings:
        settings["optimizer"] = [
            _beside(path, x) for x in listed("optimizer", settings["optimizer"])
        ]
    data_files = _data_files(settings["tasks"])
    for options in (settings.get("task_options", {}), settings.get("eval_options", {})):
        for name in [name for name in options if option_key(name) in data_files]:
            options[name] = [
                str(path.parent / Path(str(x)).expanduser()) for x in listed(name, options[name])
            ]
    return Sweep(**settings)


def _data_files(tasks: list[Any]) -> set[str]:
    """The tasks' options that name files."""
    options = (
        option
        for task in tasks
        if isinstance(task, str)
        for option in TASKS.get(task).options.values()
    )
    return {x.name.lower() for x in options if DataFile in (x.type, *get_args(x.type))}


def _dotted(options: dict[str, Any]) -> list[tuple[str, Any]]:
    """TOML reads `mamba.state_size = 8` as a table inside the table."""
    nested = {name: value for name, value in options.items() if isinstance(value, dict)}
    flat = [(f"{name}.{k}", value) for name, table in nested.items() for k, value in table.items()]
    return [(name, value) for name, value in options.items() if name not in nested] + flat


def _beside(file: Path, source: Any) -> Any:
    location, _, factory = str(source).rpartition(":")
    if location.endswith(".py") and (file.parent / location).is_file():
        return f"{file.parent / location}:{factory}"
    return source
