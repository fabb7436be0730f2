"""Read the runs under a folder into groups, and find how the groups differ."""

import os
import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zoo.config import digest
from zoo.errors import ZooError
from zoo.report.groups import RUN_SETTINGS, Group, SeedRun, bucket, by_task, option_settings, union
from zoo.report.labels import TASK
from zoo.runs import lr_search
from zoo.runs.directory import ANALYSIS_FILE, RUN_FILE, TRIALS_FOLDER, RunDirectory
from zoo.runs.manifest import SWEEP_FILE, read_manifest
from zoo.runs.schema import Record, ScoredSetting


class _Run(NamedTuple):
    """A run. If it is `lost`, that says how, and `record` is what its sweep planned."""

    directory: RunDirectory
    record: Record
    lost: str | None = None


def collect(folder: Path, only: Container[Path] | None = None) -> list[Group]:
    """Group the runs in or under a folder. A damaged file is left out, with a warning.

    Args:
        folder: A sweep, a run, or any folder with runs under it.
        only: If given, the folders of the runs to keep.
    """
    if not folder.is_dir():
        raise ZooError(f"{folder} is not a folder.")
    runs = [run for run in _find_runs(folder) if only is None or run.directory.path in only]
    if not runs:
        raise ZooError(f"{folder} holds no run. Make some with zoo train or zoo sweep.")
    repeats = bucket(runs, lambda run: run.record.identity).values()
    trained = [Group(same[0].record, _distinct_seeds(same)) for same in repeats]
    _find_swept(trained)
    _choose_lrs(trained)  # Choosing at a scored setting would be tuning on the test.
    groups = []
    for group, same in zip(trained, repeats, strict=True):
        scores = (setting for run in same for setting in _read_scored(run))
        by_setting = bucket(scores, lambda setting: digest(setting.options))
        groups += [*map(group.scored_under, by_setting.values()), group]
    return groups


def _find_runs(folder: Path) -> Iterator[_Run]:
    """In a sweep's folder, the runs of its latest grid come first, in the grid's order."""
    listed = set[Path]()
    for name, children, files in os.walk(folder):
        here = Path(name)
        if RUN_FILE in files:
            if here not in listed:
                yield from _with_trials(here)
            # Its trials are read with it, and its hidden folders are half-written.
            children[:] = [x for x in children if x != TRIALS_FOLDER and not x.startswith(".")]
        if SWEEP_FILE in files:
            for child, planned in _read_plans(here).items():
                listed.add(here / child)
                if run := _read_run(here / child, planned):
                    yield run
        children.sort()


def _read_plans(folder: Path) -> dict[str, Record | None]:
    try:
        return read_manifest(folder)
    except ZooError as error:
        advice = "so a lost run may go uncounted. Run the sweep again to write it anew."
        warnings.warn(f"{error}, {advice}", stacklevel=2)
        return {}


def _read_run(path: Path, planned: Record | None = None) -> _Run | None:
    directory = RunDirectory(path)
    try:
        return _Run(directory, directory.read())
    except ZooError as error:
        if directory.exists():
            warning, lost = str(error), "has a damaged run.json"
        else:
            warning, lost = f"{path} is gone. Run the sweep again.", "is missing"
    warnings.warn(warning, stacklevel=2)
    return _Run(directory, planned, lost) if planned else None


def _with_trials(path: Path) -> list[_Run]:
    """A run, and the trials of its search for a learning rate. It is a copy of the best trial."""
    run = _read_run(path)
    if run and not run.record.search:
        return [run]
    trials = list(_find_runs(path / TRIALS_FOLDER))
    if not run:
        return trials
    recipes = [trial.record.recipe for trial in trials]
    if run.record.recipe not in recipes:
        return [*trials, run]
    if run.record.is_finished:
        # The copy stands in for its trial, since analyses and later scores are saved beside it.
        trials[recipes.index(run.record.recipe)] = run
    return trials


def _distinct_seeds(runs: Iterable[_Run]) -> list[SeedRun]:
    """A seed that was trained twice is no new evidence, so it counts once."""
    found, seeds = (seed for run in runs for seed in _read_seeds(run)), []
    for first, *others in bucket(found, lambda run: run.seed).values():
        for other in others:
            warnings.warn(
                f"{first.run_dir} and {other.run_dir} repeat seed {first.seed}; it counts once.",
                stacklevel=2,
            )
        seeds.append(next((run for run in (first, *others) if run.result), first))
    return seeds


def _read_seeds(run: _Run) -> list[SeedRun]:
    path, record = run.directory.path, run.record
    if run.lost:
        return [SeedRun(path, seed, "missing", run.lost) for seed in record.seeds]
    metrics = bucket(run.directory.read_metrics(), lambda row: row["seed"])
    analyses, error, seeds = _read_analyses(run), run.directory.read_error(), []
    for seed in record.seeds:
        if seed in record.ended:
            ended = SeedRun.of(
                path,
                record.ended[seed],
                metrics=metrics.get(seed, ()),
                analysis=analyses.get(seed),
                by_position=record.result.by_position.get(seed),
            )
            seeds.append(ended)
        elif error:
            seeds.append(SeedRun(path, seed, "failed", f"failed: {error}"))
        else:
            seeds.append(SeedRun(path, seed, "unfinished", "unfinished"))
    return seeds


def _read_analyses(run: _Run) -> dict[int, Any]:
    """The findings on each seed's final weights."""
    findings = run.directory.read_analysis()
    entries = findings["seeds"] if findings else []
    final = [entry for entry in entries if run.record.is_final(entry["seed"], entry.get("step"))]
    if len(final) < len(entries):
        warnings.warn(
            f"{run.directory.path / ANALYSIS_FILE} has findings on weights that are not the final "
            "ones. They are left out. Run zoo analyze again once the run has finished.",
            stacklevel=2,
        )
    return {entry["seed"]: entry for entry in final}


def _read_scored(run: _Run) -> list[ScoredSetting]:
    """The run's scores under other options of its task."""
    shifted, trained_at = run.directory.read_shifted(run.record), run.record.task.options
    settings = [*shifted.curve, *shifted.earlier]
    if len(settings) > 1:
        # A curve may pass through the training setting, whose scores run.json already has.
        settings = [x for x in settings if trained_at | x.options != trained_at]
    return [setting for setting in settings if setting.options]


def _find_swept(groups: Sequence[Group]) -> None:
    """Set each group's `swept`."""
    for on_task in by_task(groups).values():
        # Models have their own options and optimisers, but a score means little without these.
        shared = [name for name in _varied(on_task) if _is_shared(name)]
        for peers in bucket(on_task, lambda group: group.name).values():
            names = [*_varied(peers), *shared]
            for group in peers:
                values = {name: group.settings.get(name) for name in names}
                group.swept = {name: value for name, value in values.items() if value is not None}


def _is_shared(name: str) -> bool:
    return name.startswith(TASK) or name in RUN_SETTINGS


def _varied(groups: Sequence[Group]) -> list[str]:
    """The settings that vary, without those that merely follow from the recipe or the optimiser."""
    # `changed` names files without their folders, so that a file that has moved does not vary.
    settings = [
        group.settings | option_settings(group.record.model.changed, group.record.task.changed)
        for group in groups
    ]

    def variants(*names: str) -> int:
        return len({repr([own.get(name) for name in names]) for own in settings})

    cause = "recipe" if variants("recipe") > 1 else "optimizer"

    def follows(name: str) -> bool:
        if name in (cause, "code_digest") or _is_shared(name):
            return False
        return variants(cause, name) == variants(cause)

    return [name for name in union(settings) if variants(name) > 1 and not follows(name)]


def _choose_lrs(groups: Sequence[Group]) -> None:
    """Among groups that differ only in their learning rate, set `tuned`, `chosen` and `at_edge`."""

    def cost(group: Group) -> lr_search.Cost:
        return lr_search.Cost.of([run.result for run in group.seeds])

    for rivals in bucket(groups, lambda group: group.record.identity_without_lr).values():
        # Recipes may share their first learning rate and differ in a later stage's.
        by_lr = bucket(rivals, lambda group: group.settings["lr"])
        costs = {lr: min(map(cost, own)) for lr, own in by_lr.items()}
        best = min(by_lr[lr_search.best_lr(costs)], key=cost)
        for group in rivals:
            group.tuned, group.chosen = len(rivals) > 1, group is best
        best.at_edge = bool(best.done) and lr_search.at_edge(costs)
