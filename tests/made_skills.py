"""Skills, results and runs with given scores, for the tests of cards and comparisons."""

import json
from collections import deque
from pathlib import Path
from types import SimpleNamespace

from made_runs import make

from zoo.config import digest
from zoo.experiments.sweeping import Sweeper, SweptRun
from zoo.ranking import leaderboard, suite
from zoo.ranking.candidate import Size
from zoo.ranking.results import SeedScores, SkillResult
from zoo.ranking.skill import Curve, Skill, points

PARITY = Skill(
    "parity",
    "keep a running sum modulo 2",
    "word-problem",
    {"group": "Z2", "length": 8},
    steps=10,
    batch_size=4,
    settings={"eval_size": 512},
    eval_options={"length": 24},
    curve=Curve(
        unit="length",
        points=points(range(0, 25, 4), lambda i: i + 1),
        trained=8,
        scored=(9, 24),
        phrase="tracks {} tokens",
    ),
    analysis="automaton",
    eigenvalues=True,
)
REGRESSION = Skill(
    "regression",
    "fit a line",
    "icl-functions",
    {"size": 2, "points": 4},
    steps=10,
    batch_size=4,
    settings={"eval_size": 512},
    curve=Curve(
        unit="examples",
        points=points(range(5), lambda i: i),
        trained=3,
        scored=(2, 3),
        phrase="as with {} examples",
        trivial="zero",
        best="least-squares",
    ),
)
SKILLS = (PARITY, REGRESSION)

LAYER = """
import jax, jax.numpy as jnp, zoo
from zoo.layers import Linear

class Mine(zoo.SequenceModel):
    project: Linear
    ballast: jax.Array

    def __init__(self, width, *, key, ballast: int = 0, note: str = ""):
        self.project, self.ballast = Linear(width, width, key=key), jnp.zeros(ballast)

    def init_state(self):
        return jnp.zeros(len(self.project.weight))

    def scan(self, state, xs):
        state, ys = zoo.ops.linear_recurrence(jnp.full_like(state, 0.5), self.project(xs), state)
        return state, OUTPUT
"""


def write_layer(output="ys"):
    Path("mine.py").write_text(LAYER.replace("OUTPUT", output))
    return "mine.py:Mine"


def result(*scores, skill=PARITY, state=100, lr=0.01):
    """A flat curve for each seed, or `None` for one that diverged."""
    count = len(skill.curve.points)
    flat = {"held_out": {}, "trivial": [0] * count, "best": [1] * count}
    seeds = [None if x is None else SeedScores(curve=[x] * count, **flat) for x in scores]
    return SkillResult(optimizer="soap", lr=lr, search={}, seeds=seeds, state_size=state)


def row(label, *scores, state=100, grows=False, skills=SKILLS):
    return leaderboard.Row(
        label=label,
        suite=suite.VERSION,
        command=f"make {label}",
        machine="a test",
        size=Size(2, 8, 2, 2000, state, grows),
        protocols={skill.name: leaderboard.protocol(skill) for skill in skills},
        skills={skill.name: result(*scores, skill=skill, state=state) for skill in skills},
        fingerprint={},
    )


class MadeUpSweeper(Sweeper):
    """Writes runs without training. `quality(run)` is a run's score, or `None` if it diverges.

    Under `eval_options` the score is `shifted(run)`, which by default is the same.
    """

    def __init__(self, folder):
        self.folder, self.queue, self.runs = folder, deque(), []
        self.quality = lambda run: 0.5
        self.shifted = lambda run: self.quality(run)

    def start(self):
        pass

    def close(self):
        self.queue.clear()

    def submit(self, grids, first=False):
        runs = [self._write(grid, seed) for grid in grids for seed in grid.seeds]
        self.queue.extend(runs)
        return runs

    def as_ended(self):
        while self.queue:
            yield self.queue.popleft()

    def _write(self, grid, seed):
        options = {name: values[0] for name, values in grid.model_options.items()}
        about = {"layer": grid.layers[0], "options": options, "task": grid.tasks[0], "seed": seed}
        about |= {"lr": grid.lr, "steps": grid.steps}
        run, path = SimpleNamespace(**about, grid=grid), self.folder / digest(repr(about))[:16]
        self.runs.append(run)
        scored = _scored(seed, self.quality(run))
        outcome = {"result": scored | {"steps_per_second": 50}}
        make(path, *scored["seeds"], lr=grid.lr, state=100, top=outcome)
        if grid.eval_options:
            setting = {"options": {}, "state_size": 100, **_scored(seed, self.shifted(run))}
            (path / "shifted.json").write_text(json.dumps({"task_options": {}, "curve": [setting]}))
        if grid.analyze:
            _analyze(path, seed, grid.analyze)
        return SweptRun(path, "stack", run.task, (seed,), {}, 0, scored["seeds"][0]["status"])


def _scored(seed, quality):
    about = {"seed": seed, "step": 20, "parameters": 1}
    if quality is None:
        nothing = {"eval": {"loss": None}, "validation": {}, "baselines": {}}
        return {"seeds": [about | nothing | {"status": "diverged"}]}
    scores = {"loss": 1 - quality, "accuracy": (1 + quality) / 2}
    done = {"eval": scores, "validation": scores, "baselines": {"chance": {"accuracy": 0.5}}}
    by_position = {
        "label": "",
        "model": [scores["loss"]] * 24,
        "accuracy": [scores["accuracy"]] * 24,
        "baselines": {"zero": [1] * 24, "least-squares": [1, 0.5, *[0] * 22]},
    }
    return {"seeds": [about | done | {"status": "done"}], "by_position": {seed: by_position}}


def _analyze(path, seed, names):
    keys = ("least_real_part", "largest_imaginary_part", "largest_modulus")
    entry = {
        "seed": seed,
        "words": {name: f"{name} of seed {seed}." for name in names},
        "sources": {name: {"figures": []} for name in names},
        "figures": [],
        "transitions": dict(zip(keys, (-0.5, 0, 1), strict=True)),
    }
    (path / "analysis").mkdir(exist_ok=True)
    (path / "analysis/analysis.json").write_text(json.dumps({"seeds": [entry]}))
