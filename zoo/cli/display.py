"""Progress on stderr, results on stdout."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from zoo.errors import Interrupted
from zoo.runs.files import to_json

if TYPE_CHECKING:
    from zoo.api import Result, Status

PLAIN_SECONDS = 5.0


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
    """The model beside its baselines, a block of rows per seed."""
    print(f"{result.model} on {result.task}")
    print(f"recipe {result.method}, {result.steps:,} steps, {result.seconds:.1f} s\n")
    names = [name for seed in result.seeds for name in seed.eval if not name.endswith("_stderr")]
    metrics, rows = list(dict.fromkeys(names)), []
    for seed in result.seeds:
        if seed.status == "diverged":
            rows.append([seed.seed, result.model, f"diverged at step {seed.step}"])
            continue
        for name, scores in [(result.model, seed.eval), *seed.baselines.items()]:
            cells = [f"{scores[m]:.4g} ± {scores[f'{m}_stderr']:.2g}" for m in metrics]
            rows.append([seed.seed if scores is seed.eval else "", name, *cells])
    print_table(["seed", "", *(f"held-out {metric} ± s.e." for metric in metrics)], rows)
    print(f"\nRun and learning curve: {result.run_dir}")


@contextmanager
def training_progress() -> Iterator[Callable[["Status"], None]]:
    """A callback that draws a bar on a terminal and prints a line now and then elsewhere."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    text = TextColumn("{task.description}", markup=False)
    bar = Progress(BarColumn(), MofNCompleteColumn(), text, console=Console(stderr=True))
    line = bar.add_task("compiling", total=None)
    first: tuple[float, int] | None = None
    folder, printed = None, -PLAIN_SECONDS

    def show(status: "Status") -> None:
        nonlocal first, folder, printed
        now, folder = time.monotonic(), status.run_dir
        if status.seed is None:
            note(f"Training into {folder}")
            if sys.stderr.isatty():
                bar.update(line, total=status.total, completed=status.done)
                bar.start()
            return
        first = first or (now, status.done)
        parts = [f"seed {status.seed}"]
        if status.loss is not None:
            parts.append(f"loss {status.loss:.4g}")
        if status.done == status.total:
            parts.append("scoring")
        elif status.done > first[1]:
            left = round((status.total - status.done) * (now - first[0]) / (status.done - first[1]))
            parts.append(f"{left // 60}:{left % 60:02d} left")
        if sys.stderr.isatty():
            bar.update(line, completed=status.done, description="  ".join(parts))
        elif now - printed >= PLAIN_SECONDS or status.done == status.total:
            note("  ".join([f"step {status.done}/{status.total}", *parts]))
            printed = now

    try:
        yield show
    except Interrupted as interrupt:
        if folder:
            interrupt.add_note(f"Continue with: zoo resume {folder}")
        raise
    finally:
        if bar.live.is_started:
            bar.stop()
