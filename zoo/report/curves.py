"""The figures of one run: its learning curve, and its scores by position and by setting."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from zoo._validation import parse
from zoo.errors import ZooError
from zoo.report.comparisons import against_scored
from zoo.report.groups import Group, SeedRun, bucket, union
from zoo.report.labels import brief_name
from zoo.report.panels import (
    BEST_STEP,
    RowLayout,
    draw_baselines,
    label_steps,
    mean_baselines,
    series,
)
from zoo.report.style import COLOURS, DASHES, GREY, Style, literal, render, save
from zoo.runs.directory import CURVE_FILE, POSITIONS_FILE, RunDirectory
from zoo.runs.files import write_outputs
from zoo.runs.result import Result
from zoo.runs.schema import ByPosition, Record, ScoredSetting, SeedResult

_HELD_OUT: Style = {"marker": "o", "markersize": 4, "linestyle": "none", "mfc": "white"}


def save_curves(run: RunDirectory) -> None:
    """Save the learning curve, and loss against position where the run recorded that."""
    record = run.read()
    title = f"{brief_name(record.model)} on {brief_name(record.task)}\nrecipe {record.recipe.label}"
    if by_position := list(record.result.by_position.values()):
        save(_position_curve(by_position, title), run.path / POSITIONS_FILE)
    save(learning_curve(record.result.seeds, run.read_metrics(), title), run.path / CURVE_FILE)


def _position_curve(seeds: Sequence[ByPosition], title: str) -> Figure:
    layout, losses = RowLayout(), np.array([seed.model for seed in seeds], float)
    (panel,) = layout.add_row(title)
    panel.plot(losses.T, "o-", color=COLOURS[0], markersize=3, label="model")
    for name, colour, dashes in zip(seeds[0].baselines, cycle(COLOURS[1:]), cycle(DASHES[1:])):
        curve = np.array([seed.baselines[name] for seed in seeds], float).mean(0)
        panel.plot(curve, color=colour, linestyle=dashes, label=literal(name))
    # Least squares spikes where examples just match unknowns; that must not flatten the rest.
    top = min(panel.get_ylim()[1], 1.6 * np.nanmax(losses))
    panel.set(xlabel=literal(seeds[0].label), ylabel="held-out loss", ylim=(-0.02 * top, top))
    return layout.finish()


def learning_curve(
    results: Sequence[SeedResult], rows: Sequence[Mapping[str, Any]], title: str
) -> Figure:
    """A colour for each seed. A ring is its held-out score, at the step of its final weights."""
    layout, by_seed = RowLayout(), bucket(rows, lambda row: row["seed"])
    metrics = ["loss", "accuracy"] if series(rows, "validation_accuracy") else ["loss"]
    is_validated = bool(series(rows, "validation_loss"))
    faint: Style = {"alpha": 0.35, "linewidth": 0.9} if is_validated else {}
    panels = layout.add_row(title, len(metrics))
    for index, (result, colour) in enumerate(zip(results, cycle(COLOURS))):
        own, best = by_seed.get(result.seed, []), result.best_step
        label = _seed_label(result, metrics) if index < len(COLOURS) else None
        training = series(own, "loss")
        panels[0].plot(list(training), list(training.values()), color=colour, **faint)
        for panel, metric in zip(panels, metrics, strict=True):
            validation, score = series(own, f"validation_{metric}"), result.eval.get(metric)
            panel.plot(list(validation), list(validation.values()), color=colour, label=label)
            if best in validation:
                panel.plot(best, validation[best], color=colour, zorder=3, **BEST_STEP)
            if result.status == "done" and score is not None:
                step = result.step if best is None else best
                panel.plot(step, score, color=colour, zorder=4, **_HELD_OUT)
    if is_validated:
        panels[0].plot([], [], color=GREY, label="validation")
    panels[0].plot([], [], color=GREY, label="training batches", **faint)
    panels[0].plot([], [], color=GREY, label="held out", **_HELD_OUT)
    if any(result.best_step is not None for result in results):
        panels[0].plot([], [], color=GREY, label="best step", **BEST_STEP)
    for panel, metric in zip(panels, metrics, strict=True):
        draw_baselines(panel, mean_baselines(results, metric), metric, name_metric=len(metrics) > 1)
        panel.set_ylabel(metric)
        label_steps(panel)
    return layout.finish()


def _seed_label(result: SeedResult, metrics: Sequence[str]) -> str:
    if result.status != "done":
        return f"seed {result.seed}: {result.status} at step {result.step}"
    scores = (f"{x} {result.eval[x]:.4g}" for x in metrics if result.eval.get(x) is not None)
    return f"seed {result.seed}: {', '.join(scores)}"


def save_scored_curve(result: Result, path: Path) -> None:
    """Save the `scored_curve` of what `zoo.evaluate` returned, as a PNG, PDF or SVG file."""
    kind = path.suffix[1:].lower()
    if kind not in ("png", "pdf", "svg"):
        raise ZooError(f"cannot draw to {path}. Give an --out that ends in .png, .pdf or .svg.")
    scored = parse(list[ScoredSetting], result.curve)
    figure = scored_curve(RunDirectory(result.run_dir).read(), scored)
    write_outputs(path.parent, {path.name: render(figure, kind)})


def scored_curve(record: Record, scored: Sequence[ScoredSetting]) -> Figure:
    """A run's score against each task option that varies, with a line for each other value."""
    trained = Group(record, [SeedRun.of(Path(), result) for result in record.result.seeds])
    groups = [trained.scored_under([setting]) for setting in scored]
    options = union(setting.options for setting in scored)
    varied = [x for x in options if len({repr(group.scored_option(x)) for group in groups}) > 1]
    return against_scored(groups, varied or options[:1])
