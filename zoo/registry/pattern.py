"""A pattern of layers, such as `mamba+attention`, and the options that it brings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from zoo.errors import ZooError
from zoo.registry import LAYERS, Entry, canonical
from zoo.registry.options import Composite, Option, option_key
from zoo.registry.values import split_pattern


@dataclass(frozen=True)
class Pattern(Composite):
    """The layers through which a backbone cycles, already loaded, and values for their options."""

    layers: tuple[Entry, ...]
    values: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> "Pattern":
        """From names or paths joined by `+`, a factory, or a list of any of those."""
        if isinstance(value, cls):
            return value
        sources = [
            part
            for item in (value if isinstance(value, list | tuple) else [value])
            for part in (split_pattern(item) if isinstance(item, str) else [item])
        ]
        if not sources or not all(s and (isinstance(s, str) or callable(s)) for s in sources):
            raise ZooError(
                f"a pattern is layers joined by +, as in mamba+attention, not {value!r}."
                "\nSee: zoo list layers"
            )
        return cls(tuple(map(LAYERS.get, sources)))

    def __str__(self) -> str:
        return "+".join(layer.name for layer in self.layers)

    @property
    def labels(self) -> list[str]:
        """What stands before the dot in each layer's options: its name, without any path."""
        labels = []
        for layer in self.layers:
            label = canonical(layer.short_name)
            twins = [x.name for x in self.layers if canonical(x.short_name) == label]
            rank = list(dict.fromkeys(twins)).index(layer.name)
            labels.append(f"{label}-{rank + 1}" if rank else label)
        return labels

    def options(self) -> dict[str, Option]:
        return {
            f"{label}.{name}": replace(option, name=f"{label}.{name}")
            for label, layer in zip(self.labels, self.layers, strict=True)
            for name, option in layer.options.items()
        }

    def targets(self, spelled: str) -> list[str]:
        """`LAYER.OPTION` reaches one layer, and a bare option every layer that has it."""
        owner, _, wanted = spelled.rpartition(".")
        found = [
            f"{label}.{name}"
            for label, layer in zip(self.labels, self.layers, strict=True)
            if canonical(owner) in ("", label, canonical(layer.name))
            for name in layer.options
            if name.lower() == option_key(wanted)
        ]
        return list(dict.fromkeys(found))

    def configured(self, values: Mapping[str, Any]) -> "Pattern":
        return replace(self, values=values)

    def makers(self, width: int) -> list[Callable[[Any], Any]]:
        """For each layer, the function from a key to that layer at this width."""

        def make(label: str, layer: Entry, key: Any) -> Any:
            own = {
                k.rpartition(".")[2]: v
                for k, v in self.values.items()
                if k.rpartition(".")[0] == label
            }
            return layer.build(width, key=key, options=own or layer.resolve({}))

        return [partial(make, *pair) for pair in zip(self.labels, self.layers, strict=True)]


def patterns(options: Mapping[str, Any]) -> dict[str, Pattern]:
    """The patterns among a model's resolved options."""
    return {name: value for name, value in options.items() if isinstance(value, Pattern)}
