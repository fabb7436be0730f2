"""Figures that compare groups. Each has a row of panels for each task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, methodcaller
from statistics import median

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
from zoo.report.labels import (
    TASK,
    Options,
    brief,
    brief_name,
    common_options,
    distinct_labels,
    spell,
)
from zoo.report.panels import (
    BEST_STEP,
    LABEL_WIDTH,
    Baseline,
    Line,
    RowLayout,
    XAxis,
    draw_band,
    draw_baselines,
    draw_scores,
    label_steps,
    line_baselines,
    series,
)
from zoo.report.style import COLOURS, GREY, MARKERS, is_sparse, line_styles, literal

Measure = Callable[[Group], list[float]]
"""Gives a number for each seed of a group."""

_Curve = tuple[list[Group], Options]
"""The groups that a line will join, and the settings that hold all along it."""

PARAMETERS = XAxis("parameters", "parameters", attrgetter("parameters"), is_size=True)
STATE_SIZE = XAxis(
    "state-size", "state size (values carried)", attrgetter("state_size"), is_size=True
)


def setting(name: str) -> XAxis:
    """The axis of one of `Group.settings`."""
    return XAxis(name, name.removeprefix(TASK), lambda group: group.settings[name])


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
    layout, marks = RowLayout(), [marked] if marked else []
    for own in by_task(_on_axis(groups, x)).values():
        lines, title = _lines(_join_sizes(own, x) if x.is_size else _join(own, [x.name]))
        (panel,) = layout.add_row(title)
        shown, label = metric or headline_metric(own), f"{marked} units needed"
        draw_scores(panel, lines, x, shown, minus=minus, marks=marks, marks_label=label)
    return layout.finish()


def _on_axis(groups: Sequence[Group], x: XAxis) -> list[Group]:
    shown = [group for group in groups if group.chosen or x.name == "lr"]
    return [group for group in shown if x.is_size or x.name in group.settings]


def against_scored(
    groups: Sequence[Group], options: Sequence[str], metric: str | None = None
) -> Figure:
    """A held-out score against each of these task options, at the values that were scored."""
    layout = RowLayout()
    for option in options:
        x = XAxis(TASK + option, f"{option} when scored", methodcaller("scored_option", option))
        scored = (group for group in groups if group.chosen and option in group.scored_at)
        for own in bucket(scored, lambda group: group.task_name).values():
            lines, title = _lines(_join_scored(own, option))
            trained_at = (group.record.task.options.get(option) for group in own)
            marks = [value for value in trained_at if value is not None]
            label = f"trained at {option}={' or '.join(dict.fromkeys(map(brief, marks)))}"
            (panel,) = layout.add_row(title)
            shown = metric or headline_metric(own)
            draw_scores(panel, lines, x, shown, marks=marks, marks_label=label)
    return layout.finish()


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
    for own in by_task(group for group in groups if group.chosen).values():
        lines, title = _lines(_separate(own))
        metric, names = headline_metric(own), [line.label for line in lines]
        shown = measures or {"": methodcaller("values", metric)}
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
            draw_baselines(panel, _levels(lines, metric), metric, vertical=True)
    return layout.finish()


def against_position(groups: Sequence[Group]) -> Figure:
    """Accuracy along the scored sequences: the median over seeds, in a band from worst to best."""

    def accuracies(run: SeedRun) -> dict[int, float]:
        values = (run.by_position and run.by_position.accuracy) or []
        return {position: value for position, value in enumerate(values, 1) if value is not None}

    layout = RowLayout()
    for own in by_task(group for group in groups if group.chosen).values():
        lines, title = _lines(_separate(own))
        (panel,) = layout.add_row(title)
        _draw_medians(panel, lines, accuracies, band=True)
        if length := own[0].record.task.options.get("length"):
            draw_band(panel, length, "training length")
        draw_baselines(panel, _levels(lines, "accuracy"), "accuracy")
        panel.set(xlabel="position", ylabel="held-out accuracy")
    return layout.finish()


def learning_curves(groups: Sequence[Group]) -> Figure:
    """Training loss, and validation loss and accuracy where they were logged, against the step."""
    layout = RowLayout()
    for own in by_task(group for group in groups if group.chosen and not group.trained).values():
        lines, title = _lines(_separate(own))
        logged = {"loss": "loss"}
        for metric in ("loss", "accuracy"):
            if any(series(run.metrics, f"validation_{metric}") for g in own for run in g.done):
                logged[f"validation_{metric}"] = metric
        panels, has_accuracy = layout.add_row(title, len(logged)), "accuracy" in logged.values()
        for panel, (key, metric) in zip(panels, logged.items(), strict=True):
            _draw_medians(panel, lines, lambda run, k=key: series(run.metrics, k), is_sparse(lines))
            if key != "loss":
                _mark_best_steps(panel, lines, key)
            draw_baselines(panel, _levels(lines, metric), metric, name_metric=has_accuracy)
            panel.set_ylabel("training loss" if key == "loss" else f"validation {metric}")
            label_steps(panel)
    return layout.finish()


def _draw_medians(
    panel: Axes, lines: Sequence[Line], read: Callable[[SeedRun], dict[int, float]], band: bool
) -> None:
    """For each line, the median of its seeds' series, in a band from the lowest to the highest."""
    for index, line in enumerate(lines):
        seeds, style = list(map(read, line.groups[0].done)), dict(line.style)
        xs = sorted(union(seeds))
        ys = [[seed[x] for seed in seeds if x in seed] for x in xs]
        if len(xs) > 1:
            # Staggered, so that lines which coincide each show their marker.
            style["markevery"] = (0.25 * (index + 1) / len(lines), 0.25)
        panel.plot(xs, list(map(median, ys)), label=line.label, **style)
        if band and len(seeds) > 1:
            low, high = list(map(min, ys)), list(map(max, ys))
            panel.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _mark_best_steps(panel: Axes, lines: Sequence[Line], key: str) -> None:
    for line in lines:
        for run in line.groups[0].done:
            logged, step = series(run.metrics, key), run.result and run.result.best_step
            if step in logged:
                panel.plot(step, logged[step], color=line.style["color"], zorder=3, **BEST_STEP)
                panel.plot([], [], color=GREY, label="best step of a seed", **BEST_STEP)


def _levels(lines: Sequence[Line], metric: str) -> dict[str, Baseline]:
    """The baselines, unless the task varies, since no one level is then right."""
    return {} if any(line.task_options for line in lines) else line_baselines(lines, metric, {})


def _join(groups: Iterable[Group], along: Iterable[str] = ()) -> list[_Curve]:
    """Join the groups that differ only in these settings and in their learning rate."""
    free = {"lr", *along}

    def options(group: Group) -> Options:
        return {name: value for name, value in group.swept.items() if name not in free}

    joined = bucket(groups, lambda group: (group.name, spell(options(group))))
    return [(own, options(own[0])) for own in joined.values()]


def _separate(groups: Iterable[Group]) -> list[_Curve]:
    return [curve for group in groups for curve in _join([group])]


def _join_sizes(groups: Sequence[Group], x: XAxis) -> list[_Curve]:
    """Join each model's groups along the option that changes its size with the fewest lines."""

    def changes_size(curves: Sequence[_Curve]) -> bool:
        return any(len(set(map(x.value, joined))) > 1 for joined, _ in curves)

    curves = []
    for own in bucket(groups, lambda group: group.name).values():
        options = [
            name
            for name in union(group.swept for group in own)
            if any(is_number(g.record.model.options.get(name.removeprefix("model."))) for g in own)
        ]
        ways = list(filter(changes_size, (_join(own, [name]) for name in options)))
        # Options may only ever change together, as a width and a number of heads do.
        ways = ways or list(filter(changes_size, [_join(own, options)]))
        curves += min(ways, key=len) if ways else _separate(own)
    return curves


def _join_scored(scored: Sequence[Group], option: str) -> list[_Curve]:
    """Join a model's scores along one task option, apart for each value of the others.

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
                curves.append((list(points.values()), swept | fixed))
    return curves


def _lines(curves: Sequence[_Curve]) -> tuple[list[Line], str]:
    """Each curve with its label and style, and the title of their row."""
    firsts, options = [groups[0] for groups, _ in curves], [own for _, own in curves]
    labels, shared = distinct_labels([group.record.model for group in firsts], options)
    common, lines = common_options(options), []
    styles = line_styles([group.name for group in firsts])
    for (groups, own), label, style in zip(curves, labels, styles, strict=True):
        lost = {(x.run_dir, x.seed) for group in groups for x in group.seeds if x.status != "done"}
        if lost:
            label += f" ({len(lost)} {'seed' if len(lost) == 1 else 'seeds'} lost)"
        varied = (name for name in own if name.startswith(TASK) and name not in common)
        task = spell({name.removeprefix(TASK): brief(own[name]) for name in varied})
        lines.append(Line(groups, literal(label, LABEL_WIDTH), style, task))
    groups = [group for line in lines for group in line.groups]
    title = brief_name(groups[0].record.task)
    if groups[0].scored_at and len(by_task(groups)) == 1:
        title += f" scored at {spell({k: brief(v) for k, v in groups[0].scored_at.items()})}"
    if shared:
        title += f": {shared}"
    return lines, f"{title}\n{describe_recipes(groups)}"
