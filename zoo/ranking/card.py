"""A card: a layer's results beside the baselines', as JSON and as people read them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from zoo.ranking import suite
from zoo.ranking.document import Section, Summary
from zoo.ranking.figures import Named, seeds_figure, skill_figures
from zoo.ranking.leaderboard import Row, frontier, results_in
from zoo.ranking.results import SkillResult, caveats, with_margin
from zoo.ranking.significance import RESOLUTION, Seeds, Verdict, differences, interval_of_mean
from zoo.ranking.skill import Skill
from zoo.ranking.training import EIGENVALUES
from zoo.report.tables import Table

SCALE = "A score is 0 for a trivial predictor and 1 at best."

_FIGURES = (
    "Each skill has two figures. The first has each layer's mean curve, with the range of its "
    "seeds. The second has each score against the size of the state."
)

_BASELINES = "Other baselines are grey, and the line in the second figure is their frontier."

SEEDS_FIGURE = "Each seed's score (ticks), their mean (dot) and its 95% interval (bar)."

_FRONTIER = "The frontier is the best baseline whose state is no larger."

_WHOLE = (
    f"{SCALE} It is the mean of {{seeds}} seeds, ± half its 95% interval. A baseline is tied "
    f"unless it differs by more than {RESOLUTION} and by Welch's t-test at 5%, with Holm's "
    "correction over the baselines of that skill."
)

_QUICK = (
    f"{SCALE} It is one seed's, at a learning rate that was not searched for, so it is a first "
    "look and no test. A baseline is above or below if all its seeds are, and otherwise level."
)


def skill_to_json(
    skill: Skill, result: SkillResult, baselines: Mapping[str, SkillResult]
) -> dict[str, Any]:
    """docs/ranking.md defines each key."""
    curve, loads = skill.curve, list(skill.curve.points)
    seeds, score, capacity = result.scores(curve), result.score(curve), result.capacity(curve)
    others = {label: baseline.scores(curve) for label, baseline in baselines.items()}
    verdicts = dict(zip(others, _verdicts(seeds, list(others.values())), strict=True))
    interval, rival = interval_of_mean(seeds), _rival(skill, result, baselines)
    standing = {
        "score": score,
        "interval": interval and list(interval),
        "rank": 1 + sum(round(fmean(x), 2) > round(score, 2) for x in others.values()),
        "above": [label for label in others if verdicts[label] == "worse"],
        "ties": [label for label in others if verdicts[label] == "unclear"],
        "below": [label for label in others if verdicts[label] == "better"],
        "capacity": capacity if math.isfinite(capacity) else None,
        "words": result.capacity_in_phrase(curve),
    }
    return {
        **(dict.fromkeys(standing) if result.lr is None else standing),
        "of": len(baselines) + 1,
        "seeds": seeds,
        "frontier": rival and {"label": rival, "score": baselines[rival].score(curve)},
        "loads": loads,
        "curves": [seed and seed.curve for seed in result.seeds],
        "state_size": result.state_size,
        "steps": skill.steps,
        "batch_size": skill.batch_size,
        "steps_per_second": result.steps_per_second,
        "lr": result.lr,
        "validation_losses": {f"{lr:g}": loss for lr, loss in result.search.items()},
        "at_edge": result.at_edge(skill),
        "diverged": result.diverged,
        "caveats": caveats(skill, result),
        "algorithm": result.findings.get(skill.analysis or ""),
    }


def _verdicts(own: Seeds, others: Sequence[Seeds]) -> list[Verdict]:
    """A single seed allows no test. It is only placed among each baseline's seeds."""
    if len(own) > 1:
        return [x.verdict for x in differences([(own, other) for other in others])]

    def place(other: Seeds) -> Verdict:
        if own[0] > max(other) + RESOLUTION:
            return "better"
        return "worse" if own[0] < min(other) - RESOLUTION else "unclear"

    return [place(other) for other in others]


def _rival(skill: Skill, result: SkillResult, baselines: Mapping[str, SkillResult]) -> str | None:
    """The best baseline whose state is no larger."""
    best = frontier(baselines, skill.curve)
    return next((x for x in reversed(best) if best[x].state_size <= result.state_size), None)


def eigenvalues_to_json(results: Mapping[Skill, SkillResult]) -> dict[str, Any] | None:
    """`None` unless the skill that gives them was trained."""
    for skill, result in results.items():
        if words := result.findings.get(EIGENVALUES):
            return {"skill": skill.name, "words": words, **(result.eigenvalues or {})}
    return None


def eigenvalues_in_words(found: Mapping[str, Any]) -> str:
    words = found["words"][0].lower() + found["words"][1:]
    if "largest_modulus" in found:
        return f"After training on {found['skill']}, {words}"
    return f"There are no eigenvalues to give: {words}"


def state_in_words(size: Mapping[str, Any]) -> str:
    if not size["streams"]:
        return "not exposed, so counted as growing with the input"
    values = f"{size['state_size']:,} values"
    if size["state_grows"]:
        return f"{values} at {suite.STATE_LENGTH} tokens, growing with the input"
    return values


def budget_in_words(optimizer: str, skills: Sequence[Mapping[str, Any]]) -> str:
    def span(key: str) -> str:
        least, most = min(x[key] for x in skills), max(x[key] for x in skills)
        return f"{least:,}" if least == most else f"{least:,} to {most:,}"

    return f"Trained with {optimizer} for {span('steps')} steps of {span('batch_size')} sequences."


def summary(card: Mapping[str, Any]) -> Summary:
    """From the card's JSON."""
    skills = card["skills"]
    heading = (
        f"Suite {card['suite']}: {card['layers']} layers of width {card['width']}, with "
        f"{card['parameters']:,} parameters. State: {state_in_words(card)}. "
        f"{budget_in_words(card['optimizer'], list(skills.values()))}"
    )
    seeds = max(len(skill["seeds"]) for skill in skills.values())
    method = _QUICK if card["quick"] else _WHOLE.format(seeds=seeds)
    rank = "above, level, below" if card["quick"] else "rank"
    columns = ["skill", "score", "capacity", rank, "frontier", "lr"]
    rows = [[name, *_cells(skill, card["quick"])] for name, skill in skills.items()]
    notes = []
    for name, skill in skills.items():
        if sentences := [*skill["caveats"], *filter(None, [skill["algorithm"]])]:
            notes.append(f"{name}: {' '.join(sentences)}")
    if eigenvalues := card["eigenvalues"]:
        notes.append(eigenvalues_in_words(eigenvalues))
    table = Table(f"{method} {_FRONTIER}", columns, rows)
    return Summary(card["label"], heading, [table], [x["command"] for x in skills.values()], notes)


def _cells(skill: Mapping[str, Any], quick: bool) -> list[str]:
    if skill["score"] is None:
        return ["diverged", "–", "–", "–", "–"]
    if skill["of"] == 1:
        rank = "–"
    elif quick:
        rank = ", ".join(str(len(skill[key])) for key in ("above", "ties", "below"))
    else:
        rank = f"{skill['rank']} of {skill['of']}"
        if skill["ties"]:
            rank += f", tied with {len(skill['ties'])}"
    rival = skill["frontier"]
    best = f"{rival['score']:.2f} {rival['label']}" if rival else "–"
    return [with_margin(skill["seeds"]), skill["words"], rank, best, f"{skill['lr']:g}"]


def sections(
    card: Mapping[str, Any], label: str, results: Mapping[Skill, SkillResult], rows: Sequence[Row]
) -> list[Section]:
    """The page after its summary. `label` names the layer in the figures."""
    panels = {
        skill.name: [x.scores(skill.curve), *row_scores(rows, skill)]
        for skill, x in results.items()
    }
    seeds = seeds_figure([label, *(row.label for row in rows)], panels, own=1)
    found = [Section("Seeds", [f"{SEEDS_FIGURE} {figures_in_words(rows)}"], {"seeds": seeds})]
    for skill, result in results.items():
        baselines = results_in(rows, skill)
        rivals = dict.fromkeys([*list(baselines)[:1], _rival(skill, result, baselines)])
        figures = skill_figures(skill, [Named(label, result)], baselines, filter(None, rivals))
        paragraphs = _paragraphs(skill, card["skills"][skill.name], card["quick"])
        found.append(Section(skill.name, paragraphs, figures, result.figures))
    return found


def figures_in_words(rows: Sequence[Row]) -> str:
    return f"{_FIGURES} {_BASELINES}" if rows else _FIGURES


def row_scores(rows: Sequence[Row], skill: Skill) -> list[list[float]]:
    """Each row's seeds, which are none if it lacks the skill."""
    results = (row.skills.get(skill.name) for row in rows)
    return [result.scores(skill.curve) if result else [] for result in results]


def _paragraphs(skill: Skill, content: Mapping[str, Any], quick: bool) -> list[str]:
    training = f"{skill.steps:,} steps of {skill.batch_size} sequences"
    if speed := content["steps_per_second"]:
        training += f", at {speed:,.0f} steps a second"
    tried = ", ".join(
        f"diverged at {lr}" if loss is None else f"{loss:.3g} at {lr}"
        for lr, loss in content["validation_losses"].items()
    )
    paragraphs = [
        f"The task: {skill.description}. {training}. The validation loss by learning rate: {tried}."
    ]
    for key, words in (("above", "Above it"), ("ties", "Level" if quick else "Tied")):
        if content[key]:
            paragraphs.append(f"{words}: {', '.join(content[key])}.")
    return paragraphs
