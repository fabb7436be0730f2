"""One sitting of a run: hands the loop's progress on to checkpoints, logs and figures."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib import import_module
from typing import Any

from zoo import interrupts
from zoo.errors import Interrupted, ZooError
from zoo.model import on_device
from zoo.ops.dispatch import chosen_plugins
from zoo.registry import OURS, loading
from zoo.registry.provenance import LIBRARY
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import CURVE_FILE, INITIAL_FILE, RunDirectory, pattern_of
from zoo.training.devices import memory_limit
from zoo.training.identity import digest, identity
from zoo.training.job import Job
from zoo.training.progress import Progress
from zoo.training.results import Result, SeedResult, Status
from zoo.training.sameness import examples_summary, require_data, require_same_task
from zoo.training.storage import (
    edited_code,
    initial_progress,
    restore_progress,
    to_checkpoint,
)
from zoo.training.workers import Event, Finished, Pending, Scoring, run_seeds

CHECKPOINT_SECONDS = 5.0


def require_tensorboard() -> Any:
    """The writer class of the `tensorboard` extra."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise ZooError(
            'TensorBoard logging needs the extra: pip install ".[tensorboard]"'
        ) from None
    return SummaryWriter


class Session:
    """Takes a run from wherever its checkpoints stand to its end. The caller holds its lock."""

    def __init__(
        self,
        run: RunDirectory,
        job: Job,
        devices: Sequence[Any],
        listener: Callable[[Status], None] | None,
    ) -> None:
        self.directory, self.job, self.devices = run, job, devices
        self.listener = listener or (lambda _: None)
        self.record = run.read()
        self.began = time.monotonic() - self.record["result"]["seconds"]
        if len(self.record["result"]["seeds"]) < len(job.seeds):
            refuse_edited_code(run, job)
        self.latest: dict[int, Progress] = {}
        with job.settings(devices[0]):
            for seed in job.seeds:
                if checkpoint := run.load_checkpoint(seed):
                    self.latest[seed] = restore_progress(job, checkpoint)
            self.saved = {seed: progress.step for seed, progress in self.latest.items()}
            if job.initial and (fresh := [seed for seed in job.seeds if seed not in self.latest]):
                weights = Checkpoint.read(run.path / INITIAL_FILE)
                self.latest |= {seed: initial_progress(job, weights, seed) for seed in fresh}
        # A result whose final checkpoint is lost is earned again.
        self.results = {
            entry["seed"]: entry
            for entry in self.record["result"]["seeds"]
            if entry["status"] != "done" or self.saved.get(entry["seed"]) == entry["step"]
        }
        self.writer_class = require_tensorboard() if self.record.get("tensorboard") else None
        self.paces: list[Any] = []
        self.last_save = time.monotonic()
        self.writers: dict[int, Any] = {}
        self.logged = {seed: len(progress.history) for seed, progress in self.latest.items()}

    def run(self) -> Result:
        trained = train_sessions([self])
        if trained or not (self.directory.path / CURVE_FILE).exists():
            from zoo.report.curves import save_curves  # Matplotlib is slow to import.

            save_curves(self.directory)
        seeds = [
            SeedResult(**entry, model=on_device(self.latest[seed].reported))
            if entry["status"] == "done"
            else SeedResult(**entry)
            for seed, entry in sorted(self.results.items())
        ]
        return describe_run(self.directory, self.job, self.record["result"]["seconds"], seeds)

    def begin(self) -> list[Pending]:
        """The seeds that are still to train."""
        job, device = self.job, self.devices[0]
        pending = [Pending(job, s, self.latest.get(s)) for s in job.seeds if s not in self.results]
        if pending:
            refuse_edited_code(self.directory, job)
            self._note_code()
            self.record["device"] = {
                "platform": device.platform,
                "kind": device.device_kind,
                "count": len(self.devices),
                "kernels": chosen_plugins(job.kernels, device.platform),
            }
            self._report(None)
        return pending

    def _note_code(self) -> None:
        """Record what is needed to tell later whether the library and the task are the same."""
        record = self.record
        if record.get("library", LIBRARY) != LIBRARY:
            if loading.is_pinned():
                raise ZooError("zoo's own files changed during this sweep. Run it again.")
            # The work of two versions is neither's, so no sweep takes it for its own.
            record["library"] = digest([record["library"], LIBRARY])[:12]
            record["identity"] = digest(identity(record))
        if "examples" in record:
            require_same_task(record, self.job)
        elif self.job.task.package != OURS:
            record["examples"] = examples_summary(self.job)

    def take(self, event: Event) -> None:
        if isinstance(event, Finished):
            return self._finish(event)
        if isinstance(event, Scoring):
            return self._report(event.progress, event.share)
        self.latest[event.seed] = event
        self.paces += [event.pace] if event.pace else []
        self._report(event)
        # The first save comes early, so that even a short run has one to fall back on.
        if event.seed not in self.saved or time.monotonic() - self.last_save > CHECKPOINT_SECONDS:
            self.save()
        import_module("zoo.report.curves")  # Slow, and this thread only waits.

    def _report(self, progress: Progress | None, scored: float | None = None) -> None:
        steps = self.job.recipe.steps
        done = sum(steps if s in self.results else p.step for s, p in self.latest.items())
        common = (self.directory.path, done, steps * len(self.job.seeds))
        if progress is None:
            return self.listener(Status(*common, summary=self.job.task_outline.summary()))
        seed, history = progress.seed, progress.history
        if self.writer_class:
            if seed not in self.writers:
                folder = self.directory.path / "tensorboard" / f"seed-{seed}"
                self.writers[seed] = self.writer_class(str(folder))
            for row in history[self.logged.get(seed, 0) :]:
                for name in row.keys() - {"seed", "step"}:
                    if row[name] is not None:
                        self.writers[seed].add_scalar(name, row[name], row["step"])
            self.logged[seed] = len(history)
        row = history[-1] if history else {}
        validation = {
            k.removeprefix("validation_"): row[k] for k in row if k.startswith("validation_")
        }
        self.listener(Status(*common, seed, progress.step, row.get("loss"), scored, validation))

    def _finish(self, event: Finished) -> None:
        progress = self.latest[event.progress.seed] = event.progress
        self.results[progress.seed] = event.result.to_json()
        if event.by_position:
            by_position = self.record["result"].setdefault("by_position", {})
            by_position[str(progress.seed)] = event.by_position
        self.save()

    def save(self) -> None:
        """Checkpoints go first: the other files only ever repeat what those hold."""
        for seed, progress in self.latest.items():
            if progress.step != self.saved.get(seed, 0) and not progress.diverged_at:
                with self.job.settings(self.devices[0]):
                    checkpoint = to_checkpoint(self.job, progress)
                self.directory.save_checkpoint(seed, progress.step, checkpoint)
                self.saved[seed] = progress.step
        rows = (row for seed in sorted(self.latest) for row in self.latest[seed].history)
        self.directory.write_metrics(rows)
        if self.paces:
            self.record["result"]["steps_per_second"] = round(statistics.median(self.paces), 2)
        self.record["result"] |= {
            "seconds": round(time.monotonic() - self.began, 2),
            "seeds": [entry for _, entry in sorted(self.results.items())],
        }
        self.directory.write(self.record)
        self.last_save = time.monotonic()


def train_sessions(sessions: Sequence[Session]) -> bool:
    """Train what is left of runs that differ at most in rate and seeds, and say if any was."""
    pending = [seed for session in sessions for seed in session.begin()]
    if not pending:
        return False
    of, first = {session.job: session for session in sessions}, sessions[0]
    room = max(1, memory_limit(first.devices[0]) // (2 * first.record["footprint"]["bytes"]))
    with interrupts.deferred():
        try:
            with closing(run_seeds(pending, first.devices, room)) as events:
                for job, event in events:
                    of[job].take(event)
        except (KeyboardInterrupt, Interrupted, SystemExit):
            for session in sessions:
                session.save()
            raise
        finally:
            for writer in (writer for session in sessions for writer in session.writers.values()):
                writer.close()
    return True


def refuse_edited_code(run: RunDirectory, job: Job) -> None:
    """One result must not come from two versions of the user's code or data."""
    require_data(job)
    if files := edited_code(run.read(), job):
        raise ZooError(
            f"{' and '.join(files)} changed after {run.path} was made, so it cannot go on. "
            "Restore that, or start a new run, from these weights with --init-from if you like."
        )


def describe_run(run: RunDirectory, job: Job, seconds: float, seeds: list[SeedResult]) -> Result:
    recipe, record = job.recipe, run.read()
    names = (job.model.name, job.task.name, recipe.name, recipe.label)
    scheduled = (
        record.get("optimizers", {}).get(recipe.stages[0].optimizer, {}).get("takes_rate", True)
    )
    trials = [
        {"lr": rate, "run_dir": str(trial.path), "seeds": stored["result"]["seeds"]}
        for rate in record.get("search", {}).get("rates", ())
        if (stored := (trial := run.trial(rate)).read_if_whole())
    ]
    return Result(
        *names,
        run.path,
        recipe.steps,
        seconds,
        seeds,
        pattern_of(record),
        recipe.stages[0].lr if scheduled else None,
        trials or None,
        kernels=(record["device"] or {}).get("kernels", {}),
    )
