"""What training and evaluation return."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from zoo.model import SequenceModel


@dataclass(frozen=True)
class SeedResult:
    """One seed. Scores map each metric to its mean, and `NAME_stderr` to its standard error.

    Attributes:
        status: `done`; `diverged`; `invalid` for a model that looks ahead; or `unfinished` for a
            run evaluated before its end.
        step: The steps taken; for a seed that diverged, the step at which it did.
        eval: Scores on held-out sequences; the loss is `None` if it diverged or is invalid.
        baselines: Each baseline's scores on those same sequences.
        validation: Scores on other held-out sequences, for choosing among runs.
        parameters: The size of the final model.
        model: The final model; `None` if it has no score.
        best_step: On a finite task, the step whose weights did best on validation data. Those
            are the final model.
        error: What is wrong with this result, where more is known than the status says.
        repeated: On a generated task, the share of held-out sequences that training also drew.
    """

    seed: int
    status: str
    step: int
    eval: dict[str, Any]
    baselines: dict[str, dict[str, float]]
    validation: dict[str, float]
    parameters: int
    model: SequenceModel | None = field(default=None, repr=False, compare=False)
    error: str | None = None
    best_step: int | None = None
    repeated: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "model"}


@dataclass(frozen=True)
class Result:
    """A run: what `--json` prints, plus the models.

    Attributes:
        pattern: The model's layers, if it has a pattern.
        lr: The peak learning rate, unless the optimiser has its own.
        trials: Under `lr="auto"`, each rate tried: its `lr`, `run_dir` and `seeds`.
        curve: From `evaluate`, each setting scored: its `options`, `seeds` and `state_size`, and
            `by_position` for a task that has a `position_label`. `seeds` above is then that of
            the first.
        kernels: The version of each plugin whose kernels it last trained with, by name.
    """

    model: str
    task: str
    recipe: str
    method: str
    run_dir: Path
    steps: int
    seconds: float
    seeds: list[SeedResult]
    pattern: str | None = None
    lr: float | None = None
    trials: list[dict[str, Any]] | None = None
    curve: list[dict[str, Any]] | None = None
    kernels: dict[str, str] = field(default_factory=dict)

    @property
    def points(self) -> list[dict[str, Any]]:
        """The `options` and `seeds` of each setting scored, as JSON. Training scores one."""
        return self.curve or [{"options": {}, "seeds": [seed.to_json() for seed in self.seeds]}]

    def to_json(self) -> dict[str, Any]:
        seeds = [seed.to_json() for seed in self.seeds]
        return vars(self) | {"run_dir": str(self.run_dir), "seeds": seeds}


@dataclass(frozen=True)
class Status:
    """What a `progress` callback hears, about once a second and once before the first step.

    `done` and `total` count the steps of all seeds; `step` and `loss` are those of `seed`.
    While that seed is being scored, `scored` is the share of that which is done.
    `validation` holds its latest validation scores, and `lr` the rate that a search is trying.
    Before the first step, `summary` says what the task has read of a user's data.
    """

    run_dir: Path
    done: int
    total: int
    seed: int | None = None
    step: int = 0
    loss: float | None = None
    scored: float | None = None
    validation: dict[str, float | None] = field(default_factory=dict)
    lr: float | None = None
    summary: str | None = None


def failure(seed: Mapping[str, Any]) -> str | None:
    """Why a seed, as JSON, has no score, if it has none."""
    if seed["status"] == "invalid":
        return f"seed {seed['seed']} has no score: {seed['error']}"
    if seed["status"] != "diverged":
        return None
    cause = f": {seed['error']}" if seed.get("error") else "."
    return f"seed {seed['seed']} diverged at step {seed['step']}{cause}"
