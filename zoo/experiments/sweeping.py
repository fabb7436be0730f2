"""Running a sweep: check everything, make the runs' folders, and finish what is unfinished."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import jax

from zoo._validation import dump
from zoo.errors import ZooError, require_positive
from zoo.experiments.grid import Sweep, expand
from zoo.experiments.planning import Plan, PlannedRun
from zoo.experiments.pool import Pool
from zoo.experiments.slurm import Slurm
from zoo.experiments.work import WorkItem
from zoo.registry.provenance import one_version, require_fresh_library
from zoo.runs.directory import RunDirectory, exclusive
from zoo.runs.manifest import check_manifest, write_manifest
from zoo.training.devices import memory_limit, select_devices

# The memory of a cluster's nodes is not known where the jobs are submitted.
_ASSUMED_NODE_MEMORY = 2**40


@dataclass(frozen=True)
class SweptRun:
    """One run of a sweep.

    Attributes:
        run_dir: Its folder.
        model: The model's name.
        task: The task's name.
        seeds: Its seeds.
        settings: The options that are not at their defaults, the optimiser, the learning rate,
            the steps, and any other training setting that the grid varies.
        parameters: The model's parameter count.
        status: `new`, `unfinished`, `done`, `diverged`, `invalid` or `failed`.
        error: The cause of a failure, if it is known.
        searched: Whether `lr="auto"` proposed its learning rate.
    """

    run_dir: Path
    model: str
    task: str
    seeds: tuple[int, ...]
    settings: dict[str, object]
    parameters: int
    status: str = "new"
    error: str | None = None
    searched: bool = False


@one_version()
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
    """Train every run of a sweep that is not finished yet, and return the states of all.

    The whole grid is checked before anything is written. A run that fails does not stop the
    others. Models and tasks that exist only in memory, as in a notebook, train in this process.

    Args:
        sweep: One grid, or several that share the folder.
        out: The sweep's folder.
        device: `auto`, `cpu` or `gpu`.
        workers: The most processes at once; by default, one for each core or GPU.
        cluster: Submit the runs to Slurm instead of training here.
        dry_run: Check the grid and return its runs, without writing anything.
        progress: Called as each run ends, with that run, the number ended and the number to do.
    """
    with closing(Sweeper(out, device, workers, cluster, progress)) as sweeper:
        return sweeper.run([sweep] if isinstance(sweep, Sweep) else sweep, dry_run)


class Sweeper:
    """Runs sweeps in one folder, one after another, on the same workers. See `run_sweep`."""

    def __init__(
        self,
        out: str | Path,
        device: str = "auto",
        workers: int | None = None,
        cluster: Slurm | None = None,
        progress: Callable[[SweptRun, int, int], None] | None = None,
    ) -> None:
        require_positive(workers=workers)
        self.out, self.cluster, self.progress = Path(out).expanduser(), cluster, progress
        self.device = cluster.device(device) if cluster else device
        devices = select_devices("cpu" if cluster else device)
        self.platform = "gpu" if self.device == "gpu" else devices[0].platform
        self.host = devices[0]
        with suppress(ZooError):  # JAX_PLATFORMS may leave the CPU out.
            self.host = select_devices("cpu")[0]
        self.memory = _ASSUMED_NODE_MEMORY if cluster else memory_limit(devices[0])
        self.pool = Pool(devices, workers)

    def close(self) -> None:
        self.pool.close()

    def run(self, grids: Sequence[Sweep], dry_run: bool = False) -> list[SweptRun]:
        # The checks stay off the GPUs, whose memory is the workers'.
        with jax.default_device(self.host):
            require_fresh_library()
            points = [point for grid in grids for point in expand(grid)]
            check_manifest(self.out)
            if self.cluster and not dry_run:
                self.cluster.check(self.out)
            if self.cluster and not all(point.is_portable for point in points):
                raise ZooError("Slurm needs models and tasks that are installed or named by path.")
            plan = Plan(points, self.out, self.device, self.platform, self.memory)
            if not dry_run:
                self._run_in_rounds(plan)
            return [_describe(planned) for planned in plan.runs.values()]

    def _run_in_rounds(self, plan: Plan) -> None:
        """After the first round, only searches for a learning rate add runs."""
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ZooError(f"cannot write to {self.out}: {error.strerror}.") from None
        with exclusive(self.out, "sweep"):
            handled = 0
            while handled < len(plan.runs):
                write_manifest(self.out, {name: x.record for name, x in plan.runs.items()})
                self._finish(list(plan.runs.values())[handled:])
                handled = len(plan.runs)
                plan.extend_searches()

    def _finish(self, runs: Sequence[PlannedRun]) -> None:
        due: dict[RunDirectory, PlannedRun] = {}
        for planned in runs:
            if not planned.run.exists():
                RunDirectory.create(planned.run.path, planned.record)
            try:
                if planned.item.remaining():
                    due[planned.item.run] = planned
            except ZooError as damaged:
                warnings.warn(str(damaged), stacklevel=5)

        groups: dict[str, list[WorkItem]] = {}
        in_memory: list[WorkItem] = []
        for planned in due.values():
            if planned.point.is_portable:
                groups.setdefault(planned.record.identity_without_lr, []).append(planned.item)
            else:
                in_memory.append(planned.item)
        ended = itertools.count(1)

        def on_end(item: WorkItem) -> None:
            if self.progress:
                self.progress(_describe(due[item.run]), next(ended), len(due))

        if self.cluster:
            self.cluster.run(list(groups.values()), self.out, on_end)
        else:
            self.pool.run(groups, on_end)
        for item in in_memory:
            with jax.default_device(self.pool.devices[0]):
                item.execute()
            on_end(item)


def _describe(planned: PlannedRun) -> SweptRun:
    record, recipe = planned.record, planned.record.recipe
    settings = {
        name: component.options[name]
        for component in (record.model, record.task)
        for name in component.changed
    }
    training = (
        dump(record) | dump(recipe.stages[0]) | {"recipe": recipe.name, "steps": recipe.steps}
    )
    settings |= {
        name: training[name] for name in ("optimizer", "lr", "steps", *planned.point.varied)
    }
    status, error = _status(planned.run, planned.item)
    return SweptRun(
        run_dir=planned.run.path,
        model=record.model.name,
        task=record.task.name,
        seeds=record.seeds,
        settings=settings,
        parameters=record.footprint.parameters,
        status=status,
        error=error,
        searched=planned.point.searched,
    )


def _status(run: RunDirectory, item: WorkItem) -> tuple[str, str | None]:
    """A run's status, and the cause of any failure."""
    if not run.exists():
        return "new", None
    try:
        record = run.read()
    except ZooError as damaged:
        return "failed", str(damaged)
    results = list(record.result.seeds)
    if not any(result.status == "invalid" for result in results) and item.remaining():
        error = run.read_error()
        return "failed" if error else "unfinished", error
    if item.eval_options:
        results += [seed for setting in run.read_shifted(record).curve for seed in setting.seeds]
    unscored = [result for result in results if result.status != "done"]
    if not unscored:
        return "done", None
    # Divergence is the mildest fault, since a search for a learning rate expects some.
    worst = min(unscored, key=lambda result: result.status == "diverged")
    return worst.status, worst.error
