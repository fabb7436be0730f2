"""The figures of cards, comparisons and the leaderboard, at the width of a paper's column."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from zoo.ranking.document import figure_name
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

_DPI = 200
_FAINT = "0.78"
_OWN_COLOURS = (COLOURS[1], COLOURS[0], *COLOURS[2:])


class Named(NamedTuple):
    """A result that a figure's legend names."""

    label: str
    result: SkillResult


def skill_figures(
    skill: Skill,
    own: Sequence[Named],
    baselines: Mapping[str, SkillResult],
    highlighted: Iterable[str] = (),
) -> dict[str, Figure]:
    """A skill's two figures by name. The `highlighted` baselines' curves have a colour too."""
    named = [*own, *(Named(label, baselines[label]) for label in highlighted)]
    return {
        figure_name(skill, "curve"): _curve_figure(skill, named, list(baselines.values())),
        figure_name(skill, "state"): _state_figure(skill, own, baselines),
    }


def _curve_figure(skill: Skill, named: Sequence[Named], others: Sequence[SkillResult]) -> Figure:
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
        panel.axhline(LEVEL, label=f"{LEVEL:.0%}", **dotted)
        panel.set_ylim(0, 1.03)
    elif scored:
        panel.plot(loads, np.mean([seed.best for seed in scored], 0), label=curve.best, **dotted)
    if curve.trained < loads[-1]:
        panel.axvspan(0, curve.trained, color="0.93", zorder=0, label="as in training")
    panel.set(xlabel=curve.unit, ylabel="loss" if curve.best else "accuracy", xlim=(0, loads[-1]))
    return _with_legend(figure, panel)


def _state_figure(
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
            marker = MARKERS[index % len(MARKERS)]
            panel.plot(*point, marker, markersize=4, label=_name(label), **style)
    panel.set(xlabel="values in the state after a scored sequence", ylabel="score", xscale="log")
    scores = [x.score(curve) for x in (*baselines.values(), *(own.result for own in named))]
    panel.set_ylim(-0.03, 0.05 + max(1, *scores))
    low, high = panel.get_xlim()
    panel.set_xlim(low / 1.5, high * 2)
    panel.set_xticks([4**n for n in range(16) if low / 1.5 <= 4**n <= high * 1.5] or [round(low)])
    panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.0f}"))
    panel.xaxis.set_minor_locator(NullLocator())
    return _with_legend(figure, panel)


def seeds_figure(
    labels: Sequence[str], panels: Mapping[str, Sequence[Seeds]], own: int, are_scores: bool = True
) -> Figure:
    """A line for each layer, with its seeds (ticks), their mean (dot) and its interval (bar).

    Args:
        labels: The layers.
        panels: By each panel's title, each layer's scores, which may be none.
        own: How many layers at the top have a colour of their own.
        are_scores: Whether they run from 0 to 1, as a skill's do.
    """
    width, letters = (COLUMN, 24) if len(panels) <= 2 else (PAGE, 36)
    names = [_name(label, letters) for label in labels]
    tops = np.cumsum([0, *(name.count("\n") + 1 for name in names)])
    heights = ((tops[:-1] + tops[1:]) / 2).tolist()
    figure = Figure((width, 0.6 + _LINE * tops[-1]), dpi=_DPI, layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for panel, (title, layers) in zip(axes, panels.items(), strict=True):
        _style_panel(panel, title)
        panel.hlines(heights, 0, 1, "0.92", transform=panel.get_yaxis_transform(), linewidth=0.5)
        _draw_seeds(panel, layers, heights, own)
        panel.set(ylim=(tops[-1] + 0.2, -0.2), yticks=[])
        if are_scores:
            panel.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
            panel.set_xlim(-0.06, 0.06 + max([1, *(x for seeds in layers for x in seeds)]))
    axes[0].set_yticks(heights, names)
    for index, name in enumerate(axes[0].get_yticklabels()[:own]):
        name.set_color(_style(index)["color"])
    return figure


def _draw_seeds(panel: Any, layers: Sequence[Seeds], heights: Sequence[float], own: int) -> None:
    drawn = [index for index, seeds in enumerate(layers) if seeds]
    if not drawn:
        return
    ys, means = [heights[i] for i in drawn], [fmean(layers[i]) for i in drawn]
    colours = [_style(i)["color"] if i < own else GREY for i in drawn]
    ticks = np.array([(x, heights[i]) for i in drawn for x in layers[i]])
    ends = np.array([interval_of_mean(layers[i]) or 2 * [layers[i][0]] for i in drawn])
    panel.hlines(ys, *ends.T, colours, linewidth=3, alpha=0.3)
    panel.plot(*ticks.T, "|", color="black", markersize=3.5, markeredgewidth=0.5)
    panel.scatter(means, ys, s=7, color=colours, zorder=3)
    if own and drawn[0] == 0:
        panel.axvline(means[0], color=colours[0], linewidth=0.6, alpha=0.6)
    panel.locator_params("x", nbins=3)


def _curves(result: SkillResult) -> np.ndarray:
    return np.array([seed.curve for seed in result.seeds if seed])


def _point(result: SkillResult, curve: Curve) -> tuple[int, float]:
    return max(result.state_size, 1), result.score(curve)


def _style(index: int) -> dict[str, Any]:
    colour = _OWN_COLOURS[index % len(_OWN_COLOURS)]
    return {"color": colour, "marker": MARKERS[index % len(MARKERS)]}


def _name(label: str, width: int = 48) -> str:
    return literal(label.replace(" -m ", " "), width)


def _new_panel(title: str) -> tuple[Figure, Any]:
    figure = Figure(dpi=_DPI)
    panel = figure.subplots()
    _style_panel(panel, title)
    return figure, panel


def _style_panel(panel: Any, title: str) -> None:
    style_panel(panel)
    panel.set_title(literal(title), fontsize=_POINTS)
    panel.tick_params(labelsize=_POINTS, length=2)
    for axis in (panel.xaxis, panel.yaxis):
        axis.label.set_fontsize(_POINTS)


def _with_legend(figure: Figure, panel: Any) -> Figure:
    """Put the legend under the panel. Fixed margins take half the time of a layout engine."""
    handles, names = panel.get_legend_handles_labels()
    columns = 2 if max(map(len, names), default=0) <= 24 else 1
    lines = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
    bottom = 0.42 + _LINE * lines
    height = bottom + 1.65
    figure.set_size_inches(COLUMN, height)
    figure.subplots_adjust(left=0.15, right=0.96, bottom=bottom / height, top=1 - 0.22 / height)
    style = {"fontsize": _POINTS, "frameon": False, "labelspacing": 0.25, "columnspacing": 1}
    figure.legend(handles, names, loc="lower center", ncols=columns, borderaxespad=0, **style)
    return figure
