"""Recipes: how a run trains, as data. A task or a model may bring its own."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from zoo.errors import ZooError, require_positive

F = TypeVar("F", bound=Callable[..., Any])

SECOND_ORDER = "levenberg-marquardt"


@dataclass(frozen=True)
class Stage:
    """A stretch of training with one optimiser, which starts afresh.

    Args:
        optimizer: A name or path as `--optimizer` takes it, or `levenberg-marquardt`, which reads
            only `steps`, `batch_size`, the penalty and `shrink`.
        steps: The number of updates.
        batch_size: Fresh sequences per update.
        lr: The peak rate. It rises linearly over the `warmup` share of the steps, then falls
            along a cosine to `floor` times the peak.
        recurrent_lr: A factor on the rate of recurrence parameters.
        weight_decay: Decoupled decay; under `adam` and `sgd` it is added to the gradient.
        penalty: An L2 term in the gradient, moving to `final_penalty` if that is set:
            geometrically, or linearly if either is 0.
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
        require_positive(steps=self.steps, batch_size=self.batch_size, lr=self.lr)
        for name in ("weight_decay", "penalty", "final_penalty", "clip"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ZooError(f"{name} must not be negative, got {value}.")

    @property
    def is_penalised(self) -> bool:
        return bool(self.penalty or self.final_penalty)

    @property
    def penalty_at_end(self) -> float:
        return self.penalty if self.final_penalty is None else self.final_penalty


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
        return any(s.is_penalised or s.shrink or s.optimizer == SECOND_ORDER for s in self.stages)

    @property
    def decays(self) -> bool:
        """Whether anything pulls the weights towards zero."""
        return any(stage.weight_decay or stage.is_penalised for stage in self.stages)

    @property
    def label(self) -> str:
        """The name and the method, as results and figures show them."""
        parts = list(dict.fromkeys(stage.optimizer for stage in self.stages))
        parts += ["sparsity penalty"] * any(stage.is_penalised for stage in self.stages)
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


@dataclass(frozen=True)
class SpecialRecipe:
    """What a named recipe means for one model on one task."""

    task: str
    recipe: Recipe
    free: Sequence[str] | None


def special_recipe(
    task: str, recipe: Recipe, free: Sequence[str] | None = None
) -> Callable[[F], F]:
    """Decorate a model's factory with its own form of a named recipe, for one task.

    Args:
        task: The task's registered name.
        recipe: Replaces the recipe of its name. Without stages it only sets `model_options`.
        free: If given, it holds only while every other option of the model is at its default.
    """

    def decorate(factory: F) -> F:
        declared = (*special_recipes(factory), SpecialRecipe(task, recipe, free))
        setattr(factory, _SPECIAL, declared)
        return factory

    return decorate


def special_recipes(factory: Callable[..., Any]) -> tuple[SpecialRecipe, ...]:
    """Those of this very factory. A subclass or a partial is another model, and has none."""
    return getattr(factory, "__dict__", {}).get(_SPECIAL, ())


_SPECIAL = "__zoo_recipes__"
