"""The parts of a report's figures: their layout, lines through scores, baselines and scales."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox, BboxTransformFrom, ScaledTranslation

from zoo.report.groups import Group, baseline_scores, bucket, is_number
from zoo.report.labels import TASK, brief
from zoo.report.style import DASHES, GREY, Style, is_sparse, literal, style_panel
from zoo.runs.schema import SeedResult

LABEL_WIDTH = 48
BEST_STEP: Style = {"marker": "*", "markersize": 11, "linestyle": "none", "mec": "0.15", "mew": 0.4}

Baseline = float | Sequence[tuple[float, float]]
"""A level, or points where it changes along the axis."""

_MARGIN = 0.1
_PAGE_WIDTH = 7.0
_LONG_LEGEND = 14


class RowLayout:
    """A figure of rows of panels, each row with a title and one legend. Lengths are in inches.

    Constrained layout shrinks panels to make room for text. Here they keep their size, and the
    figure grows around them, whatever the number and length of the labels.
    """

    def __init__(self) -> None:
        self._figure = Figure(figsize=(1, 1), dpi=160)
        self._renderer = FigureCanvasAgg(self._figure).get_renderer()
        self._rows: list[list[Axes]] = []

    def add_row(self, title: str, count: int = 1, height: float | None = None) -> list[Axes]:
        width, usual_height, title_width = (4.8, 3.3, 70) if count == 1 else (3.3, 2.8, 100)
        # Until `finish` the figure is one inch square, so its fractions are inches.
        box = (0, 0, width, height or usual_height)
        panels = [self._figure.add_axes(box) for _ in range(count)]
        for panel in panels:
            style_panel(panel)
            panel.tick_params(labelsize=9)
        # A given `y` spares Matplotlib a search for the title's place at every draw.
        panels[0].set_title(literal(title, title_width), size=9, loc="left", y=1, pad=8)
        self._rows.append(panels)
        return panels

    def finish(self) -> Figure:
        """Add the legends, stack the rows, and size the figure to hold them."""
        boxes, top, width = {}, 0.0, 0.0
        for panels in self._rows:
            for left, panel in pairwise(panels):
                shift = left.get_position().x1 + 0.3 - self._extent([panel]).x0
                panel.set_position(panel.get_position().translated(shift, 0))
            self._add_legend(panels)
            extent = self._extent(panels).padded(_MARGIN)
            for panel in panels:
                boxes[panel] = panel.get_position().translated(-extent.x0, top - extent.y1)
            top, width = top - extent.height, max(width, extent.width)
        self._figure.set_size_inches(width, -top)
        to_fractions = BboxTransformFrom(Bbox.from_extents(0, top, width, 0))
        for panel, box in boxes.items():
            panel.set_position(box.transformed(to_fractions))
        return self._figure

    def _extent(self, artists: Sequence[Any]) -> Bbox:
        pixels = Bbox.union([artist.get_tightbbox(self._renderer) for artist in artists])
        return pixels.transformed(self._figure.dpi_scale_trans.inverted())

    def _add_legend(self, panels: Sequence[Axes]) -> None:
        """Beside a single panel if it is short; otherwise below, in as many columns as fit."""
        entries = {}
        for panel in panels:
            for handle, label in zip(*panel.get_legend_handles_labels(), strict=True):
                entries.setdefault(label, handle)
        if not entries:
            return

        def place(x: float, y: float, columns: int) -> Legend:
            offset = ScaledTranslation(x, y, self._figure.dpi_scale_trans)
            return panels[0].legend(
                entries.values(),
                entries.keys(),
                loc="upper left",
                bbox_to_anchor=(0, 0),
                bbox_transform=panels[0].transAxes + offset,
                ncols=columns,
                frameon=False,
                fontsize=8,
                handlelength=3.2,
                borderaxespad=0,
                columnspacing=1.2,
                labelspacing=0.35,
            )

        corner, is_long = panels[0].get_position(), len(entries) > _LONG_LEGEND
        if len(panels) == 1 and not is_long:
            place(corner.x1 + 0.15, corner.y1, 1)
            return
        row = self._extent(panels)
        column_width = self._extent([place(0, 0, 1)]).width
        room = max(row.width, _PAGE_WIDTH) if is_long else row.width
        columns = min(max(int(room / column_width), 1), len(entries))
        overhang = max(columns * column_width - row.width, 0)
        place(row.x0 - overhang / 2, row.y0 - 0.08, columns)


@dataclass(frozen=True)
class XAxis:
    """What scores are plotted against: a setting, or a measured size."""

    name: str
    label: str
    value: Callable[[Group], Any]
    is_size: bool = False


@dataclass(frozen=True)
class Line:
    """The groups that one line joins."""

    groups: Sequence[Group]
    label: str
    style: Style
    task_options: str
    """Those that tell it from other lines, as text. Lines that share them share their baselines."""


def draw_scores(
    panel: Axes,
    lines: Sequence[Line],
    x: XAxis,
    metric: str,
    *,
    minus: str | None = None,
    marks: Sequence[Any] = (),
    marks_label: str = "",
) -> None:
    """Draw each line's mean over seeds, the seeds, the baselines, and a band at each of `marks`."""
    groups = [group for line in lines for group in line.groups]
    values = [*map(x.value, groups), *marks]
    is_numeric = all(map(is_number, values))
    positions = _numeric_x(panel, values, x.is_size) if is_numeric else _named_x(panel, values)
    x_of = {group: positions[repr(x.value(group))] for group in groups}
    for line in lines:
        points = sorted((x_of[group], group.values(metric, minus)) for group in line.groups)
        _draw_means(panel, line, points, joined=is_numeric, dots=is_sparse(lines))
    if minus:
        panel.set_yscale("symlog", linthresh=1e-4)
        metric += f" minus {minus}"
    else:
        baselines_vary = x.name.startswith(TASK) and len(positions) > 1
        draw_baselines(panel, line_baselines(lines, metric, x_of if baselines_vary else {}), metric)
    panel.set(xlabel=literal(x.label), ylabel=literal(f"held-out {metric}"))
    for position in {positions[repr(mark)] for mark in marks}:
        draw_band(panel, position, marks_label)


def _draw_means(
    panel: Axes, line: Line, points: list[tuple[float, list[float]]], *, joined: bool, dots: bool
) -> None:
    """With a dot for each seed, or else a bar from the lowest to the highest."""
    xs, seeds = [x for x, ys in points if ys], [ys for _, ys in points if ys]
    style: Style = line.style if joined else line.style | {"linestyle": "none"}
    panel.plot(xs, list(map(fmean, seeds)), label=line.label, **style)
    faint: Style = {"color": style["color"], "zorder": 1.9}
    if dots:
        spread = [(x, y) for x, ys in points if len(ys) > 1 for y in ys]
        panel.plot(*zip(*spread, strict=True), marker=".", ms=4, ls="none", alpha=0.4, **faint)
    else:
        panel.vlines(xs, list(map(min, seeds)), list(map(max, seeds)), lw=0.8, alpha=0.3, **faint)


def draw_band(panel: Axes, x: float, label: str) -> None:
    """Mark an x value. The band is broad and pale, so that no one takes it for a curve."""
    panel.axvline(x, color="0.85", linewidth=5, zorder=1, label=literal(label, LABEL_WIDTH))


def _named_x(panel: Axes, values: Sequence[Any]) -> dict[str, float]:
    """Give each value a tick. Values may be lists, so positions are kept under their `repr`."""
    distinct = {repr(value): value for value in values}
    names = list(map(brief, distinct.values()))
    if len(set(names)) < len(names):
        names = list(map(str, distinct.values()))
    slant: Style = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 45 else {}
    panel.set_xticks(range(len(names)), [literal(name, 30) for name in names], **slant)
    panel.set_xlim(-0.5, len(names) - 0.5)
    return {key: index for index, key in enumerate(distinct)}


def _numeric_x(panel: Axes, values: Sequence[float], is_size: bool) -> dict[str, float]:
    """Give each value of a setting a tick, if there is room. Sizes are not round enough for it."""
    ticks = sorted(set(values))
    if ticks[0] > 0 and (ticks[-1] >= 8 * ticks[0] or is_size):
        panel.set_xscale("log")
        _tick_log(panel.xaxis, ticks[-1] / ticks[0])
    labels, scaled = list(map(_number, ticks)), panel.xaxis.get_transform().transform(ticks)
    # About 50 digits fit along a panel.
    label_width = (max(map(len, labels)) + 1) / 50 * (scaled[-1] - scaled[0])
    if len(ticks) == 1 or (not is_size and min(scaled[1:] - scaled[:-1]) > label_width):
        panel.set_xticks(ticks, labels)
    return {repr(value): value for value in values}


def _number(value: float, _position: Any = None) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _tick_log(axis: Axis, ratio: float) -> None:
    """Plain numbers, unless there are decades enough for powers of ten."""
    if ratio < 300:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio > 4 else (1, 1.5, 2, 3, 5, 7)))
        axis.set_major_formatter(FuncFormatter(_number))
    axis.set_minor_locator(NullLocator())


def mean_baselines(results: Iterable[SeedResult], metric: str) -> dict[str, float]:
    return {name: fmean(scores) for name, scores in baseline_scores(results, metric).items()}


def line_baselines(
    lines: Sequence[Line], metric: str, x_of: Mapping[Group, float]
) -> dict[str, Baseline]:
    """Apart for each setting of the task, and none if they could then not be told apart.

    A baseline is a curve through the groups' positions `x_of`, or a level if that is empty.
    """
    settings, curves = bucket(lines, lambda line: line.task_options), {}
    for options, own in settings.items():
        groups = (group for line in own for group in line.groups)
        for x, here in bucket(groups, x_of.get).items():
            results = (result for group in here for result in group.results)
            for name, value in mean_baselines(results, metric).items():
                curves.setdefault(f"{name} {options}".strip(), []).append((x, value))
    if len(settings) > 1 and len(curves) >= len(DASHES):
        return {}
    return {name: sorted(curve) if x_of else curve[0][1] for name, curve in curves.items()}


def draw_baselines(
    panel: Axes,
    baselines: Mapping[str, Baseline],
    metric: str,
    *,
    vertical: bool = False,
    name_metric: bool = False,
) -> None:
    """Draw grey lines, and scale the metric's axis. A loss far below the data is only named.

    If `vertical`, the metric is on the x axis. `name_metric` is for a legend that metrics share.
    """
    low, high = panel.dataLim.intervalx if vertical else panel.dataLim.intervaly
    is_positive_loss = metric == "loss" and 0 < low <= high
    shown = [low, high]
    for (name, baseline), dashes in zip(baselines.items(), cycle(DASHES[1:] + DASHES[:1])):
        style: Style = {"color": GREY, "linestyle": dashes, "linewidth": 1, "zorder": 1.8}
        is_level = isinstance(baseline, int | float)
        xs, values = ((), (baseline,)) if is_level else zip(*baseline, strict=True)
        name = f"{name} {metric}" if name_metric else name
        label = literal(f"{name}: {baseline:.4g}" if is_level else name, LABEL_WIDTH)
        if is_positive_loss and max(values) <= low / 30:
            panel.plot([], [], " ", label=f"{label} (off the scale)")
            continue
        shown += values
        if is_level:
            (panel.axvline if vertical else panel.axhline)(baseline, label=label, **style)
        else:
            panel.plot(xs, values, label=label, **style)
    if is_positive_loss and max(shown) > 8 * min(shown) > 0:
        (panel.set_xscale if vertical else panel.set_yscale)("log")
        _tick_log(panel.xaxis if vertical else panel.yaxis, max(shown) / min(shown))
    elif metric == "accuracy" and low >= 0 and high <= 1:
        (panel.set_xlim if vertical else panel.set_ylim)(-0.03, 1.03)
    else:
        panel.autoscale(axis="x" if vertical else "y")


def series(rows: Iterable[Mapping[str, Any]], key: str) -> dict[int, float]:
    """A value of `metrics.jsonl` by step, where it was logged."""
    return {row["step"]: row[key] for row in rows if is_number(row.get(key))}


def label_steps(panel: Axes) -> None:
    """Make the x axis one of training steps."""
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    panel.xaxis.set_major_formatter("{x:,.0f}")
