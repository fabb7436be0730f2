"""Finishing runs whose directories exist. A child process or a Slurm job does exactly this."""

import gc
import json
import os
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo import interrupts
from zoo.errors import Interrupted, RunError, ZooError, summarise
from zoo.registry import loading
from zoo.report.reading import of_final_weights, read_shifted, scored_points
from zoo.runs.directory import (
    ANALYSIS_FILE,
    CURVE_FILE,
    ERROR_FILE,
    SHIFTED_FILE,
    RunDirectory,
    exclusive,
)
from zoo.runs.files import to_json, write_atomically
from zoo.runs.forms import analysis_fault
from zoo.training import compile_cache


def environment(platform: str) -> dict[str, str]:
    """The variables of a process that trains on this platform."""
    variables = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    if platform == "cpu":
        # XLA's results on a CPU depend, in their last bits, on its number of threads. With one, a
        # run ends the same wherever and in however many pieces it ran. A GPU's threads compile.
        variables["PJRT_NPROC"] = "1"
    return variables


@dataclass(frozen=True)
class Order:
    """A run to finish, with its code named again and what is to follow training.

    `analyze` may name the only analyses to run. `eval_data` is a digest of the data files that
    `eval_options` name.
    """

    run_dir: str
    model: Any
    task: Any
    device: str
    eval_options: dict[str, Any]
    analyze: bool | list[str]
    layer: Any = None
    optimizer: Any = None
    eval_data: str | None = None

    def remaining(self) -> list[str]:
        """Which of `train`, `evaluate` and `analyze` are still to do."""
        run = RunDirectory(self.run_dir)
        record = run.read()
        untrained = len(record["result"]["seeds"]) < len(record["seeds"])
        due = {
            "train": untrained or not (run.path / CURVE_FILE).exists(),
            "evaluate": self.eval_options and not self._is_scored(run, record),
            "analyze": self.analyze and not self._is_analysed(run, record),
        }
        return [name for name, needed in due.items() if needed]

    @property
    def _only(self) -> list[str] | None:
        return None if isinstance(self.analyze, bool) else self.analyze

    def _is_scored(self, run: RunDirectory, record: dict[str, Any]) -> bool:
        shifted = read_shifted(run)
        asked = shifted.get("task_options"), shifted.get("data")
        return asked == (self.eval_options, self.eval_data) and all(
            _covers(point["seeds"], record) for point in shifted["curve"]
        )

    def _is_analysed(self, run: RunDirectory, record: dict[str, Any]) -> bool:
        stored = run.read_extra(ANALYSIS_FILE, analysis_fault)
        if stored is None or not _covers(stored["seeds"], record):
            return False
        had = stored.get("only")
        return had is None or (self._only is not None and set(self._only) <= set(had))

    def fulfil(self) -> None:
        """Do what remains. A failure is written into the run, not raised."""
        try:
            # The worker of a sweep that was just killed may take a moment to let go.
            with exclusive(folder := Path(self.run_dir), "run", wait=20):
                (folder / ERROR_FILE).unlink(missing_ok=True)
            with loading.pinned():
                self._do(self.remaining(), RunDirectory(folder))
        except Exception as error:
            self.fail(summarise(error))

    def _do(self, due: list[str], run: RunDirectory) -> None:
        from zoo import api
        from zoo.analysis.of_run import analyze
        from zoo.api.session import refuse_edited_code
        from zoo.training.storage import Code, stored_job

        code = {"model": self.model, "task": self.task, "layer": self.layer}
        if "train" in due:
            api.resume(run.path, device=self.device, optimizer=self.optimizer, **code)
        refuse_edited_code(run, stored_job(run, Code(**code)))
        if "evaluate" in due:
            scored = api.evaluate(
                run.path, task_options=self.eval_options, device=self.device, **code
            )
            self._store_scores(run, scored.to_json())
        if "analyze" in due:
            analyze(run.path, only=self._only, **code)

    def _store_scores(self, run: RunDirectory, scored: dict[str, Any]) -> None:
        """Add to `shifted.json`, which keeps its scores at every other setting."""
        record, settings = run.read(), [point["options"] for point in scored["curve"]]
        if not _covers(scored["seeds"], record):
            raise ZooError(f"its last checkpoint is lost. Train it with: {run.resume_command()}")
        stored = scored_points(read_shifted(run), record)
        document = {
            "task_options": self.eval_options,
            "data": self.eval_data,
            "seeds": scored["seeds"],
            "curve": scored["curve"],
            "earlier": [point for point in stored if point["options"] not in settings],
        }
        write_atomically(run.path / SHIFTED_FILE, to_json(document, indent=2))

    def failure(self) -> str | None:
        return RunDirectory(self.run_dir).read_error()

    def fail(self, reason: str) -> None:
        with suppress(RunError):
            write_atomically(Path(self.run_dir) / ERROR_FILE, reason + "\n")


def _covers(entries: list[dict[str, Any]], record: dict[str, Any]) -> bool:
    """Whether there are scores or findings for the final weights of every seed."""
    return {entry["seed"] for entry in of_final_weights(entries, record)} >= set(record["seeds"])


def fulfil_all(orders: Sequence[Order]) -> None:
    """Fulfil orders that differ at most in rate and seeds. A GPU trains them all at once."""
    from zoo.api.training import resume_together
    from zoo.training.devices import select_devices
    from zoo.training.storage import Code
    from zoo.training.workers import side_by_side

    first = orders[0]
    code = Code(first.model, first.task, first.layer, first.optimizer)
    try:
        if len(orders) > 1 and side_by_side(devices := select_devices(first.device)):
            with loading.pinned():
                resume_together([Path(order.run_dir) for order in orders], code, devices)
    except Exception as error:
        # Alone, a run may fit in memory, and otherwise it records the fault as its own.
        warnings.warn(
            f"{Path(first.run_dir).name} and {len(orders) - 1} more could not train as one batch, "
            f"so they go on one at a time, which is slower. The cause: {summarise(error)}",
            stacklevel=2,
        )
    for order in orders:
        order.fulfil()


def main() -> None:
    """Fulfil each line of orders on stdin and answer it, and stop at once if the parent dies."""
    gc.set_threshold(200_000)  # As in the command's own process.
    # Not `sys.stdin`, whose lock a plugin's forked child would wait for.
    messages = map(json.loads, os.fdopen(0, closefd=False))
    setup, waiting = next(messages), queue.SimpleQueue[Any]()

    def listen() -> None:
        try:
            for orders in messages:
                waiting.put(orders)
        finally:
            os._exit(1)

    if setup["core"] is not None and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {setup["core"]})
    threading.Thread(target=listen, daemon=True).start()
    interrupts.watch(signal.SIGTERM)
    warnings.showwarning = compile_cache.show_warning
    try:
        while True:
            fulfil_all([Order(**order) for order in waiting.get()])
            sys.stdout.flush()
            os.write(setup["answers"], b".")
    except (Interrupted, BrokenPipeError):
        interrupts.leave()
