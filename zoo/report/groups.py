"""Groups of seeds that share their settings. A group is a row of a table, or a point of a line."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from zoo._validation import dump
from zoo.config import SETTINGS, Config
from zoo.report.labels import TASK, Options, spell
from zoo.runs.schema import ByPosition, Record, ScoredSetting, SeedResult

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_STRUCTURED = {"model", "task", "recipe", "seeds", "optimizers"}
RUN_SETTINGS = {member.name for member in fields(Config) if member.compare} - _STRUCTURED
"""The plain fields of a run's identity, such as `stop_at` and `library`."""


@dataclass(frozen=True)
class SeedRun:
    """One seed of one run. It has a score only if its `status` is `done`."""

    run_dir: Path
    seed: int
    status: str
    """That of its result; if it has none, `failed`, `missing` or `unfinished`."""
    note: str
    """The status, with its cause."""
    result: SeedResult | None = None
    metrics: Sequence[dict[str, Any]] = ()
    """Its rows of `metrics.jsonl`."""
    analysis: dict[str, Any] | None = None
    by_position: ByPosition | None = None

    @classmethod
    def of(cls, run_dir: Path, result: SeedResult, **more: Any) -> "SeedRun":
        """A seed that has ended."""
        note = f"diverged at step {result.step}" if result.status == "diverged" else result.status
        if result.error and result.status != "done":
            note += f": {result.error}"
        return cls(run_dir, result.seed, result.status, note, result, **more)


@dataclass(eq=False)
class Group:
    """The seeds of all runs of one identity, scored under one setting of the task."""

    record: Record
    """That of one of its runs."""
    seeds: list[SeedRun]
    swept: dict[str, Any] = field(default_factory=dict)
    """The settings that tell it from other groups of its model and task."""
    tuned: bool = False
    """Whether other groups differ from it in their learning rate alone."""
    chosen: bool = True
    """Whether its learning rate is the best of those on validation data."""
    at_edge: bool = False
    """Whether it is the best, and also the lowest or highest tried."""
    scored_at: dict[str, Any] = field(default_factory=dict)
    """The task options of its scores, if they are not those of training."""
    scored_state_size: int | None = None
    trained: "Group | None" = None
    """If it has `scored_at`, the same runs with their scores at the training setting."""

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Model options, task options as `task.NAME`, and the first stage's and run's settings."""
        record, stage = self.record, self.record.recipe.stages[0]
        settings = option_settings(record.model.options, record.task.options)
        settings |= {"recipe": record.recipe.name} | dump(stage) | {"steps": record.recipe.steps}
        settings |= dump(record, include=RUN_SETTINGS)
        if record.initial:
            settings["initial"] = record.initial[:12]  # A whole digest would swamp a label.
        plugins = {
            "code_digest": record.model,
            f"{TASK}code_digest": record.task,
            "optimizer_digest": record.optimizers.get(stage.optimizer),
        }
        return settings | {k: x.code_digest for k, x in plugins.items() if x and x.code_digest}

    @property
    def model(self) -> str:
        return self.record.model.name

    @property
    def pattern(self) -> str | None:
        return self.record.model.pattern

    @property
    def name(self) -> str:
        """The model, with its pattern."""
        return f"{self.model}({self.pattern})" if self.pattern else self.model

    @property
    def task_name(self) -> str:
        return self.record.task.name

    @property
    def task(self) -> str:
        """The task, with the setting of these scores."""
        if not self.scored_at:
            return self.task_name
        return f"{self.task_name} scored at {spell(self.scored_at)}"

    @property
    def parameters(self) -> int:
        return self.record.footprint.parameters

    @property
    def state_size(self) -> int:
        return self.scored_state_size or self.record.footprint.state_size

    @property
    def done(self) -> list[SeedRun]:
        return [run for run in self.seeds if run.status == "done"]

    @property
    def results(self) -> list[SeedResult]:
        """Those of the seeds that have a score."""
        return [run.result for run in self.done if run.result]

    @property
    def problems(self) -> list[str]:
        """A phrase for each seed that has no score."""
        return [f"seed {run.seed} {run.note}" for run in self.seeds if run.status != "done"]

    @property
    def own_problems(self) -> list[str]:
        """Without those that the same runs have at the training setting."""
        known = self.trained.problems if self.trained else []
        return [problem for problem in self.problems if problem not in known]

    def values(self, metric: str, minus: str | None = None) -> list[float]:
        """Each seed's held-out score, less that of the baseline `minus`."""
        scores = []
        for result in self.results:
            own = result.eval.get(metric)
            other = result.baselines.get(minus, {}).get(metric) if minus else 0
            if own is not None and other is not None:
                scores.append(own - other)
        return scores

    def scored_option(self, name: str) -> Any:
        """The value that a task option had when these scores were taken."""
        return self.scored_at.get(name, self.record.task.options.get(name))

    def label(self) -> str:
        """The model and the swept settings."""
        return f"{self.name} {spell(self.swept)}".strip()

    def scored_under(self, scores: Sequence[ScoredSetting]) -> "Group":
        """These seeds with the scores that their runs have under one other setting of the task."""
        found = {result.seed: (result, own) for own in scores for result in own.seeds}
        seeds = []
        for run in self.seeds:
            if run.status != "done":
                seeds.append(run)
            elif run.seed in found:
                result, own = found[run.seed]
                by_position = own.by_position.get(run.seed)
                seeds.append(SeedRun.of(run.run_dir, result, by_position=by_position))
            else:
                note = "is not scored at this setting"
                seeds.append(SeedRun(run.run_dir, run.seed, "unfinished", note))
        options, size = scores[0].options, scores[0].state_size
        return replace(self, seeds=seeds, scored_at=options, scored_state_size=size, trained=self)


def option_settings(model: Options, task: Options) -> dict[str, Any]:
    """A model's and a task's options under their names among a group's settings."""
    taken = {*SETTINGS, *RUN_SETTINGS}
    settings = {f"model.{k}" if k in taken else k: value for k, value in model.items()}
    return settings | {TASK + name: value for name, value in task.items()}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def bucket(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items by their key, both in the order in which they come."""
    buckets: dict[K, list[T]] = {}
    for item in items:
        buckets.setdefault(key(item), []).append(item)
    return buckets


def union(collections: Iterable[Iterable[K]]) -> list[K]:
    """Each item once, in the order in which they first come."""
    return list(dict.fromkeys(item for items in collections for item in items))


def by_task(groups: Iterable[Group]) -> dict[str, list[Group]]:
    return bucket(groups, lambda group: group.task)


def split_scored_curves(groups: Sequence[Group]) -> tuple[list[Group], dict[str, list[Group]]]:
    """Set apart, by task, the scores of tasks that were scored at several other settings."""
    scored = bucket((group for group in groups if group.trained), lambda group: group.task_name)
    curves = {task: own for task, own in scored.items() if len(by_task(own)) > 1}
    return [g for g in groups if not (g.trained and g.task_name in curves)], curves


def headline_metric(groups: Iterable[Group]) -> str:
    return "accuracy" if any(group.values("accuracy") for group in groups) else "loss"


def baseline_scores(results: Iterable[SeedResult], metric: str) -> dict[str, list[float]]:
    """Each baseline's score for each seed. Runs of one task and seed share it."""
    found: dict[str, dict[int, float]] = {}
    for result in results:
        for name, scores in result.baselines.items():
            if (score := scores.get(metric)) is not None:
                found.setdefault(name, {})[result.seed] = score
    return {name: list(by_seed.values()) for name, by_seed in found.items()}


def describe_recipes(groups: Sequence[Group]) -> str:
    """How these groups were trained, for a title."""
    records = [group.record for group in groups]
    methods = " and ".join(dict.fromkeys(record.recipe.label for record in records))
    steps = " or ".join(f"{n:,}" for n in sorted({record.recipe.steps for record in records}))
    goals = dict.fromkeys(str(record.stop_at) for record in records if record.stop_at)
    return " or until ".join([f"recipe {methods}, {steps} steps", *goals])
