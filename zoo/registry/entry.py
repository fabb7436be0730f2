"""A factory, where it came from, and how to call it."""

import functools
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal, TypeAlias

import zoo
from zoo.errors import Attributed, ZooError
from zoo.forms import build_layer, framework_of, misfit
from zoo.registry.options import (
    Option,
    all_options,
    given_patterns,
    read_options,
    resolve_options,
    signature,
)
from zoo.registry.pattern import patterns
from zoo.registry.provenance import code_of

Kind: TypeAlias = Literal["model", "layer", "task", "optimizer", "analysis"]

OURS = "gated-rnn-zoo"

# What a factory takes before `key`. Optimisers and analyses are not built from sizes and a key.
_SIZES = {"model": ("in_size", "out_size"), "layer": ("width",), "task": ()}

_RANDOMNESS = {"jax": ["key"], "flax": ["rngs"], "torch": []}


@dataclass(frozen=True)
class Entry:
    """A factory and where it came from.

    Attributes:
        registered: Whether its name alone finds it. Otherwise the name is a path.
        package: The installed package whose entry point it is.
        home: The module that it was imported from, or `None` if it was passed as an object.
        layer: For a model that is the backbone around a layer, the factory of that layer.
    """

    kind: Kind
    name: str
    factory: Any
    registered: bool
    package: str | None = None
    version: str | None = None
    home: ModuleType | None = field(default=None, repr=False)
    layer: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.kind not in _SIZES:
            return
        randomness = ["key"]
        try:
            own = signature(self.factory)
            framework = framework_of(self.factory, own)
            if self.kind == "layer":
                randomness = _RANDOMNESS[framework]
                if reason := misfit(self.factory, own):
                    raise ZooError(f"{self} {reason}")
            elif framework != "jax" and isinstance(self.factory, type):
                raise TypeError("only a layer may be a module of another framework")
            own.bind_partial(*_SIZES[self.kind], **dict.fromkeys(randomness))
        except ZooError:
            raise
        except (TypeError, ValueError) as error:
            keywords = ["*", *randomness] if randomness else []
            form = ", ".join((*_SIZES[self.kind], *keywords, "options..."))
            message = f"{self} must be a class or function of ({form}): {error}."
            if self.kind == "model":
                message += " If it is a layer, name it with --layer (layer= in Python)."
            raise ZooError(message) from None

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"

    @property
    def short_name(self) -> str:
        """The name without any path."""
        return self.name.rpartition(":")[2].rpartition("<locals>.")[2]

    @property
    def release(self) -> str:
        """The key under which `code` has a plugin's version."""
        return f"the version of {self.package}"

    @property
    def code(self) -> dict[str, str]:
        """The digest of each of the user's files behind the factory, and a plugin's version."""
        if self.package == OURS:
            return {}
        version = {self.release: self.version} if self.version else {}
        return code_of(self.layer or self.factory, self.home) | version

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        """The factory's own options."""
        return read_options(self.factory, len(_SIZES[self.kind]))

    def all_options(self, given: Mapping[str, Any]) -> dict[str, Option]:
        """Its own options, and those of the layers in a given or default pattern."""
        return all_options(self.options, given)

    def resolve(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value, defaults included."""
        try:
            return resolve_options(str(self), self.options, given)
        except Attributed:
            raise
        except ZooError as error:
            words = ["--layer", self.name] if self.kind == "layer" else [self.name]
            for pattern in given_patterns(self.options, given).values():
                words += ["--layer", str(pattern)]
            raise ZooError(f"{error}\nSee: zoo describe {shlex.join(words)}") from None

    def build(self, *sizes: int, key: Any, options: Mapping[str, Any]) -> Any:
        """Call the factory with resolved options, and check the type of what it returns."""
        own = {name: value for name, value in options.items() if name in self.options}
        of_layers = {name: value for name, value in options.items() if name not in own}
        for name, pattern in patterns(own).items():
            own[name] = replace(pattern, values=of_layers)
        try:
            if self.kind == "layer":
                return build_layer(self.factory, signature(self.factory), sizes[0], key, own)
            built = self.factory(*sizes, key=key, **own)
        except Attributed:
            raise
        except ZooError as error:
            raise Attributed(f"{self}: {error}") from None
        base = zoo.Task if self.kind == "task" else zoo.SequenceModel  # Lazy: these import JAX.
        if not isinstance(built, base):
            found = type(built).__name__
            raise Attributed(f"{self} must return a zoo.{base.__name__}, not {found}.")
        return built
