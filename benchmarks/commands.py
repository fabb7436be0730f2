"""Whole commands, start-up included. Memory here is the process's peak resident size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import zoo
from benchmarks.race import Row

MAIN = ("--model", "lru-inout", "--task", "icl-regression")

# A child's peak starts at its parent's, so a small process stands in between and reports it.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call([sys.executable, "-m", "zoo.cli", *sys.argv[1:]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


class Outcome(NamedTuple):
    seconds: float
    first_step: float
    memory: int
    result: dict[str, Any]


def train(folder: str, *arguments: str) -> Outcome:
    """Run `zoo train` with `folder` as its working directory and its compilation cache."""
    began, first_step, lines = time.perf_counter(), 0.0, []
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCHER, "train", "--json", *arguments],
            cwd=folder,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": folder},
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
        )
        for line in process.stderr or ():
            lines.append(line)
            if not first_step and line.startswith("step "):
                first_step = time.perf_counter() - began
        seconds = time.perf_counter() - began
        if process.wait():
            raise AssertionError(f"zoo train {' '.join(arguments)} failed:\n{''.join(lines)}")
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        return Outcome(seconds, first_step, unit * int(lines[-1]), json.load(output))


def main() -> Iterator[Row]:
    """The main job, with and without the compilation cache filled."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = {name: train(folder, *MAIN) for name in ("first time", "repeated")}
    for name, outcome in outcomes.items():
        work = f"the main job, to a loss of {outcome.result['seeds'][0]['eval']['loss']:.4f}"
        yield Row(work, name, outcome.seconds, 1.0, outcome.memory)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first time", "repeated"):
            outcome = train(folder, *MAIN, "--steps", "20")
            yield Row("first step of the main job", name, outcome.first_step, 1.0)


def seeds() -> Iterator[Row]:
    """Both sides find the compilation cache filled."""
    with tempfile.TemporaryDirectory() as folder:
        train(folder, *MAIN, "--seeds", "2")
        together = train(folder, *MAIN, "--seeds", "8")
        apart = [train(folder, *MAIN, "--seed", str(seed)) for seed in range(8)]
    losses = [outcome.result["seeds"][0]["eval"]["loss"] for outcome in apart]
    for loss, seed in zip(losses, together.result["seeds"], strict=True):
        if abs(seed["eval"]["loss"] - loss) > 0.05 * loss:
            raise AssertionError(f"seed {seed['seed']} ends elsewhere than it does alone")
    print("Losses of seeds 0 to 7:", *(f"{loss:.4f}" for loss in losses), file=sys.stderr)
    total, work = sum(outcome.seconds for outcome in apart), "8 seeds of the main job"
    yield Row(work, "--seeds 8", together.seconds, 1.0, together.memory)
    memory = max(outcome.memory for outcome in apart)
    yield Row(work, "8 commands in a row", total, total / together.seconds, memory)


def long() -> Iterator[Row]:
    """Memory against the number of steps, and a few steps of each recurrent model at 16,384."""
    with tempfile.TemporaryDirectory() as folder:
        job = ("--model", "gated-rnn", "--task", "icl-regression", "--recipe", "paper", "--steps")
        for steps in ("1", "5001"):  # Short and long stages are compiled apart.
            train(folder, *job, steps)
        short, longer = (train(folder, *job, steps) for steps in ("5000", "50000"))
        for name, outcome in (("5,000 steps", short), ("50,000 steps", longer)):
            ratio = outcome.seconds / short.seconds
            yield Row("gated-rnn, paper recipe", name, outcome.seconds, ratio, outcome.memory)
        job = ("--task", "teacher-student", "-t", "length=16384", "--batch-size", "2")
        job += ("--optimizer", "adamw", "--lr", "1e-4", "--steps", "3")
        for name in zoo.list_models():
            if name not in ("attention", "transformer", "stack"):
                outcome = train(folder, *job, "--model", name)
                yield Row("3 steps at length 16,384", name, outcome.seconds, 1.0, outcome.memory)
