"""Flags that several commands share."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from zoo.config import SETTINGS
from zoo.errors import ZooError


def _confine_to(device: str) -> str:
    """With `cpu`, JAX starts no GPU, where even an idle process takes memory."""
    if device.lower() == "cpu" and "jax" not in sys.modules:
        os.environ["JAX_PLATFORMS"] = "cpu"
    return device


Run = Annotated[Path, Argument(help="A run directory.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Device = Annotated[
    str, Option(metavar="auto|cpu|gpu", help="Where to compute.", callback=_confine_to)
]
ModelCode = Annotated[
    str | None, Option(help="The model's code, for a run made from a file or an import path.")
]
LayerCode = Annotated[
    str | None, Option(help="The run's pattern, if a file or an import path is among its layers.")
]
TaskCode = Annotated[
    str | None, Option(help="The task's code, for a run made from a file or an import path.")
]
ModelOptions = Annotated[
    list[str] | None,
    Option("-m", "--model-option", metavar="KEY=VALUE", help="See `zoo describe MODEL`."),
]
TaskOptions = Annotated[
    list[str] | None,
    Option("-t", "--task-option", metavar="KEY=VALUE", help="See `zoo describe TASK`."),
]


def with_settings(kind: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each training setting, in place of its argument `settings`.

    That argument gets the flags that were given, by name: a switch as `True`, and any other as
    text of this `kind`, which the config then validates.
    """

    def flag(name: str) -> inspect.Parameter:
        field, keyword = SETTINGS[name], inspect.Parameter.KEYWORD_ONLY
        spelled, text = f"--{name.replace('_', '-')}", (field.description or "").replace("\n", " ")
        is_choice = get_origin(field.annotation) is Literal
        metavar = "|".join(get_args(field.annotation)) if is_choice else "VALUE"
        annotation = Annotated[kind | None, Option(spelled, metavar=metavar, help=text)]
        if field.annotation is bool:
            annotation = Annotated[bool | None, Option(spelled, help=text)]
        return inspect.Parameter(name, keyword, default=None, annotation=annotation)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            settings = {name: given.pop(name) for name in SETTINGS}
            command(**given, settings={k: v for k, v in settings.items() if v is not None})

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += map(flag, SETTINGS) if parameter.name == "settings" else [parameter]
        with_flags.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportAttributeAccessIssue]
        with_flags.__annotations__ = {x.name: x.annotation for x in parameters}
        return with_flags

    return decorate


def parse_pairs(flag: str, pairs: list[str] | None, *, once: bool = False) -> dict[str, str]:
    """`["a=1", "b=2"]` as a dict. The last value of a key wins, unless it may come only `once`."""
    parsed = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        name = name.strip()
        if not equals or not name:
            raise ZooError(f"{flag} takes KEY=VALUE, as in {flag} name=8, but got '{pair}'.")
        if once and name in parsed:
            raise ZooError(f"{flag} {name} is given twice. To sweep it, write {flag} {name}=A,B.")
        parsed[name] = value
    return parsed
