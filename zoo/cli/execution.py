"""The flags that say where a command's many runs train."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import zoo
from zoo import interrupts
from zoo.cli import flags
from zoo.cli.display import note
from zoo.errors import ZooError, require_choice


def with_execution(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags below, in place of its argument `execution`.

    That argument gets the keywords of `run_sweep`: `device`, `workers`, `cluster` and `progress`.
    """
    own = inspect.signature(_execution).parameters

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        execution = _execution(**{name: given.pop(name) for name in own})
        command(**given, execution=execution)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += own.values() if parameter.name == "execution" else [parameter]
    parameters = [x.replace(kind=inspect.Parameter.KEYWORD_ONLY) for x in parameters]
    with_flags.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportAttributeAccessIssue]
    with_flags.__annotations__ = {x.name: x.annotation for x in parameters}
    return with_flags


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
