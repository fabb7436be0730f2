"""A factory's options, read from its signature and docstring, and values converted to them."""

import functools
import inspect
import json
import math
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from zoo.errors import ZooError, suggest

MAX_INTEGER = 2**31 - 1
REQUIRED = inspect.Parameter.empty

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NAMES = {int: "an integer", float: "a finite number", bool: "true or false", str: "text"}
_SIZES = re.compile(r"(.*_)?(size|length|width|layers|heads)")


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
        return _type_name(self.type)


def summary(factory: Callable[..., Any]) -> str:
    """The factory's docstring up to its `Args:` section."""
    own = vars(factory).get("__doc__") or getattr(_unwrap(factory), "__doc__", None) or ""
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
            kind = type(default) if type(default) in (*_NAMES, tuple, list) else Any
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


def resolve_options(
    owner: str, options: Mapping[str, Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every option's value: the given one, converted to the option's type, or the default."""
    by_spelling = {name.lower(): name for name in options}
    values = {name: option.default for name, option in options.items()}
    for spelled, value in given.items():
        name = spelled if spelled in options else by_spelling.get(option_key(spelled))
        if name is None:
            raise ZooError(f"{owner} has no option '{spelled}'. {suggest(spelled, options)}")
        if value is not options[name].default:
            values[name] = convert(f"option '{name}' of {owner}", value, options[name].type)
    for name, value in values.items():
        if value is REQUIRED:
            raise ZooError(f"{owner} needs a value for its option '{name}'.")
        # A plugin gets this check unasked. It allows 0 where the default or the help gives it.
        zero = options[name].default == 0 or re.search(r"\b0\b", options[name].help)
        is_size = _SIZES.fullmatch(name) and value != options[name].default
        if is_size and type(value) is int and value < (0 if zero else 1):
            raise ZooError(f"option '{name}' of {owner} must be positive, got {value}.")
    return values


def option_key(spelled: str) -> str:
    """`Hidden-Size` as `hidden_size`."""
    return spelled.strip().lower().replace("-", "_")


def split_values(text: str) -> list[str]:
    """The parts between commas that no bracket encloses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def convert(what: str, value: Any, kind: Any) -> Any:
    """`value`, which may be text that someone typed, as a `kind`."""
    try:
        converted = _convert(value, kind)
    except (TypeError, ValueError, KeyError, OverflowError):
        expected = _NAMES.get(kind) or _type_name(kind)
        raise ZooError(f"{what} must be {expected}, got {value!r}.") from None
    if type(converted) is int and abs(converted) > MAX_INTEGER:
        raise ZooError(f"{what} is {value}, past the limit of {MAX_INTEGER:,} on sizes in memory.")
    return converted


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    text = value.strip().lower() if isinstance(value, str) else None
    if origin is Annotated:
        return _convert(value, arguments[0])
    if origin in (Union, types.UnionType):
        for member in sorted(arguments, key=lambda member: member is str):
            with suppress(TypeError, ValueError, KeyError):
                return _convert(value, member)
        raise ValueError
    if origin is Literal:
        return {str(choice).lower(): choice for choice in arguments}[str(value).strip().lower()]
    if kind is type(None):
        return {None: None, "none": None, "null": None}[text or value]
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if kind in (int, float):
        if isinstance(value, bool) or not isinstance(value, str | Real):
            raise TypeError
        number = float(value)
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError
        return int(value) if isinstance(value, Integral) and kind is int else kind(number)
    if kind is str and text is None:
        raise TypeError
    if (origin or kind) in (tuple, list, Sequence):
        items = split_values(re.sub(r"^[(\[](.*)[)\]]$", r"\1", value.strip())) if text else value
        kinds = arguments or (Any, ...)
        if origin is not tuple or kinds[-1] is ...:
            kinds = kinds[:1] * len(items)
        converted = [_convert(*pair) for pair in zip(items, kinds, strict=True)]
        return converted if (origin or kind) is list else tuple(converted)
    if text is None or kind is str:
        return value
    if kind == Any:
        with suppress(ValueError):
            return json.loads(value)
        return value
    return kind(value)


def _type_name(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " | ".join(map(str, get_args(kind)))
    if get_origin(kind) in (Union, types.UnionType):
        return " | ".join(map(_type_name, get_args(kind)))
    return "none" if kind is type(None) else getattr(kind, "__name__", str(kind))


def _unwrap(factory: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrap(factory.func) if isinstance(factory, functools.partial) else factory


def _function(target: Callable[..., Any]) -> Callable[..., Any]:
    return target.__init__ if isinstance(target, type) else target


def _argument_docs(docstring: str) -> dict[str, str]:
    """The entries of a Google-style `Args:` section."""
    section = re.search(r"^Args:\n((?:[ \t]+.*\n?)+)", inspect.cleandoc(docstring), re.MULTILINE)
    body = inspect.cleandoc("\n" + section[1]) if section else ""
    entries = re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", body, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}
