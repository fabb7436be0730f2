"""The suite: five skills, each with grades of difficulty, and all that is the same for every layer.

Shipped results hold for one `VERSION`. Any change here that could move a score needs the next.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

VERSION = 2

BACKBONE = {"norm": True, "skip": True, "mlp_ratio": 2, "tie": False, "dropout": 0.0}
DEPTH = 2

PARAMETERS, PARAMETER_TOLERANCE = 16_000, 0.15
"""The size without embedding and readout, and the share by which a layer may miss it."""

RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)

SEEDS, SEARCHING_SEEDS = 5, 2
"""How many seeds are scored, and how many of them try each rate first."""

NOISE = 0.02
"""Validation scores that are this close count as equally good."""

DOUBT = 0.1
"""If one seed at any rate beats the mean at the chosen rate by more, every seed tries each rate."""

SOLVED = 0.95


@dataclass(frozen=True)
class Grade:
    """One difficulty. With `positions`, it is scored there, on inputs longer than in training."""

    label: str
    easy: bool = False
    positions: range | None = None


@dataclass(frozen=True, eq=False)
class Lesson:
    """One training, and the grades that its model is scored on.

    Attributes:
        trivial: The task's baseline that scores 0.
        stop_at: The validation score at which it is solved, and stops.
        scored: The options that change for scoring the grades, and for choosing the rate.
    """

    task: str
    options: Mapping[str, Any]
    steps: int
    batch_size: int
    trivial: str
    stop_at: str
    grades: tuple[Grade, ...]
    scored: Mapping[str, Any] = field(default_factory=dict)

    @property
    def goes_beyond(self) -> bool:
        """Whether it is scored past the training length."""
        return "length" in self.scored

    @property
    def length(self) -> int:
        """Of a training sequence. In regression that is the examples and one query."""
        return self.options.get("length") or self.options["pairs"] + 1


@dataclass(frozen=True, eq=False)
class Skill:
    """Lessons from easy to hard, which share one rate.

    Attributes:
        analysis: What reads the algorithm out of the first lesson's model.
    """

    name: str
    about: str
    lessons: tuple[Lesson, ...]
    analysis: str

    def grades(self, quick: bool) -> list[Grade]:
        return [g for lesson in self.lessons for g in lesson.grades if g.easy or not quick]

    def trained(self, quick: bool) -> list[Lesson]:
        return [x for x in self.lessons if not quick or any(grade.easy for grade in x.grades)]


def _harder(easy: Lesson, label: str, options: Mapping[str, Any], **rest: Any) -> Lesson:
    return replace(easy, options=options, grades=(Grade(label),), **rest)


def _beyond(group: str, length: int, steps: int) -> Lesson:
    """A lesson that stops only at a very low loss: gates must saturate to hold a state for long."""
    grades = tuple(
        Grade(f"length {2 * start}", start == 2 * length, range(start, 2 * start))
        for start in (2 * length, 4 * length, 8 * length)
    )
    options, scored = {"group": group, "length": length}, {"length": 16 * length}
    return Lesson("word-problem", options, steps, 32, "chance", "loss=1e-5", grades, scored)


_RECALL = Lesson(
    "mqar",
    {"vocab_size": 16, "length": 12, "pairs": 3},
    *(1500, 64, "chance", "accuracy=0.99"),
    (Grade("3 pairs", easy=True),),
)
# On 12 pairs alone, even attention stays on a plateau. Sequences with few pairs lead off it.
_MUCH_RECALL = _harder(
    _RECALL,
    "12 pairs",
    {"vocab_size": 32, "length": 48, "pairs": 12, "min_pairs": 2},
    batch_size=32,
    scored={"min_pairs": 12},
)
_COPY = Lesson(
    "selective-copy",
    {"length": 16, "tokens": 4},
    *(1000, 32, "chance", "accuracy=0.99"),
    (Grade("4 tokens", easy=True),),
)
_REGRESSION = Lesson(
    "icl-regression",
    {"x_size": 3, "y_size": 3, "pairs": 12},
    *(1000, 32, "zero", "loss=0.005"),
    (Grade("3 dimensions", easy=True),),
)

SKILLS = (
    Skill("recall", "give the value that came with a key", (_RECALL, _MUCH_RECALL), "attention"),
    Skill(
        "copy",
        "repeat, in order, the tokens scattered among blanks",
        (_COPY, _harder(_COPY, "12 tokens", {"length": 32, "tokens": 12})),
        "attention",
    ),
    Skill(
        "regression",
        "apply a linear map that is known only from examples in the input",
        (
            _REGRESSION,
            _harder(_REGRESSION, "5 dimensions", {"x_size": 5, "pairs": 8}, batch_size=64),
        ),
        "algorithm",
    ),
    Skill("parity", "keep a running sum modulo 2", (_beyond("Z2", 16, 1000),), "automaton"),
    Skill("group", "keep a running product in S3", (_beyond("S3", 16, 1500),), "automaton"),
)


def lengths() -> set[int]:
    """Every length at which a layer is trained or scored."""
    lessons = [lesson for skill in SKILLS for lesson in skill.lessons]
    return {x.length for x in lessons} | {x.scored["length"] for x in lessons if x.goes_beyond}
