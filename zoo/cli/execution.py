"""The flags that say where a command's many runs train."""

import os
from typing import Annotated, Any

from typer import Option

import zoo
from zoo import interrupts
from zoo.cli import flags
from zoo.cli.display import note
from zoo.errors import ZooError, require_choice


def _execution(
    device: flags.Device = "auto",
    workers: Annotated[
        int | None, Option(help="Processes at once [default: one per core or GPU].")
    ] = None,
    cluster: Annotated[str, Option(metavar="local|slurm", help="Where the runs train.")] = "local",
    partition: Annotated[str | None, Option(help="The Slurm partition.")] = None,
    gpus: Annotated[int | None, Option(help="GPUs per Slurm job [default: 0].")] = None,
    time_limit: Annotated[
        int | None, Option(help="Minutes until a Slurm job is requeued [default: 60].")
    ] = None,
    memory: Annotated[int | None, Option(help="Gigabytes per Slurm job.")] = None,
    sbatch: Annotated[
        list[str] | None,
        Option(metavar="KEY[=VALUE]", help="Any other option of sbatch, such as account=mine."),
    ] = None,
) -> dict[str, Any]:
    """These flags as keywords of `run_sweep`."""
    require_choice("cluster", cluster.lower(), ("local", "slurm"))
    # This process shares the GPUs with its workers, and by default JAX would take 75% of one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    asked = {"partition": partition, "gpus": gpus, "minutes": time_limit, "memory_gb": memory}
    resources: dict[str, Any] = {name: value for name, value in asked.items() if value is not None}
    slurm = None
    if cluster.lower() == "slurm":
        slurm = zoo.experiments.Slurm(**resources, sbatch=_sbatch_options(sbatch or []))
    elif resources or sbatch:
        raise ZooError(
            "--partition, --gpus, --time-limit, --memory and --sbatch need --cluster slurm."
        )
    interrupts.advise("Run the same command again to continue.")
    return {"device": device, "workers": workers, "cluster": slurm, "progress": _note_ended}


with_execution = flags.with_flags("execution", _execution)


def _sbatch_options(given: list[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for text in given:
        name, equals, value = text.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if name in options:
            raise ZooError(f"--sbatch {name} is given twice. Give it once.")
        options[name] = value if equals else True
    return options


def _note_ended(run: "zoo.experiments.SweptRun", ended: int, total: int) -> None:
    note(f"[{ended}/{total}] {run.status}: {run.run_dir.name} {run.error or ''}".rstrip())
