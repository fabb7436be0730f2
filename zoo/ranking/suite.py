"""The suite: five skills, their tasks and difficulties, and what is the same for every layer.

The baselines' results hold for one `VERSION`. Raise it with any change that could move a score.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

VERSION = 2

BACKBONE = {"norm": True, "skip": True, "mlp_ratio": 2, "tie": False, "dropout": 0.0}
DEPTH = 2

PARAMETERS, PARAMETER_TOLERANCE = 16_000, 0.15
"""The size without embedding and readout, and the share by which a layer may miss it."""

SEEDS, SEARCH_SEEDS = 5, 2
"""How many seeds are scored, and how many of them search for the learning rate."""

LEARNING_RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)

SCORE_TOLERANCE = 0.02
"""Learning rates whose validation scores are this close count as equally good."""

OUTLIER_MARGIN = 0.1
"""If any seed beats the mean at the chosen learning rate by more, all seeds search again."""

SOLVED = 0.95


@dataclass(frozen=True)
class Difficulty:
    """One score of a trained model: its mean over `positions`, or over all scored positions."""

    label: str
    easy: bool = False
    positions: range | None = None


@dataclass(frozen=True, eq=False)
class SuiteTask:
    """A registered task with its options, its training budget and how it is scored.

    Attributes:
        trivial: The name of the task's baseline predictor that scores 0.
        eval_options: The task options that change for scoring and for choosing the learning rate.
    """

    name: str
    options: Mapping[str, Any]
    steps: int
    difficulties: tuple[Difficulty, ...]
    batch_size: int = 32
    trivial: str = "chance"
    stop_at: str = "accuracy=0.99"
    eval_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def extrapolates(self) -> bool:
        """Whether it is scored beyond the training length."""
        return "length" in self.eval_options

    @property
    def length(self) -> int:
        """The training length. In regression that is the examples and one query."""
        return self.options.get("length") or self.options["pairs"] + 1


@dataclass(frozen=True, eq=False)
class Skill:
    """Tasks from easy to hard that share a learning rate, and the analysis of the first one."""

    name: str
    description: str
    tasks: tuple[SuiteTask, ...]
    analysis: str

    def difficulties(self, quick: bool) -> dict[str, SuiteTask]:
        """The label of each difficulty that a card scores, with its task."""
        return {x.label: t for t in self.tasks for x in t.difficulties if x.easy or not quick}


def _word_problem(group: str, steps: int) -> SuiteTask:
    return SuiteTask(
        "word-problem",
        {"group": group, "length": 16},
        steps=steps,
        stop_at="loss=1e-5",  # So low because gates must saturate to hold a state for long.
        difficulties=(
            Difficulty("length 64", easy=True, positions=range(32, 64)),
            Difficulty("length 128", positions=range(64, 128)),
            Difficulty("length 256", positions=range(128, 256)),
        ),
        eval_options={"length": 256},
    )


_RECALL = SuiteTask(
    "mqar",
    {"vocab_size": 16, "length": 12, "pairs": 3},
    steps=1500,
    batch_size=64,
    difficulties=(Difficulty("3 pairs", easy=True),),
)
# Trained on 12 pairs alone, even attention stays on a plateau, so training mixes in fewer.
_HARD_RECALL = SuiteTask(
    "mqar",
    {"vocab_size": 32, "length": 48, "pairs": 12, "min_pairs": 2},
    steps=1500,
    difficulties=(Difficulty("12 pairs"),),
    eval_options={"min_pairs": 12},
)
_COPY = SuiteTask(
    "selective-copy",
    {"length": 16, "tokens": 4},
    steps=1000,
    difficulties=(Difficulty("4 tokens", easy=True),),
)
_HARD_COPY = replace(
    _COPY, options={"length": 32, "tokens": 12}, difficulties=(Difficulty("12 tokens"),)
)
_REGRESSION = SuiteTask(
    "icl-regression",
    {"x_size": 3, "y_size": 3, "pairs": 12},
    steps=1000,
    trivial="zero",
    stop_at="loss=0.005",
    difficulties=(Difficulty("3 dimensions", easy=True),),
)
_HARD_REGRESSION = replace(
    _REGRESSION,
    options={"x_size": 5, "pairs": 8},
    batch_size=64,
    difficulties=(Difficulty("5 dimensions"),),
)

SKILLS = (
    Skill("recall", "give the value that came with a key", (_RECALL, _HARD_RECALL), "attention"),
    Skill("copy", "repeat the tokens scattered among blanks", (_COPY, _HARD_COPY), "attention"),
    Skill(
        "regression", "linear regression in context", (_REGRESSION, _HARD_REGRESSION), "algorithm"
    ),
    Skill("parity", "keep a running sum modulo 2", (_word_problem("Z2", 1000),), "automaton"),
    Skill("group", "keep a running product in S3", (_word_problem("S3", 1500),), "automaton"),
)


def lengths() -> set[int]:
    """Every length at which a layer is trained or scored."""
    tasks = [task for skill in SKILLS for task in skill.tasks]
    return {t.length for t in tasks} | {t.eval_options["length"] for t in tasks if t.extrapolates}
