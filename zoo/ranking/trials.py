"""One finished run of a lesson, as scores from 0, for the trivial predictor, to 1."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import RunError
from zoo.ranking.suite import SOLVED, Lesson
from zoo.runs.directory import SHIFTED_FILE, RunDirectory
from zoo.runs.forms import shifted_fault
from zoo.training.results import failure

_IMPROVEMENT = 0.02
"""A run is still improving if its last third cut the loss by this share of the trivial loss."""


@dataclass(frozen=True)
class Trial:
    """A run that diverged, or whose outputs are not finite on long inputs, scores 0 throughout.

    Attributes:
        grades: The held-out score of each grade.
        trained: The held-out score under the options that it trained on.
        validation: What chooses the rate: the score on other data, under the grades' options.
        by_position: The score at each position of the long inputs, if the lesson has those.
    """

    run_dir: Path
    grades: Mapping[str, float]
    trained: float = 0.0
    validation: float = 0.0
    diverged: bool = False
    improving: bool = False
    by_position: tuple[float, ...] = ()

    @classmethod
    def read(cls, run_dir: Path, lesson: Lesson) -> "Trial":
        run = RunDirectory(run_dir)
        (result,) = run.read()["result"]["seeds"]
        lost = cls(run_dir, {grade.label: 0.0 for grade in lesson.grades}, diverged=True)
        if _diverged(run_dir, result):
            return lost
        trivial = result["baselines"][lesson.trivial]
        trained, curve = _score(result["eval"], trivial), ()
        if lesson.scored:
            (changed,) = (run.read_extra(SHIFTED_FILE, shifted_fault) or {})["curve"]
            (result,) = changed["seeds"]
            if _diverged(run_dir, result):
                return lost
            if lesson.goes_beyond:
                (positions,) = changed["by_position"].values()
                curve = tuple(_scaled(x, trivial["accuracy"]) for x in positions["accuracy"])
        whole = _score(result["eval"], trivial)
        # Single positions are noisy around 0, so only their mean is cut off there.
        grades = {
            g.label: max(0.0, float(np.take(curve, g.positions).mean())) if g.positions else whole
            for g in lesson.grades
        }
        losses = [row["loss"] for row in run.read_metrics()]
        unsolved = (trained if lesson.goes_beyond else whole) < SOLVED
        improving = unsolved and _late_gain(losses) > _IMPROVEMENT * trivial["loss"]
        return cls(
            run_dir, grades, trained, _score(result["validation"], trivial), False, improving, curve
        )


def _diverged(run_dir: Path, result: Mapping[str, Any]) -> bool:
    """One run that looks ahead casts doubt on all the layer's scores."""
    if result["status"] == "invalid":
        raise RunError(f"there is no card, since in {run_dir}, {failure(result)}")
    return result["status"] == "diverged"


def _scaled(accuracy: float, chance: float) -> float:
    return (accuracy - chance) / (1 - chance)


def _score(scores: Mapping[str, Any], trivial: Mapping[str, Any]) -> float:
    if "accuracy" in trivial:
        return max(0.0, _scaled(scores["accuracy"], trivial["accuracy"]))
    return max(0.0, 1 - scores["loss"] / trivial["loss"])


def _late_gain(losses: list[float]) -> float:
    """How far the training loss fell from two thirds of the way to the end."""
    count = len(losses)
    span, third = max(1, count // 10), 2 * count // 3
    return float(np.mean(losses[max(0, third - span // 2) :][:span]) - np.mean(losses[-span:]))
