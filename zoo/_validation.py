"""Frozen dataclasses that pydantic validates, and its errors as one sentence."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from zoo.errors import ZooError

T = TypeVar("T")

MAX_INTEGER = 2**31 - 1


def _number(value: Any) -> Any:
    """Text such as `1e3` may stand for an integer too, and `True` stands for no number."""
    if isinstance(value, bool):
        return str(value)
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


any_case = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)

Integer = Annotated[int, Field(le=MAX_INTEGER), BeforeValidator(_number)]
Count = Annotated[Integer, Field(gt=0)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def validated(*, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass whose fields are checked and converted, also by `replace`."""
    config = pydantic.ConfigDict(extra="forbid", use_attribute_docstrings=True)

    def decorate(plain: type[T]) -> Any:
        kind: Any = pydantic.dataclasses.dataclass(frozen=True, kw_only=kw_only, config=config)(
            plain
        )
        initialise, names = kind.__init__, [field.name for field in dataclasses.fields(kind)]

        @functools.wraps(initialise)
        def checked(self: T, *arguments: Any, **keywords: Any) -> None:
            try:
                initialise(self, *arguments, **keywords)
            except ValidationError as error:
                first = next(iter(error.errors()[0]["loc"]), None)
                name = names[first] if isinstance(first, int) and first < len(names) else None
                raise ZooError(explain(error, name)) from None

        kind.__init__ = checked
        return kind

    return decorate


_adapter = functools.cache(TypeAdapter)


def parse(kind: type[T] | Any, value: Any, name: str | None = None) -> T:
    """JSON, or text that someone typed, as a `kind`. An error calls the value by `name`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise ZooError(explain(error, name)) from None


def dump(value: Any, include: set[str] | None = None) -> dict[str, Any]:
    """A validated dataclass as JSON."""
    return _adapter(type(value)).dump_python(value, mode="json", include=include)


def explain(error: ValidationError, name: str | None = None) -> str:
    """The first fault as a sentence, such as `steps must be greater than 0, got -1.`"""
    fault = error.errors()[0]
    if isinstance(cause := fault.get("ctx", {}).get("error"), ZooError):
        return str(cause)
    # Pydantic also puts the members of a union, such as `list[int]`, into the path.
    path = name or ".".join(part for part in map(str, fault["loc"]) if part.isidentifier())
    if fault["type"] == "missing":
        return f"'{path}' is missing."
    if fault["type"].startswith("unexpected_"):
        return f"'{path}' is unknown."
    wanted = (
        fault["msg"].partition(", unable")[0].partition(", got")[0].replace("a valid i", "an i")
    )
    wanted = wanted.replace("Input should", "must").replace("a valid", "a")
    return f"{path or 'it'} {wanted}, got {fault['input']!r:.80}."
