"""Running a sweep as a Slurm job array, through submitit."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from zoo import interrupts
from zoo.errors import Interrupted, ZooError, require_choice, require_positive
from zoo.experiments.work import WorkItem, execute_batch
from zoo.experiments.worker import environment

Batch: TypeAlias = Sequence[WorkItem]
"""The runs of one job."""

_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize is 1001.
_REQUEUES = 100
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
_SET_BY_THE_SWEEP = ("array", "output", "error", "signal")


@dataclass(frozen=True)
class Slurm:
    """What each job of a sweep asks Slurm for. Pass it to `run_sweep` as `cluster`.

    A job that is pre-empted, or nears its time limit, saves its runs and is requeued.

    Attributes:
        partition: The partition; Slurm's default if `None`.
        gpus: GPUs for each job.
        minutes: The time limit of each job.
        memory_gb: Gigabytes of memory for each job.
        sbatch: Any other long options of `sbatch`, by name; `True` for one without a value.
    """

    partition: str | None = None
    gpus: int = 0
    minutes: int = 60
    memory_gb: int | None = None
    sbatch: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def device(self, asked: str) -> str:
        """The jobs' device. A job that holds a GPU must use it, and so fails if JAX cannot."""
        asked = str(asked).lower()
        require_choice("device", asked, ("auto", "cpu", "gpu"))
        named = any(name.startswith("gpus") for name in self.sbatch)
        if not (self.gpus or named or "gpu" in str(self.sbatch.get("gres", ""))):
            return asked
        if asked == "cpu":
            raise ZooError("these jobs ask Slurm for GPUs, which --device cpu would leave idle.")
        return "gpu"

    def check(self, folder: Path) -> None:
        """Refuse bad values, and a machine that cannot submit."""
        require_positive(minutes=self.minutes, memory_gb=self.memory_gb, gpus=self.gpus or None)
        for name in self.sbatch:
            if not re.fullmatch(r"[a-z][\w-]*", name):
                raise ZooError(f"'{name}' must be a long option of sbatch, as in account=mine.")
            if name in _SET_BY_THE_SWEEP:
                raise ZooError(f"the sweep sets sbatch's --{name} itself.")
        # All of these become lines of the job's script.
        in_script = [("partition", self.partition), ("out", folder.resolve()), *self.sbatch.items()]
        for name, value in in_script:
            if re.search(r"[\n\r\0]", str(value)):
                raise ZooError(f"for Slurm, --{name} must be one line, not {str(value)!r}.")
        cluster = self._cluster
        if cluster and ("," in cluster or cluster == "all"):
            raise ZooError(f"name one cluster, not '{cluster}': each numbers its jobs by itself.")
        _submitit()
        if not shutil.which("sbatch"):
            raise ZooError("sbatch is not on the PATH, so this machine cannot submit to Slurm.")

    def run(
        self, groups: Sequence[Batch], folder: Path, on_end: Callable[[WorkItem], None]
    ) -> None:
        """Submit the jobs and wait for them. An interruption cancels those that are left.

        A job with GPUs gets a whole group, which it trains at once. Any other job gets one run.
        """
        on_gpus = any(group[0].device == "gpu" for group in groups)
        batches = groups if on_gpus else [[item] for group in groups for item in group]
        jobs: dict[Any, Batch] = {}
        with interrupts.deferred():
            try:
                for start in range(0, len(batches), _ARRAY_SIZE):
                    jobs |= self._submit(batches[start : start + _ARRAY_SIZE], folder)
                self._await(jobs, on_end)
            finally:
                if jobs:
                    self._call("scancel", *(job.job_id for job in jobs))

    def _submit(self, batches: Sequence[Batch], folder: Path) -> dict[Any, Batch]:
        submitit = _submitit()
        executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=_REQUEUES)
        resources = {
            "partition": self.partition,
            "gres": self.gpus and f"gpu:{self.gpus}",
            "mem": self.memory_gb and f"{self.memory_gb}G",
        }
        # submitit spells its own options with underscores, and these must replace them.
        extra = {name.replace("-", "_"): value for name, value in self.sbatch.items()}
        variables = environment("gpu" if batches[0][0].device == "gpu" else "cpu")
        executor.update_parameters(
            job_name="zoo",
            wckey=None,  # submitit's default is refused by sites that track keys.
            time=self.minutes,
            signal_delay_s=min(60, 10 * self.minutes),
            setup=[f"export {name}={value}" for name, value in variables.items()],
            additional_parameters={"requeue": True} | extra,
            **{name: value for name, value in resources.items() if value},
        )
        try:
            with _outside_any_job():
                return dict(zip(executor.map_array(_Requeueable(), batches), batches, strict=True))
        except submitit.core.utils.FailedJobError as error:
            reason = str(error).strip().splitlines()[0]
            raise ZooError(f"Slurm refused the jobs: {reason}") from None

    def _await(self, jobs: dict[Any, Batch], on_end: Callable[[WorkItem], None]) -> None:
        """Remove each job as it leaves the queue. Polling slows down while none does."""
        pause = _FIRST_PAUSE
        while jobs:
            for _ in range(round(10 * pause)):
                time.sleep(0.1)
                interrupts.check()
            queued = self._queued()
            ended = [job for job in jobs if queued is not None and job.job_id not in queued]
            pause = max(pause / 2, _FIRST_PAUSE) if ended else min(1.3 * pause, _LONGEST_PAUSE)
            for job in ended:
                for item in jobs.pop(job):
                    if item.remaining() and not item.run.read_error():
                        item.fail(f"its Slurm job ended early. See {job.paths.stderr}")
                    on_end(item)

    def _queued(self) -> set[str] | None:
        """Our pending and running jobs, or `None` if Slurm did not answer."""
        listing = self._call("squeue", "--me", "--all", "--array", "--noheader", "--format=%i")
        return set(listing.stdout.split()) if listing.returncode == 0 else None

    @property
    def _cluster(self) -> str | None:
        """Where `sbatch` sends the jobs, if not to the local cluster."""
        default = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
        cluster = self.sbatch.get("clusters") or self.sbatch.get("cluster") or default
        return str(cluster) if cluster else None

    def _call(self, program: str, *arguments: str) -> "subprocess.CompletedProcess[str]":
        """Run `squeue` or `scancel` on the jobs' cluster."""
        command = [program, *([f"--clusters={self._cluster}"] if self._cluster else []), *arguments]
        # A user's defaults, such as SQUEUE_STATES or SCANCEL_PARTITION, would hide live jobs.
        variables = {k: v for k, v in os.environ.items() if not k.startswith(f"{program.upper()}_")}
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=variables)


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide a surrounding job's variables, which new jobs would take for their own.

    Those that locate Slurm, and the user's defaults such as `SBATCH_ACCOUNT`, must stay.
    """
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    prefixes = ("SLURM_", "SLURMD_", "SUBMITIT_")
    names = [name for name in os.environ if name.startswith(prefixes) and name not in kept]
    inside = any(name.startswith(("SLURM_JOB", "SLURM_ARRAY")) for name in names)
    hidden = {name: os.environ.pop(name) for name in names if inside}
    try:
        yield
    finally:
        os.environ.update(hidden)


class _Requeueable:
    """What a job runs. On SIGTERM, or the warning before the time limit, it saves its runs.

    After the warning, submitit's own handler then requeues the job. After SIGTERM that is for
    Slurm to decide: it sends the same signal to pre-empt a job and to cancel it.
    """

    def __call__(self, batch: Batch) -> None:
        warning = _submitit().JobEnvironment._usr_sig()
        requeue: Any = signal.getsignal(warning)

        def last() -> None:
            if interrupts.received == warning:
                requeue(warning, None)

        interrupts.watch(signal.SIGTERM, warning, last=last)
        try:
            execute_batch(batch)
        except Interrupted:
            interrupts.leave()

    def checkpoint(self, batch: Batch) -> Any:
        return _submitit().helpers.DelayedSubmission(self, batch)


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise ZooError('--cluster slurm needs the extra: pip install ".[slurm]"') from None
    return submitit
