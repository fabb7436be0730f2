"""Training candidates on skills: choose the learning rate, train the seeds, analyse the best.

The work on one candidate and one skill is a generator. It yields the runs that it needs next, and
is sent them once they have ended. `drive` runs many such generators side by side.
"""

import json
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from zoo.errors import RunError
from zoo.experiments.grid import Sweep
from zoo.experiments.sweeping import Sweeper, SweptRun
from zoo.ranking import suite
from zoo.ranking.candidate import Candidate
from zoo.ranking.results import SeedScores, SkillResult
from zoo.ranking.skill import NO_CURVE, Curve, Skill
from zoo.runs.directory import ANALYSIS_FILE, RunDirectory, slug
from zoo.runs.lr_search import Cost, best_lr, grid_around, next_lrs
from zoo.runs.schema import ByPosition, Record, ScoredSetting, SeedResult

K = TypeVar("K")
T = TypeVar("T")

Work: TypeAlias = Generator[list[Sweep], list[SweptRun], T]

Tried: TypeAlias = dict[float, list[SweptRun]]
"""The runs that choose a learning rate, by their learning rate."""

LearningRateRule: TypeAlias = Literal["search", "lower if it diverges", "fixed"]

EIGENVALUES = "transitions"
"""The analysis that gives them."""

_ONLY_CACHES = "The layer keeps all its inputs, and has no recurrent state."
_NO_STREAM = "The layer reads whole sequences, and does not expose a state."

_LEARNED = 0.5
"""The score on the trained loads below which there is no algorithm to look for."""


@dataclass(frozen=True)
class Trial:
    """One candidate on one skill. `explain` asks for the skill's `analysis` too."""

    candidate: Candidate
    skill: Skill
    seeds: Sequence[int]
    rule: LearningRateRule = "search"
    explain: bool = False

    def work(self) -> Work[SkillResult]:
        if self.rule == "search":
            tried, runs = yield from self._search_and_train()
        else:
            tried, runs = yield from self._train_from_default()
        records = [_record(run) for run in runs or tried[min(tried)]]
        scored = [self._scored(run) for run in runs]
        speeds = [x.result.steps_per_second for x in records if x.result.steps_per_second]
        result = SkillResult(
            optimizer=records[0].recipe.stages[0].optimizer,
            lr=records[0].lr if runs else None,
            search={lr: _validation_loss(tried[lr]) for lr in sorted(tried)},
            seeds=[self._scores(x) for x in scored] or [None] * len(self.seeds),
            state_size=max([records[0].footprint.state_size, *(x.state_size or 0 for x in scored)]),
            steps_per_second=round(median(speeds), 1) if speeds else None,
        )
        return (yield from self._analyze_best(result))

    def sweep(self, lr: float, seeds: Sequence[int], **more: Any) -> Sweep:
        """A run for each of these seeds."""
        skill = self.skill
        settings = {**skill.settings, "steps": skill.steps, "batch_size": skill.batch_size}
        return Sweep(
            layers=[self.candidate.layer],
            tasks=[skill.task],
            model_options={name: [x] for name, x in self.candidate.model_options.items()},
            task_options={name: [x] for name, x in skill.options.items()},
            seeds=list(seeds),
            lr=lr,
            **settings,
            **more,
        )

    def _search_and_train(self) -> Work[tuple[Tried, list[SweptRun]]]:
        """The search's runs, and the seeds' runs unless all those diverged.

        The search sees neither `eval_options` nor a scored seed. So it is the same for all seeds
        of a layer, and given its choice they are independent.
        """
        default, (first, *others) = self.skill.lr, suite.SEARCH_SEEDS
        grid, tried, costs = grid_around(default), Tried(), dict[float, Cost]()
        while lrs := next_lrs(grid, costs):
            runs = yield [self.sweep(lr, [first]) for lr in lrs]
            tried |= {lr: [run] for lr, run in zip(lrs, runs, strict=True)}
            costs = {lr: _cost(runs) for lr, runs in tried.items()}
            if self.skill.curve is not NO_CURVE and costs[default].loss < suite.SOLVED_LOSS:
                return tried, (yield from self._train(default))
        best = best_lr(costs)
        if costs[best].lost:
            return tried, []
        # One seed may leave a plateau by luck, so more seeds must confirm a move from the default.
        low, high = sorted((default, best))
        rivals = [lr for lr in sorted(costs) if low <= lr <= high and not costs[lr].lost]
        if len(rivals) > 1:
            runs = iter((yield [self.sweep(lr, others) for lr in rivals]))
            for lr in rivals:
                tried[lr] += islice(runs, len(others))
            best = best_lr({lr: _cost(tried[lr]) for lr in rivals})
        return tried, (yield from self._train(best))

    def _train_from_default(self) -> Work[tuple[Tried, list[SweptRun]]]:
        """The same without a search. Only divergence in training lowers the learning rate."""
        if self.rule == "fixed":
            return {}, (yield from self._train(self.skill.lr))
        tried = Tried()
        for lr in reversed([lr for lr in grid_around(self.skill.lr) if lr <= self.skill.lr]):
            tried[lr] = yield from self._train(lr)
            if _validation_loss(tried[lr]) is not None:
                return tried, tried[lr]
        return tried, []

    def _train(self, lr: float) -> Work[list[SweptRun]]:
        return (yield [self.sweep(lr, self.seeds, eval_options=self.skill.eval_options)])

    def _scored(self, run: SweptRun) -> ScoredSetting:
        record = _record(run)
        if self.skill.eval_options and not record.result.seeds[0].failure:
            return RunDirectory(run.run_dir).read_shifted(record).curve[0]
        return ScoredSetting({}, record.result.seeds, by_position=record.result.by_position)

    def _scores(self, scored: ScoredSetting) -> SeedScores | None:
        (seed,) = scored.seeds
        if seed.failure:
            return None
        held_out = {name: x for name, x in seed.eval.items() if not name.endswith("_stderr")}
        if self.skill.curve is NO_CURVE:
            return SeedScores(held_out=held_out)
        return SeedScores(
            held_out=held_out, **_curves(self.skill.curve, seed, scored.by_position[seed.seed])
        )

    def _analyze_best(self, result: SkillResult) -> Work[SkillResult]:
        skill, curve, lr = self.skill, self.skill.curve, result.lr
        done = {seed: x for seed, x in zip(self.seeds, result.seeds, strict=True) if x}
        if curve is NO_CURVE or not done or lr is None:
            return result
        best = max(done, key=lambda seed: done[seed].score(curve))
        analyses = []
        if skill.eigenvalues and self.candidate.only_caches():
            reason = _ONLY_CACHES if self.candidate.size.streams else _NO_STREAM
            result = replace(result, findings={EIGENVALUES: reason})
        elif skill.eigenvalues:
            analyses.append(EIGENVALUES)
        has_learned = done[best].score(curve, (0, curve.trained)) >= _LEARNED
        if self.explain and skill.analysis and has_learned:
            analyses.append(skill.analysis)
        if not analyses:
            return result
        (run,) = yield [self.sweep(lr, [best], analyze=analyses)]
        if run.status == "failed":  # The scores stand without it.
            failure = f"The analysis failed: {run.error}"
            return replace(result, findings=result.findings | dict.fromkeys(analyses, failure))
        return _with_findings(result, run.run_dir / ANALYSIS_FILE, analyses)


def _record(run: SweptRun) -> Record:
    if run.status == "invalid":  # One run that looks ahead casts doubt on all the others.
        raise RunError(f"there is no result, since in {run.run_dir}, {run.error}")
    if run.status not in ("done", "diverged"):
        raise RunError(f"{run.run_dir} failed, so there is no result: {run.error}")
    return RunDirectory(run.run_dir).read()


def _cost(runs: Sequence[SweptRun]) -> Cost:
    return Cost.of([_record(run).result.seeds[0] for run in runs])


def _validation_loss(runs: Sequence[SweptRun]) -> float | None:
    cost = _cost(runs)
    return None if cost.lost else cost.loss


def _curves(curve: Curve, seed: SeedResult, by_position: ByPosition) -> dict[str, list[float]]:
    """The fields of `SeedScores` that hold a value for each point."""

    def at_points(values: Any) -> list[float]:
        return [round(fmean(values[i] for i in span), 5) for span in curve.points.values()]

    if curve.best:
        trivial, best = by_position.baselines[curve.trivial], by_position.baselines[curve.best]
        own = by_position.model
    else:
        count, own = len(by_position.model), by_position.accuracy
        trivial, best = [seed.baselines[curve.trivial]["accuracy"]] * count, [1] * count
    return {"curve": at_points(own), "trivial": at_points(trivial), "best": at_points(best)}


def _with_findings(result: SkillResult, file: Path, analyses: list[str]) -> SkillResult:
    (entry,) = json.loads(file.read_bytes())["seeds"]
    findings, figures = dict(result.findings), []
    for name in analyses:
        words = entry["words"].get(name) or entry["skipped"][name]
        findings[name] = words[0].upper() + words[1:]
        drawn = (f"seed-{entry['seed']}-{slug(x)}.png" for x in entry["sources"][name]["figures"])
        figures += [file.with_name(x) for x in drawn if x in entry["figures"]]
    eigenvalues = entry[EIGENVALUES] if EIGENVALUES in analyses else None
    return replace(result, findings=findings, eigenvalues=eigenvalues, figures=figures)


@dataclass
class _Waiting(Generic[K]):
    """A trial under way, with the runs that it has asked for: `None` until each has ended."""

    key: K
    work: Work[SkillResult]
    runs: dict[Path, SweptRun | None] = field(default_factory=dict)


def drive(
    sweeper: Sweeper, trials: Iterable[tuple[K, Trial]], at_once: int | None = None
) -> Iterator[tuple[K, SkillResult]]:
    """Yield each trial's key and result as it ends. Runs that are finished already are only read.

    Args:
        sweeper: Where the runs train.
        trials: They start in this order, and one that has started goes ahead of later ones.
        at_once: The most trials under way at a time; by default, all.
    """
    unstarted = iter(trials)
    waiting = defaultdict[Path, deque[_Waiting[K]]](deque)  # Two trials may need the same run.

    def submit(trial: _Waiting[K], grids: list[Sweep], first: bool) -> None:
        trial.runs = {run.run_dir: None for run in sweeper.submit(grids, first=first)}
        for run_dir in trial.runs:
            waiting[run_dir].append(trial)

    def start(count: int | None) -> None:
        for key, trial in islice(unstarted, count):
            work = trial.work()
            submit(_Waiting(key, work), next(work), first=False)

    start(at_once)
    for run in sweeper.as_ended():
        trial = waiting[run.run_dir].popleft()
        trial.runs[run.run_dir] = run
        ended = [run for run in trial.runs.values() if run]
        if len(ended) < len(trial.runs):
            continue
        try:
            grids = trial.work.send(ended)
        except StopIteration as stop:
            yield trial.key, stop.value
            start(1)
        else:
            submit(trial, grids, first=True)
