"""What training and evaluation return, and what they report as they go."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zoo.runs.directory import RunDirectory
from zoo.runs.schema import SeedResult


@dataclass(frozen=True)
class Result:
    """A run: what `--json` prints, and each seed's model."""

    model: str
    """The model's name."""
    task: str
    """The task's name."""
    recipe: str
    """The recipe's name."""
    method: str
    """The recipe's name with its optimisers."""
    run_dir: Path
    """The run's folder."""
    steps: int
    """The number of steps planned."""
    seconds: float
    """The time taken, compiling and scoring included."""
    seeds: list[SeedResult]
    """Each seed's result. From `evaluate`, under the first setting."""
    pattern: str | None = None
    """The model's layers, if it has a pattern."""
    lr: float | None = None
    """The peak learning rate, unless the optimiser has its own."""
    trials: list[dict[str, Any]] | None = None
    """Under `lr="auto"`, each learning rate tried: its `lr`, `run_dir` and `seeds`."""
    curve: list[dict[str, Any]] | None = None
    """From `evaluate`, each setting scored: its `options`, `seeds` and `state_size`, and each
    seed's scores `by_position` if the task has a `position_label`."""
    kernels: dict[str, str] = field(default_factory=dict)
    """The version of each plugin whose kernels it last trained with, by name."""

    @classmethod
    def of(cls, run: RunDirectory, seeds: list[SeedResult], seconds: float) -> "Result":
        """A stored run with these results."""
        record, trials = run.read(), []
        for lr in record.search.rates if record.search else ():
            if trial := run.trial(lr).read_if_whole():
                ended = [seed.to_json() for seed in trial.result.seeds]
                trials.append({"lr": lr, "run_dir": str(run.trial(lr).path), "seeds": ended})
        return cls(
            model=record.model.name,
            task=record.task.name,
            recipe=record.recipe.name,
            method=record.recipe.label,
            run_dir=run.path,
            steps=record.recipe.steps,
            seconds=seconds,
            seeds=seeds,
            pattern=record.model.pattern,
            lr=record.lr,
            trials=trials or None,
            kernels=record.device.kernels if record.device else {},
        )

    def to_json(self) -> dict[str, Any]:
        """All but the models."""
        seeds = [seed.to_json() for seed in self.seeds]
        return vars(self) | {"run_dir": str(self.run_dir), "seeds": seeds}


@dataclass(frozen=True)
class Status:
    """What a `progress` callback gets, once before the first step and then about once a second."""

    run_dir: Path
    done: int
    """The steps taken by all seeds together, of `total`."""
    total: int
    seed: int | None = None
    """The seed that the next four fields describe; `None` before the first step."""
    step: int = 0
    loss: float | None = None
    scored: float | None = None
    """While the seed is being scored, the share of that which is done."""
    validation: dict[str, float | None] = field(default_factory=dict)
    lr: float | None = None
    """The learning rate that a search is trying."""
    summary: str | None = None
    """Before the first step, what the task has read of a user's data."""
