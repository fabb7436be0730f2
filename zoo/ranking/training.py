"""Training a candidate on the suite, in rounds of one sweep, and scoring its runs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

from zoo.errors import RunError
from zoo.experiments.grid import Sweep
from zoo.experiments.sweeping import Sweeper
from zoo.ranking import suite
from zoo.ranking.candidate import Candidate
from zoo.ranking.results import SkillResult
from zoo.ranking.suite import Skill, SuiteTask
from zoo.runs.directory import ANALYSIS_FILE, RunDirectory, slug
from zoo.runs.lr_search import Cost, best_lr, next_lrs

_IMPROVEMENT = 0.02
"""A run is still improving if its last third cut the loss by this share of the trivial loss."""

_MIN_SCORE_TO_ANALYZE = 0.5


class Run(NamedTuple):
    task: SuiteTask
    lr: float
    seed: int

    def sweep(self, candidate: Candidate, analyses: Sequence[str] = ()) -> Sweep:
        """The sweep that consists of this run."""
        return Sweep(
            layers=[candidate.layer],
            tasks=self.task.name,
            model_options={name: [value] for name, value in candidate.model_options.items()},
            task_options=self.task.options,
            seeds=[self.seed],
            steps=self.task.steps,
            batch_size=self.task.batch_size,
            lr=self.lr,
            stop_at=self.task.stop_at,
            eval_size=None if self.task.extrapolates else 4096,
            eval_options=self.task.eval_options,
            analyze=list(analyses),
        )


@dataclass(frozen=True)
class RunScores:
    """A finished run's scores, from 0 for the trivial predictor to 1. A diverged run scores 0.

    Attributes:
        held_out: The score at each difficulty.
        validation: The score on other data, under the task's `eval_options`.
        in_distribution: The held-out score under the options that it was trained with.
        by_position: The score at each position, for a task that extrapolates.
    """

    held_out: Mapping[str, float]
    validation: float = 0.0
    in_distribution: float = 0.0
    by_position: Sequence[float] = ()
    improving: bool = False
    diverged: bool = False


def read_scores(run_dir: Path, task: SuiteTask) -> RunScores:
    """Outputs that are not finite under `eval_options` count as divergence."""
    run = RunDirectory(run_dir)
    record = run.read()
    (trained,) = record.result.seeds
    scored, shifted = trained, None
    if task.eval_options and not trained.failure:
        (shifted,) = run.read_shifted(record).curve
        (scored,) = shifted.seeds
    if scored.status == "invalid":  # One run that looks ahead casts doubt on all the others.
        raise RunError(f"there is no card, since in {run_dir}, {scored.failure}")
    if scored.status == "diverged":
        return RunScores({x.label: 0.0 for x in task.difficulties}, diverged=True)

    trivial: Mapping[str, Any] = trained.baselines[task.trivial]

    def rescale(metrics: Mapping[str, Any]) -> float:
        if "accuracy" in trivial:
            return (metrics["accuracy"] - trivial["accuracy"]) / (1 - trivial["accuracy"])
        return 1 - metrics["loss"] / trivial["loss"]

    by_position = []
    if shifted and task.extrapolates:
        accuracies = shifted.by_position[scored.seed].accuracy or []
        by_position = [rescale({"accuracy": accuracy}) for accuracy in accuracies]
    # Single positions are noisy around 0, so only their mean is clipped there.
    held_out = {
        x.label: mean(by_position[i] for i in x.positions) if x.positions else rescale(scored.eval)
        for x in task.difficulties
    }
    is_solved = rescale(trained.eval if task.extrapolates else scored.eval) >= suite.SOLVED
    return RunScores(
        held_out={label: max(0.0, score) for label, score in held_out.items()},
        validation=max(0.0, rescale(scored.validation)),
        in_distribution=max(0.0, rescale(trained.eval)),
        by_position=by_position,
        improving=not is_solved and _late_gain(run) > _IMPROVEMENT * trivial["loss"],
    )


def _late_gain(run: RunDirectory) -> float:
    """How far the training loss, averaged over a tenth of the run, fell in the last third."""
    losses = [row["loss"] for row in run.read_metrics()]
    window = max(1, len(losses) // 10)
    start = max(0, 2 * len(losses) // 3 - window // 2)
    return float(np.mean(losses[start : start + window]) - np.mean(losses[-window:]))


class SkillRuns:
    """Decides which runs one skill needs, from the `scores` of those that have finished."""

    def __init__(
        self, skill: Skill, quick: bool, first_seed: int, scores: Mapping[Run, RunScores]
    ) -> None:
        self.skill, self.scores = skill, scores
        self.difficulties = skill.difficulties(quick)
        self.tasks = list(dict.fromkeys(self.difficulties.values()))
        self.seeds = range(first_seed, first_seed + (1 if quick else suite.SEEDS))
        self.search_seeds = self.seeds[: suite.SEARCH_SEEDS]
        self.costs: dict[float, Cost] = {}

    def rounds(self) -> Iterator[list[Run]]:
        """Yield each round's runs, whose scores must be in `scores` before the next is asked for.

        A few seeds choose the learning rate, and all seeds train at it. A few choose badly where
        each either solves the task or fails. So if one seed stands out, all seeds search again.
        """
        yield from self._search()
        lr = self.lr
        yield self._runs(lr, self.seeds)
        chosen = self._validation(lr, self.seeds)
        others = [x for other in self.costs for x in self._validation(other, self.search_seeds)]
        if max(chosen + others) > mean(chosen) + suite.OUTLIER_MARGIN:
            self.search_seeds = self.seeds
            self.costs = {lr: self._cost(lr)}
            yield from self._search()

    def _search(self) -> Iterator[list[Run]]:
        while lrs := next_lrs(suite.LEARNING_RATES, self.costs, suite.SCORE_TOLERANCE):
            yield [run for lr in lrs for run in self._runs(lr, self.search_seeds)]
            self.costs |= {lr: self._cost(lr) for lr in lrs}

    def _cost(self, lr: float) -> Cost:
        """The mean score alone counts, unless every run diverged."""
        lost = all(self.scores[run].diverged for run in self._runs(lr, self.search_seeds))
        return Cost(lost=float(lost), steps=0, loss=-mean(self._validation(lr, self.search_seeds)))

    def _runs(self, lr: float, seeds: Sequence[int]) -> list[Run]:
        return [Run(task, lr, seed) for task in self.tasks for seed in seeds]

    def _validation(self, lr: float, seeds: Sequence[int]) -> list[float]:
        """Each seed's validation score, averaged over the tasks."""
        return [mean(self.scores[run].validation for run in self._runs(lr, [s])) for s in seeds]

    @property
    def lr(self) -> float:
        return best_lr(self.costs, suite.LEARNING_RATES, suite.SCORE_TOLERANCE)

    def final(self, task: SuiteTask) -> list[RunScores]:
        """Each seed's scores on a task, at the chosen learning rate."""
        return [self.scores[Run(task, self.lr, seed)] for seed in self.seeds]

    def run_to_analyze(self) -> Run | None:
        """The best seed's run on the first task, if it has learned enough."""
        scores = dict(zip(self.seeds, self.final(self.tasks[0]), strict=True))
        seed = max(scores, key=lambda s: (scores[s].validation, scores[s].in_distribution))
        if scores[seed].in_distribution < _MIN_SCORE_TO_ANALYZE:
            return None
        return Run(self.tasks[0], self.lr, seed)

    def result(self) -> SkillResult:
        costs = dict(sorted(self.costs.items()))
        final = {label: self.final(task) for label, task in self.difficulties.items()}
        return SkillResult(
            lr=self.lr,
            validation={lr: None if x.lost else round(-x.loss, 4) for lr, x in costs.items()},
            validation_by_seed={
                lr: [round(x, 4) for x in self._validation(lr, self.search_seeds)] for lr in costs
            },
            scores={label: [round(x.held_out[label], 4) for x in final[label]] for label in final},
            in_distribution=[round(x.in_distribution, 4) for x in self.final(self.tasks[0])],
            improving=[label for label in final if any(x.improving for x in final[label])],
            diverged=sum(x.diverged for task in self.tasks for x in self.final(task)),
        )


def train_suite(
    candidate: Candidate, sweeper: Sweeper, *, quick: bool, first_seed: int = 0
) -> dict[str, SkillRuns]:
    """Train all skills side by side. Runs that an earlier call finished are only read."""
    scores: dict[Run, RunScores] = {}
    skills = {skill.name: SkillRuns(skill, quick, first_seed, scores) for skill in suite.SKILLS}
    for requests in zip_longest(*(runs.rounds() for runs in skills.values()), fillvalue=[]):
        new = [run for request in requests for run in request if run not in scores]
        if new:
            folders = _finish(candidate, sweeper, [*scores, *new], analyses={})
            scores |= {run: read_scores(folders[run], run.task) for run in new}
    return skills


class Finding(NamedTuple):
    """What an analysis says that a model learned, and the figures behind that."""

    words: str
    figures: list[Path]


def analyze_best(
    candidate: Candidate, sweeper: Sweeper, skills: Mapping[str, SkillRuns]
) -> dict[str, Finding]:
    """Analyse each skill's best model, in one more round."""
    best = {runs.skill: run for runs in skills.values() if (run := runs.run_to_analyze())}
    finished = dict.fromkeys(run for runs in skills.values() for run in runs.scores)
    analyses = {run: [skill.analysis] for skill, run in best.items()}
    folders = _finish(candidate, sweeper, list(finished), analyses)
    return {skill.name: _read_finding(folders[run], skill.analysis) for skill, run in best.items()}


def _read_finding(run_dir: Path, analysis: str) -> Finding:
    file = run_dir / ANALYSIS_FILE
    (entry,) = json.loads(file.read_bytes())["seeds"]
    words = entry["words"].get(analysis) or entry["skipped"][analysis].capitalize()
    names = [f"seed-{entry['seed']}-{slug(x)}.png" for x in entry["sources"][analysis]["figures"]]
    return Finding(words, [file.with_name(name) for name in names if name in entry["figures"]])


def _finish(
    candidate: Candidate, sweeper: Sweeper, runs: list[Run], analyses: Mapping[Run, list[str]]
) -> dict[Run, Path]:
    """Run one round. `runs` includes the earlier rounds', since `sweep.json` lists only these."""
    # The slowest go first, so that no core is left alone with one of them at the end.
    runs = sorted(runs, key=lambda run: not run.task.eval_options)
    swept = sweeper.run([run.sweep(candidate, analyses.get(run, [])) for run in runs])
    for each in swept:
        if each.status not in ("done", "diverged", "invalid"):
            raise RunError(f"{each.run_dir} failed, so there is no card: {each.error}")
    return {run: each.run_dir for run, each in zip(runs, swept, strict=True)}
