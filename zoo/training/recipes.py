"""Recipes: how a run trains, as data."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.errors import ZooError, require_choice, require_positive
from zoo.options import convert

OPTIMIZERS = ("soap", "adamw", "adam", "sgd")
SECOND_ORDER = "levenberg-marquardt"
RECIPES = ("fast", "general", "paper")


@dataclass(frozen=True)
class Stage:
    """A stretch of training with one optimiser, which starts afresh.

    Args:
        optimizer: One of `OPTIMIZERS`, or `levenberg-marquardt`, which reads only `steps`,
            `batch_size`, the penalty and `shrink`.
        steps: The number of updates.
        batch_size: Fresh sequences per update.
        lr: The peak rate. It rises linearly over the `warmup` share of the steps, then falls
            along a cosine to `floor` times the peak.
        recurrent_lr: A factor on the rate of recurrence parameters.
        weight_decay: Decoupled decay; under `adam` and `sgd` it is added to the gradient.
        penalty: An L2 term in the gradient, moving geometrically to `final_penalty` if set.
        clip: The largest gradient norm, if any.
        shrink: Afterwards, let the model drop units that move its output by less than this share.
    """

    optimizer: str
    steps: int
    batch_size: int = 64
    lr: float = 1e-2
    warmup: float = 0.0
    floor: float = 1e-3
    recurrent_lr: float = 1.0
    weight_decay: float = 0.0
    penalty: float = 0.0
    final_penalty: float | None = None
    clip: float | None = None
    shrink: float | None = None

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, (*OPTIMIZERS, SECOND_ORDER))
        require_positive(steps=self.steps, batch_size=self.batch_size, lr=self.lr)
        if not self.weight_decay >= 0:
            raise ZooError(f"weight_decay must not be negative, got {self.weight_decay}.")


@dataclass(frozen=True)
class Recipe:
    """Stages in order, and the model options that they assume unless told otherwise."""

    name: str
    stages: tuple[Stage, ...]
    model_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def guided(self) -> bool:
        """Whether training is steered towards a small network, not left to the optimiser."""
        return any(s.penalty or s.shrink or s.optimizer == SECOND_ORDER for s in self.stages)

    @property
    def label(self) -> str:
        """The name and the method, as results and figures show them."""
        parts = list(dict.fromkeys(stage.optimizer for stage in self.stages))
        parts += ["sparsity penalty"] * any(stage.penalty for stage in self.stages)
        parts += ["shrinking"] * any(stage.shrink for stage in self.stages)
        return f"{self.name} ({', '.join(parts)})"

    def stage_at(self, step: int) -> tuple[int, Stage]:
        """The stage that takes the update after `step`, and the step at which it starts."""
        start = 0
        for stage in self.stages[:-1]:
            if step < start + stage.steps:
                return start, stage
            start += stage.steps
        return start, self.stages[-1]

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "stages": [dataclasses.asdict(stage) for stage in self.stages]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Recipe":
        return cls(data["name"], tuple(Stage(**stage) for stage in data["stages"]))


_GENERAL = Stage("soap", 4000, lr=1e-2, warmup=0.05, recurrent_lr=3.0, clip=1.0)
_GENERAL_RATES = {"adamw": 3e-3, "adam": 3e-3, "sgd": 1e-1}

# What a task changes of the general stage. It holds for every model, so comparisons stay fair.
_TASKS: dict[str, dict[str, Any]] = {
    "teacher-student": {"batch_size": 16},
    "associative-recall": {"steps": 2000},
    "icl-functions": {"batch_size": 32},
    **{
        name: {"steps": 3000, "batch_size": 32, "lr": 1.5e-3}
        for name in ("mqar", "selective-copy", "noisy-recall", "fuzzy-recall")
    },
}


def _sparse(optimizer: str, steps: int, batch_size: int, **settings: float) -> Stage:
    return Stage(optimizer, steps, batch_size, warmup=0.02, recurrent_lr=10.0, **settings)


# What `fast` does for one model on one task: a penalty kills spare units, the network shrinks to
# the rest, and the penalty fades so that it leaves no bias.
_SPECIAL: dict[tuple[str, str], tuple[Stage, ...]] = {
    ("gated-rnn", "teacher-student"): (
        _sparse("adam", 10_000, 8, lr=3e-3, floor=0.1, penalty=3e-3, clip=100, shrink=1e-4),
        _sparse(
            "soap", 8000, 8, lr=3e-3, floor=0.03, penalty=3e-3, final_penalty=3e-4, shrink=3e-4
        ),
        _sparse("soap", 6940, 8, lr=1e-3, penalty=3e-4, final_penalty=1e-7, shrink=1e-4),
        Stage(SECOND_ORDER, 60, 40),
    ),
    ("gated-rnn", "icl-regression"): (
        _sparse("adam", 25_000, 64, lr=3e-3, floor=0.1, penalty=3e-4, shrink=1e-3),
        _sparse("adam", 15_000, 256, lr=1e-3, penalty=3e-4, final_penalty=1e-4, shrink=1e-3),
    ),
}

_PAPER = Stage("adamw", 300_000, lr=1e-3, floor=1e-3, weight_decay=1e-4)


def choose_recipe(
    recipe: str | Recipe,
    model: str,
    task: str,
    *,
    special: bool = True,
    steps: Any = None,
    batch_size: Any = None,
    optimizer: Any = None,
    lr: Any = None,
    weight_decay: Any = None,
) -> Recipe:
    """The named recipe for this pair, with the user's overrides.

    `steps` is shared among the stages in proportion, and the others apply to each first-order
    stage. Naming an optimiser, like `special=False`, asks `fast` for its general form.
    """
    changes = {
        name: convert(name, value, kind)
        for name, value, kind in (
            ("batch_size", batch_size, int),
            ("optimizer", optimizer, str),
            ("lr", lr, float),
            ("weight_decay", weight_decay, float),
        )
        if value is not None
    }
    if optimizer is not None:
        changes["optimizer"] = optimizer = optimizer.strip().lower()
        require_choice("optimizer", optimizer, OPTIMIZERS)
    if not isinstance(recipe, Recipe):
        recipe = _named(str(recipe).strip().lower(), model, task, special, optimizer)
    stages = [s if s.optimizer == SECOND_ORDER else replace(s, **changes) for s in recipe.stages]
    if steps is not None:
        require_positive(steps=(steps := convert("steps", steps, int)))
        shares = [stage.steps * steps // recipe.steps for stage in stages]
        shares[0] += steps - sum(shares)
        stages = [replace(s, steps=n) for s, n in zip(stages, shares, strict=True) if n]
    return replace(recipe, stages=tuple(stages))


def _named(name: str, model: str, task: str, special: bool, optimizer: str | None) -> Recipe:
    require_choice("recipe", name, RECIPES)
    if name == "paper":
        if task == "teacher-student":
            return Recipe(name, (replace(_PAPER, steps=781_250),))
        narrower = model == "gated-rnn" and task == "icl-regression"
        return Recipe(name, (_PAPER,), {"hidden_size": 80} if narrower else {})
    if name == "fast" and special and optimizer is None and (model, task) in _SPECIAL:
        return Recipe(name, _SPECIAL[model, task])
    stage = replace(_GENERAL, **_TASKS.get(task, {}))
    return Recipe(name, (replace(stage, lr=_GENERAL_RATES.get(optimizer or "", stage.lr)),))
