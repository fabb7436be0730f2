"""Finishing a run whose folder exists, in a worker, in a Slurm job or in the sweep's process."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zoo
from zoo._validation import parse
from zoo.errors import RunError, ZooError, summarise
from zoo.registry import loading
from zoo.runs.directory import CURVE_FILE, ERROR_FILE, RunDirectory, exclusive
from zoo.runs.files import write_atomically
from zoo.runs.schema import Record, ScoredSetting, Shifted
from zoo.training.devices import select_devices, vmaps_seeds
from zoo.training.stored import Code, require_unedited, stored_job
from zoo.training.train import resume_together


@dataclass(frozen=True)
class WorkItem:
    """A run to train, then to score and analyse if the sweep asks. Its folder holds its config."""

    run: RunDirectory
    code: Code
    device: str
    eval_options: dict[str, Any]
    eval_data: str | None
    """A digest of the data files that `eval_options` name."""
    analyze: bool | list[str]
    curves: bool = True
    """Whether the run gets its figures."""

    def remaining(self) -> list[str]:
        """Which of `train`, `evaluate` and `analyze` are still to do."""
        record, remaining = self.run.read(), []
        if not record.is_finished or (self.curves and not (self.run.path / CURVE_FILE).exists()):
            remaining.append("train")
        if self.eval_options and not self._is_scored(record):
            remaining.append("evaluate")
        if self.analyze and not self._is_analysed(record):
            remaining.append("analyze")
        return remaining

    def execute(self) -> None:
        """Do what remains. A failure is written to the run's folder, and not raised."""
        try:
            # The worker of a sweep that was just killed may hold the lock a moment longer.
            with exclusive(self.run.path, "run", wait=20):
                (self.run.path / ERROR_FILE).unlink(missing_ok=True)
            with loading.pinned():
                self._do(self.remaining())
        except Exception as error:
            self.fail(summarise(error))

    def fail(self, reason: str) -> None:
        with suppress(RunError):
            write_atomically(self.run.path / ERROR_FILE, reason + "\n")

    def _do(self, remaining: list[str]) -> None:
        path = self.run.path
        code = {"model": self.code.model, "task": self.code.task, "layer": self.code.layer}
        if "train" in remaining and self.curves:
            zoo.resume(path, device=self.device, optimizer=self.code.optimizer, **code)
        elif "train" in remaining:
            resume_together([path], self.code, select_devices(self.device))
        require_unedited(self.run, stored_job(self.run, self.code))
        if "evaluate" in remaining:
            result = zoo.evaluate(path, task_options=self.eval_options, device=self.device, **code)
            self._store_scores(parse(tuple[ScoredSetting, ...], result.curve))
        if "analyze" in remaining:
            zoo.analyze(path, only=None if isinstance(self.analyze, bool) else self.analyze, **code)

    def _store_scores(self, curve: tuple[ScoredSetting, ...]) -> None:
        """Add to `shifted.json`, which keeps its scores under all other options."""
        record = self.run.read()
        if not _all_final(record, ((seed.seed, seed.step) for seed in curve[0].seeds)):
            raise ZooError(
                f"its last checkpoint is lost. Train it with: {self.run.resume_command()}"
            )
        stored, scored = self.run.read_shifted(record), [setting.options for setting in curve]
        earlier = tuple(x for x in (*stored.earlier, *stored.curve) if x.options not in scored)
        self.run.write_shifted(Shifted(self.eval_options, self.eval_data, curve, earlier))

    def _is_scored(self, record: Record) -> bool:
        stored = self.run.read_shifted(record)  # Only the scores of final weights.
        if (stored.task_options, stored.data) != (self.eval_options, self.eval_data):
            return False
        return bool(stored.curve) and all(len(x.seeds) == len(record.seeds) for x in stored.curve)

    def _is_analysed(self, record: Record) -> bool:
        stored = self.run.read_analysis()
        if not stored or not _all_final(
            record, ((x["seed"], x.get("step")) for x in stored["seeds"])
        ):
            return False
        only = stored.get("only")
        return only is None or (isinstance(self.analyze, list) and set(self.analyze) <= set(only))


def _all_final(record: Record, steps: Iterable[tuple[int, int | None]]) -> bool:
    """Whether these pairs of a seed and a step include the final weights of every seed."""
    return {seed for seed, step in steps if record.is_final(seed, step)} >= set(record.seeds)


def execute_batch(items: Sequence[WorkItem]) -> None:
    """Finish runs that differ only in learning rate and seeds. A GPU trains them all at once."""
    first = items[0]
    if len(items) > 1:
        try:
            devices = select_devices(first.device)
            if vmaps_seeds(devices):
                with loading.pinned():
                    resume_together([item.run.path for item in items], first.code, devices)
        except Exception as error:
            # Alone, a run may fit in memory. If it fails again, it records the cause.
            warnings.warn(
                f"{first.run.path.name} and {len(items) - 1} more could not train as one batch, so "
                f"they go on one at a time, which is slower. The cause: {summarise(error)}",
                stacklevel=2,
            )
    for item in items:
        item.execute()
