"""Running a sweep: check everything, make the runs' folders, and finish what is unfinished."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import jax

from zoo._validation import dump
from zoo.errors import ZooError, require_positive
from zoo.experiments.grid import Sweep, expand
from zoo.experiments.planning import Plan, PlannedRun, distinct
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
    """Trains sweeps in one folder on the same workers, and takes more while they train.

    The arguments are those of `run_sweep`. Without `curves` the runs get no figures, which take
    about a second each; `zoo resume` draws those of any run.

    Example:
        ```python
        with closing(Sweeper("runs/mine")) as sweeper:
            sweeper.submit([Sweep("lstm", "mqar", lr=[3e-3, 1e-2])])
            for run in sweeper.as_ended():
                print(run.run_dir, run.status)  # This may submit more.
        ```
    """

    def __init__(
        self,
        out: str | Path,
        device: str = "auto",
        workers: int | None = None,
        cluster: Slurm | None = None,
        progress: Callable[[SweptRun, int, int], None] | None = None,
        curves: bool = True,
    ) -> None:
        require_positive(workers=workers)
        self.out, self.cluster, self.progress = Path(out).expanduser(), cluster, progress
        self.device = cluster.device(device) if cluster else device
        devices = select_devices("cpu" if cluster else device)
        platform = "gpu" if self.device == "gpu" else devices[0].platform
        self.host = devices[0]
        with suppress(ZooError):  # JAX_PLATFORMS may leave the CPU out.
            self.host = select_devices("cpu")[0]
        memory = _ASSUMED_NODE_MEMORY if cluster else memory_limit(devices[0])
        self.plan = Plan(self.out, self.device, platform, memory, curves)
        self.pool, self.lock = Pool(devices, workers), ExitStack()
        self.queued: list[PlannedRun] = []  # All so far, in order.
        self.listed = 0  # How many of those `sweep.json` has.
        # For each folder that is being worked on, that request and any later ones.
        self.due: dict[Path, list[PlannedRun]] = {}
        self.for_cluster: dict[str, list[WorkItem]] = {}
        self.in_memory: deque[WorkItem] = deque()
        self.unreported: deque[SweptRun] = deque()
        self.executed = 0

    def start(self) -> None:
        """Start the workers ahead of the first run, whose wait for their imports that saves."""
        if not self.cluster:
            self.pool.start()

    def close(self) -> None:
        """Stop the workers, which save their runs, and let go of the folder."""
        with self.lock:
            self.pool.close()

    def run(self, grids: Sequence[Sweep], dry_run: bool = False) -> list[SweptRun]:
        """Finish the grids' runs, and return their states."""
        if dry_run:
            return [_describe(planned) for planned in self._checked(grids, dry_run=True)]
        earlier = len(self.queued)
        self._queue(self._checked(grids))
        for _ in self.as_ended():
            pass
        return [_describe(planned) for planned in distinct(self.queued[earlier:])]

    def submit(self, grids: Sequence[Sweep], first: bool = False) -> list[SweptRun]:
        """Check and queue the grids' runs, with `first` ahead of those that wait, and list them."""
        runs = self._checked(grids)
        self._queue(runs, first)
        return [_describe(planned) for planned in runs]

    def as_ended(self) -> Iterator[SweptRun]:
        """Each run as it ends, once for each time that it was submitted, until none is left.

        A free worker gets its next run only in here or in `submit`.
        """
        while True:
            if self.listed < len(self.queued):
                write_manifest(self.out, {x.run.path.name: x.record for x in self.queued})
                self.listed = len(self.queued)
            if self.unreported:
                yield self.unreported.popleft()
            elif self.due:
                self._wait()
            elif not self._extend_searches():
                return

    def _checked(self, grids: Sequence[Sweep], dry_run: bool = False) -> list[PlannedRun]:
        # The checks stay off the GPUs, whose memory is the workers'.
        with jax.default_device(self.host):
            require_fresh_library()
            points = [point for grid in grids for point in expand(grid)]
            if not self.queued:
                check_manifest(self.out)
            if self.cluster and not dry_run:
                self.cluster.check(self.out)
            if self.cluster and not all(point.is_portable for point in points):
                raise ZooError("Slurm needs models and tasks that are installed or named by path.")
            return self.plan.add(points)

    def _extend_searches(self) -> bool:
        with jax.default_device(self.host):
            runs = self.plan.extend_searches()
        self._queue(runs)
        return bool(runs)

    def _queue(self, runs: Sequence[PlannedRun], first: bool = False) -> None:
        if runs and not self.queued:
            try:
                self.out.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ZooError(f"cannot write to {self.out}: {error.strerror}.") from None
            self.lock.enter_context(exclusive(self.out, "sweep"))
        self.queued += runs
        for planned in runs:
            if not planned.run.exists():
                RunDirectory.create(planned.run.path, planned.record)
        self._hand_out(runs, first)

    def _hand_out(self, runs: Iterable[PlannedRun], first: bool) -> None:
        groups: dict[str, list[WorkItem]] = self.for_cluster if self.cluster else {}
        for planned in runs:
            item = planned.item
            if item.run.path in self.due:
                self.due[item.run.path].append(planned)
            elif not _has_work(item):
                self.unreported.append(_describe(planned))
            else:
                self.due[item.run.path] = [planned]
                if planned.point.is_portable:
                    groups.setdefault(planned.record.identity_without_lr, []).append(item)
                else:
                    self.in_memory.append(item)
        if not self.cluster:
            self.pool.add(groups, first)

    def _wait(self) -> None:
        """Until some work has ended. On Slurm that is all that has been queued."""
        if self.cluster:
            groups, self.for_cluster = self.for_cluster, {}
            return self.cluster.run(list(groups.values()), self.out, self._end)
        if not (ended := self.pool.wait()):
            ended = [self.in_memory.popleft()]
            with jax.default_device(self.pool.devices[0]):
                ended[0].execute()
        for item in ended:
            self._end(item)

    def _end(self, item: WorkItem) -> None:
        planned, *later = self.due.pop(item.run.path)
        self.unreported.append(ended := _describe(planned))
        self._hand_out(later, first=True)
        self.executed += 1
        if self.progress:
            self.progress(ended, self.executed, self.executed + len(self.due))


def _has_work(item: WorkItem) -> bool:
    try:
        return bool(item.remaining())
    except ZooError as damaged:
        warnings.warn(str(damaged), stacklevel=7)
        return False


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
