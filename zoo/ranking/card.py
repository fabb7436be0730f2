"""A card as people read it: a heading, a table, and a page with figures."""

from collections.abc import Mapping
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from zoo.ranking import suite
from zoo.ranking.candidate import MEASURED_LENGTH, SPEED_BASELINE
from zoo.ranking.leaderboard import CANDIDATE_COLOUR, Row, scores_figure
from zoo.ranking.results import SkillResult
from zoo.ranking.training import Finding, SkillRuns
from zoo.report.style import GREY, new_figure, render
from zoo.report.tables import Table
from zoo.report.writing import encode, template


def heading(card: Mapping[str, Any]) -> str:
    """The lines under the layer's name, from the card's JSON."""
    seeds = "one seed at the easiest difficulty" if card["quick"] else f"{suite.SEEDS} seeds"
    return (
        f"Suite {card['suite']}, {seeds}. {card['layers']} layers of width {card['width']}, with "
        f"{card['parameters']:,} parameters and a state of {card['state_size']:,} values after "
        f"{MEASURED_LENGTH} tokens. It trains {card['speed']:g} times as fast as "
        f"{SPEED_BASELINE} here."
    )


def summary(card: Mapping[str, Any]) -> Table:
    """A row for each skill, from the card's JSON."""
    columns = ["skill", "score", "spread", "rank", "learning rate", "by difficulty"]
    if card["quick"]:
        columns.remove("spread")
    rows = []
    for name, skill in card["skills"].items():
        cells = {"skill": name, "score": "diverged"}
        if skill["score"] is not None:
            rank = f"{skill['rank']} of {skill['of']}"
            if skill["ties"]:
                rank += f", tied with {len(skill['ties'])}"
            means = (f"{label}: {mean(scores):.2f}" for label, scores in skill["grades"].items())
            cells |= {
                "score": f"{skill['score']:.2f}",
                "spread": " to ".join(f"{end:.2f}" for end in skill["spread"] or ()),
                "rank": rank if skill["of"] > 1 else "–",
                "learning rate": f"{skill['lr']:g}",
                "by difficulty": ", ".join(means),
            }
        rows.append([cells.get(column, "") for column in columns])
    return Table("", columns, rows)


def page(
    card: Mapping[str, Any],
    skills: Mapping[str, SkillRuns],
    findings: Mapping[str, Finding],
    baselines: list[Row],
) -> str:
    """The card as HTML that needs no other file."""
    results = {name: runs.result() for name, runs in skills.items()}
    figures = {
        "Scores": scores_figure(baselines, quick=card["quick"], candidate=(card["label"], results)),
        "Length generalisation": _positions_figure(skills),
        "Learning rates": _search_figure(results),
    }
    return template("ranking/card.html").render(
        title=card["label"],
        card=card,
        heading=heading(card),
        table=summary(card),
        descriptions={skill.name: skill.description for skill in suite.SKILLS},
        figures={name: render(figure) for name, figure in figures.items()},
        findings=findings,
        encode=encode,
    )


def _positions_figure(skills: Mapping[str, SkillRuns]) -> Figure:
    title = "Each seed's score by position. The training length is shaded."
    shown = [skill for skill in suite.SKILLS if skill.tasks[0].extrapolates]
    figure, panels = new_figure(title, 1, len(shown), (5.75, 2.9))
    for panel, skill in zip(panels, shown, strict=True):
        panel.axvspan(0, skill.tasks[0].length, color="0.9")
        for seed in skills[skill.name].final(skill.tasks[0]):
            positions = range(1, len(seed.by_position) + 1)
            panel.plot(positions, seed.by_position, color=CANDIDATE_COLOUR, alpha=0.6, lw=1)
        panel.set(title=skill.name, xlabel="position", ylabel="score")
        panel.set(xmargin=0, ylim=(-0.25, 1.05))
    return figure


def _search_figure(results: Mapping[str, SkillResult]) -> Figure:
    title = "The dotted line is the chosen learning rate. At a cross, every run diverged."
    figure, panels = new_figure(title, 1, len(results), (2.3, 2.5))
    limits = (suite.LEARNING_RATES[0] / 1.5, suite.LEARNING_RATES[-1] * 1.5)
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        lrs, scores = np.array(list(result.validation.items()), float).T  # None becomes NaN.
        panel.plot(lrs, scores, "o-", color=CANDIDATE_COLOUR, markersize=4)
        panel.plot(lrs, np.where(np.isnan(scores), 0, np.nan), "x", color=GREY)
        panel.axvline(result.lr, color=GREY, linestyle=":", linewidth=1)
        panel.set(title=name, xlabel="learning rate")
        panel.set(xscale="log", xlim=limits, ylim=(-0.05, 1.05))
    panels[0].set_ylabel("validation score")
    return figure
