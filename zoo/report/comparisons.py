"""Figures that compare groups. Each has a panel per task."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from zoo.report.collect import Group, by_task
from zoo.report.curves import draw_baselines, mean_baselines
from zoo.report.style import COLOURS, MARKERS, literal, new_figure, side_legend
from zoo.report.tables import recipes_of

Measure = Callable[[Group], list[float]]


def _panels(
    groups: Sequence[Group], title: str, height: float = 4.4
) -> tuple[Figure, Iterator[Any]]:
    tasks = by_task(groups)
    figure, axes = new_figure(title, len(tasks), 1, size=(8.5, height))
    for panel, (task, own) in zip(axes, tasks.items(), strict=True):
        panel.set_title(literal(f"{task}\nrecipe {recipes_of(own)}"), fontsize=9, wrap=True)
    return figure, zip(axes, tasks.values(), strict=True)


def _baselines(groups: Sequence[Group], metric: str) -> dict[str, float]:
    """None if the task's options vary, since no one level would then be right."""
    if any(name.startswith("task.") for group in groups for name in group.swept):
        return {}
    seeds = {trial.seed: trial.result for group in groups for trial in group.done}
    return mean_baselines(list(seeds.values()), metric)


def _name(groups: Sequence[Group], without: Sequence[str] = ()) -> str:
    lost = sum(len(group.problems) for group in groups)
    return literal(groups[0].label(without) + (f" ({lost} seeds lost)" if lost else ""))


def learning_curves(groups: Sequence[Group], title: str = "Learning curves") -> Figure:
    """The median training loss over seeds, in a band from the lowest to the highest."""
    figure, panels = _panels([group for group in groups if group.chosen], title)
    for panel, own in panels:
        for group, colour in zip(own, cycle(COLOURS)):
            losses: dict[int, list[float]] = {}
            for row in (row for trial in group.done for row in trial.curve):
                losses.setdefault(row["step"], []).append(row["loss"])
            steps = sorted(losses)
            levels = np.array([np.quantile(losses[s], [0, 0.5, 1]) for s in steps]).reshape(-1, 3).T
            panel.plot(steps, levels[1], color=colour, label=_name([group]))
            panel.fill_between(steps, levels[0], levels[2], color=colour, alpha=0.2, linewidth=0)
        if not any("scored at" in group.task for group in own):
            draw_baselines(panel, _baselines(own, "loss"))
        panel.set(xlabel="step", ylabel="training loss: median and range over seeds")
        side_legend(panel)
    return figure


def against(
    groups: Sequence[Group],
    x: str,
    title: str,
    *,
    minus: str | None = None,
    marked: float | None = None,
) -> Figure:
    """Held-out loss, less a baseline's if named, against a setting or `parameters`."""

    def position(group: Group) -> Any:
        return group.parameters if x == "parameters" else group.settings.get(x)

    def losses(group: Group) -> list[float]:
        results = [trial.result for trial in group.done]
        return [
            r["eval"]["loss"] - (r["baselines"][minus]["loss"] if minus else 0) for r in results
        ]

    along = ("lr", "hidden_size" if x == "parameters" else x)
    shown = [
        g for g in groups if (g.chosen or x == "lr") and (x == "parameters" or x in g.settings)
    ]
    figure, panels = _panels(shown, title)
    for panel, own in panels:
        places = [position(group) for group in own]
        numeric = all(type(place) in (int, float) for place in places)
        ticks = sorted(set(places)) if numeric else list(dict.fromkeys(map(str, places)))
        if minus:
            panel.set_yscale("symlog", linthresh=1e-4)
        lines: dict[str, list[Group]] = {}
        for group in own:
            lines.setdefault(group.label(along), []).append(group)
        for members, colour, marker in zip(lines.values(), cycle(COLOURS), cycle(MARKERS)):
            points = sorted(
                (position(g) if numeric else ticks.index(str(position(g))), losses(g))
                for g in members
                if g.done
            )
            means = [np.mean(values) for _, values in points]
            style = {"color": colour, "marker": marker, "linestyle": "-" if numeric else "none"}
            panel.plot([place for place, _ in points], means, label=_name(members, along), **style)
            for place, values in points:
                panel.plot([place] * len(values), values, ".", color=colour, alpha=0.45)
        if numeric and ticks[0] > 0 and ticks[-1] >= 8 * ticks[0]:  # pyright: ignore[reportOperatorIssue]
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.xaxis.set_major_formatter("{x:,g}")
        if not numeric or (x != "parameters" and len(ticks) <= 12):
            panel.set_xticks(ticks if numeric else range(len(ticks)), [literal(t) for t in ticks])
        panel.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        if not minus:
            draw_baselines(panel, _baselines(own, "loss"))
        if marked:
            panel.axvline(marked, color="0.5", linewidth=1, label=f"{marked} units needed")
        what = f"loss minus {minus}" if minus else "loss"
        panel.set(xlabel=literal(x), ylabel=f"held-out {what}: mean, and each seed")
        side_legend(panel)
    return figure


def side_by_side(
    groups: Sequence[Group], title: str, measures: dict[str, Measure] | None = None, label: str = ""
) -> Figure:
    """A column of dots per group, one dot per seed. The default measure is the task's score."""
    figure, panels = _panels([group for group in groups if group.chosen], title, height=5.2)
    for panel, own in panels:
        metric = "accuracy" if any(group.values("accuracy") for group in own) else "loss"
        series = measures or {"": lambda group, metric=metric: group.values(metric)}
        for index, (name, measure) in enumerate(series.items()):
            shift = (index - (len(series) - 1) / 2) * 0.6 / len(series)
            points = [
                (place + shift + 0.02 * (order - (len(values) - 1) / 2), value)
                for place, values in enumerate(map(measure, own))
                for order, value in enumerate(values)
            ]
            panel.plot(
                *np.reshape(points, (-1, 2)).T, MARKERS[index], alpha=0.7, label=name or None
            )
        names = [_name([group]) for group in own]
        if len(own) <= 4:
            panel.set_xticks(
                range(len(own)), [name.replace(" ", "\n") for name in names], fontsize=9
            )
        else:
            panel.set_xticks(range(len(own)), names, rotation=40, ha="right", fontsize=8)
        panel.set(xlim=(-0.6, len(own) - 0.4), ylabel=label or f"held-out {metric}, each seed")
        if not measures:
            draw_baselines(panel, _baselines(own, metric), log=metric == "loss")
        side_legend(panel)
    return figure


def standard_figures(groups: Sequence[Group]) -> dict[str, Figure]:
    """Scores, curves, and loss against each swept setting and against size, by file name."""
    figures = {"scores": side_by_side(groups, "Scores"), "curves": learning_curves(groups)}
    axes = list(dict.fromkeys(name for group in groups for name in group.swept))
    for x in axes + ["parameters"] * (len({group.parameters for group in groups}) > 1):
        figures[f"loss-against-{x}"] = against(groups, x, f"Loss against {x}")
    return figures
