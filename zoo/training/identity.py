"""A run's identity: its settings where they differ from the defaults, and all the code behind it.

Seeds are no part of it: runs of one identity are repeats of one experiment.
"""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zoo.errors import ZooError
from zoo.recipe import Stage
from zoo.registry import MODELS, OURS, TASKS, Entry
from zoo.registry.data_file import DataFile
from zoo.registry.options import Option
from zoo.registry.pattern import patterns
from zoo.registry.provenance import IN_MEMORY, sha256
from zoo.registry.values import storable

KINDS = ("model", "task")

_DEFAULTS = {
    "precision": "highest",
    "scan": "auto",
    "stop_at": None,
    "eval_size": None,
    "initial": None,
    "library": None,
}


def entry_to_json(entry: Entry, options: Mapping[str, Any]) -> dict[str, Any]:
    """A model or task with its resolved options, as `run.json` holds it."""
    known, hybrids, code = entry.all_options(options), patterns(options), dict(entry.code)
    stored, changed = {}, {}
    for name, value in options.items():
        if name in hybrids:
            stored[name], changed[name] = str(value), "+".join(value.labels)
        elif isinstance(value, DataFile):
            stored[name], changed[name] = str(value), value.name
            _add_digest(code, value.name, value.digest or "")
        elif value is known[name].default:
            with suppress(ValueError):  # Left out, it is at its default again.
                stored[name] = stored_default(known[name])
        else:
            try:
                stored[name] = storable(value, known[name].type)
            except ValueError:
                raise ZooError(
                    f"option '{name}' of {entry} cannot be stored in run.json: {value!r}. "
                    "Bind it with functools.partial instead."
                ) from None
            if not is_default(stored[name], known[name]):
                changed[name] = stored[name]
    layers = [layer for pattern in hybrids.values() for layer in pattern.layers]
    for layer in layers:
        for name, digest in layer.code.items():
            _add_digest(code, name, digest)
    record = {"name": entry.name, "options": stored, "package": entry.package}
    record |= {"version": entry.version, "changed": changed, "code": code}
    if layers:
        record["layers"] = [{"name": x.name, "package": x.package} for x in layers]
    return record


def _add_digest(code: dict[str, str], name: str, value: str) -> None:
    """Files in different folders may share a name."""
    code[name] = sha256(code[name] + value) if name in code else value


def stored_default(option: Option) -> Any:
    """An option's default as JSON. Raises `ValueError` if it has no such form."""
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(option.default, allow_nan=False))
    return storable(option.default, option.type)


def is_default(stored: Any, option: Option) -> bool:
    with suppress(ValueError):
        return stored == stored_default(option) or stored == storable(option.default, option.type)
    return False


def identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """The identity of what a `run.json` describes."""
    defaults = {field.name: field.default for field in dataclasses.fields(Stage)}
    stages = [
        {name: value for name, value in stage.items() if value != defaults.get(name)}
        for stage in record["recipe"]["stages"]
    ]
    for stage in stages:
        if plugin := record.get("optimizers", {}).get(stage["optimizer"]):
            stage |= {
                "optimizer": short_name(stage["optimizer"]),
                "optimizer_digest": code_digest(plugin),
            }
    found: dict[str, Any] = {"recipe": {"name": record["recipe"]["name"], "stages": stages}}
    for kind in KINDS:
        entry = record[kind]
        found[kind] = {
            "name": short_name(entry["name"]),
            "options": changed_options(kind, entry),
            "code": code_digest(entry),
        }
    return found | {k: record[k] for k, usual in _DEFAULTS.items() if record.get(k, usual) != usual}


def digest(value: Any) -> str:
    """Of JSON, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True))


def short_name(name: str) -> str:
    """A factory's name without its path, which says where the code is and not what it is."""
    return name.rpartition(":")[2]


def code_digest(entry: Mapping[str, Any]) -> str | None:
    """One digest for all the user's code behind a stored model or task; `None` if there is none."""
    if "code" not in entry:  # Format 1 kept no more than a plugin's version, or else a path.
        return (
            None if entry["package"] == OURS else f"unrecorded {entry['version'] or entry['name']}"
        )
    return digest(list(entry["code"].values()))[:12] if entry["code"] else None


def changed_options(kind: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """A stored model's or task's options that are not at their defaults."""
    if "changed" in entry:
        return entry["changed"]
    # Format 1 does not say, so today's defaults decide.
    registry = MODELS if kind == "model" else TASKS
    if entry["package"] == OURS and entry["name"] in registry.names():
        known = registry.get(entry["name"]).options
        return {
            k: v
            for k, v in entry["options"].items()
            if not (k in known and is_default(v, known[k]))
        }
    return entry["options"]


def edited(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """The files, or plugins' versions, in which a stored model or task differs from today's."""
    names = [short_name(entry["name"]) for entry in (stored, current)]
    # A registered name may give way to a path, but not to another of its kind.
    if names[0] != names[1] and (":" in stored["name"]) == (":" in current["name"]):
        return [f"its {names[0]}, now {names[1]},"]
    if "code" not in stored:
        is_other = stored["package"] not in (None, OURS) and current["version"]
        return [f"the version of {stored['package']}"] * bool(
            is_other and stored["version"] != current["version"]
        )
    # By content, so that a file may move or take another name.
    then = stored["code"].values()
    return [
        name for name, value in current["code"].items() if value not in then and name != IN_MEMORY
    ]


def without_rate(found: Mapping[str, Any]) -> str:
    """The digest of an identity but for its learning rate."""
    stages = [stage | {"lr": 0} for stage in found["recipe"]["stages"]]
    return digest({**found, "recipe": found["recipe"] | {"stages": stages}})
