"""What a command is doing, on stderr: a bar on a terminal, and a line now and then elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from zoo import interrupts
from zoo.cli.display import note
from zoo.runs.directory import RunDirectory
from zoo.runs.result import Status

PLAIN_SECONDS = 5.0


class Activity:
    """The latest message. While there is no new one, as during compiling, it is repeated."""

    def __init__(self, text: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = (
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self.line = self.bar.add_task(text, total=None)
        self.text, self.began = text, time.monotonic()
        self.printed, self.ended = self.began, threading.Event()

    def show(self, text: str, share: float | None = None, *, urgent: bool = False) -> None:
        self.text = text
        # Short of 1, at which the bar's clock would stop.
        self.bar.update(self.line, description=text, completed=share or 0, total=share and 1.0001)
        if urgent or time.monotonic() - self.printed >= PLAIN_SECONDS:
            self._print(text)

    def repeat(self) -> None:
        while not self.ended.wait(PLAIN_SECONDS / 5):
            if (now := time.monotonic()) - self.printed >= 2 * PLAIN_SECONDS:
                self._print(f"{self.text}  ({now - self.began:.0f} s so far)")

    def _print(self, text: str) -> None:
        self.printed = time.monotonic()
        if self.bar.disable:
            note(text)


@contextmanager
def working(text: str) -> Iterator[Activity]:
    """Show activity during the block, in which whatever a plugin prints goes to stderr too."""
    activity = Activity(text)
    threading.Thread(target=activity.repeat, daemon=True).start()
    if not activity.bar.disable:
        activity.bar.start()
    try:
        with redirect_stdout(sys.stderr):
            yield activity
    finally:
        activity.ended.set()
        if not activity.bar.disable:
            activity.bar.stop()


@contextmanager
def training_progress() -> Iterator[Callable[[Status], None]]:
    """A `progress` callback for training or scoring."""
    first: tuple[float, int] | None = None
    summaries = set[str]()

    def show(status: Status) -> None:
        nonlocal first
        if status.seed is None:
            if status.summary and status.summary not in summaries:
                summaries.add(status.summary)
                note(status.summary)
            trying = f" at learning rate {status.lr:g}" if status.lr else ""
            note(f"Training into {status.run_dir}{trying}")
            first = None
            interrupts.advise(f"Continue with: {RunDirectory(status.run_dir).resume_command()}")
            return activity.show("compiling")
        now, parts = time.monotonic(), [f"step {status.done}/{status.total}", f"seed {status.seed}"]
        if status.loss is not None:
            parts.append(f"loss {status.loss:.4g}")
        if shown := [f"{k} {v:.4g}" for k, v in status.validation.items() if v is not None]:
            parts.append(f"validation {', '.join(shown)}")
        if status.scored is not None:
            parts.append(f"scoring {status.scored:.0%}")
        elif first and status.done > first[1]:
            left = round((status.total - status.done) * (now - first[0]) / (status.done - first[1]))
            parts.append(f"{left // 60}:{left % 60:02d} left")
        urgent = status.scored is None and (first is None or status.done == status.total)
        activity.show("  ".join(parts), status.done / status.total, urgent=urgent)
        first = first or (now, status.done)

    with working("checking the model and the task") as activity:
        yield show
