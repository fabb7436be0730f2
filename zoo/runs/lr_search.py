"""The search for a learning rate: which to try next, and which is best, by validation scores.

The search keeps no state. Its next step follows from the runs that exist, so it resumes anywhere.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import NamedTuple

from zoo.runs.schema import SeedResult


class Cost(NamedTuple):
    """How badly a learning rate did. Each field only breaks the ties of those before it."""

    lost: float
    """The share of seeds that have no score."""
    steps: float
    """The mean number of steps. It differs only under `stop_at`, where the first one there wins."""
    loss: float
    """The mean validation loss."""

    @classmethod
    def of(cls, seeds: Sequence[SeedResult | None]) -> "Cost":
        """From each seed's result, with `None` for one that has none."""
        done = [seed for seed in seeds if seed and seed.status == "done"]
        if not done:
            return cls(1.0, math.inf, math.inf)
        losses = [seed.validation.get("loss") for seed in done]
        loss = mean(math.inf if loss is None else loss for loss in losses)
        return cls(1 - len(done) / len(seeds), mean(seed.step for seed in done), loss)


def grid_around(lr: float) -> list[float]:
    """From a hundredth of this learning rate to a hundred times it, in factors of √10."""
    return [float(f"{lr * 10 ** (k / 2):.2g}") if k else lr for k in range(-4, 5)]


def best_lr(costs: Mapping[float, Cost]) -> float:
    """The learning rate with the least cost.

    Of equals it is the lowest, so that a search in which every run diverges moves downwards.
    """
    return min(sorted(costs), key=costs.__getitem__)


def next_lrs(grid: Sequence[float], costs: Mapping[float, Cost]) -> list[float]:
    """Those still to try: the three in the middle of the grid, then the best one's neighbours."""
    centre = len(grid) // 2
    if costs.keys() >= set(grid[centre - 1 : centre + 2]):
        centre = grid.index(best_lr(costs))
    return [lr for lr in grid[max(centre - 1, 0) : centre + 2] if lr not in costs]


def at_edge(costs: Mapping[float, Cost]) -> bool:
    """Whether a learning rate beyond those tried may be better than the best of them."""
    return len(costs) > 1 and best_lr(costs) in (min(costs), max(costs))
