"""A comparison: each arm's results against the first's, as JSON and as people read them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, NamedTuple

from zoo.ranking import card
from zoo.ranking.document import Section, Summary
from zoo.ranking.figures import Named, seeds_figure, skill_figures
from zoo.ranking.leaderboard import Row, results_in
from zoo.ranking.results import SkillResult, caveats, with_margin
from zoo.ranking.significance import MAX_SEEDS, RESOLUTION, difference_in_words, differences
from zoo.ranking.skill import NO_CURVE, Skill
from zoo.report.tables import Table

Results = Mapping[Skill, Sequence[SkillResult]]
"""Each arm's result, for each skill."""

_RELATIVE_RESOLUTION = 0.001
"""For a task's own metric, whose scale is unknown: a share of the first arm's mean."""

_UNTESTED = {
    "mean": None,
    "interval": None,
    "verdict": "unclear",
    "negligible": False,
    "seeds_needed": None,
}


class Metric(NamedTuple):
    """What is compared on a task outside the suite."""

    name: str
    maximised: bool


def _seeds(skill: Skill, result: SkillResult, metric: Metric | None) -> list[Any]:
    """A seed that diverged scores 0 in a skill. A task's metric has no such value."""
    if metric is None:
        return result.scores(skill.curve)
    return [seed and seed.held_out[metric.name] for seed in result.seeds]


def in_words(skill: Skill, result: SkillResult, metric: Metric | None) -> str:
    if metric is None:
        return result.in_words(skill.curve)
    return f"{metric.name} {_mean(_seeds(skill, result, metric), '.4g')}"


def skills_to_json(results: Results, metric: Metric | None) -> dict[str, dict[str, Any]]:
    """docs/comparing.md defines each key. All the differences are one family for Holm's method."""
    seeds = {skill: [_seeds(skill, x, metric) for x in arms] for skill, arms in results.items()}
    pairs = {
        (skill, arm): (own, arms[0])
        for skill, arms in seeds.items()
        for arm, own in enumerate(arms)
        if arm and None not in (*own, *arms[0])
    }
    resolution, maximised = RESOLUTION, True
    if metric and pairs:
        _, first = next(iter(pairs.values()))
        resolution, maximised = _RELATIVE_RESOLUTION * abs(fmean(first)), metric.maximised
    tested = differences(list(pairs.values()), resolution, maximised)
    found = {
        key: asdict(x) | {"interval": list(x.interval)}
        for key, x in zip(pairs, tested, strict=True)
    }
    return {
        skill.name: {
            "metric": metric.name if metric else "score",
            "maximised": metric.maximised if metric else True,
            "seeds": seeds[skill],
            "differences": [found.get((skill, arm), _UNTESTED) for arm in range(1, len(arms))],
            "words": [None if metric else x.capacity_in_phrase(skill.curve) for x in arms],
            "steps": skill.steps,
            "batch_size": skill.batch_size,
            "steps_per_second": [x.steps_per_second for x in arms],
            "lr": [x.lr for x in arms],
            "diverged": [x.diverged for x in arms],
            "caveats": [caveats(skill, x) for x in arms],
        }
        for skill, arms in results.items()
    }


def summary(content: Mapping[str, Any]) -> Summary:
    """From the comparison's JSON."""
    arms, skills = content["arms"], content["skills"]
    heading = (
        f"{card.budget_in_words(content['optimizer'], list(skills.values()))} Every arm has the "
        f"same data{', and its own learning rate' if content['searched'] else ''}."
    )
    notes = [
        f"{name}, {arm['name']}: {' '.join(sentences)}"
        for name, skill in skills.items()
        for arm, sentences in zip(arms, skill["caveats"], strict=True)
        if sentences
    ]
    for arm in arms:
        if found := arm["eigenvalues"]:
            notes.append(f"{arm['name']}: {card.eigenvalues_in_words(found)}")
    scores = _scores_table(content)
    title = f"{', '.join(arm['label'] for arm in arms[1:])} against {arms[0]['label']}"
    commands = [content["command"]] * len(scores.rows)
    return Summary(title, heading, [_arms_table(content), scores], commands, notes)


def _arms_table(content: Mapping[str, Any]) -> Table:
    rows = []
    for index, arm in enumerate(content["arms"]):
        speeds = [x["steps_per_second"][index] for x in content["skills"].values()]
        speed = f"{fmean(speeds):,.0f}" if all(speeds) else "–"
        sizes = [f"{arm[key]:,}" for key in ("layers", "width", "mlp_ratio", "parameters")]
        rows.append([arm["name"], *sizes, card.state_in_words(arm), speed])
    columns = ["arm", "layers", "width", "MLP ratio", "parameters", "state", "steps a second"]
    matched = "parameters and in state" if content["match"] == "state" else "parameters"
    return Table(f"The arms, matched in {matched}.", columns, rows)


def _scores_table(content: Mapping[str, Any]) -> Table:
    skills, rows = content["skills"], []
    some = next(iter(skills.values()))
    is_task = some["metric"] != "score"
    for name, skill in skills.items():
        for index, arm in enumerate(content["arms"]):
            row = ["" if index else name, arm["name"]]
            row.append(_mean(skill["seeds"][index], ".4g" if is_task else ".2f"))
            row.append(f"{skill['lr'][index]:g}" if skill["lr"][index] else "–")
            if index:
                row += _difference_cells(skill["differences"][index - 1], is_task)
            else:
                row += ["", ""]
            rows.append(row)
    columns = ["task" if is_task else "skill", "arm", some["metric"], "lr", "difference", "verdict"]
    return Table(_method(skills), columns, rows)


def _method(skills: Mapping[str, Any]) -> str:
    some = next(iter(skills.values()))
    if some["metric"] == "score":
        scale, least = f"{card.SCALE} It is", f"{RESOLUTION}"
    else:
        better = "Higher" if some["maximised"] else "Lower"
        scale = f"{better} is better. The held-out {some['metric']} is"
        least = f"{_RELATIVE_RESOLUTION:.1%} of the first arm's mean"
    count = sum(x["mean"] is not None for skill in skills.values() for x in skill["differences"])
    holm = f", widened by Holm's correction over all {count} differences" if count > 1 else ""
    return (
        f"{scale} the mean of {len(some['seeds'][0])} seeds, ± half its 95% interval. A difference "
        f"from the first arm has Welch's 95% interval{holm}, and at least ±{least}. The verdict is "
        "unclear if that holds 0."
    )


def _mean(seeds: Sequence[Any], form: str) -> str:
    return "diverged" if None in seeds else with_margin(seeds, form)


def _difference_cells(difference: Mapping[str, Any], is_task: bool) -> list[str]:
    if difference["mean"] is None:
        return ["–", "unclear: seeds diverged"]
    form = "+.3g" if is_task else "+.3f"
    verdict, needed = difference["verdict"], difference["seeds_needed"]
    if difference["negligible"]:
        verdict += ": negligible"
    elif needed:
        verdict += f": needs {'over' if needed == MAX_SEEDS else 'about'} {needed:,} seeds"
    return [difference_in_words(difference["mean"], difference["interval"], form), verdict]


def sections(content: Mapping[str, Any], results: Results, rows: Sequence[Row]) -> list[Section]:
    """The page after its summary."""
    labels, panels = [arm["name"] for arm in content["arms"]], {}
    for name, skill in content["skills"].items():
        title = name if skill["metric"] == "score" else f"{skill['metric']} on {name}"
        panels[title] = [[x for x in seeds if x is not None] for seeds in skill["seeds"]]
    is_task = any(skill.curve is NO_CURVE for skill in results)
    seeds = {"seeds": seeds_figure(labels, panels, own=len(labels), are_scores=not is_task)}
    if is_task:
        return [Section("Seeds", [card.SEEDS_FIGURE], seeds)]
    found = [Section("Seeds", [f"{card.SEEDS_FIGURE} {card.figures_in_words(rows)}"], seeds)]
    for skill, arms in results.items():
        figures = skill_figures(skill, list(map(Named, labels, arms)), results_in(rows, skill))
        found.append(Section(skill.name, [f"The task: {skill.description}."], figures))
    return found
