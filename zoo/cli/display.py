"""Progress on stderr, results on stdout."""

import math
import sys
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import TYPE_CHECKING, Any

from zoo.runs.files import to_json

if TYPE_CHECKING:
    from zoo.api import Result


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Cells are plain text, never markup. Off a terminal a row stays on one line."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = (Column(Text(name), overflow="fold") for name in columns)
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 400).print(table)


def print_result(result: "Result") -> None:
    """The model beside its baselines, a block of rows for each seed and each setting scored."""
    model = f"{result.model}({result.pattern})" if result.pattern else result.model
    print(f"{model} on {result.task}")
    print(f"recipe {result.method}, {result.steps:,} steps, {result.seconds:.1f} s\n")
    if result.trials:
        _print_trials(result.trials, result.lr)
    points = result.points
    varied = list(points[0]["options"]) if len(points) > 1 else []
    metrics, rows = _metrics(seed["eval"] for point in points for seed in point["seeds"]), []
    for point in points:
        for seed in point["seeds"]:
            start = [*(point["options"][name] for name in varied), seed["seed"]]
            if seed["status"] in ("diverged", "invalid"):
                rows.append([*start, model, f"{seed['status']} at step {seed['step']}"])
                continue
            step = seed.get("best_step") or seed["step"]
            own = model if step == result.steps else f"{model} at step {step:,}"
            share = seed.get("repeated") or 0
            remark = [f"{share:.0%} of these sequences were in training"] if share >= 0.005 else []
            for name, scores in [(own, seed["eval"]), *seed["baselines"].items()]:
                cells = (_with_error(scores, metric) for metric in metrics)
                rows.append([*start, name, *cells, *remark])
                start, remark = [""] * len(start), []
    print_table([*varied, "seed", "", *(f"held-out {metric} ± s.e." for metric in metrics)], rows)
    print(f"\nRun and learning curve: {result.run_dir}")


def _print_trials(trials: list[dict[str, Any]], best: float | None) -> None:
    metrics, rows = _metrics(seed["validation"] for trial in trials for seed in trial["seeds"]), []
    for trial in trials:
        done = [seed for seed in trial["seeds"] if seed["status"] == "done"]
        cells = [
            f"{mean(math.nan if (x := seed['validation'][m]) is None else x for seed in done):.4g}"
            if done
            else "–"
            for m in metrics
        ]
        steps = (
            f"{mean(seed['step'] for seed in done):,.0f}" if done else trial["seeds"][0]["status"]
        )
        edge = ", at the end of the range" * (trial is trials[0] or trial is trials[-1])
        verdict = f"best{edge}" if done and trial["lr"] == best else ""
        rows.append(
            [f"{trial['lr']:g}", f"{len(done)}/{len(trial['seeds'])}", steps, *cells, verdict]
        )
    print_table(["lr", "seeds", "steps", *(f"validation {metric}" for metric in metrics), ""], rows)
    print()


def _metrics(scores: Iterable[dict[str, Any]]) -> list[str]:
    return list(
        dict.fromkeys(name for own in scores for name in own if not name.endswith("_stderr"))
    )


def _with_error(scores: dict[str, Any], metric: str) -> str:
    value, error = scores[metric], scores[f"{metric}_stderr"]
    return "–" if value is None or error is None else f"{value:.4g} ± {error:.2g}"
