"""The figures of a card and of the leaderboard."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from zoo.ranking import suite
from zoo.ranking.references import Row, flagged, in_skill
from zoo.ranking.scores import SkillResult
from zoo.report.style import COLOURS, GREY, literal, new_figure

_OWN = COLOURS[1]


def standings(
    rows: list[Row], quick: bool, label: str = "", own: Mapping[str, SkillResult] | None = None
) -> Figure:
    """A line for each layer and a panel for each skill, with any layer of one's own on top."""
    results = [in_skill(rows, skill.name, quick) for skill in suite.SKILLS]
    names = sorted(results[0], key=lambda name: -sum(each[name].score for each in results))
    title = "One seed of each layer" if quick else "Each seed (ticks), their mean and its spread"
    size = (2.3, 1.3 + 0.23 * (len(names) + bool(own)))
    figure, panels = new_figure(title, 1, len(suite.SKILLS), size)
    for panel, skill, others in zip(panels, suite.SKILLS, results, strict=True):
        lines = [(others[name], COLOURS[0]) for name in names]
        if own:
            lines.insert(0, (own[skill.name], _OWN))
            panel.axvline(own[skill.name].score, color=_OWN, alpha=0.4, linewidth=1)
        for y, (result, colour) in enumerate(lines):
            if result.spread:
                panel.plot(result.spread, [y, y], color=colour, alpha=0.35, linewidth=4)
            panel.plot(result.seeds, [y] * len(result.seeds), "|", color=GREY, markersize=5)
            panel.plot(result.score, y, "o", color=colour, markersize=4)
        panel.set(title=skill.name, xlim=(-0.04, 1.04), ylim=(len(lines) - 0.4, -0.6))
        panel.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        panel.set_yticks(range(len(lines)), [""] * len(lines))
    labels = [literal(text, 34) for text in ([label] if own else []) + [*map(flagged, names)]]
    texts = panels[0].set_yticklabels(labels, fontsize=8.5)
    if own:
        texts[0].set(color=_OWN, weight="bold")
    return figure


def rates(results: Mapping[str, SkillResult]) -> Figure:
    """The validation score at each rate tried. A cross is a rate at which every run diverged."""
    figure, panels = new_figure("The search for each skill's rate", 1, len(results), (2.3, 2.5))
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        tried, scores = (
            np.array(list(result.rates), float),
            np.array([*result.rates.values()], float),
        )
        panel.plot(tried, scores, "o-", color=_OWN, markersize=4)
        panel.plot(tried, np.where(np.isnan(scores), 0, np.nan), "x", color=GREY)
        panel.axvline(result.lr, color=GREY, linestyle=":", linewidth=1)
        limits = (suite.RATES[0] / 1.5, suite.RATES[-1] * 1.5)
        panel.set(title=name, xscale="log", xlim=limits, ylim=(-0.05, 1.05), xlabel="rate")
    panels[0].set_ylabel("validation score")
    return figure


def lengths(curves: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """Each seed's score by position, where a skill is scored past the training length."""
    title = "Each seed past the training length (shaded)"
    figure, panels = new_figure(title, 1, len(curves), (5.75, 2.9))
    skills = {skill.name: skill for skill in suite.SKILLS}
    for panel, (name, seeds) in zip(panels, curves.items(), strict=True):
        panel.axvspan(0, skills[name].lessons[0].options["length"], color="0.9")
        for curve in seeds:
            panel.plot(np.arange(len(curve)) + 1, curve, color=_OWN, alpha=0.6, linewidth=1)
        panel.set(title=name, xlabel="position", ylabel="score", xmargin=0, ylim=(-0.25, 1.05))
    return figure
