"""Flags that several commands share."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
Kernels = Annotated[
    str | None, Option(metavar="auto|native|reference", help="Fused kernels, or pure JAX.")
]
StopAt = Annotated[
    str | None, Option(metavar="METRIC=VALUE", help="End a seed at this validation score.")
]
EvalSize = Annotated[int | None, Option(help="Scored positions in the held-out set.")]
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


def parse_pairs(flag: str, pairs: list[str] | None, *, once: bool = False) -> dict[str, str]:
    """`["a=1", "b=2"]` as a dict. The last value of a key wins, unless it may come only `once`."""
    parsed = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals or not (name := name.strip()):
            raise ZooError(f"{flag} takes KEY=VALUE, as in {flag} name=8, but got '{pair}'.")
        if once and name in parsed:
            raise ZooError(f"{flag} {name} is given twice. To sweep it, write {flag} {name}=A,B.")
        parsed[name] = value
    return parsed
