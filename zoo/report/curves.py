"""The figures of one run: its learning curve, and its scores by position and by setting."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from zoo._validation import dump
from zoo.errors import ZooError
from zoo.registry.values import split_pattern
from zoo.report.groups import bucket, is_number, spell
from zoo.report.labels import brief, model_name
from zoo.report.marks import Line, draw_baselines, draw_scores, mean_baselines, training_marks
from zoo.report.sheet import Sheet
from zoo.report.style import COLOURS, DASHES, GREY, literal, render, save, styles
from zoo.runs.directory import CURVE_FILE, POSITIONS_FILE, RunDirectory
from zoo.runs.files import write_outputs

Rows = Sequence[Mapping[str, Any]]

BEST_STEP = {"marker": "*", "markersize": 11, "linestyle": "none", "mec": "0.15", "mew": 0.4}
_HELD_OUT = {"marker": "o", "markersize": 4, "linestyle": "none", "markerfacecolor": "white"}
_NAMED_SEEDS = 8


def series(rows: Rows, key: str) -> dict[int, float]:
    """A logged value by step, where there is one."""
    return {row["step"]: row[key] for row in rows if is_number(row.get(key))}


def label_steps(panel: Any) -> None:
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    panel.xaxis.set_major_formatter("{x:,.0f}")


def save_curves(run: RunDirectory) -> None:
    """The learning curve, and loss against position where the run recorded that."""
    record = run.read()
    model = model_name(record.model.name, [x.name for x in record.model.layers], bare=True)
    title = f"{model} on {model_name(record.task.name, ())}\nrecipe {record.recipe.label}"
    result = dump(record.result)
    if result["by_position"]:
        save(_position_curve(result["by_position"], title), run.path / POSITIONS_FILE)
    figure = learning_curve(result["seeds"], run.read_metrics(), title)
    save(figure, run.path / CURVE_FILE)


def _position_curve(by_seed: Mapping[str, Any], title: str) -> Figure:
    sheet, seeds = Sheet(), list(by_seed.values())
    (axes,) = sheet.row(title)
    for index, seed in enumerate(seeds):
        axes.plot(
            seed["model"], "o-", color=COLOURS[0], markersize=3, label=None if index else "model"
        )
    for name, colour, dashes in zip(seeds[0]["baselines"], cycle(COLOURS[1:]), cycle(DASHES[1:])):
        curve = np.array([seed["baselines"][name] for seed in seeds], float).mean(0)
        axes.plot(curve, color=colour, linestyle=dashes, label=literal(name))
    # Least squares spikes where examples just match unknowns; that must not flatten the rest.
    top = min(axes.get_ylim()[1], 1.6 * max(max(seed["model"]) for seed in seeds))
    axes.set(xlabel=literal(seeds[0]["label"]), ylabel="held-out loss", ylim=(-0.02 * top, top))
    return sheet.finish()


def learning_curve(results: Rows, rows: Rows, title: str) -> Figure:
    """A colour per seed. A ring is its held-out score, at the step whose weights are reported."""
    sheet, curves = Sheet(), bucket(rows, lambda row: row["seed"])
    metrics = ["loss", *["accuracy"] * bool(series(rows, "validation_accuracy"))]
    is_validated = bool(series(rows, "validation_loss"))
    training = {"alpha": 0.35, "linewidth": 0.9} if is_validated else {}
    panels = sheet.row(title, len(metrics))
    for index, (result, colour) in enumerate(zip(results, cycle(COLOURS))):
        own, best = curves.get(result["seed"], []), result.get("best_step")
        _plot(panels[0], series(own, "loss"), color=colour, **training)
        for panel, metric in zip(panels, metrics, strict=True):
            validation = series(own, f"validation_{metric}")
            label = _outcome(result, metrics) if index < _NAMED_SEEDS else None
            _plot(panel, validation, color=colour, label=label)
            if best in validation:
                panel.plot(best, validation[best], color=colour, zorder=3, **BEST_STEP)
            if result["status"] == "done" and (score := result["eval"].get(metric)) is not None:
                step = result["step"] if best is None else best
                panel.plot(step, score, color=colour, zorder=4, **_HELD_OUT)
    key = {"training batches": training, "held out": _HELD_OUT}
    if is_validated:
        key = {"validation": {}} | key
    if any(result.get("best_step") is not None for result in results):
        key["best step"] = BEST_STEP
    for label, style in key.items():
        panels[0].plot([], [], color=GREY, label=label, **style)
    for panel, metric in zip(panels, metrics, strict=True):
        draw_baselines(panel, baselines_of(results, metric, metrics), metric)
        panel.set_ylabel(metric)
        label_steps(panel)
    return sheet.finish()


def baselines_of(results: Rows, metric: str, shown: Sequence[str]) -> dict[str, float]:
    """Panels share a legend, so where they show several metrics a baseline names its own."""
    suffix = f" {metric}" * (len(set(shown)) > 1)
    return {name + suffix: value for name, value in mean_baselines(results, metric).items()}


def _plot(panel: Any, values: Mapping[int, float], **style: Any) -> None:
    panel.plot(list(values), list(values.values()), **style)


def _outcome(result: Mapping[str, Any], metrics: Sequence[str]) -> str:
    if result["status"] != "done":
        return f"seed {result['seed']}: {result['status']} at step {result['step']}"
    scores = (f"{m} {score:.4g}" for m in metrics if (score := result["eval"].get(m)) is not None)
    return f"seed {result['seed']}: {', '.join(scores)}"


def save_scored_curve(result: dict[str, Any], path: Path) -> None:
    """Draw one run's score against each task option that varies.

    Args:
        result: What `zoo eval --json` prints, with the training setting as `trained_at`.
        path: A `.png`, `.pdf` or `.svg` file.
    """
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ZooError(f"cannot draw to {path}. Give an --out that ends in .png, .pdf or .svg.")
    write_outputs(path.parent, {path.name: render(scored_curve(result), path.suffix[1:].lower())})


def scored_curve(result: Mapping[str, Any]) -> Figure:
    """A panel per option that varies, and in it a line per value of the others."""
    sheet, trained_at = Sheet(), result.get("trained_at") or {}
    points = [
        (trained_at | point["options"], [s for s in point["seeds"] if s["status"] == "done"])
        for point in result["curve"]
    ]
    names = list(dict.fromkeys(name for point in result["curve"] for name in point["options"]))
    varied = [name for name in names if len({repr(at.get(name)) for at, _ in points}) > 1]
    accuracies = (seed["eval"].get("accuracy") for _, seeds in points for seed in seeds)
    metric = "accuracy" if any(value is not None for value in accuracies) else "loss"
    layers = split_pattern(result["pattern"]) if result.get("pattern") else ()
    model = model_name(result["model"], layers, bare=True)
    for x in varied or names[:1]:
        fixed = {name: brief(points[0][0].get(name)) for name in names if name not in (*varied, x)}
        (panel,) = sheet.row(f"{model} on {model_name(result['task'], ())} {spell(fixed)}".strip())
        others = [name for name in varied if name != x]
        contexts = bucket(points, lambda p, names=others: spell({k: p[0].get(k) for k in names}))
        lines = [
            Line(context or model, style, [(at.get(x), seeds) for at, seeds in own], context)
            for (context, own), style in zip(contexts.items(), styles([*contexts]), strict=True)
        ]
        marked = training_marks(x, [trained_at[x]] if x in trained_at else [])
        draw_scores(panel, lines, metric, of_task=True, marked=marked)
        panel.set_xlabel(literal(x))
    return sheet.finish()
