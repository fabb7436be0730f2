"""Confidence intervals, and Welch's t-test with Holm's correction, on the scores of seeds."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, variance
from typing import Literal

from scipy.special import stdtr, stdtrit

ALPHA, POWER = 0.05, 0.8

RESOLUTION = 0.01
"""A smaller difference between two skills' scores is never significant, however steady it is."""

MAX_SEEDS = 1000

Seeds = Sequence[float]
Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Difference:
    """One layer's mean score minus another's.

    Attributes:
        interval: At least a 95% confidence interval. It holds 0 just if the verdict is `unclear`.
        negligible: Whether the verdict is unclear, with the interval within two resolutions of 0.
        seeds_needed: For a verdict that is unclear and not negligible, about how many seeds of each
            layer would decide it, up to `MAX_SEEDS`.
    """

    mean: float
    interval: tuple[float, float]
    verdict: Verdict
    negligible: bool
    seeds_needed: int | None


def difference_in_words(mean: float, interval: Sequence[float], form: str = "+.3f") -> str:
    """Such as `−0.210 (−0.270 to −0.150)`."""
    return f"{mean:{form}} ({interval[0]:{form}} to {interval[1]:{form}})".replace("-", "−")


def interval_of_mean(seeds: Seeds) -> tuple[float, float] | None:
    """Student's 95% confidence interval; `None` for a single seed."""
    if len(seeds) < 2:
        return None
    margin = _quantile(len(seeds) - 1, 1 - ALPHA / 2) * math.sqrt(variance(seeds) / len(seeds))
    return fmean(seeds) - margin, fmean(seeds) + margin


def differences(
    pairs: Sequence[tuple[Seeds, Seeds]], resolution: float = RESOLUTION, maximised: bool = True
) -> list[Difference]:
    """Set the first of each pair against the second. The pairs are one family for Holm's method.

    Each interval is as wide as the level at which that method tests its pair, and reaches at least
    `resolution` to each side. The verdict is read from the interval, so the two always agree.
    """
    tests = [_Welch.of(own, other, resolution) for own, other in pairs]
    found, untested = {}, len(tests)
    for index, test in sorted(enumerate(tests), key=lambda pair: pair[1].p_value):
        found[index] = test.difference(ALPHA / untested, maximised)
        # After the first unclear pair the level stays, so that all later ones are unclear too.
        if found[index].verdict != "unclear":
            untested -= 1
    return [found[index] for index in range(len(tests))]


@dataclass(frozen=True)
class _Welch:
    mean: float
    variances: tuple[float, float]
    counts: tuple[int, int]
    resolution: float

    @classmethod
    def of(cls, own: Seeds, other: Seeds, resolution: float) -> "_Welch":
        variances = (float(variance(own)), float(variance(other)))
        return cls(fmean(own) - fmean(other), variances, (len(own), len(other)), resolution)

    @cached_property
    def error(self) -> float:
        """The standard error of the difference."""
        return math.sqrt(sum(v / n for v, n in zip(self.variances, self.counts, strict=True)))

    @cached_property
    def degrees(self) -> float:
        """The Welch-Satterthwaite degrees of freedom. Without any variance they do not matter."""
        if not self.error:
            return 1.0
        pairs = zip(self.variances, self.counts, strict=True)
        return 1 / sum((v / n / self.error**2) ** 2 / (n - 1) for v, n in pairs)

    @property
    def p_value(self) -> float:
        if abs(self.mean) <= self.resolution:
            return 1.0
        return 2 * float(stdtr(self.degrees, -abs(self.mean) / self.error)) if self.error else 0.0

    def margin(self, level: float) -> float:
        return max(_quantile(self.degrees, 1 - level / 2) * self.error, self.resolution)

    def difference(self, level: float, maximised: bool) -> Difference:
        margin = self.margin(level)
        interval = (self.mean - margin, self.mean + margin)
        if abs(self.mean) > margin:
            verdict = "better" if (self.mean > 0) == maximised else "worse"
            return Difference(self.mean, interval, verdict, negligible=False, seeds_needed=None)
        negligible = abs(self.mean) + margin <= 2 * self.resolution
        needed = None if negligible else self._seeds_needed(level)
        return Difference(self.mean, interval, "unclear", negligible, needed)

    def _seeds_needed(self, level: float) -> int:
        """To find the difference seen, or the least that is not negligible, 4 times in 5."""
        effect = max(abs(self.mean), 2 * self.resolution)

        def is_enough(count: int) -> bool:
            larger = _Welch(effect, self.variances, (count, count), self.resolution)
            return effect >= larger.margin(level) + _quantile(larger.degrees, POWER) * larger.error

        least = min(max(self.counts) + 1, MAX_SEEDS)
        return bisect_left(range(MAX_SEEDS), True, lo=least, key=is_enough)


def _quantile(degrees: float, share: float) -> float:
    return float(stdtrit(degrees, share))
