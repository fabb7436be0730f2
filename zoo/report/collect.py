"""The runs under a folder, as groups of seeds that share their settings."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError, summarise
from zoo.runs.directory import ANALYSIS_FILE, SHIFTED_FILE, SWEEP_FILE, RunDirectory
from zoo.training.recipes import Recipe

_STAGE_SETTINGS = ("optimizer", "lr", "batch_size", "weight_decay")


@dataclass(frozen=True)
class Trial:
    """One seed of one run. `status` is `done`, `diverged`, `failed` or `unfinished`."""

    run_dir: Path
    seed: int
    status: str
    note: str
    result: dict[str, Any]
    curve: list[dict[str, Any]]
    analysis: dict[str, Any] | None
    steps_per_second: float | None


@dataclass
class Group:
    """Trials that differ only in their seed.

    Attributes:
        settings: Model options, task options (as `task.NAME`) and training settings.
        swept: The settings that vary among the groups of this model and task.
        chosen: Whether this is the best of its learning rates on validation data.
    """

    model: str
    task: str
    method: str
    settings: dict[str, Any]
    parameters: int
    state_size: int
    trials: list[Trial] = field(default_factory=list)
    swept: dict[str, Any] = field(default_factory=dict)
    chosen: bool = True

    @property
    def done(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "done"]

    @property
    def problems(self) -> list[str]:
        return [f"seed {t.seed} {t.note}" for t in self.trials if t.status != "done"]

    def add(self, trials: Iterable[Trial]) -> None:
        """Take in more trials. A repeated seed is no new evidence, so it counts once."""
        kept = {trial.seed: trial for trial in self.trials}
        for trial in trials:
            if (first := kept.setdefault(trial.seed, trial)) is trial:
                continue
            if first.status in ("unfinished", "failed"):
                kept[trial.seed] = trial
            warnings.warn(
                f"{first.run_dir} and {trial.run_dir} repeat seed {trial.seed}; it counts once.",
                stacklevel=2,
            )
        self.trials = list(kept.values())

    def values(self, metric: str, split: str = "eval") -> list[float]:
        found = (trial.result[split].get(metric) for trial in self.done)
        return [value for value in found if value is not None]

    def label(self, without: Iterable[str] = ()) -> str:
        """The model and the swept settings."""
        return " ".join(
            [self.model, *(f"{k}={v}" for k, v in self.swept.items() if k not in without)]
        )


def spread(values: Sequence[float], digits: int = 4) -> str:
    """The mean, and the standard deviation if there are several values."""
    if not values:
        return "–"
    return f"{np.mean(values):.{digits}g}" + (
        f" ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else ""
    )


def collect(folder: Path) -> list[Group]:
    """The runs in or under a folder. Of a sweep's folder, those of its latest grid."""
    if not folder.is_dir():
        raise ZooError(f"{folder} is not a folder.")
    groups: dict[str, Group] = {}
    for path in _run_folders(folder):
        try:
            group = _read(RunDirectory(path))
        except (ZooError, KeyError, TypeError) as error:
            warnings.warn(f"leaving out {path}: {summarise(error)}", stacklevel=2)
            continue
        same = groups.setdefault(
            repr((group.model, group.task, group.method, group.settings)), group
        )
        if same is not group:
            same.add(group.trials)
    if not groups:
        raise ZooError(f"{folder} holds no run. Make some with zoo train or zoo sweep.")
    found = list(groups.values())
    for group in found:
        peers = [other for other in found if (other.model, other.task) == (group.model, group.task)]
        group.swept = {
            name: group.settings[name] for name in _varied(peers) if name in group.settings
        }
    _choose_rates(found)
    return found


def _varied(peers: Sequence[Group]) -> list[str]:
    """The settings that vary, without those that merely follow from the recipe or the optimiser."""

    def variants(*names: str) -> int:
        return len({repr([peer.settings.get(name) for name in names]) for peer in peers})

    names = dict.fromkeys(name for peer in peers for name in peer.settings)
    cause = "recipe" if variants("recipe") > 1 else "optimizer"
    return [
        name
        for name in names
        if variants(name) > 1
        and (name == cause or name.startswith("task.") or variants(cause, name) > variants(cause))
    ]


def _run_folders(folder: Path) -> list[Path]:
    found = []
    for here, children, files in os.walk(folder):
        children.sort()
        if "run.json" in files:
            found.append(Path(here))
            children.clear()
        elif SWEEP_FILE in files:
            names = RunDirectory(here).read_extra(SWEEP_FILE)["runs"]
            children[:] = [name for name in names if name in children]
    return found


def _read(run: RunDirectory) -> Group:
    record, shifted = run.read(), run.read_extra(SHIFTED_FILE)
    recipe, footprint = Recipe.from_json(record["recipe"]), record["footprint"]
    settings = {
        **record["model"]["options"],
        **{f"task.{name}": value for name, value in record["task"]["options"].items()},
        "recipe": recipe.name,
        "steps": recipe.steps,
        "precision": record["precision"],
        **{name: getattr(recipe.stages[0], name) for name in _STAGE_SETTINGS},
    }
    task, results = record["task"]["name"], record["result"]["seeds"]
    if shifted:
        task += " scored at " + " ".join(f"{k}={v}" for k, v in shifted["task_options"].items())
        results = shifted["seeds"]
    group = Group(
        record["model"]["name"],
        task,
        recipe.label,
        settings,
        footprint["parameters"],
        footprint["state_size"],
    )
    rows, error = run.read_metrics(), run.read_error()
    analyses = {
        entry["seed"]: entry for entry in (run.read_extra(ANALYSIS_FILE) or {}).get("seeds", ())
    }
    for seed in record["seeds"]:
        result = next((entry for entry in results if entry["seed"] == seed), {})
        status = result.get("status") or ("failed" if error else "unfinished")
        notes = {"diverged": f"diverged at step {result.get('step')}", "failed": f"failed: {error}"}
        curve = [row for row in rows if row["seed"] == seed]
        pace = record["result"].get("steps_per_second")
        group.trials.append(
            Trial(
                run.path,
                seed,
                status,
                notes.get(status, status),
                result,
                curve,
                analyses.get(seed),
                pace,
            )
        )
    return group


def _choose_rates(groups: Sequence[Group]) -> None:
    """Among groups that differ only in rate, prefer fewest lost seeds, then validation loss."""
    rivals: dict[str, list[Group]] = {}
    for group in groups:
        rivals.setdefault(repr((group.model, group.task, group.settings | {"lr": 0})), []).append(
            group
        )

    def merit(group: Group) -> tuple[float, float]:
        losses = group.values("loss", "validation")
        return len(group.problems) / len(group.trials), float(
            np.mean(losses)
        ) if losses else math.inf

    for candidates in rivals.values():
        best = min(candidates, key=merit)
        for group in candidates:
            group.chosen = group is best


def by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    tasks: dict[str, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.task, []).append(group)
    return tasks


def metrics_of(groups: Sequence[Group]) -> list[str]:
    """`loss`, then any others that the objective reports."""
    names = (name for group in groups for trial in group.done for name in trial.result["eval"])
    return list(dict.fromkeys(["loss", *(name for name in names if not name.endswith("_stderr"))]))
