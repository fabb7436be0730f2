"""What training a layer on a skill measured, and the scores and capacities that follow from it.

A result holds the measurements alone, so that a stored one can be scored and shown in other ways.
"""

import math
from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from statistics import fmean, median_low
from typing import Annotated

import numpy as np
from pydantic import Field

from zoo._validation import validated
from zoo.ranking.significance import interval_of_mean
from zoo.ranking.skill import LEVEL, Curve, Skill
from zoo.runs.lr_search import grid_around


@validated(kw_only=True)
class SeedScores:
    """One trained model on held-out data, under the skill's `eval_options`."""

    held_out: dict[str, float | None]
    """Each metric over all scored positions."""
    curve: list[float] = field(default_factory=list)
    """The accuracy or the loss at each point of the skill's curve."""
    trivial: list[float] = field(default_factory=list)
    """The same for the baseline that scores 0, on the same sequences."""
    best: list[float] = field(default_factory=list)
    """The same for what scores 1."""

    def score(self, curve: Curve, loads: tuple[float, float] | None = None) -> float:
        """From 0 to about 1, over the curve's scored loads or over these."""
        low, high = loads or curve.scored
        chosen = [low <= load <= high for load in curve.points]
        own, trivial, best = (
            np.array(x)[chosen].mean() for x in (self.curve, self.trivial, self.best)
        )
        return max(0.0, float((own - trivial) / (best - trivial)))

    def capacity(self, curve: Curve) -> float:
        """As `Curve` defines it. It is infinite beyond either end of the curve."""
        values, level = (self.best, self.curve[-1]) if curve.best else (self.curve, LEVEL)
        below = next((index for index, value in enumerate(values) if value < level), None)
        if below is None:
            return math.inf
        if below == 0:
            return -math.inf
        loads = list(curve.points)
        share = (values[below - 1] - level) / (values[below - 1] - values[below])
        return loads[below - 1] + share * (loads[below] - loads[below - 1])


@validated(kw_only=True)
class SkillResult:
    """One layer in one skill."""

    optimizer: str
    lr: float | None
    """The learning rate of the seeds; `None` if training diverged at every one."""
    search: dict[float, float | None]
    """The mean validation loss at each learning rate tried; `None` where a run diverged."""
    seeds: list[SeedScores | None]
    """`None` for a seed that diverged, or whose outputs are not finite under `eval_options`."""
    state_size: int
    """After one of the sequences that are scored."""
    steps_per_second: Annotated[float | None, Field(exclude=True)] = None
    """It depends on the machine and its load, so a baseline's row leaves it out."""
    findings: dict[str, str] = field(default_factory=dict)
    """What each analysis says of the best seed, or why it does not apply."""
    eigenvalues: dict[str, float] | None = None
    """The values of the analysis `transitions`."""
    figures: Annotated[tuple[Path, ...], Field(exclude=True)] = ()
    """The analyses' figures."""

    @property
    def diverged(self) -> int:
        return self.seeds.count(None)

    def at_edge(self, skill: Skill) -> bool:
        """Whether the learning rate is at an end of the grid."""
        grid = grid_around(skill.lr)
        return self.lr in (grid[0], grid[-1])

    def scores(self, curve: Curve) -> list[float]:
        """Each seed's score. One that diverged scores 0."""
        return [seed.score(curve) if seed else 0.0 for seed in self.seeds]

    def score(self, curve: Curve) -> float:
        return fmean(self.scores(curve))

    def capacity(self, curve: Curve) -> float:
        """The median seed's, since a mean of seeds that solve a task and that fail fits neither."""
        return median_low(seed.capacity(curve) if seed else -math.inf for seed in self.seeds)

    def capacity_in_words(self, curve: Curve) -> str:
        """Such as `31`, `< 4` or `> 96`."""
        capacity, loads = self.capacity(curve), list(curve.points)
        if capacity < loads[0]:
            return f"< {_rounded(loads[0])}"
        return f"> {_rounded(loads[-1])}" if capacity > loads[-1] else _rounded(capacity)

    def capacity_in_phrase(self, curve: Curve) -> str:
        return curve.phrase.format(self.capacity_in_words(curve))

    def in_words(self, curve: Curve) -> str:
        """Such as `0.83 ± 0.04, holds 31 pairs at 90%`."""
        if self.lr is None:
            return "diverged"
        return f"{with_margin(self.scores(curve))}, {self.capacity_in_phrase(curve)}"


def _rounded(load: float) -> str:
    return f"{load:,.0f}" if load >= 10 else f"{load:.2g}"


def with_margin(seeds: Sequence[float], form: str = ".2f") -> str:
    """The mean, and half the width of its 95% interval if there are several seeds."""
    mean, interval = fmean(seeds), interval_of_mean(seeds)
    return f"{mean:{form}} ± {interval[1] - mean:.2{form[-1]}}" if interval else f"{mean:{form}}"


def caveats(skill: Skill, result: SkillResult) -> list[str]:
    """A sentence for each reason why the result may not be the layer's best."""
    if result.lr is None:
        return [f"Training diverged at every learning rate from {min(result.search):g} up."]
    sentences = []
    if result.diverged:
        sentences.append(
            f"{result.diverged} of {len(result.seeds)} seeds diverged, or gave outputs that are "
            "not finite."
        )
    if result.at_edge(skill):
        sentences.append(
            f"The learning rate, {result.lr:g}, is at an end of the grid, so one beyond it may do "
            "better."
        )
    return sentences
