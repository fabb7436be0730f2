"""What a named experiment consists of."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Experiment:
    """Sweeps and the figure drawn from them.

    Attributes:
        finding: What the paper reports, or what the experiment is for.
        minutes: Its cost on 2 CPU cores, roughly.
        sweeps: The arguments of each `Sweep`, at a budget for a laptop.
        x: What the figure plots loss against: a setting, `parameters` or `model`.
        figure: `loss`, `excess` (loss minus `gd`), `units`, `pruning`, `terms`, `probes`,
            `weights`, `leaderboard`, `scaled` (accuracy), `positions` or `capacity`.
        needed: A width to mark on the figure.
        paper: What `--recipe paper` changes besides the recipe, its steps and its batch size.
        published: Another paper's results, each with the settings of ours that it stands beside.
    """

    finding: str
    minutes: int
    sweeps: tuple[dict[str, Any], ...]
    figure: str = "loss"
    x: str = "model"
    needed: int | None = None
    paper: dict[str, Any] = field(default_factory=lambda: {"seeds": 4})
    published: tuple[tuple[dict[str, Any], str], ...] = ()
