"""Training a layer on the suite in rounds of one sweep: rates, any further rates, then seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

from zoo.errors import RunError
from zoo.experiments.grid import Sweep
from zoo.experiments.sweeping import Sweeper
from zoo.ranking import suite
from zoo.ranking.entrant import Entrant
from zoo.ranking.scores import SkillResult
from zoo.ranking.search import Search, Wanted
from zoo.ranking.suite import Lesson, Skill
from zoo.ranking.trials import Trial

_WORTH_READING = 0.5


class Course:
    """One skill's runs: a search by a few seeds, all seeds at its best, and in doubt, by all."""

    def __init__(
        self, skill: Skill, quick: bool, first_seed: int, trials: Mapping[Wanted, Trial]
    ) -> None:
        self.skill, self.quick, self.trials = skill, quick, trials
        self.seeds = range(first_seed, first_seed + (1 if quick else suite.SEEDS))
        self.lessons = skill.trained(quick)
        self.by_few = Search(self.lessons, self.seeds[: suite.SEARCHING_SEEDS], trials)
        self.by_all = Search(self.lessons, self.seeds, trials)

    def wanted(self) -> list[Wanted]:
        """All its runs so far and the next ones."""
        runs = self.by_few.runs(*(rates := self.by_few.rates()))
        if self.by_few.has_run(*rates):
            runs += self.by_all.runs(first := self.by_few.best())
            if self.by_all.has_run(first):
                runs += (search := self.search()).runs(*search.rates())
        return list(dict.fromkeys(runs))

    def search(self) -> Search:
        """The one that decides. Where seeds either solve a task or fail, a few choose badly."""
        chosen = self.by_all.scores(first := self.by_few.best())
        others = [score for lr in self.by_few.rates() for score in self.by_few.scores(lr)]
        in_doubt = max(*chosen, *others) > mean(chosen) + suite.DOUBT
        return replace(self.by_all, also=[first]) if in_doubt else self.by_few

    def at_best(self, lesson: Lesson) -> list[Trial]:
        lr = self.search().best()
        return [self.trials[Wanted(lesson, lr, seed)] for seed in self.seeds]

    def worth_reading(self) -> Wanted | None:
        """The best seed's run of the first lesson, if it has learned enough to be read."""
        runs = [Wanted(self.lessons[0], self.search().best(), seed) for seed in self.seeds]
        best = max(runs, key=lambda run: (self.trials[run].validation, self.trials[run].trained))
        return best if self.trials[best].trained >= _WORTH_READING else None

    def result(self) -> SkillResult:
        labels = [grade.label for grade in self.skill.grades(self.quick)]
        trials = {lesson: self.at_best(lesson) for lesson in self.lessons}
        by_grade = {
            g.label: own for x, own in trials.items() for g in x.grades if g.label in labels
        }
        rates = (search := self.search()).rates()
        return SkillResult(
            search.best(),
            {f"{lr:g}": (score := search.score(lr)) and round(score, 4) for lr in rates},
            {f"{lr:g}": [round(score, 4) for score in search.scores(lr)] for lr in rates},
            {label: [round(t.grades[label], 4) for t in own] for label, own in by_grade.items()},
            [round(trial.trained, 4) for trial in trials[self.lessons[0]]],
            [label for label, own in by_grade.items() if any(trial.improving for trial in own)],
            sum(trial.diverged for own in trials.values() for trial in own),
        )


def train_suite(
    entrant: Entrant, sweeper: Sweeper, modes: Sequence[bool], first_seed: int
) -> list[list[Course]]:
    """The finished course of each skill, for each of `modes`, which say whether it is quick."""
    trials: dict[Wanted, Trial] = {}
    courses = [[Course(s, quick, first_seed, trials) for s in suite.SKILLS] for quick in modes]
    while True:
        wanted = {run: [] for own in courses for course in own for run in course.wanted()}
        if wanted.keys() <= trials.keys():
            return courses
        for run, folder in _finish(entrant, wanted, sweeper).items():
            trials[run] = trials.get(run) or Trial.read(folder, run.lesson)


def analyse(entrant: Entrant, courses: Sequence[Course], sweeper: Sweeper) -> dict[str, Path]:
    """One more round, which opens each skill's best model. It gives those runs' folders."""
    best = {course.skill: run for course in courses if (run := course.worth_reading())}
    # The sweep's list of runs is that of its last round, so the finished ones are named too.
    wanted = {run: [] for course in courses for run in course.wanted()}
    wanted |= {run: [skill.analysis] for skill, run in best.items()}
    folders = _finish(entrant, wanted, sweeper)
    return {skill.name: folders[run] for skill, run in best.items()}


def _finish(
    entrant: Entrant, analyses: Mapping[Wanted, list[str]], sweeper: Sweeper
) -> dict[Wanted, Path]:
    """Bring each run to its end, with the analyses that it names."""
    # The longest first, so that no core is left with one of them at the end.
    ordered = sorted(analyses, key=lambda run: not run.lesson.scored)
    runs = sweeper.run([_sweep(entrant, run, analyses[run]) for run in ordered])
    for swept in runs:
        if swept.status not in ("done", "diverged", "invalid"):
            raise RunError(f"{swept.run_dir} failed, so there is no card: {swept.error}")
    return {run: swept.run_dir for run, swept in zip(ordered, runs, strict=True)}


def _sweep(entrant: Entrant, run: Wanted, analyses: list[str]) -> Sweep:
    lesson = run.lesson
    return Sweep(
        layers=[entrant.layer],
        tasks=lesson.task,
        model_options={name: [value] for name, value in entrant.model_options.items()},
        task_options=lesson.options,
        seeds=[run.seed],
        steps=lesson.steps,
        batch_size=lesson.batch_size,
        lr=run.lr,
        stop_at=lesson.stop_at,
        eval_size=None if lesson.goes_beyond else 4096,
        eval_options=lesson.scored,
        analyze=analyses,
    )
