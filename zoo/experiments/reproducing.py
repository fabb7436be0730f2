"""Running one of the named experiments. Listing them imports no JAX."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zoo
from zoo.errors import require_choice
from zoo.experiments.literature import LITERATURE
from zoo.experiments.paper import PAPER
from zoo.registry import Factory, canonical
from zoo.report.collect import collect
from zoo.report.writing import REPORT_FOLDER, Report, check_report_folder, publish

EXPERIMENTS = PAPER | LITERATURE


def reproduce(
    name: str,
    *,
    recipe: str = "fast",
    models: Sequence[str | Factory] = (),
    steps: int | None = None,
    seeds: int | None = None,
    out: str | Path | None = None,
    dry_run: bool = False,
    **execution: Any,
) -> tuple[list["zoo.experiments.SweptRun"], Report | None]:
    """Run an experiment of our paper or of another, and write its report.

    Finished runs are reused. The result is the experiment's runs, and the report.

    Args:
        name: One of those that `zoo reproduce` lists.
        recipe: `fast` for a budget that fits 2 cores, or `paper` for the paper's protocol.
        models: More models to compare. They train as the others do, with the same options.
        steps: Replaces the experiment's steps.
        seeds: Replaces the experiment's number of seeds.
        out: The sweep's folder; `runs/NAME` by default.
        dry_run: Check the grid and return its runs, without writing anything.
        **execution: `device`, `workers`, `cluster` and `progress`, as for `run_sweep`.
    """
    name = canonical(name)
    sweeps = experiment_sweeps(name, recipe, models, steps, seeds)
    folder = Path(out or Path("runs", name)).expanduser()
    if dry_run:
        return zoo.experiments.run_sweep(sweeps, folder, dry_run=True, **execution), None
    check_report_folder(folder / REPORT_FOLDER)
    runs = zoo.experiments.run_sweep(sweeps, folder, **execution)

    # The folder may hold other runs too, such as this experiment's at another budget.
    groups = collect(folder, only={run.run_dir for run in runs})
    if any(sweep.eval_options for sweep in sweeps):
        # Runs that are scored under other task options are shown by those scores alone.
        rescored = [group.trained for group in groups]
        shown = [group for group in groups if group not in rescored]
    else:
        shown = [group for group in groups if not group.trained]
    experiment, figures = EXPERIMENTS[name], {}
    if figure := experiment.figure(shown):
        figure.set_label(name)
        figures[name] = figure
    tables = [experiment.table(shown)] if experiment.table else []
    return runs, publish(collect(folder), name, folder / REPORT_FOLDER, figures, tables)


def experiment_sweeps(
    name: str,
    recipe: str = "fast",
    models: Sequence[str | Factory] = (),
    steps: int | None = None,
    seeds: int | None = None,
) -> list["zoo.experiments.Sweep"]:
    """The experiment's sweeps, with any added models and changes of budget."""
    require_choice("experiment", name, EXPERIMENTS)
    require_choice("recipe", recipe.lower(), ("fast", "paper"))
    experiment, changes, sweeps = EXPERIMENTS[name], {}, []
    if recipe.lower() == "paper":
        changes = {"recipe": "paper", "steps": None, "batch_size": None} | experiment.paper
    budget = {"steps": steps, "seeds": seeds}
    changes |= {key: value for key, value in budget.items() if value is not None}
    for keywords in experiment.sweeps:
        changes["models"] = [*keywords.get("models", []), *models] or None
        sweeps.append(zoo.experiments.Sweep(**keywords | changes))
    return sweeps
