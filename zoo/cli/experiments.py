"""Commands on many runs: sweep, report and reproduce."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import zoo
from zoo.cli import flags
from zoo.cli.display import note, print_json, print_table
from zoo.cli.execution import with_execution
from zoo.errors import ZooError
from zoo.registry.options import option_key
from zoo.registry.values import split_values

if TYPE_CHECKING:
    from zoo.experiments import SweptRun
    from zoo.report.writing import Report

Names = Annotated[list[str] | None, Option(metavar="A,B,...", help="May be repeated.")]
Out = Annotated[Path | None, Option(help="The sweep's folder [default: under runs/].")]
DryRun = Annotated[bool, Option("--dry-run", help="Check and list the runs; write nothing.")]


# Flags that take one value are lists too, so that a repeated one can be refused.
@with_execution
@flags.with_settings(list[str])
def sweep(
    file: Annotated[Path | None, Argument(help="A TOML file; flags replace its values.")] = None,
    *,
    model: Names = None,
    layer: Names = None,
    task: Names = None,
    model_options: flags.ModelOptions = None,
    task_options: flags.TaskOptions = None,
    settings: dict[str, Any],
    eval_options: Annotated[
        list[str] | None,
        Option("-e", "--eval-option", metavar="KEY=A,B,...", help="Also score under these."),
    ] = None,
    parameters: Annotated[
        list[str] | None,
        Option(metavar="A,B,...", help="Match every model to this parameter count."),
    ] = None,
    seeds: Annotated[list[int] | None, Option(help="How many seeds, from 0.")] = None,
    out: Out = None,
    dry_run: DryRun = False,
    execution: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Train a grid of runs; run it again to finish what is left.

    An option or a training setting may have several values, joined by commas.
    """
    from zoo.report.writing import REPORT_FOLDER, check_report_folder, write_report

    if not file and not ((model or layer) and task):
        raise ZooError("give a sweep file, or --task with --model or --layer.")
    names = {"models": model, "layers": layer, "tasks": task}
    changes: dict[str, Any] = {key: split_values(",".join(x)) for key, x in names.items() if x}
    others = settings | {"parameters": parameters, "seeds": seeds}
    changes |= {key: _values(key, given) for key, given in others.items() if given}
    grid = zoo.experiments.read_sweep(file) if file else zoo.experiments.Sweep()
    grid = replace(
        grid,
        **changes,
        model_options=_with_flags(grid.model_options, "-m", model_options),
        task_options=_with_flags(grid.task_options, "-t", task_options),
        # Scoring splits its own values, by each option's type.
        eval_options=_with_flags(grid.eval_options, "-e", eval_options, split=False),
    )
    folder = (out or Path("runs", file.stem if file else "sweep")).expanduser()
    _announce(dry_run)
    if not dry_run:
        check_report_folder(folder / REPORT_FOLDER)
    with redirect_stdout(sys.stderr):
        runs = zoo.experiments.run_sweep(grid, folder, dry_run=dry_run, **execution)
        written = None if dry_run else write_report(folder)
    _conclude(runs, written, as_json)


def _values(name: str, given: list[Any] | bool) -> Any:
    """What a flag says. A second use is refused, since it would drop the first from the grid."""
    if isinstance(given, bool):
        return given
    if len(given) > 1:
        raise ZooError(
            f"--{name.replace('_', '-')} is given twice. Give it once, with any values to sweep "
            "joined by commas."
        )
    return split_values(given[0]) if isinstance(given[0], str) else given[0]


def _with_flags(
    in_file: Mapping[str, Any], flag: str, pairs: list[str] | None, split: bool = True
) -> dict[str, Any]:
    """The file's options, with those that a flag gives in any spelling replaced."""
    typed = flags.parse_pairs(flag, pairs, once=True)
    replaced = set(map(option_key, typed))
    kept = {name: value for name, value in in_file.items() if option_key(name) not in replaced}
    return kept | {name: split_values(text) if split else text for name, text in typed.items()}


def report(
    folder: Annotated[Path, Argument(help="A sweep, a run, or any folder with runs under it.")],
    out: Annotated[Path | None, Option(help="Where it goes [default: FOLDER/report].")] = None,
    as_json: flags.Json = False,
) -> None:
    """Write tables, figures and one HTML page on a folder of runs."""
    from zoo.report.writing import write_report

    written = write_report(folder, out)
    if as_json:
        print_json(_report_json(written))
    else:
        _print_report(written)


@with_execution
def reproduce(
    name: Annotated[str | None, Argument(help="Leave it out to list the experiments.")] = None,
    *,
    recipe: Annotated[
        str, Option(metavar="fast|paper", help="A budget for 2 cores, or the paper's protocol.")
    ] = "fast",
    model: Annotated[list[str] | None, Option(help="Add a model to the comparison.")] = None,
    steps: Annotated[int | None, Option(help="Instead of the experiment's.")] = None,
    seeds: Annotated[int | None, Option(help="Instead of the experiment's.")] = None,
    out: Out = None,
    dry_run: DryRun = False,
    execution: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Run an experiment of our paper or of another."""
    if name is None:
        return _list_experiments(as_json)
    _announce(dry_run)
    with redirect_stdout(sys.stderr):
        runs, written = zoo.experiments.reproduce(
            name,
            recipe=recipe,
            models=split_values(",".join(model or [])),
            steps=steps,
            seeds=seeds,
            out=out,
            dry_run=dry_run,
            **execution,
        )
    _conclude(runs, written, as_json)


def _list_experiments(as_json: bool) -> None:
    from zoo.experiments.reproducing import EXPERIMENTS

    rows = [{"name": k, "minutes": x.minutes, "finding": x.finding} for k, x in EXPERIMENTS.items()]
    if as_json:
        print_json({"experiments": rows})
    else:
        print_table(["name", "minutes on 2 cores", ""], (row.values() for row in rows))


def _announce(dry_run: bool) -> None:
    note("Checking the grid." if dry_run else "Checking the grid, then training what is left.")


def _conclude(runs: list["SweptRun"], written: "Report | None", as_json: bool) -> None:
    """Print the outcome of a sweep. A dry run has written no report."""
    if as_json:
        document = {"runs": [asdict(run) for run in runs]}
        if written:
            folders = {run.run_dir for run in runs}
            own = [g for g in written.groups if any(x.run_dir in folders for x in g.seeds)]
            document |= _report_json(replace(written, groups=own))
        print_json(document)
    elif written:
        _print_report(written)
    else:
        _print_plan(runs)
    if written:
        _exit_if_any_failed(runs, written)


def _exit_if_any_failed(runs: list["SweptRun"], written: "Report") -> None:
    # A search has to try learning rates that are too high.
    rejected = {x.run_dir for group in written.groups if not group.chosen for x in group.seeds}
    too_high = [x for x in runs if x.searched and x.status == "diverged" and x.run_dir in rejected]
    failed = [run for run in runs if run.status != "done" and run not in too_high]
    for run in failed:
        if run.status == "invalid":
            note(f"Error: {run.run_dir.name} is invalid: {run.error}")
    if failed:
        note(
            f"Error: {len(failed)} of {len(runs)} runs failed, diverged or are invalid; "
            "the report names them."
        )
        raise Exit(1)


def _report_json(written: "Report") -> dict[str, Any]:
    groups = [
        {
            "model": group.model,
            "task": group.task,
            "settings": group.settings,
            "chosen_rate": group.chosen,
            "at_edge": group.at_edge,
            "seeds": [
                run.result.to_json() if run.result else {"seed": run.seed, "status": run.status}
                for run in group.seeds
            ],
        }
        for group in written.groups
    ]
    return {"report_dir": written.folder, "groups": groups}


def _print_plan(runs: list["SweptRun"]) -> None:
    rows = []
    for run in runs:
        settings = " ".join(f"{name}={value}" for name, value in run.settings.items())
        seeds = " ".join(map(str, run.seeds))
        rows.append([run.model, run.task, settings, f"{run.parameters:,}", seeds, run.status])
    print_table(["model", "task", "settings", "parameters", "seeds", "status"], rows)
    print(f"\n{len(runs)} runs. Nothing was written.")


def _print_report(written: "Report") -> None:
    for table in written.tables:
        print(f"{table.title}\n")
        print_table(table.columns, table.rows)
        print()
    print(f"Figures, results.csv and the page: {written.folder / 'index.html'}")
