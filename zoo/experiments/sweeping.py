"""Running a sweep: check everything, make the run directories, and finish what is unfinished."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import jax

from zoo.api.planning import centre_of_search
from zoo.errors import ZooError, require_positive
from zoo.experiments.grid import Point, Sweep, expand
from zoo.experiments.local import Pool
from zoo.experiments.planning import Planned, Planner, SweptRun, check_manifest, write_manifest
from zoo.experiments.slurm import Slurm
from zoo.experiments.worker import Order
from zoo.registry.provenance import one_version, require_fresh_library
from zoo.runs.directory import exclusive
from zoo.training.devices import memory_limit, select_devices
from zoo.training.identity import identity, without_rate
from zoo.training.rates import merit, next_rates

_ELSEWHERE = 2**40
"""The memory assumed of a cluster's nodes, which cannot be asked."""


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
        self.out, self.device = (
            Path(out).expanduser(),
            cluster.device(device) if cluster else device,
        )
        self.cluster, self.progress = cluster, progress
        devices = select_devices("cpu" if cluster else device)
        self.platform = "gpu" if self.device == "gpu" else devices[0].platform
        self.host = devices[0]
        with suppress(ZooError):  # JAX_PLATFORMS may leave the CPU out.
            self.host = select_devices("cpu")[0]
        self.memory = _ELSEWHERE if cluster else memory_limit(devices[0])
        self.pool = Pool(devices, workers)

    def close(self) -> None:
        self.pool.close()

    def run(self, grids: Sequence[Sweep], dry_run: bool = False) -> list[SweptRun]:
        # The checks keep off the GPUs, whose memory is the workers'.
        with jax.default_device(self.host):
            return self._run(grids, dry_run)

    def _run(self, grids: Sequence[Sweep], dry_run: bool) -> list[SweptRun]:
        require_fresh_library()
        points = [point for grid in grids for point in expand(grid)]
        check_manifest(self.out)
        if self.cluster and not dry_run:
            self.cluster.check(self.out)
        if self.cluster and not all(point.is_portable for point in points):
            raise ZooError("Slurm jobs need models and tasks that are installed or named by path.")
        planner = Planner(self.out, self.device, self.platform, self.memory)
        searches = {point: dict[float, list[Planned]]() for point in points if point.search}
        planned: dict[str, Planned] = {}

        def add(point: Point) -> list[Planned]:
            return [planned.setdefault(run.order.run_dir, run) for run in planner.runs_of(point)]

        def widen() -> None:
            """Plan the next rates of each search, by the results of its rates so far."""
            for point, runs in searches.items():
                tried = {
                    lr: merit([s for run in own for s in run.results()]) for lr, own in runs.items()
                }
                rates = next_rates(centre_of_search(point.job), tried)
                runs |= {lr: add(point.at_rate(lr)) for lr in rates}

        for point in points:
            if not point.search:
                add(point)
        widen()
        if not dry_run:
            try:
                self.out.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ZooError(f"cannot write to {self.out}: {error.strerror}.") from None
            with exclusive(self.out, "sweep"):
                handled = 0
                while new := list(planned.values())[handled:]:
                    write_manifest(self.out, list(planned.values()))
                    self._finish(new)
                    handled = len(planned)
                    widen()
        return [run.describe() for run in planned.values()]

    def _finish(self, runs: Sequence[Planned]) -> None:
        here, groups, due, ended = [], {}, {}, []
        for run in runs:
            run.prepare()
            if not run.run.read_if_whole():
                warnings.warn(str(run.describe().error), stacklevel=5)
            elif run.order.remaining():
                # Runs that differ only in rate and seed share what is compiled.
                key = without_rate(identity(run.point.record))
                (groups.setdefault(key, []) if run.point.is_portable else here).append(run.order)
                due[run.order.run_dir] = run

        def on_end(order: Order) -> None:
            ended.append(order)
            if self.progress:
                self.progress(due[order.run_dir].describe(), len(ended), len(due))

        if self.cluster:
            self.cluster.run(list(groups.values()), self.out, on_end)
        else:
            self.pool.run(groups, on_end)
        for order in here:
            with jax.default_device(self.pool.devices[0]):
                order.fulfil()
            on_end(order)
