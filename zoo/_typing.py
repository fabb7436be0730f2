"""Run-time shape checking.

Axis names: `time` is the position in a sequence, `in` and `out` are a model's input and output
features, `width` the features between layers, `hidden` the recurrent units, and `batch` sequences.
`extended` is `in` plus one, for the constant input.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from beartype import BeartypeConf, beartype
from jaxtyping import TypeCheckError, jaxtyped

from zoo.errors import ShapeError

F = TypeVar("F", bound=Callable[..., Any])

# An int is as good as a float, as it is to a static checker.
checker = beartype(conf=BeartypeConf(is_pep484_tower=True))


class _Mismatch(ShapeError, TypeCheckError):
    """A call that does not fit the function's annotations."""


def typed(function: F) -> F:
    """Check annotations, array shapes included, at each call. Under `jit` that is once."""
    checked = jaxtyped(typechecker=checker)(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return checked(*arguments, **keywords)
        except _Mismatch:
            raise
        except TypeCheckError as error:
            raise _Mismatch(f"{function.__qualname__}: {_summarise(str(error))}") from None

    return cast(F, call)


def _summarise(report: str) -> str:
    """Shorten jaxtyping's report to a sentence: the argument, both shapes and the known axes."""
    found = re.search(
        r"parameter '(\w+)'.\s*Actual value: (.*?)\s*Expected type: (?:<class ')?(.*?)(?:'>)?\.\n",
        report,
        re.DOTALL,
    )
    if not found:
        return report
    axes = re.findall(r"^(\w+=[\d(), ]+)$", report, re.MULTILINE)
    where = f" with {', '.join(axes)}" if axes else ""
    wanted = re.sub(r"(?:jaxtyping\.)?(\w+)\[[\w.]+, '([^']*)'\]", _spell_shape, found[3])
    return f"argument '{found[1]}' must be {wanted}{where}, but is {found[2]}."


def _spell_shape(annotation: re.Match[str]) -> str:
    """`Float[Array, 'time #keys']` as `a float array of shape (time, keys or 1)`."""
    axes = (f"{axis[1:]} or 1" if axis[0] == "#" else axis for axis in annotation[2].split())
    return f"a {annotation[1].lower()} array of shape ({', '.join(axes)})"
