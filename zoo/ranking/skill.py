"""A skill: one task with its budget, and how its scores by position become a curve and a score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

LEVEL = 0.9
"""The accuracy up to which a layer counts as handling a load."""


@dataclass(frozen=True, kw_only=True)
class Curve:
    """How a task's scored positions become a curve over the load, a score and a capacity.

    Without `best` the curve is the accuracy, which falls as the load grows. The score is 1 when
    perfect, and the capacity is the load at which the accuracy first falls below `LEVEL`.

    With `best` the curve is the loss, which falls as the context grows. The score is 1 at that
    baseline's loss, and the capacity is the context after which that baseline has the loss that
    the layer has at the curve's end.

    Attributes:
        unit: What the load counts, for the axis.
        points: For each load in rising order, the scored positions that are averaged. These count
            from 0, and leave out any position that the task never scores.
        trained: The largest load in training.
        scored: The least and the largest load of the points whose mean makes the score.
        phrase: The capacity in words. `{}` becomes `31`, `< 4` or `> 96`.
        trivial: The task's baseline that scores 0.
        best: The task's baseline that scores 1, for a curve of the loss.
    """

    unit: str
    points: Mapping[float, range]
    trained: float
    scored: tuple[float, float]
    phrase: str
    trivial: str = "chance"
    best: str | None = None


NO_CURVE = Curve(unit="", points={}, trained=0, scored=(0, 0), phrase="")
"""That of a task outside the suite, which is scored by one of its own metrics."""


@dataclass(frozen=True, eq=False)
class Skill:
    """A registered task, how every layer is trained on it, and how it is scored.

    Attributes:
        name: What cards and `--skill` call it.
        description: What the layer has to do.
        task: The task's name.
        options: The task's options in training.
        steps: The number of updates.
        batch_size: The sequences in each update.
        lr: Where the search for the learning rate starts, and the learning rate of a quick card.
        settings: Further settings of `zoo.train`, such as `eval_size` or `stop_at`.
        eval_options: The task's options that change for scoring.
        curve: How its scores by position become a score and a capacity.
        analysis: The analysis that a whole card runs on the best seed.
        eigenvalues: Whether this is the skill whose best seed gives the transitions' eigenvalues.
    """

    name: str
    description: str
    task: Any
    options: Mapping[str, Any]
    steps: int
    batch_size: int
    lr: float = 0.01
    settings: Mapping[str, Any] = field(default_factory=dict)
    eval_options: Mapping[str, Any] = field(default_factory=dict)
    curve: Curve = NO_CURVE
    analysis: str | None = None
    eigenvalues: bool = False


def points(edges: range | list[int], load: Callable[[int], float]) -> dict[float, range]:
    """A point for the scored positions between each two edges, at the mean of their loads."""
    spans = [range(start, end) for start, end in pairwise(edges)]
    return {sum(map(load, span)) / len(span): span for span in spans}
