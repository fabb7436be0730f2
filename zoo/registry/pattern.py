"""A pattern of layers, such as `mamba+attention`, and the options that its layers add."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from zoo.errors import ZooError
from zoo.registry.values import split_pattern

if TYPE_CHECKING:
    import zoo.registry


def canonical(name: str) -> str:
    """The one spelling of a name: `LRU_InOut` is `lru-inout`."""
    return name.strip().lower().replace("_", "-")


@dataclass(frozen=True)
class Pattern:
    """The layers that a backbone cycles through, and the values of their options.

    A model with an option of this type also accepts each layer's options, as `LABEL.OPTION`.
    """

    layers: tuple["zoo.registry.Entry", ...]
    values: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any) -> "Pattern":
        """From names or paths joined by `+`, a factory, or a list of any of those."""
        from zoo.registry import LAYERS  # The registry imports this module to resolve options.

        if isinstance(value, cls):
            return value
        sources = []
        for item in value if isinstance(value, list | tuple) else [value]:
            sources += split_pattern(item) if isinstance(item, str) else [item]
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
        """Each layer's name without its path. A second layer that is called `mine` is `mine-2`."""
        labels = []
        for layer in self.layers:
            label = canonical(layer.short_name)
            namesakes = [x.name for x in self.layers if canonical(x.short_name) == label]
            number = list(dict.fromkeys(namesakes)).index(layer.name) + 1
            labels.append(f"{label}-{number}" if number > 1 else label)
        return labels

    def options(self) -> dict[str, "zoo.registry.Option"]:
        """The options of all its layers, each named `LABEL.OPTION`."""
        return {
            f"{label}.{name}": replace(option, name=f"{label}.{name}")
            for label, layer in zip(self.labels, self.layers, strict=True)
            for name, option in layer.options.items()
        }

    def targets(self, spelled: str) -> list[str]:
        """The options that a name sets: one for `LABEL.OPTION`, or every layer's for `OPTION`."""
        owner, _, wanted = spelled.rpartition(".")
        found = [
            f"{label}.{name}"
            for label, layer in zip(self.labels, self.layers, strict=True)
            if canonical(owner) in ("", label, canonical(layer.name))
            for name in layer.options
            if canonical(name) == canonical(wanted)
        ]
        return list(dict.fromkeys(found))

    def makers(self, width: int) -> list[Callable[[Any], Any]]:
        """For each layer, a function that builds it at this width from a PRNG key."""

        def make(label: str, layer: "zoo.registry.Entry", key: Any) -> Any:
            options = {
                name.removeprefix(f"{label}."): value
                for name, value in self.values.items()
                if name.startswith(f"{label}.")
            }
            return layer.build(width, key=key, options=options or layer.resolve({}))

        return [partial(make, *pair) for pair in zip(self.labels, self.layers, strict=True)]


def patterns(options: Mapping[str, Any]) -> dict[str, Pattern]:
    """The patterns among a model's resolved options."""
    return {name: value for name, value in options.items() if isinstance(value, Pattern)}
