"""Running a sweep: check everything, make the run directories, and finish what is unfinished."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zoo.api.training import create_run
from zoo.errors import ZooError, require_positive
from zoo.experiments.grid import Cell, Sweep, expand
from zoo.experiments.local import run_locally
from zoo.experiments.slurm import Slurm
from zoo.experiments.worker import Order
from zoo.registry import Entry
from zoo.runs.directory import FORMAT_VERSION, SWEEP_FILE, RunDirectory, exclusive
from zoo.runs.files import to_json, write_atomically
from zoo.training.devices import memory_limit, select_devices

_ELSEWHERE = 2**40
"""The memory assumed of a cluster's nodes, which cannot be asked."""


@dataclass(frozen=True)
class SweptRun:
    """One run of a sweep. `status` is `new`, `unfinished`, `done`, `diverged` or `failed`."""

    run_dir: Path
    model: str
    task: str
    seeds: tuple[int, ...]
    settings: dict[str, object]
    parameters: int
    status: str = "new"
    error: str | None = None


def run_sweep(
    sweep: Sweep | Sequence[Sweep],
    out: str | Path,
    *,
    device: str = "auto",
    workers: int | None = None,
    cluster: Slurm | None = None,
    dry_run: bool = False,
    progress: Callable[[SweptRun, int, int], None] | None = None,
) -> list[SweptRun]:
    """Finish every run of the sweep under `out`, skipping those that are finished.

    Args:
        sweep: One grid, or several that share the folder.
        out: The sweep's folder.
        device: `auto`, `cpu` or `gpu`.
        workers: The most processes at once; one per core or GPU by default.
        cluster: Submit to Slurm instead of running here.
        dry_run: Check the grid and return its runs, writing nothing.
        progress: Called with each run as it ends, how many have, and how many there are to do.
    """
    out = Path(out).expanduser()
    require_positive(workers=workers)
    cells = [
        cell for grid in ([sweep] if isinstance(sweep, Sweep) else sweep) for cell in expand(grid)
    ]
    if cluster and not dry_run:
        cluster.check()
    if cluster and not all(map(_portable, cells)):
        raise ZooError("Slurm jobs need models and tasks that are installed or named by path.")
    devices = select_devices("cpu" if cluster else device)
    memory = _ELSEWHERE if cluster else memory_limit(devices[0])
    footprints = {}
    for index, cell in enumerate(cells):
        if not all((out / name / "run.json").exists() for name in cell.runs):
            footprints[index] = cell.job.check(memory)
        if cell.eval_options:
            cell.job.shifted(cell.eval_options, memory)

    def order_for(cell: Cell, name: str) -> Order:
        folder = str((out / name).resolve())
        return Order(folder, cell.model, cell.task, device, cell.eval_options, cell.analyze)

    def describe(index: int, name: str) -> SweptRun:
        cell, run = cells[index], RunDirectory(out / name)
        record = run.read() if (run.path / "run.json").exists() else None
        size = record["footprint"]["parameters"] if record else footprints[index].parameters
        job = cell.runs[name]
        swept = SweptRun(run.path, job.model.name, job.task.name, job.seeds, _settings(cell), size)
        if record is None:
            return swept
        order = order_for(cell, name)
        if order.remaining():
            error = order.failure()
            return replace(swept, status="failed" if error else "unfinished", error=error)
        statuses = [seed["status"] for seed in record["result"]["seeds"]]
        return replace(swept, status="diverged" if "diverged" in statuses else "done")

    places = {name: index for index, cell in enumerate(cells) for name in cell.runs}
    if dry_run:
        return [describe(index, name) for name, index in places.items()]
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(f"cannot write to {out}: {error.strerror}.") from None
    with exclusive(out, "sweep"):
        here, groups = [], {}
        for name, index in places.items():
            if not (out / name / "run.json").exists():
                create_run(cells[index].runs[name], footprints[index], out / name)
            if (order := order_for(cells[index], name)).remaining():
                (groups.setdefault(index, []) if _portable(cells[index]) else here).append(order)
        manifest = {"format_version": FORMAT_VERSION, "runs": list(places)}
        write_atomically(out / SWEEP_FILE, to_json(manifest, indent=2) + "\n")
        orders, ended = [order for group in groups.values() for order in group], []

        def on_end(order: Order) -> None:
            ended.append(name := Path(order.run_dir).name)
            if progress:
                progress(describe(places[name], name), len(ended), len(orders) + len(here))

        if cluster:
            cluster.run(orders, out, on_end)
        else:
            run_locally(list(groups.values()), devices, workers, on_end)
        for order in here:
            order.fulfil()
            on_end(order)
    return [describe(index, name) for name, index in places.items()]


def _portable(cell: Cell) -> bool:
    """Whether another process can find the code; if not, the runs happen in this one."""

    def findable(source: object, entry: Entry) -> bool:
        return isinstance(source, str) and (entry.package is not None or not entry.registered)

    return findable(cell.model, cell.job.model) and findable(cell.task, cell.job.task)


def _settings(cell: Cell) -> dict[str, object]:
    """The training settings, and the options that are not at their defaults."""
    job, stage = cell.job, cell.job.recipe.stages[0]
    changed = {
        name: value
        for entry, options in ((job.model, job.model_options), (job.task, job.task_options))
        for name, value in options.items()
        if value != entry.options[name].default
    }
    return changed | {"optimizer": stage.optimizer, "lr": stage.lr, "steps": job.recipe.steps}
