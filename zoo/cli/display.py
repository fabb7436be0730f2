"""Progress on stderr, results on stdout."""

import math
import sys
from collections.abc import Iterable, Sequence
from statistics import mean
from typing import Any

from zoo._validation import parse
from zoo.runs.files import to_json
from zoo.runs.result import Result
from zoo.runs.schema import ScoredSetting, Scores, SeedResult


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


def scored_settings(result: Result) -> list[ScoredSetting]:
    """The results under each setting of the task. Training scores one."""
    if result.curve is None:
        return [ScoredSetting({}, tuple(result.seeds))]
    return parse(list[ScoredSetting], result.curve)


def print_result(result: Result) -> None:
    """The model beside its baselines, a block of rows for each seed and each setting scored."""
    model = f"{result.model}({result.pattern})" if result.pattern else result.model
    print(f"{model} on {result.task}")
    print(f"recipe {result.method}, {result.steps:,} steps, {result.seconds:.1f} s\n")
    if result.trials:
        _print_trials(
            {x["lr"]: parse(list[SeedResult], x["seeds"]) for x in result.trials}, result.lr
        )
    settings, rows = scored_settings(result), []
    varied = list(settings[0].options) if len(settings) > 1 else []
    metrics = _metrics(seed.eval for setting in settings for seed in setting.seeds)
    for setting in settings:
        for seed in setting.seeds:
            start = [*(setting.options[name] for name in varied), seed.seed]
            if seed.failure:
                rows.append([*start, model, f"{seed.status} at step {seed.step}"])
                continue
            step = seed.best_step or seed.step
            label = model if step == result.steps else f"{model} at step {step:,}"
            rows.append([*start, label, *_with_errors(seed.eval, metrics)])
            if seed.notably_repeated:
                rows[-1].append(f"{seed.repeated:.0%} of these sequences were in training")
            for name, scores in seed.baselines.items():
                rows.append([*("" for _ in start), name, *_with_errors(scores, metrics)])
    print_table([*varied, "seed", "", *(f"held-out {metric} ± s.e." for metric in metrics)], rows)
    print(f"\nRun and learning curve: {result.run_dir}")


def _print_trials(trials: dict[float, list[SeedResult]], best: float | None) -> None:
    metrics, rows = _metrics(seed.validation for seeds in trials.values() for seed in seeds), []
    for lr, seeds in trials.items():
        done = [seed for seed in seeds if not seed.failure]
        row = [f"{lr:g}", f"{len(done)}/{len(seeds)}"]
        if not done:
            rows.append([*row, seeds[0].status, *("–" for _ in metrics)])
            continue
        row.append(f"{mean(seed.step for seed in done):,.0f}")
        for metric in metrics:
            values = (seed.validation[metric] for seed in done)
            row.append(f"{mean(math.nan if x is None else x for x in values):.4g}")
        if lr == best:
            row.append(
                "best, at the end of the range" if lr in (min(trials), max(trials)) else "best"
            )
        rows.append(row)
    print_table(["lr", "seeds", "steps", *(f"validation {metric}" for metric in metrics), ""], rows)
    print()


def _metrics(scores: Iterable[Scores]) -> list[str]:
    names = (name for own in scores for name in own if not name.endswith("_stderr"))
    return list(dict.fromkeys(names))


def _with_errors(scores: Scores, metrics: Sequence[str]) -> list[str]:
    pairs = ((scores[metric], scores[f"{metric}_stderr"]) for metric in metrics)
    return ["–" if x is None or error is None else f"{x:.4g} ± {error:.2g}" for x, error in pairs]
