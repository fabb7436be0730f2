"""Running one of the named experiments."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.api.planning import BACKBONE
from zoo.errors import ZooError, require_choice
from zoo.experiments.catalogue import EXPERIMENTS
from zoo.experiments.exhibits import figure_of, tabulate
from zoo.experiments.grid import Sweep, listed
from zoo.experiments.planning import SweptRun
from zoo.experiments.sweeping import run_sweep
from zoo.registry import MODELS, Factory, canonical
from zoo.report.collect import collect
from zoo.report.writing import REPORT_FOLDER, Report, check_report_folder, publish


def experiment_sweeps(
    name: str,
    recipe: str = "fast",
    models: Sequence[str | Factory] = (),
    steps: int | None = None,
    seeds: int | None = None,
) -> list[Sweep]:
    """The experiment's sweeps, with further models and any change of budget."""
    require_choice("experiment", name, EXPERIMENTS)
    require_choice("recipe", recipe := recipe.lower(), ("fast", "paper"))
    experiment, sweeps = EXPERIMENTS[name], []
    for settings in experiment.sweeps:
        if recipe == "paper":
            settings = settings | {"recipe": "paper", "steps": None, "batch_size": None}
            settings = settings | experiment.paper
        budget = {
            key: value for key, value in (("steps", steps), ("seeds", seeds)) if value is not None
        }
        sweep = replace(Sweep(**settings), **budget)
        own = [] if sweep.layers else listed("models", sweep.models or _loadable_models())
        sweeps.append(replace(sweep, models=[*own, *models] or None))
    return sweeps


def _loadable_models() -> list[str]:
    """Every registered model that can join a matched comparison, with a warning for the others."""
    names = []
    for name in MODELS.names():
        try:
            if name == BACKBONE:
                continue  # It is any model, depending on its pattern.
            if "hidden_size" not in MODELS.get(name).options:
                raise ZooError(f"model '{name}' has no option hidden_size to match its size with.")
            names.append(name)
        except ZooError as error:
            warnings.warn(f"{error} It is left out.", stacklevel=2)
    return names


def reproduce(
    name: str,
    *,
    recipe: str = "fast",
    models: Sequence[str | Factory] = (),
    steps: int | None = None,
    seeds: int | None = None,
    out: str | Path | None = None,
    **execution: Any,
) -> tuple[list[SweptRun], Report | None]:
    """Run an experiment's sweeps, skipping finished runs, and report on them.

    Args:
        name: One of those that `zoo reproduce` lists.
        recipe: `fast` for a budget that fits 2 cores, `paper` for the paper's protocol.
        models: Further models to compare, trained as the others are.
        steps: Replaces the experiment's.
        seeds: Replaces the experiment's count of seeds.
        out: The sweep's folder; `runs/NAME` by default.
        execution: As for `run_sweep`. A dry run returns no report.
    """
    sweeps = experiment_sweeps(name := canonical(name), recipe, models, steps, seeds)
    experiment = EXPERIMENTS[name]
    folder = Path(out or Path("runs", name)).expanduser()
    if not execution.get("dry_run"):
        check_report_folder(folder / REPORT_FOLDER)
    runs = run_sweep(sweeps, folder, **execution)
    if execution.get("dry_run"):
        return runs, None
    # The folder may hold other runs too, such as the experiment's at another budget.
    groups = collect(folder, only={run.run_dir for run in runs})
    # An experiment that scores under other options is about those scores.
    shifted = [group.trained for group in groups if group.trained]
    shown = [group for group in groups if not any(group is other for other in shifted)]
    figures = {name: figure} if (figure := figure_of(name, experiment, shown)) else {}
    tables = tabulate(experiment, groups)
    return runs, publish(collect(folder), name, folder / REPORT_FOLDER, figures, tables)
