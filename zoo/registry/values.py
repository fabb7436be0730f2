"""An option's value: from what someone typed, and to and from JSON."""

import ast
import json
import math
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

from zoo.errors import ZooError, require_positive
from zoo.registry.data_file import DataFile

MAX_INTEGER = 2**31 - 1

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_NAMES = {int: "an integer", float: "a finite number", bool: "true or false", str: "text"}
_NAMES |= {DataFile: "a path"}

# Marks a stored value that JSON alone would bring back as another, such as a tuple as a list.
_LITERAL = "python literal"

_MOST_PIECES_IN_A_PATH = 32


def split_values(text: str) -> list[str]:
    """The parts between commas, except commas in brackets or in the path of a file that exists."""
    parts, depth = [""], 0
    for piece, is_file in _pieces(text, Path()):
        if piece == "," and depth <= 0:
            parts.append("")
            continue
        parts[-1] += piece
        if not is_file:
            depth += sum(map(piece.count, "([")) - sum(map(piece.count, ")]"))
    return [part.strip() for part in parts if part.strip()]


def split_pattern(text: str, folder: Path = Path()) -> list[str]:
    """The layers between plus signs, except those in the path of a file that is in `folder`."""
    parts = [""]
    for piece, _ in _pieces(text, folder):
        if piece == "+":
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def _pieces(text: str, folder: Path) -> Iterator[tuple[str, bool]]:
    """Separators and what lies between, each with whether it names a file. A path stays whole."""
    pieces, start = [piece for piece in re.split(r"(,|:|\++)", text) if piece], 0
    while start < len(pieces):
        ends = range(min(start + _MOST_PIECES_IN_A_PATH, len(pieces)), start, -1)
        end = next((x for x in ends if _is_file(folder, "".join(pieces[start:x]))), None)
        yield "".join(pieces[start : end or start + 1]), end is not None
        start = end or start + 1


def _is_file(folder: Path, text: str) -> bool:
    with suppress(OSError, RuntimeError):  # Too long for a path, or in the home of no user.
        return (folder / Path(text.strip()).expanduser()).is_file()
    return False


def convert(what: str, value: Any, kind: Any) -> Any:
    """`value`, which may be text that someone typed, as a `kind`."""
    try:
        converted = _convert(value, kind)
    except (TypeError, ValueError, KeyError, OverflowError, SyntaxError):
        expected = _NAMES.get(kind) or type_name(kind)
        raise ZooError(f"{what} must be {expected}, got {value!r}.") from None
    if type(converted) is int and abs(converted) > MAX_INTEGER:
        raise ZooError(f"{what} is {value}, past the limit of {MAX_INTEGER:,} on sizes in memory.")
    return converted


def positive_count(what: str, value: Any) -> int | None:
    """`value` as a whole number above zero, with `None` for one that is not given."""
    count = None if value is None else convert(what, value, int)
    require_positive(**{what: count})
    return count


def storable(value: Any, kind: Any) -> Any:
    """JSON from which `convert` makes this very value again. Raises `ValueError` if none does."""
    for form in (_plain, str, lambda value: {_LITERAL: repr(value)}):
        with suppress(TypeError, ValueError, KeyError, SyntaxError):
            stored = json.loads(json.dumps(form(value), allow_nan=False))
            again = _convert(stored, kind)
            if again == value and (isinstance(value, Real) or repr(again) == repr(value)):
                return stored
    raise ValueError(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.name if isinstance(value, Enum) else value


def _convert(value: Any, kind: Any) -> Any:
    if literal := isinstance(value, dict) and value.get(_LITERAL):
        return ast.literal_eval(literal)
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
    if isinstance(kind, type) and issubclass(kind, Enum):
        members = {str(member.value).lower(): member for member in kind}
        members |= {name.lower(): member for name, member in kind.__members__.items()}
        return value if isinstance(value, kind) else members[str(value).strip().lower()]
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
        items = (
            split_values(re.sub(r"^[(\[](.*)[)\]]$", r"\1", str(value).strip())) if text else value
        )
        kinds = arguments or (Any, ...)
        if origin is not tuple or kinds[-1] is ...:
            kinds = kinds[:1] * len(items)
        converted = [_convert(*pair) for pair in zip(items, kinds, strict=True)]
        return converted if (origin or kind) is list else tuple(converted)
    if kind is DataFile:
        return DataFile(cast(str, value))
    if text is None or kind is str:
        return value
    if (origin or kind) in (dict, Mapping):
        return dict(json.loads(str(value)))
    if kind == Any:
        with suppress(ValueError):
            return json.loads(str(value))
        return value
    return kind(value)


def type_name(kind: Any) -> str:
    """A type as `zoo describe` shows it."""
    if isinstance(kind, type) and issubclass(kind, Enum):
        return " | ".join(kind.__members__)
    if get_origin(kind) is Literal:
        return " | ".join(map(str, get_args(kind)))
    if get_origin(kind) in (Union, types.UnionType):
        return " | ".join(map(type_name, get_args(kind)))
    return "none" if kind is type(None) else getattr(kind, "__name__", str(kind))
