"""Against the first release, which comes from git's history and runs on today's dependencies."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.commands import MAIN, train
from benchmarks.race import Row
from benchmarks.recall import SETTING

COMMIT = "cd5e5b6"

# Either version reports after each span of steps. It is left before it scores, which took minutes.
_PACE = f"""
import os, sys, time, zoo
marks = []
def note(status):
    if status.step:
        marks.append((status.step, time.perf_counter()))
    if marks and marks[-1][1] - marks[0][1] > 10:
        print((marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]), flush=True)
        os._exit(0)
model = dict(model="deltanet", model_options=dict(hidden_size=64))
if "PYTHONPATH" not in os.environ:
    model = dict(layer="deltanet", model_options=dict(tie=True))
task = dict(task="mqar", task_options={SETTING})
zoo.train(**model, **task, optimizer="adamw", batch_size=64, progress=note)
"""


@contextmanager
def _versions() -> Iterator[dict[str, dict[str, str]]]:
    """The environment variables that select each version, or none without that history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "source.tar")
        command = ["git", "archive", "--output", archive, COMMIT, "zoo", "tasks"]
        if subprocess.run(command, cwd=Path(__file__).parents[1]).returncode:
            print(f"Skipping commit {COMMIT}: this clone lacks it.", file=sys.stderr)
            yield {}
            return
        shutil.unpack_archive(archive, folder)
        path = os.pathsep.join([folder, str(Path(folder, "tasks"))])
        yield {"zoo": {}, f"commit {COMMIT}": {"PYTHONPATH": path}}


def _rows(work: str, times: dict[str, list[float]]) -> Iterator[Row]:
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    return (Row(work, name, seconds, seconds / medians["zoo"]) for name, seconds in medians.items())


def startup() -> Iterator[Row]:
    """The time until the main job's first step, without and with the compilation cache filled."""
    cold, warm = {}, {}
    with _versions() as versions:
        for name, variables in [*versions.items()] * 3:
            with tempfile.TemporaryDirectory() as folder:
                for times in (cold, warm):
                    outcome = train(folder, *MAIN, "--steps", "20", **variables)
                    times.setdefault(name, []).append(outcome.first_step)
    yield from _rows("first step of the main job, the first time", cold)
    yield from _rows("first step of the main job, repeated", warm)


def published() -> Iterator[Row]:
    """A step of two DeltaNet layers on `mqar` at its published size, through `zoo.train`."""
    times = {}
    with _versions() as versions, tempfile.TemporaryDirectory() as folder:
        try:
            for name, variables in [*versions.items()] * 2:
                inherited = {key: os.environ[key] for key in os.environ.keys() - {"PYTHONPATH"}}
                command, env = [sys.executable, "-c", _PACE], inherited | variables
                printed = subprocess.check_output(command, cwd=folder, env=env, timeout=60)
                times.setdefault(name, []).append(float(printed))
        except subprocess.TimeoutExpired:
            print(f"Skipping commit {COMMIT}: it deadlocks under this JAX.", file=sys.stderr)
            return
    yield from _rows("deltanet training step on mqar, in zoo.train", times)
