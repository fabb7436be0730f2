"""Run-time shape checking.

Axis names: `time` is the position in a sequence, `in` and `out` are a model's input and output
features, `width` the features between layers, `hidden` the recurrent units, and `batch` sequences.
`extended` is `in` plus one, for the constant input.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

F = TypeVar("F", bound=Callable[..., Any])

# An int is as good as a float, as it is to a static checker.
checker = beartype(conf=BeartypeConf(is_pep484_tower=True))


def typed(function: F) -> F:
    """Check annotations, array shapes included, at each call. Under `jit` that is once."""
    return cast(F, jaxtyped(typechecker=checker)(function))
