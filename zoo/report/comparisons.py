"""Figures that compare groups. Each has a row per task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from zoo.report.curves import BEST_STEP, baselines_of, label_steps, series
from zoo.report.groups import (
    TASK,
    Group,
    bucket,
    by_task,
    headline_metric,
    is_number,
    spell,
    without_scored_curves,
)
from zoo.report.labels import brief, model_name, short_labels
from zoo.report.marks import LABEL_WIDTH, Line, draw_baselines, draw_scores, training_marks
from zoo.report.sheet import Sheet
from zoo.report.style import COLOURS, GREY, MARKERS, Style, is_sparse, literal, styles
from zoo.report.tables import recipes_of

Measure = Callable[[Group], list[float]]

_LOGGED = {"loss": "loss", "validation_loss": "loss", "validation_accuracy": "accuracy"}


@dataclass(frozen=True)
class Axis:
    """What scores are plotted against: a setting, or else a measured size."""

    name: str
    label: str
    place: Callable[[Group], Any]
    setting: str | None = None


PARAMETERS = Axis("parameters", "parameters", lambda group: group.parameters)
STATE_SIZE = Axis("state-size", "state size (values carried)", lambda group: group.state_size)


def setting(name: str) -> Axis:
    return Axis(name, name.removeprefix(TASK), lambda group: group.every_setting[name], name)


@dataclass(frozen=True)
class _Curve:
    """Groups that one line joins, and the settings that hold all along it."""

    groups: Sequence[Group]
    options: Mapping[str, Any]

    @property
    def context(self) -> str:
        own = {k.removeprefix(TASK): v for k, v in self.options.items() if k.startswith(TASK)}
        return spell({name: brief(value) for name, value in own.items()})


def _curves(groups: Iterable[Group], along: Iterable[str]) -> list[_Curve]:
    """Each rate is the best at its own place, so a line may change its rate as it goes."""
    free = {"lr", *along}

    def options(group: Group) -> dict[str, Any]:
        return {name: value for name, value in group.swept.items() if name not in free}

    lines = bucket(groups, lambda group: (group.name, spell(options(group))))
    return [_Curve(own, options(own[0])) for own in lines.values()]


def _apart(groups: Iterable[Group]) -> list[_Curve]:
    return [curve for group in groups for curve in _curves([group], ())]


def _through_sizes(groups: Sequence[Group], x: Axis) -> list[_Curve]:
    """A line per model, along the option that moves its size and gives the fewest lines."""
    curves = []
    for own in bucket(groups, lambda group: group.name).values():
        options = [
            name
            for name in dict.fromkeys(name for group in own for name in group.swept)
            if any(is_number(group.identity["model"]["options"].get(name)) for group in own)
        ]
        # Options may only ever change together, as a width and a count of heads do.
        for choices in ([[name] for name in options], [options]):
            ways = [_curves(own, along) for along in choices]
            if ways := [way for way in ways if _moves(way, x)]:
                curves += min(ways, key=len)
                break
        else:
            curves += _apart(own)
    return curves


def _moves(curves: Sequence[_Curve], x: Axis) -> bool:
    return any(len(set(map(x.place, curve.groups))) > 1 for curve in curves)


def _looks(curves: Sequence[_Curve]) -> tuple[list[tuple[str, Style]], str]:
    """Each curve's label and style, and the title of their row."""
    labels, shared = short_labels([(curve.groups[0], curve.options) for curve in curves])
    for index, curve in enumerate(curves):
        lost = {(t.run_dir, t.seed) for g in curve.groups for t in g.trials if t.status != "done"}
        if lost:
            labels[index] += f" ({len(lost)} seed{'s' * (len(lost) > 1)} lost)"
    groups = [group for curve in curves for group in curve.groups]
    task = model_name(groups[0].task_name, ())
    if len(by_task(groups)) == 1 and (at := groups[0].scored_at):
        task += f" scored at {spell({name: brief(value) for name, value in at.items()})}"
    title = f"{task}{f': {shared}' if shared else ''}\nrecipe {recipes_of(groups)}"
    looks = zip(labels, styles([curve.groups[0].name for curve in curves]), strict=True)
    return list(looks), title


def _lines(curves: Sequence[_Curve], place: Callable[[Group], Any]) -> tuple[list[Line], str]:
    looks, title = _looks(curves)
    lines = [
        Line(*look, [(place(g), [t.result for t in g.done]) for g in curve.groups], curve.context)
        for curve, look in zip(curves, looks, strict=True)
    ]
    return lines, title


def _level_results(curves: Sequence[_Curve]) -> list[dict[str, Any]]:
    """Those to take baselines from: none if the task varies, since no one level is then right."""
    if len({curve.context for curve in curves}) > 1:
        return []
    return [trial.result for curve in curves for group in curve.groups for trial in group.done]


def against(
    groups: Sequence[Group],
    x: Axis,
    metric: str | None = None,
    *,
    minus: str | None = None,
    marked: float | None = None,
) -> Figure:
    """A held-out score, less a baseline's if named. By default it is each task's headline."""
    sheet = Sheet()
    for own in by_task(_on_axis(groups, x)).values():
        curves = _curves(own, [x.setting]) if x.setting else _through_sizes(own, x)
        lines, title = _lines(curves, x.place)
        (panel,) = sheet.row(title)
        draw_scores(
            panel,
            lines,
            metric or headline_metric(own),
            minus=minus,
            of_task=bool(x.setting and x.setting.startswith(TASK)),
            tick_each=bool(x.setting),
            marked=(f"{marked} units needed", [marked] if marked else []),
        )
        panel.set_xlabel(literal(x.label))
    return sheet.finish()


def _on_axis(groups: Sequence[Group], x: Axis) -> list[Group]:
    return [
        group
        for group in groups
        if (group.chosen or x.setting == "lr")
        and (x.setting is None or x.setting in group.every_setting)
    ]


def against_scored(groups: Sequence[Group], option: str, metric: str | None = None) -> Figure:
    """A line per model through the values of a task option that it was scored at."""
    sheet = Sheet()
    for own in bucket(_scored_along(groups, option), lambda group: group.task_name).values():
        others = list(dict.fromkeys(name for g in own for name in g.scored_at if name != option))
        by_home = bucket(own, lambda group: group.trained or group)
        curves = [
            curve
            for home, scored in by_home.items()
            for curve in _through_scored(home, scored, option, others)
        ]
        lines, title = _lines(curves, lambda group: group.scored_option(option))
        (panel,) = sheet.row(title)
        homes = [value for home in by_home if (value := home.scored_option(option)) is not None]
        marked = training_marks(option, homes)
        draw_scores(panel, lines, metric or headline_metric(own), of_task=True, marked=marked)
        panel.set_xlabel(literal(f"{option} when scored"))
    return sheet.finish()


def _through_scored(
    home: Group, scored: Sequence[Group], option: str, others: Sequence[str]
) -> list[_Curve]:
    """A line per value of the other options. Training is a point of the one that has its values."""
    twofold = {TASK + name: f"trained.{name}" for name in (option, *others)}
    swept = {twofold.get(name, name): value for name, value in home.swept.items() if name != "lr"}
    curves = []
    for line in bucket([home, *scored], lambda g: repr([*map(g.scored_option, others)])).values():
        if line != [home]:
            points = bucket(line, lambda group: repr(group.scored_option(option)))
            at = {TASK + name: line[0].scored_option(name) for name in others}
            curves.append(_Curve([same[0] for same in points.values()], swept | at))
    return curves


def _scored_along(groups: Sequence[Group], option: str) -> list[Group]:
    return [group for group in groups if group.chosen and option in group.scored_at]


def against_position(groups: Sequence[Group]) -> Figure:
    """Accuracy along the scored sequences: the median over seeds, in a band from worst to best."""
    sheet = Sheet()
    for own in by_task(group for group in groups if group.chosen).values():
        looks, title = _looks(_apart(own))
        (panel,) = sheet.row(title)
        for index, (group, (label, style)) in enumerate(zip(own, looks, strict=True)):
            if seeds := [t.accuracy_by_position for t in group.done if t.accuracy_by_position]:
                places, marks = range(1, len(seeds[0]) + 1), (0.25 * (index + 1) / len(own), 0.25)
                label, ends = literal(label, LABEL_WIDTH), (np.min(seeds, 0), np.max(seeds, 0))
                panel.plot(places, np.median(seeds, 0), label=label, markevery=marks, **style)
                panel.fill_between(places, *ends, color=style["color"], alpha=0.15, linewidth=0)
        if length := own[0].settings.get(TASK + "length"):
            panel.axvline(length, color="0.85", linewidth=5, zorder=1, label="training length")
        draw_baselines(panel, baselines_of(_level_results(_apart(own)), "accuracy", []), "accuracy")
        panel.set(xlabel="position", ylabel="held-out accuracy")
    return sheet.finish()


def learning_curves(groups: Sequence[Group]) -> Figure:
    """The median over seeds, in a band from the lowest to the highest if there is room."""
    sheet = Sheet()
    for own in by_task(group for group in groups if group.chosen and not group.trained).values():
        curves = _apart(own)
        looks, title = _looks(curves)
        logged = {
            key: metric
            for key, metric in _LOGGED.items()
            if key == "loss" or any(series(t.curve, key) for group in own for t in group.done)
        }
        for panel, (key, metric) in zip(sheet.row(title, len(logged)), logged.items(), strict=True):
            for index, (group, (label, style)) in enumerate(zip(own, looks, strict=True)):
                # Staggered, so that curves which coincide each show their marker.
                marks = {"markevery": (0.25 * (index + 1) / len(own), 0.25)}
                style = style | marks | {"label": literal(label, LABEL_WIDTH)}
                _draw_progress(panel, group, key, style, band=is_sparse(own))
            if key != "loss":
                _mark_best_steps(panel, own, key, [style["color"] for _, style in looks])
            shown = list(logged.values())
            draw_baselines(panel, baselines_of(_level_results(curves), metric, shown), metric)
            panel.set_ylabel(f"{'training' if key == 'loss' else 'validation'} {metric}")
            label_steps(panel)
    return sheet.finish()


def _draw_progress(panel: Any, group: Group, key: str, style: Style, *, band: bool) -> None:
    logs = (point for trial in group.done for point in series(trial.curve, key).items())
    by_step = bucket(sorted(logs), lambda point: point[0])
    steps, values = list(by_step), [[value for _, value in own] for own in by_step.values()]
    # Matplotlib cannot space markers along a line that has no length.
    panel.plot(steps, [*map(median, values)], **style | ({} if steps[1:] else {"markevery": None}))
    if band and len(group.done) > 1:
        low, high = [*map(min, values)], [*map(max, values)]
        panel.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _mark_best_steps(panel: Any, groups: Sequence[Group], key: str, colours: Sequence[str]) -> None:
    stars = [
        (best, logged[best], colour)
        for group, colour in zip(groups, colours, strict=True)
        for trial in group.done
        if (best := trial.result.get("best_step")) in (logged := series(trial.curve, key))
    ]
    for step, value, colour in stars:
        panel.plot(step, value, color=colour, zorder=3, **BEST_STEP)
    if stars:
        panel.plot([], [], color=GREY, label="best step of a seed", **BEST_STEP)


def side_by_side(
    groups: Sequence[Group], measures: dict[str, Measure] | None = None, label: str = ""
) -> Figure:
    """A row of dots per group, one dot per seed. The default measure is the task's headline."""
    sheet = Sheet()
    for own in by_task(group for group in groups if group.chosen).values():
        curves, metric = _apart(own), headline_metric(own)
        looks, title = _looks(curves)
        names = [literal(name, LABEL_WIDTH) for name, _ in looks]
        shown = measures or {"": lambda group, metric=metric: group.values(metric)}
        pitch = max(0.17 * max(name.count("\n") + 1 for name in names), 0.14 * len(shown))
        (panel,) = sheet.row(title, height=max(1.6, pitch * (len(own) + 1)))
        for index, (name, measure) in enumerate(shown.items()):
            shift = (index - (len(shown) - 1) / 2) * 0.7 / len(shown)
            xs, ys = [], []
            for place, values in enumerate(map(measure, own)):
                # Fanned out, so that seeds which agree can still be counted.
                fan = 0.3 / len(shown) / max(len(values), 1)
                xs += values
                ys += [
                    place + shift + fan * (i - (len(values) - 1) / 2) for i in range(len(values))
                ]
            style = {"color": COLOURS[index], "markersize": 5, "alpha": 0.7, "label": name or None}
            panel.plot(xs, ys, MARKERS[index], **style)
        panel.set_yticks(range(len(own)), names, fontsize=8)
        panel.set(ylim=(len(own) - 0.4, -0.6), xlabel=label or f"held-out {metric}, each seed")
        if not measures:
            baselines = baselines_of(_level_results(curves), metric, [metric])
            draw_baselines(panel, baselines, metric, upright=True)
    return sheet.finish()


def standard_figures(groups: Sequence[Group]) -> dict[str, Figure]:
    """Scores, learning curves, and scores against all that varies, by file name."""
    shown = without_scored_curves(groups)
    figures = {"scores": side_by_side(shown), "curves": learning_curves(shown)}
    for option in dict.fromkeys(name for group in groups for name in group.scored_at):
        scored = _scored_along(groups, option)
        if any(
            g.trained and g.trained.scored_option(option) != g.scored_at[option] for g in scored
        ):
            for name, metric in _metrics(scored).items():
                figures[f"{name}-against-scored-{option}"] = against_scored(groups, option, metric)
    axes = [*map(setting, dict.fromkeys(name for group in shown for name in group.swept))]
    axes += [x for x in (PARAMETERS, STATE_SIZE) if len(set(map(x.place, shown))) > 1]
    for x in axes:
        if on_axis := _on_axis(shown, x):
            for name, metric in _metrics(on_axis).items():
                figures[f"{name}-against-{x.name}"] = against(shown, x, metric)
    return figures


def _metrics(groups: Sequence[Group]) -> dict[str, str | None]:
    """By the start of a file's name. Beside an accuracy, a task without one shows its loss."""
    return {headline_metric(groups): None, "loss": "loss"}
