"""Commands on one run: train, resume, eval and analyze."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import zoo
from zoo.cli import flags
from zoo.cli.display import note, print_json, print_result
from zoo.cli.progress import training_progress, working
from zoo.runs.directory import SCORED_FILE, RunDirectory

if TYPE_CHECKING:
    from zoo.api import Result

_FORMS = "A name from `zoo list`, package.module:factory, or file.py:factory."


def train(
    task: Annotated[str, Option(help=_FORMS)],
    model: Annotated[str | None, Option(help=_FORMS)] = None,
    layer: Annotated[
        str | None, Option(help="A layer, or several joined by +, for the model stack.")
    ] = None,
    model_options: flags.ModelOptions = None,
    task_options: flags.TaskOptions = None,
    recipe: Annotated[str, Option(metavar="fast|general|paper", help="How to train.")] = "fast",
    steps: Annotated[int | None, Option(help="Instead of the recipe's.")] = None,
    batch_size: Annotated[int | None, Option(help="Instead of the recipe's.")] = None,
    optimizer: Annotated[
        str | None, Option(help="soap, adamw, adam, sgd, muon, a plugin or file.py:factory.")
    ] = None,
    lr: Annotated[
        str | None, Option(metavar="RATE|auto", help="The peak rate, or search for the best.")
    ] = None,
    weight_decay: Annotated[float | None, Option(help="Instead of the recipe's.")] = None,
    stop_at: flags.StopAt = None,
    init_from: Annotated[Path | None, Option(help="A run whose weights to start from.")] = None,
    eval_size: flags.EvalSize = None,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    seeds: Annotated[int, Option(help="How many consecutive seeds to train.")] = 1,
    device: flags.Device = "auto",
    out: Annotated[Path | None, Option(help="The run directory [default: under runs/].")] = None,
    precision: Annotated[
        str, Option(metavar="highest|high|default", help="The last two allow TF32 on a GPU.")
    ] = "highest",
    scan: Annotated[
        str, Option(metavar="auto|sequential|associative|chunked", help="The scan algorithm.")
    ] = "auto",
    kernels: flags.Kernels = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to TensorBoard.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Train a model on a task and score it beside the task's baselines."""
    with training_progress() as progress:
        result = zoo.train(
            model,
            task,
            layer=layer,
            model_options=flags.parse_pairs("-m", model_options),
            task_options=flags.parse_pairs("-t", task_options),
            recipe=recipe,
            steps=steps,
            batch_size=batch_size,
            optimizer=optimizer,
            lr=lr,
            weight_decay=weight_decay,
            stop_at=stop_at,
            init_from=init_from,
            eval_size=eval_size,
            seed=seed,
            seeds=seeds,
            device=device,
            out=out,
            precision=precision,
            scan=scan,  # pyright: ignore[reportArgumentType]
            kernels=kernels or "auto",
            tensorboard=tensorboard,
            progress=progress,
        )
    _conclude(result, as_json)


def resume(
    run: flags.Run,
    steps: Annotated[int | None, Option(help="Train on, to this many steps in all.")] = None,
    model: flags.ModelCode = None,
    layer: flags.LayerCode = None,
    task: flags.TaskCode = None,
    optimizer: Annotated[str | None, Option(help="The same for the optimiser.")] = None,
    device: flags.Device = "auto",
    as_json: flags.Json = False,
) -> None:
    """Continue an interrupted run from its checkpoints, or a finished one for more steps."""
    code = {"model": model, "layer": layer, "task": task, "optimizer": optimizer}
    with training_progress() as progress:
        result = zoo.resume(run, **code, steps=steps, device=device, progress=progress)
    _conclude(result, as_json)


def evaluate(
    run: flags.Run,
    task_options: flags.TaskOptions = None,
    eval_size: flags.EvalSize = None,
    model: flags.ModelCode = None,
    layer: flags.LayerCode = None,
    task: flags.TaskCode = None,
    out: Annotated[Path | None, Option(help="The curve's figure [default: in RUN].")] = None,
    device: flags.Device = "auto",
    as_json: flags.Json = False,
) -> None:
    """Score a run again, with other task options if given: -t length=32,64,128 gives a curve."""
    options, code = (
        flags.parse_pairs("-t", task_options),
        {"model": model, "layer": layer, "task": task},
    )
    with training_progress() as progress:
        result = zoo.evaluate(
            run, task_options=options, **code, eval_size=eval_size, device=device, progress=progress
        )
    try:
        _conclude(result, as_json)
    finally:
        if len(result.curve or ()) > 1:
            _draw_curve(result, out)


def _draw_curve(result: "Result", out: Path | None) -> None:
    from zoo.report.curves import save_scored_curve

    trained = RunDirectory(result.run_dir).read()["task"]["options"]
    if not (path := out):
        (path := result.run_dir / SCORED_FILE).unlink(missing_ok=True)  # The run's own.
    save_scored_curve(result.to_json() | {"trained_at": trained}, path)
    note(f"Curve: {path}")


def analyze(
    run: flags.Run,
    model: flags.ModelCode = None,
    layer: flags.LayerCode = None,
    task: flags.TaskCode = None,
    out: Annotated[Path | None, Option(help="Where figures go [default: RUN/analysis].")] = None,
    only: Annotated[
        str | None, Option(metavar="A,B,...", help="Only these, added to any stored findings.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Read the algorithm out of a trained model."""
    with working("analysing"):
        names = only.split(",") if only else None
        document = zoo.analyze(run, model=model, layer=layer, task=task, out=out, only=names)
    if as_json:
        print_json(document)
    else:
        from zoo.cli.findings import print_analysis

        print_analysis(document)


def _conclude(result: "Result", as_json: bool) -> None:
    from zoo.training.results import failure

    if as_json:
        print_json(result.to_json())
    else:
        print_result(result)
    errors = []
    for point in result.points:
        where = "".join(f"with {name}={value}, " for name, value in point["options"].items())
        for seed in point["seeds"]:
            if cause := failure(seed):
                errors.append(where + cause + ("" if seed.get("error") else " Try a lower --lr."))
            elif seed.get("error"):
                errors.append(f"seed {seed['seed']}: {seed['error']}")
    for error in dict.fromkeys(errors):
        note(f"Error: {error}{RunDirectory(result.run_dir).earlier_note()}")
    if errors:
        raise Exit(1)
