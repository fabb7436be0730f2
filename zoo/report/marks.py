"""What is drawn in a panel: lines through seeds' scores, baselines and scales."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import Any

from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from zoo.report.groups import bucket, is_number
from zoo.report.labels import brief
from zoo.report.style import DASHES, GREY, Style, is_sparse, literal

LABEL_WIDTH = 48

Results = Sequence[Mapping[str, Any]]
Baseline = float | Sequence[tuple[float, float]]
"""A level, or points where it changes along the axis."""


@dataclass(frozen=True)
class Line:
    """At each of its places, the results of the seeds that have any.

    `context` spells the task's other options: lines that share it share their baselines.
    """

    label: str
    style: Style
    points: Sequence[tuple[Any, Results]]
    context: str = ""


def draw_scores(
    panel: Any,
    lines: Sequence[Line],
    metric: str,
    *,
    minus: str | None = None,
    of_task: bool = False,
    tick_each: bool = True,
    marked: tuple[str, Sequence[Any]] = ("", ()),
) -> None:
    """Each line's mean over seeds, with the seeds and the baselines.

    Args:
        minus: A baseline to subtract.
        of_task: Whether the axis is a task's option, along which baselines change.
        tick_each: Whether places are round enough to be the ticks.
        marked: A label, and the places that get a band under it.
    """
    places = [place for line in lines for place, _ in line.points] + list(marked[1])
    xs, is_numeric = _lay_out(panel, places, tick_each), all(map(is_number, places))
    for line in lines:
        scores = ((xs[repr(at)], _scores(results, metric, minus)) for at, results in line.points)
        points = sorted((x, values) for x, values in scores if values)
        along, colour = [x for x, _ in points], line.style["color"]
        style = line.style if is_numeric else line.style | {"linestyle": "none"}
        label = literal(line.label, LABEL_WIDTH)
        panel.plot(along, [fmean(values) for _, values in points], label=label, **style)
        seeds = [(x, value) for x, values in points if len(values) > 1 for value in values]
        if seeds and is_sparse(lines):
            panel.plot(*zip(*seeds, strict=True), ".", color=colour, alpha=0.4, ms=4, zorder=1.9)
        elif seeds:
            low, high = ([end(values) for _, values in points] for end in (min, max))
            panel.vlines(along, low, high, color=colour, alpha=0.3, linewidth=0.8, zorder=1.9)
    if minus:
        panel.set_yscale("symlog", linthresh=1e-4)
    else:
        draw_baselines(panel, _baselines(lines, metric, xs if of_task else None), metric)
    panel.set_ylabel(literal(f"held-out {metric}" + (f" minus {minus}" if minus else "")))
    for x in {xs[repr(place)] for place in marked[1]}:
        # Broad and pale, so that no one takes it for a curve.
        panel.axvline(x, color="0.85", linewidth=5, zorder=1, label=literal(marked[0], LABEL_WIDTH))


def _scores(results: Results, metric: str, minus: str | None) -> list[float]:
    pairs = (
        (result["eval"].get(metric), result["baselines"].get(minus, {}).get(metric) if minus else 0)
        for result in results
    )
    return [own - other for own, other in pairs if own is not None and other is not None]


def _lay_out(panel: Any, places: Sequence[Any], tick_each: bool) -> dict[str, float]:
    """Scale and tick the x axis. Places may be lists, so their x is kept under their `repr`."""
    distinct = {repr(place): place for place in places}
    if not all(map(is_number, places)):
        names = [brief(place) for place in distinct.values()]
        if len(set(names)) < len(names):
            names = [str(place) for place in distinct.values()]
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 45 else {}
        panel.set_xticks(range(len(names)), [literal(name, 30) for name in names], **slant)
        panel.set_xlim(-0.5, len(names) - 0.5)
        return {key: index for index, key in enumerate(distinct)}
    ticks = sorted(set(places))
    is_log = ticks[0] > 0 and (ticks[-1] >= 8 * ticks[0] or not tick_each)
    if is_log:
        panel.set_xscale("log")
        _tick_log(panel.xaxis, ticks[-1] / ticks[0])
    if len(ticks) == 1 or (tick_each and _have_room(panel, ticks)):
        panel.set_xticks(ticks, [_number(tick) for tick in ticks])
    return distinct


def _have_room(panel: Any, ticks: Sequence[float]) -> bool:
    scaled = panel.xaxis.get_transform().transform(ticks)
    widest = max(len(_number(tick)) for tick in ticks)
    # About 50 digits fit along a panel.
    return bool(min(scaled[1:] - scaled[:-1]) / (scaled[-1] - scaled[0]) > (widest + 1) / 50)


def _number(value: float, _position: Any = None) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _tick_log(axis: Any, ratio: float) -> None:
    """Plain numbers, unless there are decades enough for powers of ten."""
    if ratio < 300:
        subs = (1, 2, 5) if ratio > 4 else (1, 1.5, 2, 3, 5, 7)
        axis.set_major_locator(LogLocator(subs=subs))
        axis.set_major_formatter(FuncFormatter(_number))
    axis.set_minor_locator(NullLocator())


def mean_baselines(results: Iterable[Mapping[str, Any]], metric: str) -> dict[str, float]:
    """Each baseline's metric, averaged over the seeds that have it."""
    values: dict[str, dict[int, float]] = {}
    for result in results:
        for name, scores in result["baselines"].items():
            if scores.get(metric) is not None:
                values.setdefault(name, {})[result["seed"]] = scores[metric]
    return {name: fmean(found.values()) for name, found in values.items()}


def _baselines(
    lines: Sequence[Line], metric: str, xs: Mapping[str, float] | None
) -> dict[str, Baseline]:
    """Apart for each setting of the task, and none if they could then not be told apart."""
    contexts, found = bucket(lines, lambda line: line.context), {}
    for context, own in contexts.items():
        points = [point for line in own for point in line.points]
        curves: dict[str, list[tuple[float, float]]] = {}
        for x, here in bucket(points, lambda point: xs[repr(point[0])] if xs else 0.0).items():
            results = (result for _, results in here for result in results)
            for name, value in mean_baselines(results, metric).items():
                curves.setdefault(name, []).append((x, value))
        for name, curve in curves.items():
            label = f"{name} {context}" if len(contexts) > 1 else name
            found[label] = sorted(curve) if xs and len(xs) > 1 else curve[0][1]
    return found if len(contexts) == 1 or len(found) < len(DASHES) else {}


def draw_baselines(
    panel: Any, baselines: Mapping[str, Baseline], metric: str, *, upright: bool = False
) -> None:
    """Grey lines, and a scale for the metric. A loss far below the data is named but not drawn.

    If `upright`, the metric runs along x.
    """
    data = panel.dataLim.intervalx if upright else panel.dataLim.intervaly
    is_positive_loss = metric == "loss" and 0 < data[0] <= data[1]
    floor, seen = data[0] / 30 if is_positive_loss else -float("inf"), list(data)
    for (name, baseline), dashes in zip(baselines.items(), cycle(DASHES[1:] + DASHES[:1])):
        style = {"color": GREY, "linestyle": dashes, "linewidth": 1, "zorder": 1.8}
        is_level = isinstance(baseline, int | float)
        along, values = ((), (baseline,)) if is_level else zip(*baseline, strict=True)
        label = literal(f"{name}: {baseline:.4g}" if is_level else name, LABEL_WIDTH)
        if max(values) <= floor:
            panel.plot([], [], " ", label=f"{label} (off the scale)")
            continue
        seen += values
        if is_level:
            (panel.axvline if upright else panel.axhline)(baseline, label=label, **style)
        else:
            panel.plot(along, values, label=label, **style)
    if is_positive_loss and min(seen) > 0 and max(seen) > 8 * min(seen):
        (panel.set_xscale if upright else panel.set_yscale)("log")
        _tick_log(panel.xaxis if upright else panel.yaxis, max(seen) / min(seen))
    elif metric == "accuracy" and data[0] >= 0 and data[1] <= 1:
        (panel.set_xlim if upright else panel.set_ylim)(-0.03, 1.03)
    else:
        panel.autoscale(axis="x" if upright else "y")


def training_marks(option: str, values: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """What `draw_scores` marks for the values of an option that were trained at."""
    return f"trained at {option}={' or '.join(dict.fromkeys(map(brief, values)))}", values
