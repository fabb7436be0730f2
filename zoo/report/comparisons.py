"""Figures that compare groups. Each has a row of panels for each task."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from zoo.report.groups import (
    Group,
    SeedRun,
    bucket,
    by_task,
    describe_recipes,
    headline_metric,
    is_number,
    split_scored_curves,
    union,
)
from zoo.report.labels import TASK, Options, brief, brief_name, distinct_labels, spell
from zoo.report.panels import (
    BEST_STEP,
    LABEL_WIDTH,
    Line,
    RowLayout,
    draw_band,
    draw_baselines,
    draw_scores,
    label_steps,
    mean_baselines,
    series,
)
from zoo.report.style import COLOURS, GREY, MARKERS, Style, is_sparse, line_styles, literal
from zoo.runs.schema import SeedResult

Measure = Callable[[Group], list[float]]
"""Gives a number for each seed of a group."""


@dataclass(frozen=True)
class XAxis:
    """What scores are plotted against: a setting, or else a measured size."""

    name: str
    label: str
    value: Callable[[Group], Any]
    is_setting: bool = False


PARAMETERS = XAxis("parameters", "parameters", lambda group: group.parameters)
STATE_SIZE = XAxis("state-size", "state size (values carried)", lambda group: group.state_size)


def setting(name: str) -> XAxis:
    """The axis of one of `Group.settings`."""
    return XAxis(name, name.removeprefix(TASK), lambda group: group.settings[name], is_setting=True)


def standard_figures(groups: Sequence[Group]) -> dict[str, Figure]:
    """Scores, learning curves, and scores against all that varies, by file name."""
    plain, _ = split_scored_curves(groups)
    figures = {"scores": side_by_side(plain), "curves": learning_curves(plain)}
    for option in union(group.scored_at for group in groups):
        scored = [group for group in groups if group.chosen and option in group.scored_at]
        if any(g.scored_at[option] != g.record.task.options.get(option) for g in scored):
            for name, metric in _metrics(scored).items():
                figure = against_scored(scored, [option], metric)
                figures[f"{name}-against-scored-{option}"] = figure
    axes = [setting(name) for name in union(group.swept for group in plain)]
    axes += [x for x in (PARAMETERS, STATE_SIZE) if len(set(map(x.value, plain))) > 1]
    for x in axes:
        if on_axis := _on_axis(plain, x):
            for name, metric in _metrics(on_axis).items():
                figures[f"{name}-against-{x.name}"] = against(on_axis, x, metric)
    return figures


def _metrics(groups: Sequence[Group]) -> dict[str, str | None]:
    """By the start of a file's name. Among accuracies, a task without one shows its loss."""
    return {headline_metric(groups): None, "loss": "loss"}


@dataclass(frozen=True)
class _Curve:
    """The groups that one line joins, and the settings that hold all along it."""

    groups: Sequence[Group]
    options: Options


def _curves(groups: Iterable[Group], along: Iterable[str] = ()) -> list[_Curve]:
    """Join the groups that differ only in these settings and in their learning rate."""
    free = {"lr", *along}

    def options(group: Group) -> Options:
        return {name: value for name, value in group.swept.items() if name not in free}

    joined = bucket(groups, lambda group: (group.name, spell(options(group))))
    return [_Curve(own, options(own[0])) for own in joined.values()]


def _lines(curves: Sequence[_Curve], x: Callable[[Group], Any]) -> tuple[list[Line], str]:
    """Each curve with its label and style, and the title of their row."""
    firsts = [curve.groups[0] for curve in curves]
    models, options = [group.record.model for group in firsts], [c.options for c in curves]
    labels, shared = distinct_labels(models, options)
    varied = [
        name
        for name in union(options)
        if name.startswith(TASK) and any(own.get(name) != options[0].get(name) for own in options)
    ]
    lines, styles = [], line_styles([group.name for group in firsts])
    for curve, label, style in zip(curves, labels, styles, strict=True):
        runs = (run for group in curve.groups for run in group.seeds)
        if lost := len({(run.run_dir, run.seed) for run in runs if run.status != "done"}):
            label += f" ({lost} {'seed' if lost == 1 else 'seeds'} lost)"
        points = [(x(group), group.results) for group in curve.groups]
        task = {k.removeprefix(TASK): brief(curve.options.get(k)) for k in varied}
        lines.append(Line(label, style, points, spell(task)))
    groups = [group for curve in curves for group in curve.groups]
    title = brief_name(groups[0].record.task)
    if groups[0].scored_at and len(by_task(groups)) == 1:
        title += f" scored at {spell({k: brief(v) for k, v in groups[0].scored_at.items()})}"
    if shared:
        title += f": {shared}"
    return lines, f"{title}\n{describe_recipes(groups)}"


def against(
    groups: Sequence[Group],
    x: XAxis,
    metric: str | None = None,
    *,
    minus: str | None = None,
    marked: float | None = None,
) -> Figure:
    """A held-out score against a setting or a size, with a line for each model.

    Args:
        groups: Except against `lr`, only those at their best learning rate are shown.
        x: The axis.
        metric: By default accuracy where a task has one, and otherwise loss.
        minus: A baseline to subtract.
        marked: The number of units that the task needs, to mark on the axis.
    """
    layout = RowLayout()
    for own in by_task(_on_axis(groups, x)).values():
        curves = _curves(own, [x.name]) if x.is_setting else _curves_through_sizes(own, x)
        lines, title = _lines(curves, x.value)
        (panel,) = layout.add_row(title)
        draw_scores(
            panel,
            lines,
            metric or headline_metric(own),
            minus=minus,
            along_task=x.name.startswith(TASK),
            tick_each=x.is_setting,
            marks=[marked] if marked else [],
            marks_label=f"{marked} units needed",
        )
        panel.set_xlabel(literal(x.label))
    return layout.finish()


def _on_axis(groups: Sequence[Group], x: XAxis) -> list[Group]:
    shown = [group for group in groups if group.chosen or x.name == "lr"]
    return [group for group in shown if not x.is_setting or x.name in group.settings]


def _curves_through_sizes(groups: Sequence[Group], x: XAxis) -> list[_Curve]:
    """For each model, along the option that changes its size and gives the fewest lines."""

    def changes_size(curves: Sequence[_Curve]) -> bool:
        return any(len(set(map(x.value, curve.groups))) > 1 for curve in curves)

    curves = []
    for own in bucket(groups, lambda group: group.name).values():
        options = [
            name
            for name in union(group.swept for group in own)
            if any(is_number(group.record.model.options.get(name)) for group in own)
        ]
        ways = list(filter(changes_size, (_curves(own, [name]) for name in options)))
        # Options may only ever change together, as a width and a number of heads do.
        ways = ways or list(filter(changes_size, [_curves(own, options)]))
        curves += min(ways, key=len) if ways else _separate_curves(own)
    return curves


def _separate_curves(groups: Iterable[Group]) -> list[_Curve]:
    return [curve for group in groups for curve in _curves([group])]


def against_scored(
    groups: Sequence[Group], options: Sequence[str], metric: str | None = None
) -> Figure:
    """A held-out score against each of these task options, at the values that were scored."""
    layout = RowLayout()
    for option in options:
        scored = (group for group in groups if group.chosen and option in group.scored_at)
        for own in bucket(scored, lambda group: group.task_name).values():
            curves = _curves_through_scored(own, option)
            lines, title = _lines(curves, lambda group, x=option: group.scored_option(x))
            trained_at = [group.record.task.options.get(option) for group in own]
            marks = [value for value in trained_at if value is not None]
            (panel,) = layout.add_row(title)
            draw_scores(
                panel,
                lines,
                metric or headline_metric(own),
                along_task=True,
                marks=marks,
                marks_label=f"trained at {option}={' or '.join(dict.fromkeys(map(brief, marks)))}",
            )
            panel.set_xlabel(literal(f"{option} when scored"))
    return layout.finish()


def _curves_through_scored(scored: Sequence[Group], option: str) -> list[_Curve]:
    """For each model and each value of the other scored options.

    The training setting is a point of the curve whose other options it shares.
    """
    options = union(group.scored_at for group in scored)
    others = [name for name in options if name != option]
    renamed, curves = {TASK + name: f"trained.{name}" for name in options}, []
    for trained, own in bucket(scored, lambda group: group.trained or group).items():
        swept = {renamed.get(k, k): value for k, value in trained.swept.items() if k != "lr"}
        joined = bucket([trained, *own], lambda group: repr(list(map(group.scored_option, others))))
        for groups in joined.values():
            if groups != [trained]:
                points = {repr(group.scored_option(option)): group for group in groups}
                fixed = {TASK + name: groups[0].scored_option(name) for name in others}
                curves.append(_Curve(list(points.values()), swept | fixed))
    return curves


def _rows_of_groups(groups: Iterable[Group]) -> Iterator[tuple[list[Group], list[Line], str]]:
    """For each task: its groups at their best learning rates, a line for each, and a title."""
    for own in by_task(group for group in groups if group.chosen).values():
        yield own, *_lines(_separate_curves(own), lambda _: None)


def _baseline_results(lines: Sequence[Line]) -> list[SeedResult]:
    """Those to take baselines from: none if the task varies, since no one level is then right."""
    if len({line.task_options for line in lines}) > 1:
        return []
    return [result for line in lines for _, results in line.points for result in results]


def side_by_side(
    groups: Sequence[Group], measures: Mapping[str, Measure] | None = None, label: str = ""
) -> Figure:
    """A row of dots for each group, with a dot for each seed.

    Args:
        groups: Only those at their best learning rate are shown.
        measures: What the dots show, by their label. By default, held-out accuracy or loss.
        label: That of the x axis.
    """
    layout = RowLayout()
    for own, lines, title in _rows_of_groups(groups):
        metric, names = headline_metric(own), [literal(line.label, LABEL_WIDTH) for line in lines]
        shown = measures or {"": lambda group, metric=metric: group.values(metric)}
        pitch = max(0.17 * max(name.count("\n") + 1 for name in names), 0.14 * len(shown))
        (panel,) = layout.add_row(title, height=max(1.6, pitch * (len(own) + 1)))
        for index, (name, measure) in enumerate(shown.items()):
            offset = 0.7 * (index - (len(shown) - 1) / 2) / len(shown)
            xs, ys = [], []
            for row, values in enumerate(map(measure, own)):
                for seed, value in enumerate(values):
                    # Fanned out, so that seeds which agree can still be counted.
                    fan = 0.3 * (seed - (len(values) - 1) / 2) / len(values) / len(shown)
                    xs.append(value)
                    ys.append(row + offset + fan)
            panel.plot(xs, ys, MARKERS[index], color=COLOURS[index], ms=5, alpha=0.7, label=name)
        panel.set_yticks(range(len(own)), names, fontsize=8)
        panel.set(ylim=(len(own) - 0.4, -0.6), xlabel=label or f"held-out {metric}, each seed")
        if not measures:
            baselines = mean_baselines(_baseline_results(lines), metric)
            draw_baselines(panel, baselines, metric, vertical=True)
    return layout.finish()


def against_position(groups: Sequence[Group]) -> Figure:
    """Accuracy along the scored sequences: the median over seeds, in a band from worst to best."""
    layout = RowLayout()
    for own, lines, title in _rows_of_groups(groups):
        (panel,) = layout.add_row(title)
        seeds = [[_accuracy_by_position(run) for run in group.done] for group in own]
        _draw_medians(panel, lines, seeds, band=True)
        if length := own[0].record.task.options.get("length"):
            draw_band(panel, length, "training length")
        draw_baselines(panel, mean_baselines(_baseline_results(lines), "accuracy"), "accuracy")
        panel.set(xlabel="position", ylabel="held-out accuracy")
    return layout.finish()


def _accuracy_by_position(run: SeedRun) -> dict[int, float]:
    values = (run.by_position and run.by_position.accuracy) or []
    return {position: value for position, value in enumerate(values, 1) if value is not None}


def learning_curves(groups: Sequence[Group]) -> Figure:
    """Training loss, and validation loss and accuracy where they were logged, against the step."""
    layout = RowLayout()
    for own, lines, title in _rows_of_groups(group for group in groups if not group.trained):
        logged = {"loss": "loss"}
        for metric in ("loss", "accuracy"):
            if any(series(run.metrics, f"validation_{metric}") for g in own for run in g.done):
                logged[f"validation_{metric}"] = metric
        panels, results = layout.add_row(title, len(logged)), _baseline_results(lines)
        for panel, (key, metric) in zip(panels, logged.items(), strict=True):
            seeds = [[series(run.metrics, key) for run in group.done] for group in own]
            _draw_medians(panel, lines, seeds, band=is_sparse(lines))
            if key != "loss":
                _mark_best_steps(panel, own, lines, key)
            baselines = mean_baselines(results, metric, name_metric="accuracy" in logged.values())
            draw_baselines(panel, baselines, metric)
            panel.set_ylabel("training loss" if key == "loss" else f"validation {metric}")
            label_steps(panel)
    return layout.finish()


def _draw_medians(
    panel: Axes, lines: Sequence[Line], seeds: Sequence[Sequence[dict[int, float]]], *, band: bool
) -> None:
    """For each line, the median of its seeds' series, in a band from the lowest to the highest."""
    for index, (line, own) in enumerate(zip(lines, seeds, strict=True)):
        xs = sorted(union(own))
        ys = [[seed[x] for seed in own if x in seed] for x in xs]
        style: Style = line.style | {"label": literal(line.label, LABEL_WIDTH)}
        if len(xs) > 1:
            # Staggered, so that lines which coincide each show their marker.
            style["markevery"] = (0.25 * (index + 1) / len(lines), 0.25)
        panel.plot(xs, list(map(median, ys)), **style)
        if band and len(own) > 1:
            low, high = list(map(min, ys)), list(map(max, ys))
            panel.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _mark_best_steps(panel: Axes, groups: Sequence[Group], lines: Sequence[Line], key: str) -> None:
    for group, line in zip(groups, lines, strict=True):
        for run, result in zip(group.done, group.results, strict=True):
            logged, step = series(run.metrics, key), result.best_step
            if step in logged:
                panel.plot(step, logged[step], color=line.style["color"], zorder=3, **BEST_STEP)
                panel.plot([], [], color=GREY, label="best step of a seed", **BEST_STEP)
