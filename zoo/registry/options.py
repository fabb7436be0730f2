"""A factory's options: read from its signature and docstring, and resolved to values."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, get_args, get_type_hints

import docstring_parser

from zoo.errors import ZooError, suggest
from zoo.registry.data_file import DataFile
from zoo.registry.pattern import Pattern
from zoo.registry.values import convert, split_values

REQUIRED = inspect.Parameter.empty

_parse_docstring = functools.cache(docstring_parser.parse)


@dataclass(frozen=True)
class Option:
    """One keyword argument of a factory. One without a default has `REQUIRED` there."""

    name: str
    type: Any
    default: Any
    help: str
    annotated: bool = True


def option_key(spelled: str) -> str:
    """The one spelling of an option: `Hidden-Size` is `hidden_size`."""
    return spelled.strip().lower().replace("-", "_")


def summary(factory: Any) -> str:
    """The factory's docstring without its sections, such as `Args:`."""
    docstring = getattr(factory, "__dict__", {}).get("__doc__") or _unwrap(factory).__doc__
    return (_parse_docstring(docstring or "").description or "").strip()


def signature(factory: Callable[..., Any]) -> inspect.Signature:
    """The signature of a call to the factory, even where a metaclass hides it."""
    if isinstance(factory, functools.partial):
        inner = signature(factory.func)
        kept = list(inner.parameters.values())[len(factory.args) :]
        return inner.replace(
            parameters=[p.replace(default=factory.keywords.get(p.name, p.default)) for p in kept]
        )
    if isinstance(factory, type):
        return inspect.signature(types.MethodType(factory.__init__, factory))
    return inspect.signature(factory)


def read_options(factory: Callable[..., Any], positional: int) -> dict[str, Option]:
    """The options of a factory that takes `positional` sizes and then `key`."""
    target = _unwrap(factory)
    function = target.__init__ if isinstance(target, type) else target
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    helps = {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for documented in (*reversed(getattr(target, "__mro__", ())), function, target)
        for parameter in _parse_docstring(documented.__doc__ or "").params
    }
    options = {}
    for parameter in list(signature(factory).parameters.values())[positional:]:
        name, default = parameter.name, parameter.default
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_variadic or name in ("key", "rngs"):
            continue
        kind = _type_of(parameter, namespace)
        if _admits(kind, DataFile) and isinstance(default, str | Path):
            default = DataFile(default)
        annotated = parameter.annotation is not parameter.empty
        options[name] = Option(name, kind, default, helps.get(name, ""), annotated)
    return options


def _unwrap(factory: Any) -> Any:
    return _unwrap(factory.func) if isinstance(factory, functools.partial) else factory


def _type_of(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    """The annotation, or else the type of the default."""
    if isinstance(parameter.annotation, str):
        # Evaluated alone, since other annotations may name what only type checkers import.
        holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
        with suppress(NameError):
            return get_type_hints(holder, namespace)["value"]
    elif parameter.annotation is not parameter.empty:
        return parameter.annotation
    kind = type(parameter.default)
    return kind if kind in (int, float, bool, str, tuple, list) or issubclass(kind, Enum) else Any


def _admits(kind: Any, member: type) -> bool:
    return member in (kind, *get_args(kind))


def given_patterns(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Pattern]:
    """The given or default value of each option that is a pattern of layers."""
    by_key = {option_key(name): value for name, value in given.items()}
    values = {
        name: by_key.get(name.lower(), option.default)
        for name, option in options.items()
        if _admits(option.type, Pattern)
    }
    return {name: Pattern.of(value) for name, value in values.items() if value is not REQUIRED}


def all_options(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Option]:
    """These options, and those of the layers in any pattern."""
    known = dict(options)
    for pattern in given_patterns(options, given).values():
        known |= pattern.options()
    return known


def targets(options: Mapping[str, Option], given: Mapping[str, Any], spelled: str) -> list[str]:
    """The options that a name sets: one of these, or else those of the layers in any pattern."""
    if spelled in options:
        return [spelled]
    for name in options:
        if name.lower() == option_key(spelled):
            return [name]
    patterns = given_patterns(options, given).values()
    return [name for pattern in patterns for name in pattern.targets(spelled)]


def resolve_options(
    owner: str, options: Mapping[str, Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every option's value: the given one, converted to the option's type, or the default."""
    patterns = given_patterns(options, given)
    known = all_options(options, patterns)
    _refuse_ambiguous(owner, options, patterns, given)
    values = {name: option.default for name, option in known.items()} | patterns
    # `LABEL.OPTION` is more specific than `OPTION`, so it is set last.
    for spelled, value in sorted(given.items(), key=lambda item: "." in item[0]):
        names = targets(options, patterns, spelled)
        if not names:
            bare = dict.fromkeys(name.rpartition(".")[2] for name in known)
            nearest = suggest(spelled, known if "." in spelled else bare)
            within = "".join(f" with {name}={pattern}" for name, pattern in patterns.items())
            raise ZooError(f"{owner}{within} has no option '{spelled}'. {nearest}")
        for name in set(names) - patterns.keys():
            values[name] = _converted(owner, known[name], value)
    for name, value in values.items():
        if value is REQUIRED:
            raise ZooError(f"{owner} needs a value for its option '{name}'.")
    return values


def _converted(owner: str, option: Option, value: Any) -> Any:
    if value is option.default:  # A default need not match its annotation.
        return value
    try:
        return convert(f"option '{option.name}' of {owner}", value, option.type)
    except ZooError as error:
        if option.annotated:
            raise
        raise ZooError(
            f"{error} It has the type of its default, {option.default!r}. For another type, "
            "annotate the argument."
        ) from None


def _refuse_ambiguous(
    owner: str,
    options: Mapping[str, Option],
    patterns: Mapping[str, Pattern],
    given: Mapping[str, Any],
) -> None:
    """Refuse an option given under two spellings, or one that the model and a layer both have."""
    spellings: dict[str, str] = {}
    for spelled in given:
        key = spelled if spelled in options else option_key(spelled)
        first = spellings.setdefault(key, spelled)
        if first != spelled:
            raise ZooError(f"'{first}' and '{spelled}' are one option of {owner}. Give it once.")
    explicit = {name for key in given if "." in key for name in targets(options, patterns, key)}
    bare = [name for name in options if name.lower() in map(option_key, given)]
    for own, pattern in itertools.product(bare, patterns.values()):
        unset = [name for name in pattern.targets(own) if name not in explicit]
        if unset:
            raise ZooError(
                f"both {owner} and a layer in it have an option '{own}'. Set the layer's as "
                f"{unset[0]}=VALUE. To set the backbone's, give both {own}=VALUE and "
                f"{unset[0]}=VALUE."
            )


def option_grid(options: Mapping[str, Option], given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination of a task's options, each given as a value, a list, or text with commas.

    What is valid as a single value, such as `1,2` for a tuple, counts as one.
    """
    _refuse_ambiguous("the task", options, {}, given)
    axes = {}
    for spelled, value in given.items():
        names = targets(options, {}, spelled)
        if names:
            axes[names[0]] = _one_or_several(options[names[0]], value)
        else:
            axes[spelled] = [value]  # `resolve_options` reports the unknown name.
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def _one_or_several(option: Option, value: Any) -> list[Any]:
    with suppress(ZooError):
        return [convert(option.name, value, option.type)]
    several = split_values(value) if isinstance(value, str) else value
    if isinstance(several, list | tuple | range) and several:
        return [convert(f"option '{option.name}'", item, option.type) for item in several]
    return [value]  # `resolve_options` reports the bad value.
