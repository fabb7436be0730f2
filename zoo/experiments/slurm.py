"""Executing orders as a Slurm job array, through submitit."""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, require_positive
from zoo.experiments.worker import ENVIRONMENT, Order

_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001.
_REQUEUES = 100


@dataclass(frozen=True)
class Slurm:
    """What each run asks the cluster for. One that is pre-empted or out of time is requeued."""

    partition: str | None = None
    gpus: int = 0
    minutes: int = 60
    memory_gb: int | None = None

    def check(self) -> None:
        """Refuse bad values, and a machine that cannot submit."""
        require_positive(minutes=self.minutes, memory_gb=self.memory_gb, gpus=self.gpus or None)
        _submitit()
        if not shutil.which("sbatch"):
            raise ZooError("sbatch is not on the PATH, so this machine cannot submit to Slurm.")

    def run(self, orders: Sequence[Order], folder: Path, on_end: Callable[[Order], None]) -> None:
        """Submit the orders and wait for them. An interruption cancels what is left."""
        submitit = _submitit()
        executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=_REQUEUES)
        wishes = {
            "partition": self.partition,
            "gres": self.gpus and f"gpu:{self.gpus}",
            "mem": self.memory_gb and f"{self.memory_gb}G",
        }
        executor.update_parameters(
            job_name="zoo",
            time=self.minutes,
            signal_delay_s=min(60, 10 * self.minutes),
            setup=[f"export {name}={value}" for name, value in ENVIRONMENT.items()],
            additional_parameters={"requeue": True},
            **{name: value for name, value in wishes.items() if value},
        )
        jobs: dict[Any, Order] = {}
        try:
            for start in range(0, len(orders), _ARRAY_SIZE):
                part = orders[start : start + _ARRAY_SIZE]
                try:
                    jobs |= zip(executor.map_array(_Requeueable(), part), part, strict=True)
                except submitit.core.utils.FailedJobError as error:
                    reason = str(error).strip().splitlines()[0]
                    raise ZooError(f"Slurm refused the jobs: {reason}") from None
            while jobs:
                time.sleep(2)
                queued = _queued()
                for job in [job for job in jobs if queued is not None and job.job_id not in queued]:
                    order = jobs.pop(job)
                    if order.remaining() and not order.failure():
                        order.fail(f"its Slurm job ended early. See {job.paths.stderr}")
                    on_end(order)
        finally:
            if jobs:
                subprocess.run(["scancel", *(job.job_id for job in jobs)], check=False)


class _Requeueable:
    """submitit calls `checkpoint` on pre-emption and exits, on which the run saves itself."""

    def __call__(self, order: Order) -> None:
        order.fulfil()

    def checkpoint(self, order: Order) -> Any:
        return _submitit().helpers.DelayedSubmission(self, order)


def _queued() -> set[str] | None:
    """Our jobs that wait or run, or `None` if Slurm did not answer. This needs no accounting."""
    command = ["squeue", "--me", "--name=zoo", "--array", "--noheader", "--format=%i"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    return set(listing.stdout.split()) if listing.returncode == 0 else None


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise ZooError('--cluster slurm needs the extra: pip install ".[slurm]"') from None
    return submitit
