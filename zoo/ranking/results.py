"""A layer's result in one skill: its scores, their statistics, and a summary in words."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, stdev

from scipy.special import stdtrit

from zoo._validation import validated
from zoo.ranking.suite import LEARNING_RATES, OUTLIER_MARGIN, SCORE_TOLERANCE, SOLVED, Skill

_MIN_HALF_WIDTH = 0.01
_BREAKS_BELOW = 0.5


def count_solved(scores: Sequence[float]) -> int:
    """How many of these seeds solve their task."""
    return sum(score >= SOLVED for score in scores)


@validated(kw_only=True)
class SkillResult:
    """One layer in one skill. Every list of scores has an entry for each seed."""

    lr: float
    """The chosen learning rate."""
    validation: dict[float, float | None]
    """The mean validation score at each learning rate tried; `None` if every run diverged."""
    validation_by_seed: dict[float, list[float]]
    scores: dict[str, list[float]]
    """The held-out scores at each difficulty."""
    in_distribution: list[float]
    """The held-out scores on the first task, under the options that it was trained with."""
    improving: list[str]
    """The difficulties at which some unsolved seed was still improving."""
    diverged: int
    """How many runs diverged at the chosen learning rate."""

    @property
    def seeds(self) -> list[float]:
        """Each seed's mean over the difficulties."""
        return [mean(scores) for scores in zip(*self.scores.values(), strict=True)]

    @property
    def score(self) -> float:
        return mean(self.seeds)

    @property
    def spread(self) -> tuple[float, float] | None:
        """A 95% prediction interval for the mean of as many new seeds; `None` for one seed.

        It is extended downwards if new seeds might choose a worse learning rate.
        """
        count = len(self.seeds)
        if count == 1:
            return None
        half_width = float(stdtrit(count - 1, 0.975)) * stdev(self.seeds) * math.sqrt(2 / count)
        half_width = max(half_width, _MIN_HALF_WIDTH)
        low = self.score - self._cost_of_another_lr() - half_width
        return max(0.0, low), min(1.0, self.score + half_width)

    def _cost_of_another_lr(self) -> float:
        """The most validation score lost at a learning rate whose seeds overlap the chosen's."""
        chosen = self.validation_by_seed[self.lr]
        threshold = min(chosen) - SCORE_TOLERANCE
        overlapping = [x for x in self.validation_by_seed.values() if max(x) >= threshold]
        cost = mean(chosen) - min(map(mean, overlapping))
        # A larger cost starts the second search, but that may never reach an end of the grid.
        return cost if self.at_edge else min(cost, OUTLIER_MARGIN)

    @property
    def always_diverged(self) -> bool:
        return all(score is None for score in self.validation.values())

    @property
    def at_edge(self) -> bool:
        """Whether the chosen learning rate is at an end of the grid."""
        return self.lr in (LEARNING_RATES[0], LEARNING_RATES[-1]) and not self.always_diverged

    def rank(self, others: Mapping[str, "SkillResult"]) -> int:
        """One more than the number of others that score higher, to the two digits shown."""
        return 1 + sum(round(other.score, 2) > round(self.score, 2) for other in others.values())

    def ties(self, others: Mapping[str, "SkillResult"]) -> list[str]:
        """The others that have the same score, to the two digits shown."""
        return [k for k, other in others.items() if round(other.score, 2) == round(self.score, 2)]


def describe(skill: Skill, result: SkillResult) -> str:
    """What the layer solves, and the first difficulty that it does not."""
    if result.always_diverged:
        return (
            f"It diverged at every learning rate from {LEARNING_RATES[0]:g} up, and has no score."
        )
    count = len(result.seeds)
    passed = {label: count_solved(scores) for label, scores in result.scores.items()}
    solved = [label for label in passed if 2 * passed[label] > count]
    unsolved = next((label for label in passed if label not in solved), None)
    sentences = []
    if solved and passed[solved[-1]] == count:
        sentences.append(f"Solves {solved[-1]}.")
    elif solved:
        sentences.append(f"Solves {solved[-1]} on {passed[solved[-1]]} of {count} seeds.")
    elif skill.tasks[0].extrapolates and 2 * count_solved(result.in_distribution) > count:
        sentences.append(f"Solves the training length of {skill.tasks[0].length}.")
    if unsolved:
        sentences.append(_describe_unsolved(unsolved, result))
    if result.improving and (unsolved not in result.improving or passed[unsolved]):
        sentences.append(f"On {result.improving[0]}, a run was still improving.")
    if result.at_edge:
        sentences.append(
            f"Its best learning rate, {result.lr:g}, is at an end of the grid, so one beyond it "
            "may do better."
        )
    if result.diverged:
        sentences.append(
            f"{result.diverged} of its runs diverged at the best learning rate, and score 0."
        )
    return " ".join(sentences)


def _describe_unsolved(label: str, result: SkillResult) -> str:
    """A failure that the budget or the learning rate may explain is never called a break."""
    scores = result.scores[label]
    score, passed = mean(scores), count_solved(scores)
    if passed:
        return f"Solves {label} on only {passed} of {len(scores)} seeds (mean {score:.2f})."
    if label in result.improving:
        return f"Reaches {score:.2f} on {label}, still improving, which may not be its limit."
    if result.at_edge or result.diverged:
        return f"Reaches {score:.2f} on {label}, which may not be its limit."
    verb = "Breaks" if score < _BREAKS_BELOW else "Falls short"
    seeds = " on this one seed" if len(scores) == 1 else ""
    return f"{verb} at {label} ({score:.2f}){seeds}, at this size and budget."
