"""Commands on many runs: sweep, report and reproduce."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import zoo
from zoo.cli import flags
from zoo.cli.display import note, print_json, print_table
from zoo.cli.execution import Cluster, Gpus, Memory, Minutes, Partition, Sbatch, Workers, execution
from zoo.registry.options import option_key
from zoo.registry.values import split_values

if TYPE_CHECKING:
    from zoo.experiments.planning import SweptRun
    from zoo.report.writing import Report

# Lists, so that a flag that comes twice can be refused.
Values = Annotated[list[str] | None, Option(metavar="A,B,...", help="Values to sweep.")]
Names = Annotated[list[str] | None, Option(metavar="A,B,...", help="May be repeated.")]
Out = Annotated[Path | None, Option(help="The sweep's folder [default: under runs/].")]
DryRun = Annotated[bool, Option("--dry-run", help="Check and list the runs; write nothing.")]


def sweep(
    file: Annotated[Path | None, Argument(help="A TOML file; flags replace its values.")] = None,
    model: Names = None,
    layer: Names = None,
    task: Names = None,
    model_options: flags.ModelOptions = None,
    task_options: flags.TaskOptions = None,
    recipe: Values = None,
    steps: Values = None,
    batch_size: Values = None,
    optimizer: Values = None,
    lr: Values = None,
    weight_decay: Values = None,
    stop_at: Annotated[
        list[str] | None,
        Option(metavar="METRIC=VALUE", help="End a seed at this validation score."),
    ] = None,
    eval_size: Annotated[
        list[int] | None, Option(help="Scored positions in the held-out set.")
    ] = None,
    kernels: str | None = None,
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
    device: flags.Device = "auto",
    workers: Workers = None,
    cluster: Cluster = "local",
    partition: Partition = None,
    gpus: Gpus = 0,
    minutes: Minutes = 60,
    memory: Memory = None,
    sbatch: Sbatch = None,
    as_json: flags.Json = False,
) -> None:
    """Train a grid of runs; run it again to finish what is left."""
    several = _once(
        recipe=recipe,
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        optimizer=optimizer,
        weight_decay=weight_decay,
        parameters=parameters,
    )
    names = {"models": model, "layers": layer, "tasks": task}
    several |= {key: ",".join(values) for key, values in names.items() if values}
    changes: dict[str, Any] = {key: split_values(text) for key, text in several.items() if text}
    changes |= _once(seeds=seeds, stop_at=stop_at, eval_size=eval_size)
    if kernels is not None:
        changes["kernels"] = kernels
    if not file and not ((model or layer) and task):
        raise zoo.ZooError("give a sweep file, or --task with --model or --layer.")
    where = _announced(dry_run, device, workers, cluster, sbatch, partition, gpus, minutes, memory)
    grid = zoo.experiments.read_sweep(file) if file else zoo.experiments.Sweep()
    for flag, key, pairs in (
        ("-m", "model_options", model_options),
        ("-t", "task_options", task_options),
        ("-e", "eval_options", eval_options),
    ):
        typed: dict[str, Any] = flags.parse_pairs(flag, pairs, once=True)
        if flag != "-e":  # Scoring splits its own values, by the option's type.
            typed = {name: split_values(text) for name, text in typed.items()}
        replaced = set(map(option_key, typed))
        kept = {k: v for k, v in getattr(grid, key).items() if option_key(k) not in replaced}
        changes[key] = kept | typed
    folder = (out or Path("runs", file.stem if file else "sweep")).expanduser()
    from zoo.report.writing import REPORT_FOLDER, check_report_folder, write_report

    if not dry_run:
        check_report_folder(folder / REPORT_FOLDER)
    with redirect_stdout(sys.stderr):
        runs = zoo.experiments.run_sweep(replace(grid, **changes), folder, **where)
        written = None if dry_run else write_report(folder)
    _conclude(runs, written, as_json)


def _once(**given: list[Any] | None) -> dict[str, Any]:
    """The value of each flag that is given. A second one would drop the first from the grid."""
    for name, values in given.items():
        if values and len(values) > 1:
            raise zoo.ZooError(
                f"--{name.replace('_', '-')} is given twice. Give it once, with any values to "
                "sweep joined by commas."
            )
    return {name: values[0] for name, values in given.items() if values}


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


def reproduce(
    name: Annotated[str | None, Argument(help="Leave it out to list the experiments.")] = None,
    recipe: Annotated[
        str, Option(metavar="fast|paper", help="A budget for 2 cores, or the paper's protocol.")
    ] = "fast",
    model: Annotated[list[str] | None, Option(help="Add a model to the comparison.")] = None,
    steps: Annotated[int | None, Option(help="Instead of the experiment's.")] = None,
    seeds: Annotated[int | None, Option(help="Instead of the experiment's.")] = None,
    out: Out = None,
    dry_run: DryRun = False,
    device: flags.Device = "auto",
    workers: Workers = None,
    cluster: Cluster = "local",
    partition: Partition = None,
    gpus: Gpus = 0,
    minutes: Minutes = 60,
    memory: Memory = None,
    sbatch: Sbatch = None,
    as_json: flags.Json = False,
) -> None:
    """Run an experiment of our paper or of another, or the leaderboard."""
    if name is None:
        from zoo.experiments.catalogue import EXPERIMENTS

        rows = [
            {"name": k, "minutes": e.minutes, "finding": e.finding} for k, e in EXPERIMENTS.items()
        ]
        if as_json:
            return print_json({"experiments": rows})
        return print_table(["name", "minutes on 2 cores", ""], (row.values() for row in rows))
    models = split_values(",".join(model)) if model else []
    where = _announced(dry_run, device, workers, cluster, sbatch, partition, gpus, minutes, memory)
    with redirect_stdout(sys.stderr):
        runs, written = zoo.experiments.reproduce(
            name, recipe=recipe, models=models, steps=steps, seeds=seeds, out=out, **where
        )
    _conclude(runs, written, as_json)


def _announced(dry_run: bool, *where: Any) -> dict[str, Any]:
    keywords = execution(*where) | {"dry_run": dry_run}
    note("Checking the grid." if dry_run else "Checking the grid, then training what is left.")
    return keywords


def _conclude(runs: list["SweptRun"], written: "Report | None", as_json: bool) -> None:
    if as_json:
        document = {"runs": [asdict(run) for run in runs]}
        if written:
            folders = {run.run_dir for run in runs}
            own = [g for g in written.groups if any(t.run_dir in folders for t in g.trials)]
            document |= _report_json(replace(written, groups=own))
        print_json(document)
    elif written:
        _print_report(written)
    else:
        rows = []
        for run in runs:
            settings = " ".join(f"{k}={v}" for k, v in run.settings.items())
            seeds = " ".join(map(str, run.seeds))
            rows.append([run.model, run.task, settings, f"{run.parameters:,}", seeds, run.status])
        print_table(["model", "task", "settings", "parameters", "seeds", "status"], rows)
        print(f"\n{len(runs)} runs. Nothing was written.")
    if not written:
        return
    # A search has to try rates that are too high.
    rejected = {t.run_dir for group in written.groups if not group.chosen for t in group.trials}
    probes = [r for r in runs if r.searched and r.status == "diverged" and r.run_dir in rejected]
    if bad := [run for run in runs if run.status != "done" and run not in probes]:
        for run in bad:
            if run.status == "invalid":
                note(f"Error: {run.run_dir.name} is invalid: {run.error}")
        note(
            f"Error: {len(bad)} of {len(runs)} runs failed, diverged or are invalid; "
            "the report names them."
        )
        raise Exit(1)


def _report_json(written: "Report") -> dict[str, Any]:
    groups = [
        {"model": g.model, "task": g.task, "settings": g.settings, "chosen_rate": g.chosen}
        | {"at_edge": g.at_edge}
        | {"seeds": [t.result | {"seed": t.seed, "status": t.status} for t in g.trials]}
        for g in written.groups
    ]
    return {"report_dir": written.folder, "groups": groups}


def _print_report(written: "Report") -> None:
    for table in written.tables:
        print(f"{table.title}\n")
        print_table(table.columns, table.rows)
        print()
    print(f"Figures, results.csv and the page: {written.folder / 'index.html'}")
