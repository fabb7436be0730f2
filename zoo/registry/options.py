"""A factory's options, read from its signature and docstring, and given their values."""

import abc
import functools
import inspect
import itertools
import re
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_origin

from zoo.errors import ZooError, suggest
from zoo.registry.data_file import DataFile
from zoo.registry.values import convert, split_values, type_name

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    """One keyword argument of a factory."""

    name: str
    type: Any
    default: Any
    help: str

    @property
    def type_name(self) -> str:
        """The type as `zoo describe` shows it."""
        return type_name(self.type)


class Composite(abc.ABC):
    """The type of an option whose value brings options of its own, as a pattern of layers does."""

    @classmethod
    @abc.abstractmethod
    def of(cls, value: Any) -> "Composite":
        """From whatever a user may give."""

    @abc.abstractmethod
    def options(self) -> dict[str, Option]:
        """The options that it brings."""

    @abc.abstractmethod
    def targets(self, spelled: str) -> list[str]:
        """Which of those a user means by this name."""

    @abc.abstractmethod
    def configured(self, values: Mapping[str, Any]) -> "Composite":
        """With values for those options."""


def summary(factory: Any) -> str:
    """The factory's docstring up to its `Args:` section."""
    own = (
        getattr(factory, "__dict__", {}).get("__doc__")
        or getattr(_unwrap(factory), "__doc__", None)
        or ""
    )
    return inspect.cleandoc(own).split("\nArgs:")[0].strip()


def read_options(factory: Callable[..., Any], positional: int) -> dict[str, Option]:
    """The options of a factory that takes `positional` sizes and then `key`."""
    target = _unwrap(factory)
    namespace = getattr(inspect.unwrap(_function(target)), "__globals__", {})
    helps: dict[str, str] = {}
    for source in (*reversed(getattr(target, "__mro__", ())), _function(target), target):
        helps |= _argument_docs(source.__doc__ or "")
    options = {}
    for parameter in list(signature(factory).parameters.values())[positional:]:
        name, kind, default = parameter.name, parameter.annotation, parameter.default
        if name == "key" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        if isinstance(kind, str):
            holder = types.SimpleNamespace(__annotations__={name: kind})
            kind = REQUIRED
            with suppress(NameError):
                kind = typing.get_type_hints(holder, namespace)[name]
        if kind is REQUIRED:
            plain = type(default) in (int, float, bool, str, tuple, list) or isinstance(
                default, Enum
            )
            kind = type(default) if plain else Any
        if DataFile in (kind, *get_args(kind)) and isinstance(default, str | Path):
            default = DataFile(default)
        options[name] = Option(name, kind, default, helps.get(name, ""))
    return options


def signature(factory: Callable[..., Any]) -> inspect.Signature:
    """The signature of a call to the factory, past any metaclass that hides it."""
    if isinstance(factory, functools.partial):
        inner = signature(factory.func)
        kept = list(inner.parameters.values())[len(factory.args) :]
        return inner.replace(
            parameters=[p.replace(default=factory.keywords.get(p.name, p.default)) for p in kept]
        )
    if isinstance(factory, type):
        return inspect.signature(types.MethodType(factory.__init__, factory))
    return inspect.signature(factory)


def all_options(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Option]:
    """These options, and those that the given values bring."""
    brought = (value.options() for value in composite_values(options, given).values())
    return {**options, **{name: option for more in brought for name, option in more.items()}}


def targets(options: Mapping[str, Option], given: Mapping[str, Any], spelled: str) -> list[str]:
    """The options that a name sets: one of these, or else any that the given values bring."""
    own = (
        [spelled]
        if spelled in options
        else [n for n in options if n.lower() == option_key(spelled)]
    )
    return own[:1] or [
        n for value in composite_values(options, given).values() for n in value.targets(spelled)
    ]


def resolve_options(
    owner: str, options: Mapping[str, Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every option's value: the given one, converted to the option's type, or the default."""
    composites = composite_values(options, given)
    known = all_options(options, composites)
    values = {name: option.default for name, option in known.items()}
    _refuse_ambiguous(owner, options, composites, given)
    # A name with a dot is the more specific one, so it is set last.
    for spelled, value in sorted(given.items(), key=lambda item: "." in item[0]):
        if not (names := targets(options, composites, spelled)):
            bare = dict.fromkeys(name.rpartition(".")[2] for name in known)
            nearest = suggest(spelled, known if "." in spelled else bare)
            within = "".join(f" with {name}={value}" for name, value in composites.items())
            raise ZooError(f"{owner}{within} has no option '{spelled}'. {nearest}")
        for name in set(names) - composites.keys():
            unchanged = value is known[name].default
            values[name] = (
                value
                if unchanged
                else convert(f"option '{name}' of {owner}", value, known[name].type)
            )
    for name, value in values.items():
        if value is REQUIRED and name not in composites:
            raise ZooError(f"{owner} needs a value for its option '{name}'.")
    return values | composites


def _refuse_ambiguous(
    owner: str,
    options: Mapping[str, Option],
    composites: Mapping[str, Composite],
    given: Mapping[str, Any],
) -> None:
    """Refuse an option given under two spellings, or one that its owner and a layer both have."""
    spellings: dict[str, str] = {}
    for spelled in given:
        first = spellings.setdefault(
            spelled if spelled in options else option_key(spelled), spelled
        )
        if first != spelled:
            raise ZooError(f"'{first}' and '{spelled}' are one option of {owner}. Give it once.")
    explicit = {name for key in given if "." in key for name in targets(options, composites, key)}
    for own in (name for name in options if name.lower() in map(option_key, given)):
        for composite in composites.values():
            if others := [name for name in composite.targets(own) if name not in explicit]:
                raise ZooError(
                    f"both {owner} and a layer in it have an option '{own}'. Set the layer's as "
                    f"{others[0]}=VALUE. To set the other, give that as well as {own}=VALUE."
                )


def settings(options: Mapping[str, Option], given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each combination, where an option is given several values, as a list or with commas.

    What can be read as one value of its option is one.
    """

    def values(spelled: str, value: Any) -> list[Any]:
        for name in targets(options, {}, spelled):
            with suppress(ZooError):
                return [convert(name, value, options[name].type)]
            several = split_values(value) if isinstance(value, str) else value
            if isinstance(several, list | tuple | range) and several:
                return [convert(f"option '{name}'", item, options[name].type) for item in several]
        return [value]  # Resolving it says what is wrong.

    axes = {next(iter(targets(options, {}, k)), k): values(k, v) for k, v in given.items()}
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def composite_values(
    options: Mapping[str, Option], given: Mapping[str, Any]
) -> dict[str, Composite]:
    """The given or default value of each option that brings options of its own."""
    spelled = {option_key(name): value for name, value in given.items()}
    return {
        name: kind.of(value)
        for name, option in options.items()
        for kind in get_args(option.type) or [option.type]
        if inspect.isclass(kind) and not get_origin(kind) and issubclass(kind, Composite)
        if (value := spelled.get(name.lower(), option.default)) is not REQUIRED
    }


def option_key(spelled: str) -> str:
    """`Hidden-Size` as `hidden_size`."""
    return spelled.strip().lower().replace("-", "_")


def _unwrap(factory: Any) -> Any:
    return _unwrap(factory.func) if isinstance(factory, functools.partial) else factory


def _function(target: Callable[..., Any]) -> Callable[..., Any]:
    return target.__init__ if isinstance(target, type) else target


def _argument_docs(docstring: str) -> dict[str, str]:
    """The entries of a Google-style `Args:` section."""
    section = re.search(r"^Args:\n((?:[ \t]+.*\n?)+)", inspect.cleandoc(docstring), re.MULTILINE)
    body = inspect.cleandoc("\n" + section[1]) if section else ""
    entries = re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", body, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}
