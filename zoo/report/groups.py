"""Seeds that share their settings, which is what every table and figure shows."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

TASK = "task."
"""What starts the name of a task's option among a group's settings."""

_NOTABLE_REPEATS = 0.01


@dataclass(frozen=True)
class Trial:
    """One seed of one run. It has a score only if its `status` is `done`.

    The other statuses are `diverged`, `invalid`, `failed`, `missing` and `unfinished`.
    """

    run_dir: Path
    seed: int
    status: str
    note: str
    result: dict[str, Any]
    curve: list[dict[str, Any]]
    analysis: dict[str, Any] | None
    steps_per_second: float | None
    accuracy_by_position: Sequence[float] = ()

    @property
    def repeated(self) -> float | None:
        """The share of held-out sequences that repeat training ones, if that was measured."""
        share = self.result.get("repeated")
        return share if is_number(share) else None


@dataclass(eq=False)
class Group:
    """Trials that differ only in their seed.

    Attributes:
        settings: Model options, task options (as `task.NAME`) and training settings.
        every_setting: Those, and the finer ones that are shown only where they vary.
        swept: The settings that vary among the groups of this model and task.
        tuned: Whether other groups differ from this one in their learning rate alone.
        chosen: Whether this is the best of its learning rates on validation data.
        at_edge: Whether it is that, and also the lowest or highest rate tried.
        identity: What its runs share; see `zoo.training.identity`.
        layers: The model's pattern, if it has one.
        scored_at: The task options of these scores, if they are not the training setting's.
        trained: For such scores, the same runs at the training setting.
    """

    model: str
    task_name: str
    method: str
    settings: dict[str, Any]
    parameters: int
    state_size: int
    trials: list[Trial] = field(default_factory=list)
    every_setting: dict[str, Any] = field(default_factory=dict)
    swept: dict[str, Any] = field(default_factory=dict)
    tuned: bool = False
    chosen: bool = True
    at_edge: bool = False
    identity: dict[str, Any] = field(default_factory=dict)
    layers: tuple[str, ...] = ()
    scored_at: dict[str, Any] = field(default_factory=dict)
    trained: "Group | None" = None

    @property
    def pattern(self) -> str | None:
        return "+".join(self.layers) or None

    @property
    def name(self) -> str:
        """The model, with its pattern."""
        return f"{self.model}({self.pattern})" if self.pattern else self.model

    @property
    def task(self) -> str:
        """The task, with the setting of these scores."""
        if not self.scored_at:
            return self.task_name
        return f"{self.task_name} scored at {spell(self.scored_at)}"

    @property
    def done(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "done"]

    @property
    def repeated(self) -> str | None:
        """The seeds' mean share of repeated sequences as a percentage, if it is worth showing."""
        shares = [trial.repeated for trial in self.done if trial.repeated is not None]
        return f"{fmean(shares):.0%}" if shares and fmean(shares) >= _NOTABLE_REPEATS else None

    @property
    def problems(self) -> list[str]:
        return [f"seed {t.seed} {t.note}" for t in self.trials if t.status != "done"]

    @property
    def own_problems(self) -> list[str]:
        """Without those that the same runs have at the training setting."""
        known = set(self.trained.problems if self.trained else ())
        return [problem for problem in self.problems if problem not in known]

    def add(self, trials: Iterable[Trial]) -> None:
        """Take in more trials. A repeated seed is no new evidence, so it counts once."""
        kept = {trial.seed: trial for trial in self.trials}
        for trial in trials:
            if (first := kept.setdefault(trial.seed, trial)) is trial:
                continue
            if first.status in ("unfinished", "failed", "missing"):
                kept[trial.seed] = trial
            warnings.warn(
                f"{first.run_dir} and {trial.run_dir} repeat seed {trial.seed}; it counts once.",
                stacklevel=2,
            )
        self.trials = list(kept.values())

    def values(self, metric: str, split: str = "eval") -> list[float]:
        found = (trial.result[split].get(metric) for trial in self.done)
        return [value for value in found if value is not None]

    def scored_option(self, name: str) -> Any:
        """The value that a task option had when these scores were taken."""
        return self.scored_at.get(name, self.settings.get(TASK + name))

    def label(self) -> str:
        """The model and the swept settings."""
        return f"{self.name} {spell(self.swept)}" if self.swept else self.name


def spell(options: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items())


def bucket(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items by their key, both in the order in which they come."""
    buckets: dict[K, list[T]] = {}
    for item in items:
        buckets.setdefault(key(item), []).append(item)
    return buckets


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    return bucket(groups, lambda group: group.task)


def scored_curves(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """By task, the scores at other settings, where the task has more than one such setting."""
    tasks = bucket((group for group in groups if group.trained), lambda group: group.task_name)
    return {task: own for task, own in tasks.items() if len(by_task(own)) > 1}


def without_scored_curves(groups: Sequence[Group]) -> list[Group]:
    """The groups that get a table or a panel to themselves: a curve gets one for all its points."""
    curves = scored_curves(groups)
    return [group for group in groups if not (group.trained and group.task_name in curves)]


def metrics_of(groups: Sequence[Group]) -> list[str]:
    """`loss`, then any others that the objective reports."""
    names = (name for group in groups for trial in group.done for name in trial.result["eval"])
    return list(dict.fromkeys(["loss", *(name for name in names if not name.endswith("_stderr"))]))


def headline_metric(groups: Iterable[Group]) -> str:
    return "accuracy" if any(group.values("accuracy") for group in groups) else "loss"
