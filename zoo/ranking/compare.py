"""`zoo.compare`: train several arms alike, and test each against the first."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from pydantic import Field

from zoo._validation import Count, Positive, parse
from zoo.config import SETTINGS
from zoo.errors import ZooError, require_choice
from zoo.experiments.sweeping import Sweeper
from zoo.ranking import card, comparison, document, leaderboard, suite
from zoo.ranking.candidate import Candidate, spelled
from zoo.ranking.comparison import Metric
from zoo.ranking.results import SkillResult
from zoo.ranking.selection import choose_seeds, choose_skills, default_folder, lengths_to_check
from zoo.ranking.significance import MAX_SEEDS
from zoo.ranking.skill import Skill
from zoo.ranking.training import Trial, drive
from zoo.registry import loading
from zoo.registry.provenance import one_version
from zoo.task import Task

_STEM = "comparison"

_EXECUTION = ("device", "workers", "cluster", "progress")

_FIRST_OPTION = re.compile(r"\s+(?:-m\s|[^\s=/]+=)")


@one_version()
def compare(
    *arms: Any,
    skills: Sequence[str] | None = None,
    task: Any = None,
    task_options: Mapping[str, Any] | None = None,
    metric: str | None = None,
    match: str = "parameters",
    parameters: int | None = None,
    seeds: int | None = None,
    seed: int = 0,
    budget: float = 1,
    out: str | Path | None = None,
    on_skill: Callable[[str], None] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train layers at one size on the same data, and say whether each is better than the first.

    Each arm gets its own learning rate. Finished runs are reused, so a second call continues where
    the first was stopped, and one with more seeds trains only those.

    Example:
        ```python
        found = zoo.compare("deltanet", "deltanet negative=true", skills=["parity"])
        found["skills"]["parity"]["differences"][0]["verdict"]
        ```

    Args:
        *arms: Two or more. Each is a layer as `rank` takes it, text such as `"gla heads=4"`, or a
            pair of a layer and its options.
        skills: The names of the skills to train, if not all.
        task: Train on this task in place of the skills: a name, a path or a factory.
        task_options: That task's options.
        metric: The held-out metric of that task to compare, if not `loss`.
        match: `parameters`, or `state` to match the size of the state as well.
        parameters: The size of the first arm without its embedding and readout, if not the suite's.
        seeds: How many seeds of each arm are scored, if not five.
        seed: The first seed.
        budget: A factor on the number of steps.
        out: The folder of the runs and the results. By default it is that of the first arm's card.
        on_skill: Called as each arm ends a skill, with a line that gives its result.
        **settings: Any training setting of `zoo.train`; `lr` then replaces the search. Also
            `device`, `workers`, `cluster` and `progress`, as for `run_sweep`.

    Returns:
        The contents of `comparison.json`.
    """
    execution = {name: settings.pop(name) for name in _EXECUTION if name in settings}
    for name in settings:
        require_choice("setting", name, SETTINGS)
    settings = {name: value for name, value in settings.items() if value is not None}
    layers = [_read_arm(arm) for arm in arms]
    if len(layers) < 2:
        raise ZooError('give two or more arms, as in: zoo compare gla "gla heads=4"')
    if task is None and (task_options or metric):
        raise ZooError("-t and --metric need --task, since a skill has its own options and score.")
    if task is not None and skills:
        raise ZooError("give --skill or --task, but not both.")
    require_choice("match", match, ("parameters", "state"))
    size = parse(Count, suite.PARAMETERS if parameters is None else parameters, "parameters")
    count = suite.SEEDS if seeds is None else seeds
    scored = choose_seeds(seed, parse(Annotated[Count, Field(ge=2, le=MAX_SEEDS)], count, "seeds"))
    budget = parse(Positive, budget, "budget")
    if str(settings.get("lr")).strip().lower() == "auto":
        del settings["lr"]
    folder = Path(out or default_folder(*layers[0])).expanduser()

    with loading.pinned(), closing(Sweeper(folder, curves=False, **execution)) as sweeper:
        sweeper.start()
        candidates = _matched(layers, size)
        if match == "state":
            candidates = _with_least_state(candidates)
        if task is None:
            chosen, own_metric = choose_skills(skills), None
        else:
            skill, own_metric = _on_task(task, task_options or {}, metric, candidates[0], settings)
            chosen = [skill]
        chosen = [_with_budget(skill, candidates[0], settings, budget) for skill in chosen]
        document.check_folder(folder, _STEM, chosen)
        lengths = lengths_to_check(chosen)
        for candidate in candidates:
            candidate.check(lengths)
        rule = "fixed" if "lr" in settings else "search"
        trials = [Trial(x, skill, scored, rule) for skill in chosen for x in candidates]
        results = _train(sweeper, trials, own_metric, on_skill)

    flags = {
        "task": task and chosen[0].name,
        "metric": metric,
        "match": match if match == "state" else None,
        "parameters": parameters,
        "seeds": seeds,
        "seed": seed or None,
        "budget": None if budget == 1 else f"{budget:g}",
    }
    names = _short_labels(candidates)
    content = {
        "arms": [
            {
                "label": candidate.label,
                "name": names[arm],
                **asdict(candidate.size),
                "eigenvalues": card.eigenvalues_to_json({x: results[x][arm] for x in chosen}),
            }
            for arm, candidate in enumerate(candidates)
        ],
        "skills": comparison.skills_to_json(results, own_metric),
        "suite": suite.VERSION,
        "match": match,
        "optimizer": results[chosen[0]][0].optimizer,
        "searched": rule == "search",
        "command": _command(candidates, chosen if skills else [], task_options, flags | settings),
        "page": str(folder / f"{_STEM}.html"),
    }
    is_as_in_suite = task is None and not settings and (size, budget) == (suite.PARAMETERS, 1)
    rows = leaderboard.read_rows() if is_as_in_suite else []
    sections = comparison.sections(content, results, rows)
    document.write(folder, _STEM, content, comparison.summary(content), sections)
    return content


def _train(
    sweeper: Sweeper,
    trials: Sequence[Trial],
    metric: Metric | None,
    on_skill: Callable[[str], None] | None,
) -> comparison.Results:
    ended: dict[int, SkillResult] = {}
    for index, result in drive(sweeper, enumerate(trials)):
        ended[index], trial = result, trials[index]
        if on_skill:
            words = comparison.in_words(trial.skill, result, metric)
            on_skill(f"{trial.skill.name}, {trial.candidate.label}: {words}")
    results: dict[Skill, list[SkillResult]] = {}
    for index, trial in enumerate(trials):
        results.setdefault(trial.skill, []).append(ended[index])
    return results


def _read_arm(arm: Any) -> tuple[Any, dict[str, Any]]:
    """An arm's layer and its options."""
    if isinstance(arm, tuple) and len(arm) == 2 and isinstance(arm[1], Mapping):
        return arm[0], dict(arm[1])
    if not isinstance(arm, str):
        return arm, {}
    found = _FIRST_OPTION.search(arm)
    if not found:
        return arm, {}
    try:
        words = [word for word in shlex.split(arm[found.start() :]) if word != "-m"]
    except ValueError:
        raise ZooError(f"the arm '{arm}' has a quotation mark that is not closed.") from None
    for word in words:
        if "=" not in word[1:]:
            raise ZooError(
                f"an arm is a layer and then KEY=VALUE options, but '{arm}' has '{word}'."
            )
    return arm[: found.start()], dict(word.split("=", 1) for word in words)


def _matched(layers: Sequence[tuple[Any, Mapping[str, Any]]], parameters: int) -> list[Candidate]:
    """The later arms follow the first one's size, so that a small variant of it keeps its width."""
    first = Candidate.matched(*layers[0], parameters)
    return [first, *(Candidate.matched(*layer, first.size.parameters) for layer in layers[1:])]


def _with_least_state(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Narrow all to the smallest state, since a wider layer would leave no room for an MLP."""
    for candidate in candidates:
        if candidate.size.state_grows:
            raise ZooError(
                f"the state of {candidate.label} grows with the input, so --match state does not "
                "apply to it."
            )
        if not candidate.size.state_size:
            raise ZooError(
                f"{candidate.label} has no state, so --match state does not apply to it."
            )
    least = min(candidate.size.state_size for candidate in candidates)
    parameters = candidates[0].size.parameters
    return [
        x if x.size.state_size == least else x.with_state(least, parameters) for x in candidates
    ]


def _on_task(
    task: Any,
    options: Mapping[str, Any],
    metric: str | None,
    first: Candidate,
    settings: Mapping[str, Any],
) -> tuple[Skill, Metric]:
    """The task as a skill with the budget that `zoo train` gives the first arm, and its metric."""
    job = first.job_on(task, options, settings)
    recipe, name = job.config.recipe, (metric or "loss").strip().lower()
    require_choice("metric", name, _metrics(job.task_outline))
    stage = recipe.stages[0]
    skill = Skill(job.task.name, "", task, options, recipe.steps, stage.batch_size, stage.lr)
    return skill, Metric(name, name in job.task_outline.objective.maximised)


def _with_budget(
    skill: Skill, first: Candidate, settings: Mapping[str, Any], budget: float
) -> Skill:
    """The skill under the user's settings, which planning a job checks and converts."""
    own = {"steps": skill.steps, "batch_size": skill.batch_size, "lr": skill.lr}
    recipe = first.job_on(skill.task, skill.options, own | dict(settings)).config.recipe
    return replace(
        skill,
        steps=max(1, round(budget * recipe.steps)),
        batch_size=recipe.stages[0].batch_size,
        lr=recipe.stages[0].lr,
        settings={**skill.settings, **{k: v for k, v in settings.items() if k not in own}},
    )


def _metrics(task: Task) -> list[str]:
    def metrics(task: Task) -> dict[str, Any]:
        targets = task.sample(jax.random.key(0)).targets
        return task.objective(jnp.zeros((len(targets), task.out_size)), targets)

    return [*eqx.filter_eval_shape(metrics, task), *task.objective.throughout()]


def _short_labels(candidates: Sequence[Candidate]) -> list[str]:
    """Without paths, unless only those tell the arms apart."""
    short, whole = [x.short_label for x in candidates], [x.label for x in candidates]
    return short if len(set(short)) == len(set(whole)) else whole


def _command(
    candidates: Sequence[Candidate],
    skills: Sequence[Skill],
    task_options: Mapping[str, Any] | None,
    flags: Mapping[str, Any],
) -> str:
    words = ["zoo", "compare", *(candidate.label for candidate in candidates)]
    for skill in skills:
        words += ["--skill", skill.name]
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    for pair in spelled(task_options or {}):
        words += ["-t", pair]
    return shlex.join(words)
