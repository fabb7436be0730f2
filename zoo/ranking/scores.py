"""A layer's results in one skill, their spread, and its place among others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, stdev

from scipy.special import stdtrit

from zoo.ranking.suite import DOUBT, NOISE, RATES, SOLVED

_LEAST_SPREAD = 0.01


def solving(scores: Sequence[float]) -> int:
    """How many of these seeds solve their task."""
    return sum(score >= SOLVED for score in scores)


@dataclass(frozen=True)
class SkillResult:
    """What the shipped data holds of one layer in one skill. Lists have an entry for each seed.

    Attributes:
        lr: The best rate.
        rates: The validation score at each rate that was tried, by the rate as text.
        searched: What each of `rates` is the mean of: the score of each seed that searched.
        grades: The held-out scores of each grade.
        trained: Those of the first lesson, at its training length.
        improving: The grades in which some unsolved seed was still improving.
        diverged: How many runs diverged at the best rate.
    """

    lr: float
    rates: Mapping[str, float | None]
    searched: Mapping[str, Sequence[float]]
    grades: Mapping[str, Sequence[float]]
    trained: Sequence[float]
    improving: Sequence[str]
    diverged: int

    @property
    def seeds(self) -> list[float]:
        """Each seed's mean over the grades."""
        return [mean(scores) for scores in zip(*self.grades.values(), strict=True)]

    @property
    def score(self) -> float:
        return mean(self.seeds)

    @property
    def spread(self) -> tuple[float, float] | None:
        """Where as many fresh seeds should score, by Student's t, at this rate or a rival.

        One seed has none.
        """
        if (count := len(self.seeds)) == 1:
            return None
        reach = float(stdtrit(count - 1, 0.975)) * stdev(self.seeds) * math.sqrt(2 / count)
        reach = max(reach, _LEAST_SPREAD)
        return max(0.0, self.score - self._loss_at_a_rival() - reach), min(1.0, self.score + reach)

    def _loss_at_a_rival(self) -> float:
        """Other seeds may choose any rate at which one seed did as well as one at the best.

        A loss past `DOUBT` would send their search on to the best, unless it never got that far.
        """
        best = self.searched[f"{self.lr:g}"]
        rivals = (own for own in self.searched.values() if max(own) >= min(best) - NOISE)
        loss = mean(best) - min(map(mean, rivals))
        return loss if self.at_edge else min(loss, DOUBT)

    @property
    def always_diverged(self) -> bool:
        return all(score is None for score in self.rates.values())

    @property
    def at_edge(self) -> bool:
        return self.lr in (RATES[0], RATES[-1]) and not self.always_diverged

    def rank(self, others: Mapping[str, "SkillResult"]) -> int:
        """One more than the number of others that score higher, to the two digits shown."""
        return 1 + sum(round(other.score, 2) > round(self.score, 2) for other in others.values())

    def ties(self, others: Mapping[str, "SkillResult"]) -> list[str]:
        """Those that have the same score, to the two digits shown."""
        return [k for k, other in others.items() if round(other.score, 2) == round(self.score, 2)]
