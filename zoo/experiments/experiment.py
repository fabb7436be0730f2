"""What a named experiment consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from zoo.report.groups import Group
from zoo.report.tables import Table


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Sweeps, and the figure and table that are made from their runs.

    Attributes:
        finding: What the paper reports.
        minutes: Roughly how long it takes on 2 CPU cores.
        sweeps: The keywords of each `Sweep`, at a budget for a laptop.
        paper: The keywords that `--recipe paper` sets, besides the recipe's steps and batch size.
        figure: Draws the experiment's figure, or gives `None` if the runs lack what it shows.
        table: Makes a table to go ahead of the report's own.
    """

    finding: str
    minutes: int
    sweeps: Sequence[dict[str, Any]]
    paper: dict[str, Any] = field(default_factory=lambda: {"seeds": 4})
    figure: Callable[[Sequence[Group]], Figure | None]
    table: Callable[[Sequence[Group]], Table] | None = None
