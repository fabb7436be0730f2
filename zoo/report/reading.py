"""Every run in or under a folder, and every run that a sweep there planned and lacks."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.runs import forms
from zoo.runs.directory import ANALYSIS_FILE, SHIFTED_FILE, SWEEP_FILE, TRIALS_FOLDER, RunDirectory

_NO_RESULT = {"result": {"seconds": 0, "seeds": []}}
_SEEDS_IN_NAME = re.compile(r"(.*-seed)(\d+)(?:\+(\d+))?")


@dataclass(frozen=True)
class Found:
    """A run. If it is `lost`, that says how, and `record` is what the sweep planned."""

    run: RunDirectory
    record: dict[str, Any]
    lost: str | None = None

    def analyses(self) -> dict[int, dict[str, Any]]:
        """The findings on each seed's final weights, by seed."""
        analysis = self.run.read_extra(ANALYSIS_FILE, forms.analysis_fault) or {"seeds": []}
        current = of_final_weights(analysis["seeds"], self.record)
        if len(current) < len(analysis["seeds"]):
            warnings.warn(
                f"{self.run.path / ANALYSIS_FILE} has findings on weights that are not the final "
                "ones. They are left out. Run zoo analyze again once the run has finished.",
                stacklevel=2,
            )
        return {entry["seed"]: entry for entry in current}

    def shifted(self) -> list[dict[str, Any]]:
        """The `options`, `seeds` and perhaps `state_size` of each other setting that was scored."""
        if self.lost:
            return []
        points = scored_points(read_shifted(self.run), self.record)
        if len(points) > 1:
            # A curve may pass through the training setting, whose scores run.json already has.
            own = self.record["task"]["options"]
            points = [point for point in points if own | point["options"] != own]
        return [point for point in points if point["options"]]


def of_final_weights(entries: list[dict[str, Any]], record: dict[str, Any]) -> list[dict[str, Any]]:
    """Of seeds' scores or findings, those from the step at which that seed ended, or of no step."""
    ends = {seed["seed"]: seed["step"] for seed in record["result"]["seeds"]}
    return [entry for entry in entries if entry.get("step") in (None, ends.get(entry["seed"]))]


def read_shifted(run: RunDirectory) -> dict[str, Any]:
    """`shifted.json`: the latest sweep's settings under `curve`, and others' under `earlier`."""

    def fault(shifted: Any) -> str | None:
        return forms.shifted_fault(shifted) or forms.shifted_fault(
            {"curve": shifted.get("earlier", [])}
        )

    shifted = run.read_extra(SHIFTED_FILE, fault) or {"curve": []}
    if "curve" not in shifted:
        shifted["curve"] = [{"options": shifted["task_options"], "seeds": shifted["seeds"]}]
    return {"earlier": []} | shifted


def scored_points(shifted: dict[str, Any], record: dict[str, Any]) -> list[dict[str, Any]]:
    """Every setting in `shifted.json`, with the scores of final weights alone."""
    points = [
        point | {"seeds": of_final_weights(point["seeds"], record)}
        for point in (*shifted["curve"], *shifted["earlier"])
    ]
    return [point for point in points if point["seeds"]]


def find_runs(folder: Path) -> Iterator[Found]:
    """In a sweep's folder, the runs of its latest grid come first, in the grid's order."""
    listed = set[Path]()
    for name, children, files in os.walk(folder):
        here, is_run = Path(name), "run.json" in files
        if is_run and here not in listed:
            yield from _with_trials(RunDirectory(here))
        if SWEEP_FILE in files and (plans := _plans(here)) is not None:
            listed |= {here / run for run in plans}
            yield from _of_sweep(here, plans)
        if is_run:  # Its trials are read with it, and its hidden folders are half-written.
            children[:] = [x for x in children if x != TRIALS_FOLDER and not x.startswith(".")]
        children.sort()


def _read(run: RunDirectory) -> Found | None:
    try:
        record = run.read()
    except ZooError as error:
        reason = str(error) if run.exists() else f"{run.path} is gone. Run the sweep again."
        return warnings.warn(reason, stacklevel=2)
    return Found(run, record)


def _with_trials(run: RunDirectory) -> list[Found]:
    """A run, and the rates that its search tried, of which it is a copy of one."""
    top = _read(run)
    if top and not top.record.get("search"):
        return [top]
    trials = list(find_runs(run.path / TRIALS_FOLDER))
    if not top:
        return trials
    if len(top.record["result"]["seeds"]) < len(top.record["seeds"]):
        is_begun = any(trial.record["recipe"] == top.record["recipe"] for trial in trials)
        return trials if is_begun else [*trials, top]
    # The copy stands in for its trial, since analyses and later scores are saved beside it.
    found = [top if trial.record["recipe"] == top.record["recipe"] else trial for trial in trials]
    return found if any(trial is top for trial in found) else [*found, top]


def _of_sweep(folder: Path, plans: dict[str, dict[str, Any] | None]) -> Iterator[Found]:
    runs = {name: _read(RunDirectory(folder / name)) for name in plans}
    # Format 1 lists only names, but a name gives the seeds, and its stem the other seeds' runs.
    siblings = {
        parts[1]: found.record
        for name, found in runs.items()
        if found and (parts := _SEEDS_IN_NAME.fullmatch(name))
    }
    for name, found in runs.items():
        plan, parts = plans[name], _SEEDS_IN_NAME.fullmatch(name)
        if not plan and parts and parts[1] in siblings:
            seeds = list(range(int(parts[2]), int(parts[3] or parts[2]) + 1))
            plan = siblings[parts[1]] | {"seeds": seeds} | _NO_RESULT
        if found:
            yield found
        elif plan:
            run = RunDirectory(folder / name)
            yield Found(run, plan, "has a damaged run.json" if run.exists() else "is missing")


def _plans(folder: Path) -> dict[str, dict[str, Any] | None] | None:
    """Each planned run by its folder's name, or `None` if the sweep's list cannot be read."""
    file = folder / SWEEP_FILE
    manifest: Any = RunDirectory(folder).read_extra(SWEEP_FILE, lambda _: None)
    if not forms.lists_runs(manifest):
        return warnings.warn(
            f"{file} does not list the sweep's runs, so a run that is lost may go uncounted. "
            "Run the sweep again to write it anew.",
            stacklevel=2,
        )
    fault, plans = forms.points_fault(manifest), {}
    for point in () if fault else manifest.get("points", ()):
        for name, seeds in point["seeds"].items():
            plan = point | {"seeds": seeds} | _NO_RESULT
            if own := forms.record_fault(plan):
                fault = f"of a point, {own}"
            else:
                plans[name] = plan
    if fault:
        warnings.warn(
            f"{file} is damaged ({fault}), so a run that is lost may go uncounted. "
            "Run the sweep again to write it anew.",
            stacklevel=2,
        )
    return {name: plans.get(name) for name in manifest["runs"]}
