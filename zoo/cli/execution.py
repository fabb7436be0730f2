"""The flags that say where a command's many runs go."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import zoo
from zoo import interrupts
from zoo.cli.display import note
from zoo.errors import require_choice

if TYPE_CHECKING:
    from zoo.experiments.planning import SweptRun

Workers = Annotated[int | None, Option(help="Processes at once [default: one per core or GPU].")]
Cluster = Annotated[str, Option(metavar="local|slurm", help="Where the runs go.")]
Partition = Annotated[str | None, Option(help="The Slurm partition.")]
Gpus = Annotated[int, Option(help="GPUs per Slurm job.")]
Minutes = Annotated[int, Option("--time-limit", help="Minutes until a Slurm job is requeued.")]
Memory = Annotated[int | None, Option("--memory", help="Gigabytes per Slurm job.")]
Sbatch = Annotated[
    list[str] | None,
    Option(metavar="KEY[=VALUE]", help="Any other option of sbatch, such as account=mine."),
]


def execution(
    device: str, workers: int | None, cluster: str, sbatch: list[str] | None, *wishes: Any
) -> dict[str, Any]:
    """Those flags as keywords of `run_sweep`, with a line on stderr as each run ends."""
    require_choice("cluster", cluster := cluster.lower(), ("local", "slurm"))
    # This process shares the GPUs with its workers, and by default JAX would take 75% of one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pairs = [option.lstrip("-").partition("=") for option in sbatch or ()]
    names = [name.replace("_", "-") for name, _, _ in pairs]
    if doubled := [name for name in names if names.count(name) > 1]:
        raise zoo.ZooError(f"--sbatch {doubled[0]} is given twice. Give it once.")
    slurm = zoo.experiments.Slurm(
        *wishes, sbatch={k: v if equals else True for k, equals, v in pairs}
    )
    if cluster == "local" and slurm != zoo.experiments.Slurm():
        raise zoo.ZooError(
            "--partition, --gpus, --time-limit, --memory and --sbatch need --cluster slurm."
        )

    def progress(run: "SweptRun", ended: int, total: int) -> None:
        note(f"[{ended}/{total}] {run.status}: {run.run_dir.name} {run.error or ''}".rstrip())

    interrupts.advise("Run the same command again to continue.")
    where = {"device": device, "workers": workers, "cluster": slurm if cluster == "slurm" else None}
    return where | {"progress": progress}
