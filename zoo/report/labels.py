"""Short names for models and settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.config import Component

TASK = "task."
"""The prefix of a task's options among a group's settings."""

Options = Mapping[str, Any]

_FACTORY_IN_FILE = re.compile(r".+\.py:[\w.]+")
_DIGEST = re.compile(r"[0-9a-f]{12,}")


def spell(options: Options) -> str:
    """Options as they are typed: `lr=0.01 steps=100`."""
    return " ".join(f"{name}={value}" for name, value in options.items())


def brief(value: Any, folders: int = 0) -> str:
    """A setting's value for a figure. A path keeps at most this many of its folders."""
    if isinstance(value, Mapping):
        return ",".join(brief(part, folders) for part in value.values())
    if not isinstance(value, str):
        return "none" if value is None else str(value)
    if _DIGEST.fullmatch(value):
        return value[:8]
    return "/".join(value.rstrip("/").split("/")[-1 - folders :]) or value


def brief_name(component: Component, folders: int = 0, *, backbone: bool = False) -> str:
    """A model or task for a figure. A model with a pattern is its layers, or `backbone(layers)`."""
    name, *layers = (
        brief(plugin.name, folders) if _FACTORY_IN_FILE.fullmatch(plugin.name) else plugin.name
        for plugin in (component, *component.layers)
    )
    if not layers:
        return name
    pattern = "+".join(layers)
    return f"{name}({pattern})" if backbone else pattern


def common_options(options: Sequence[Options]) -> dict[str, Any]:
    return {k: v for k, v in options[0].items() if all((k, v) in own.items() for own in options)}


def distinct_labels(
    models: Sequence[Component], options: Sequence[Options]
) -> tuple[list[str], str]:
    """The shortest labels that tell a figure's lines apart, and what all share, for its title."""
    for folders in range(8):
        labels, shared = _labels(models, options, folders)
        if len(set(labels)) == len(labels):
            return labels, shared
    # Runs may differ in what no label shows, such as a recipe's later stages.
    labels, shared = _labels(models, options, 0)
    return [f"{label} [{index}]" for index, label in enumerate(labels, 1)], shared


def _labels(
    models: Sequence[Component], options: Sequence[Options], folders: int
) -> tuple[list[str], str]:
    backbone = len({model.name for model in models}) > 1
    names = [brief_name(model, folders, backbone=backbone) for model in models]
    common, taken = common_options(options), {name for own in options for name in own}

    def words(settings: Options) -> str:
        short = {}
        for name, value in settings.items():
            bare = name.removeprefix(TASK)
            short[name if bare in taken else bare] = brief(value, folders)
        return spell(short)

    rest = [words({k: v for k, v in own.items() if k not in common}) for own in options]
    if len(set(names)) == 1 and all(rest):
        return rest, f"{names[0]} {words(common)}".strip()
    return [f"{name} {own}".strip() for name, own in zip(names, rest, strict=True)], words(common)
