"""A factory and its options as a config's `Component`, and back."""

import json
import pkgutil
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.config import Component, OptimizerPlugin, Plugin
from zoo.errors import ZooError
from zoo.registry import LAYERS, Entry, Registry, loading
from zoo.registry.data_file import DataFile
from zoo.registry.options import Option
from zoo.registry.pattern import Pattern
from zoo.registry.provenance import IN_MEMORY, sha256
from zoo.registry.values import storable
from zoo.runs.migrations import RETIRED
from zoo.training.optimizers import Optimizer


def describe(entry: Entry, options: Mapping[str, Any]) -> Component:
    """A model or a task with its resolved options, as JSON and digests."""
    known, code = entry.all_options(options), dict(entry.code)
    stored, changed, layers = {}, {}, list[Entry]()

    def add_file(name: str, value: str) -> None:
        # Files in different folders may share a name.
        code[name] = sha256(code[name] + value) if name in code else value

    for name, value in options.items():
        if isinstance(value, Pattern):
            stored[name], changed[name] = str(value), "+".join(value.labels)
            layers += value.layers
        elif isinstance(value, DataFile):
            stored[name], changed[name] = str(value), value.name
            add_file(value.name, value.digest or "")
        elif value is known[name].default:
            with suppress(ValueError):  # Left out, it is at its default again.
                stored[name] = _stored_default(known[name])
        else:
            try:
                stored[name] = storable(value, known[name].type)
            except ValueError:
                raise ZooError(
                    f"option '{name}' of {entry} cannot be stored in run.json: {value!r}. "
                    "Bind it with functools.partial instead."
                ) from None
            if not _is_default(stored[name], known[name]):
                changed[name] = stored[name]
    for layer in layers:
        for name, value in layer.code.items():
            add_file(name, value)
    return Component(
        name=entry.name,
        package=entry.package,
        version=entry.version,
        code=code,
        options=stored,
        changed=changed,
        layers=tuple(Plugin(name=x.name, package=x.package, code=x.code) for x in layers),
    )


def describe_optimizer(entry: Entry) -> OptimizerPlugin:
    return OptimizerPlugin(
        name=entry.name,
        package=entry.package,
        version=entry.version,
        code=entry.code,
        takes_lr=Optimizer.of(entry.factory).takes_lr,
    )


def restore(
    registry: Registry, stored: Component, folder: Path, given: Any = None, layer: Any = None
) -> tuple[Entry, dict[str, Any]]:
    """The factory and the resolved options of the model or task of the run in `folder`.

    `given` and `layer` are the code that the user has named again, if any.
    """
    entry = find(registry, stored, given)
    # JSON may not tell a default from a look-alike, such as a tuple from a list.
    options = {
        name: value
        for name, value in stored.options.items()
        if not (name in entry.options and _is_default(value, entry.options[name]))
    }
    if stored.layers:
        pattern = _restore_pattern(stored, layer)
        options |= {k: pattern for k, value in stored.options.items() if value == stored.pattern}
        options = {name: option.default for name, option in pattern.options().items()} | options
    elif layer is not None:
        raise ZooError(f"this run's model, '{stored.name}', has no pattern of layers to name.")
    with loading.forbidden():
        options = entry.resolve(options)
    digests = (stored.code or {}).values()
    files = {name: file for name, file in options.items() if isinstance(file, DataFile)}
    return entry, options | {name: file.moved(folder, digests) for name, file in files.items()}


def find(registry: Registry, stored: Plugin, given: Any, spelled: str = "") -> Entry:
    """A stored run's code: by its registered name only, unless the user has `given` it."""
    kind, name = registry.kind, stored.name
    if given is not None:
        return registry.get(given)
    if name in RETIRED:
        return Entry(kind, name, pkgutil.resolve_name(RETIRED[name]), True, stored.package)
    if name in registry.names():
        return registry.get(name)
    again = f"name its code with --{kind} ({kind}= in Python)"
    if ":" in name:
        raise ZooError(
            f"this run's {kind} is '{name}', and opening a run never imports code by path. "
            f"If you trust it, {again}: --{kind} {shlex.quote(spelled or name)}"
        )
    remedy = f"Install {stored.package}" if stored.package else "Register it again"
    raise ZooError(
        f"this run needs the {kind} plugin '{name}', which is missing. {remedy}, or {again}."
    )


def edits(stored: Plugin, current: Plugin) -> list[str]:
    """The files, or plugins' versions, in which stored code differs from today's."""
    # A registered name may give way to a path, but not to another of its kind.
    if stored.short_name != current.short_name and (":" in stored.name) == (":" in current.name):
        return [f"its {stored.short_name}, now {current.short_name},"]
    if stored.code is None:
        upgraded = stored.version and current.version and stored.version != current.version
        return [f"the version of {stored.package}"] if upgraded else []
    # By content, so that a file may move or take another name.
    files = (current.code or {}).items()
    return [name for name, now in files if now not in stored.code.values() and name != IN_MEMORY]


def _restore_pattern(stored: Component, given: Any) -> Pattern:
    """`given` is the whole pattern, or only those of its layers that have no registered name."""
    named = () if given is None else Pattern.of(given).layers
    if len(named) == len(stored.layers):
        return Pattern(named)
    unknown = list(dict.fromkeys(x.name for x in stored.layers if x.name not in LAYERS.names()))
    if named and len(named) != len(unknown):
        whole = shlex.quote(stored.pattern or "")
        raise ZooError(f"this run has another pattern. Name it with: --layer {whole}")
    found, spelled = dict(zip(unknown, named, strict=False)), "+".join(unknown)
    return Pattern(
        tuple(found.get(x.name) or find(LAYERS, x, None, spelled) for x in stored.layers)
    )


def _stored_default(option: Option) -> Any:
    """An option's default as JSON. Raises `ValueError` if it has no such form."""
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(option.default, allow_nan=False))
    return storable(option.default, option.type)


def _is_default(stored: Any, option: Option) -> bool:
    with suppress(ValueError):
        return stored == _stored_default(option) or stored == storable(option.default, option.type)
    return False
