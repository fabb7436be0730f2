"""The figures of cards, comparisons and the leaderboard, at the width of a paper's column."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from zoo.ranking.leaderboard import frontier
from zoo.ranking.results import SkillResult
from zoo.ranking.significance import Seeds, interval_of_mean
from zoo.ranking.skill import LEVEL, Curve, Skill
from zoo.report.style import COLOURS, GREY, MARKERS, literal, style_panel

COLUMN, PAGE = 3.25, 6.75
"""The widths of a column and of a page of two, in inches."""

_POINTS = 7
_LINE = 0.125
"""The size of all text, and the height of a line of it in inches."""

_FAINT = "0.78"
_OWN_COLOURS = (COLOURS[1], COLOURS[0], *COLOURS[2:])


class Named(NamedTuple):
    """A result that a figure's legend names."""

    label: str
    result: SkillResult


def curve_figure(skill: Skill, named: Sequence[Named], others: Sequence[SkillResult]) -> Figure:
    """The mean curve of each layer. The named ones have a colour, and the range of their seeds."""
    curve, loads = skill.curve, list(skill.curve.points)
    figure, panel = _new_panel(skill.name)
    for result in others:
        if len(seeds := _curves(result)):
            panel.plot(loads, seeds.mean(0), color=_FAINT, linewidth=0.5)
    for index, (label, result) in enumerate(named):
        if len(seeds := _curves(result)):
            style = _style(index) | {"zorder": 3 + len(named) - index}
            panel.plot(
                loads, seeds.mean(0), label=_name(label), markersize=2, linewidth=1.1, **style
            )
            band = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
            panel.fill_between(loads, seeds.min(0), seeds.max(0), **band)
    dotted = {"color": "black", "linestyle": ":", "linewidth": 0.8}
    scored = [seed for _, result in named for seed in result.seeds if seed]
    if not curve.best:
        panel.axhline(LEVEL, **dotted)
        panel.set_ylim(0, 1.03)
    elif scored:
        panel.plot(loads, np.mean([seed.best for seed in scored], 0), label=curve.best, **dotted)
    if curve.trained < loads[-1]:
        panel.axvspan(0, curve.trained, color="0.93", zorder=0, label="as in training")
    panel.set(xlabel=curve.unit, ylabel="loss" if curve.best else "accuracy", xlim=(0, loads[-1]))
    return _with_legend(figure, panel)


def state_figure(
    skill: Skill, named: Sequence[Named], baselines: Mapping[str, SkillResult]
) -> Figure:
    """Each layer's score against the size of its state, with the frontier of the baselines."""
    curve = skill.curve
    figure, panel = _new_panel(skill.name)
    for index, (label, result) in enumerate(named):
        low, high = interval_of_mean(result.scores(curve)) or (0, 0)
        style = _style(index) | {"markersize": 4.5, "linewidth": 1, "linestyle": "none"}
        point = _point(result, curve)
        panel.errorbar(*point, (high - low) / 2, label=_name(label), zorder=4, **style)
    if baselines:
        every = np.array([_point(result, curve) for result in baselines.values()])
        panel.plot(*every.T, "o", color=_FAINT, markersize=2.5)
        best = {label: _point(x, curve) for label, x in frontier(baselines, curve).items()}
        sizes, scores = zip(*best.values(), strict=True)
        last = max([every[:, 0].max(), *(result.state_size for _, result in named)])
        panel.step([*sizes, last], [*scores, scores[-1]], where="post", color=GREY, linewidth=0.8)
        for index, (label, point) in enumerate(best.items()):
            style = {"color": "black", "markerfacecolor": "white", "markeredgewidth": 0.7}
            marker = MARKERS[-1 - index % len(MARKERS)]
            panel.plot(*point, marker, markersize=4, label=_name(label), **style)
    panel.set(xlabel="values in the state", ylabel="score", xscale="log", ylim=(-0.03, 1.05))
    low, high = panel.get_xlim()
    panel.set_xlim(low / 1.5, high * 1.5)
    panel.set_xticks([4**n for n in range(16) if low / 1.5 <= 4**n <= high * 1.5] or [round(low)])
    panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.0f}"))
    panel.xaxis.set_minor_locator(NullLocator())
    return _with_legend(figure, panel)


def seeds_figure(labels: Sequence[str], panels: Mapping[str, Sequence[Seeds]], own: int) -> Figure:
    """A line for each layer, with its seeds (ticks), their mean (dot) and its interval (bar).

    Args:
        labels: The layers.
        panels: By each panel's title, each layer's scores, which may be none.
        own: How many layers at the top have a colour of their own.
    """
    names = [_name(label, 32) for label in labels]
    height = 0.5 + _LINE * len(labels) * max(name.count("\n") + 1 for name in names[: own or 1])
    figure = _new_figure(COLUMN if len(panels) <= 2 else PAGE, height)
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for panel, (title, layers) in zip(axes, panels.items(), strict=True):
        _style_panel(panel, title)
        drawn = {y: seeds for y, seeds in enumerate(layers) if seeds}
        colours = [_style(y)["color"] if y < own else GREY for y in drawn]
        ticks = np.reshape([(x, y) for y, seeds in drawn.items() for x in seeds], (-1, 2))
        ends = [interval_of_mean(seeds) or (seeds[0], seeds[0]) for seeds in drawn.values()]
        means = [fmean(seeds) for seeds in drawn.values()]
        panel.plot(*ticks.T, "|", color="black", markersize=3.5, markeredgewidth=0.5)
        panel.scatter(means, list(drawn), s=7, color=colours, zorder=3)
        if ticks.size and 0 <= ticks[:, 0].min() < 0.5 < ticks[:, 0].max() <= 1.05:
            panel.set(xlim=(-0.06, 1.06), xticks=[0, 0.5, 1], xticklabels=["0", "0.5", "1"])
        panel.hlines(list(drawn), *np.reshape(ends, (-1, 2)).T, colours, linewidth=3, alpha=0.3)
        panel.set(ylim=(len(labels) - 0.4, -0.6), yticks=[])
    axes[0].set_yticks(range(len(labels)), names)
    for index, name in enumerate(axes[0].get_yticklabels()[:own]):
        name.set_color(_style(index)["color"])
    return figure


def _curves(result: SkillResult) -> np.ndarray:
    return np.array([seed.curve for seed in result.seeds if seed])


def _point(result: SkillResult, curve: Curve) -> tuple[int, float]:
    return max(result.state_size, 1), result.score(curve)


def _style(index: int) -> dict[str, Any]:
    colour = _OWN_COLOURS[index % len(_OWN_COLOURS)]
    return {"color": colour, "marker": MARKERS[index % len(MARKERS)]}


def _name(label: str, width: int = 52) -> str:
    return literal(label.replace(" -m ", " "), width)


def _new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=200, layout="constrained")


def _new_panel(title: str) -> tuple[Figure, Any]:
    figure = _new_figure(COLUMN, 2.0)
    panel = figure.subplots()
    _style_panel(panel, title)
    return figure, panel


def _style_panel(panel: Any, title: str) -> None:
    style_panel(panel)
    panel.set_title(literal(title), fontsize=_POINTS + 1)
    panel.tick_params(labelsize=_POINTS, length=2)
    for axis in (panel.xaxis, panel.yaxis):
        axis.label.set_fontsize(_POINTS)


def _with_legend(figure: Figure, panel: Any) -> Figure:
    """Put the legend under the panel, and make the figure as much taller as that needs."""
    handles, names = panel.get_legend_handles_labels()
    if not handles:
        return figure
    columns = 2 if max(map(len, names)) <= 25 else 1
    lines = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(figure.get_figheight() + _LINE * (1 + lines / columns))
    style = {"fontsize": _POINTS, "frameon": False, "labelspacing": 0.25, "columnspacing": 1}
    figure.legend(handles, names, loc="outside lower center", ncols=columns, **style)
    return figure
