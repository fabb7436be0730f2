"""Errors that mean "bad input", and helpers that word them."""

from collections.abc import Iterable

WAY_OUT = "Restore it, or take the weights into a new run with zoo train --init-from."
"""The advice where a run's code or data has changed."""


class ZooError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with 2."""


class ShapeError(ZooError, TypeError):
    """An array of the wrong shape or dtype."""


class Attributed(ZooError):
    """Bad input whose message already says which model, layer or task is at fault."""


class RunError(RuntimeError):
    """A run that cannot go on, as on a full disk. The command line exits with 1."""


class Interrupted(BaseException):
    """A signal to stop. Unlike `KeyboardInterrupt` it passes through Typer."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    import difflib  # Not above: the command imports this module before it can take a signal.

    known = list(known)
    if nearest := difflib.get_close_matches(name.lower(), known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def require_positive(**values: float | None) -> None:
    """Refuse zero, negative and NaN values by name. `None` stands for a default and passes."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise ZooError(f"{name} must be positive, got {value}.")


def require_choice(name: str, value: str, choices: Iterable[str]) -> None:
    """Refuse a value that is not among the choices."""
    choices = list(choices)
    if value not in choices:
        raise ZooError(f"unknown {name} '{value}'. {suggest(str(value), choices)}")


def summarise(error: BaseException) -> str:
    """Another party's exception as one line."""
    if isinstance(error, ZooError):
        return str(error)
    lines = str(error).strip().splitlines()
    if lines and lines[0].endswith("Traceback (most recent call last):"):
        return lines[-1]  # Python code failed inside compiled code.
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
