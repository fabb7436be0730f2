"""The runs under a folder, as groups of seeds that share their settings."""

from collections.abc import Container
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from zoo.config import Recipe
from zoo.errors import ZooError
from zoo.report.contrasts import (
    CODE_SETTINGS,
    RUN_SETTINGS,
    STAGE_SETTINGS,
    choose_rates,
    find_swept,
)
from zoo.report.groups import TASK, Group, Trial, bucket
from zoo.report.reading import Found, find_runs
from zoo.training.identity import digest, identity


def collect(folder: Path, only: Container[Path] | None = None) -> list[Group]:
    """The runs in or under a folder, or those of them whose own folders are in `only`."""
    if not folder.is_dir():
        raise ZooError(f"{folder} is not a folder.")
    groups: dict[tuple[str, str], Group] = {}
    for run in find_runs(folder):
        if only is not None and run.run.path not in only:
            continue
        trained = _group(run)
        own = digest(trained.identity)
        for group in (*(_scored(trained, point) for point in run.shifted()), trained):
            if (same := groups.setdefault((own, digest(group.scored_at)), group)) is not group:
                same.add(group.trials)
    if not groups:
        raise ZooError(f"{folder} holds no run. Make some with zoo train or zoo sweep.")
    at_training = [group for group in groups.values() if not group.scored_at]
    find_swept(at_training)
    # A choice at a test length would be tuning on the test.
    choose_rates(at_training)
    for (own, _), group in groups.items():
        if group.scored_at:
            _follow(group, groups[own, digest({})])
    return list(groups.values())


def _group(found: Found) -> Group:
    """The run's scores at its training setting."""
    record = found.record
    recipe, own = Recipe.from_json(record["recipe"]), identity(record)
    stage = asdict(recipe.stages[0])
    settings = {
        **record["model"]["options"],
        **{TASK + name: value for name, value in record["task"]["options"].items()},
        "recipe": recipe.name,
        "steps": recipe.steps,
        "precision": record["precision"],
        **{name: stage[name] for name in STAGE_SETTINGS},
        **{name: record[name] for name in RUN_SETTINGS if record.get(name) is not None},
        **{name: own[kind]["code"] for kind, name in CODE_SETTINGS.items() if own[kind]["code"]},
    }
    finer = stage | own["recipe"]["stages"][0] | dict.fromkeys(RUN_SETTINGS)
    finer["scan"] = record["scan"]
    # A whole digest would swamp a label.
    initial = {"initial": str(settings["initial"])[:12]} if "initial" in settings else {}
    return Group(
        model=record["model"]["name"],
        task_name=record["task"]["name"],
        method=recipe.label,
        settings=settings,
        parameters=record["footprint"]["parameters"],
        state_size=record["footprint"]["state_size"],
        trials=_trials(found),
        every_setting=finer | settings | initial,
        identity=own,
        layers=tuple(layer["name"] for layer in record["model"].get("layers", ())),
    )


def _trials(found: Found) -> list[Trial]:
    run, record, trials = found.run, found.record, []
    if found.lost:
        return [
            Trial(run.path, seed, "missing", found.lost, {}, [], None, None)
            for seed in record["seeds"]
        ]
    curves = bucket(run.read_metrics(), lambda row: row["seed"])
    error, pace = run.read_error(), record["result"].get("steps_per_second")
    results = {entry["seed"]: entry for entry in record["result"]["seeds"]}
    analyses = found.analyses()
    for seed in record["seeds"]:
        result = results.get(seed, {})
        status = result.get("status") or ("failed" if error else "unfinished")
        note = _note(status, result, result.get("error") if result else error)
        curve = curves.get(seed, [])
        trials.append(Trial(run.path, seed, status, note, result, curve, analyses.get(seed), pace))
    return trials


def _note(status: str, result: dict[str, Any], cause: str | None) -> str:
    note = f"diverged at step {result['step']}" if status == "diverged" else status
    return f"{note}: {cause}" if cause and status != "done" else note


def _scored(trained: Group, point: dict[str, Any]) -> Group:
    """The same run's scores under other task options."""
    results = {entry["seed"]: entry for entry in point["seeds"]}

    def scored(trial: Trial) -> Trial:
        if trial.status != "done" or not (result := results.get(trial.seed)):
            return _unscored(trial)
        note = _note(result["status"], result, result.get("error"))
        curve = point.get("by_position", {}).get(str(trial.seed), {}).get("accuracy", ())
        return replace(
            trial, status=result["status"], note=note, result=result, accuracy_by_position=curve
        )

    size = point.get("state_size")
    return replace(
        trained,
        scored_at=point["options"],
        state_size=trained.state_size if size is None else size,
        trials=[scored(trial) for trial in trained.trials],
    )


def _unscored(trial: Trial) -> Trial:
    """A trial among scores under other options, where it has none."""
    if trial.status != "done":
        return trial
    return replace(trial, status="unfinished", note="is not scored at this setting", result={})


def _follow(group: Group, trained: Group) -> None:
    """Give scores under other options the seeds and the standing of their training setting."""
    scored = {trial.seed for trial in group.trials}
    group.add(_unscored(trial) for trial in trained.trials if trial.seed not in scored)
    group.trained, group.swept = trained, trained.swept
    group.tuned, group.chosen, group.at_edge = trained.tuned, trained.chosen, trained.at_edge
