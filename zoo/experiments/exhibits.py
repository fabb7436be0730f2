"""The figure and table that each kind of experiment ends in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.image import imread

from zoo.errors import ZooError
from zoo.experiments import published
from zoo.experiments.experiment import Experiment
from zoo.report.comparisons import (
    PARAMETERS,
    STATE_SIZE,
    Measure,
    against,
    against_position,
    setting,
    side_by_side,
)
from zoo.report.curves import label_steps, series
from zoo.report.groups import Group
from zoo.report.style import COLOURS, GREY, literal, new_figure
from zoo.report.tables import Table, leaderboard
from zoo.runs.directory import RunDirectory
from zoo.runs.forms import is_number

Reader = Callable[[dict[str, Any]], Any]
"""Reads one number from a seed's analysis, or `None` where that part did not apply."""


def _coefficient(rank: int, analysis: dict[str, Any]) -> float | None:
    terms = analysis.get("leading_terms") or []
    return terms[rank]["coefficient"] if rank < len(terms) else None


def _learning_rate(analysis: dict[str, Any]) -> float | None:
    return max((term["reference"] for term in analysis.get("leading_terms") or []), default=None)


_COLUMNS = {
    "units": (
        "pruned_hidden_units pruned_output_units memory_units forget_units score_kv score_q "
        "polynomial_distance is_attention"
    ),
    "terms": "pruned_hidden_units leading_terms rest_norm",
    "probes": "pruned_hidden_units pruned_memory_units score_kv probe_kv",
}
_COLUMNS["pruning"] = _COLUMNS["units"]
_DOTS: dict[str, tuple[str, dict[str, Reader]]] = {
    "units": (
        "units, each seed",
        {
            "hidden, after pruning": lambda a: a.get("pruned_hidden_units"),
            "output, after pruning": lambda a: a.get("pruned_output_units"),
            "memory, minimal": lambda a: a.get("memory_units"),
            "forget, minimal": lambda a: a.get("forget_units"),
        },
    ),
    "terms": (
        "coefficient in output 1, each seed",
        {
            **{f"leading term {i + 1}": partial(_coefficient, i) for i in range(3)},
            "η*": _learning_rate,
            "norm of the rest": lambda a: a.get("rest_norm"),
        },
    ),
    "probes": (
        "1 − R² of a probe from the state to Σ v kᵀ, each seed",
        {"": lambda a: a.get("probe_kv")},
    ),
}


def figure_of(name: str, experiment: Experiment, groups: Sequence[Group]) -> Figure | None:
    """The experiment's own figure, if its runs give one."""
    if figure := _figure(experiment, groups):
        figure.set_label(name)
    return figure


def _figure(experiment: Experiment, groups: Sequence[Group]) -> Figure | None:
    if experiment.figure == "weights":
        return _weights(groups)
    if experiment.figure == "pruning":
        return _live_units(groups) or _figure(replace(experiment, figure="units"), groups)
    if experiment.figure in _DOTS:
        label, readers = _DOTS[experiment.figure]
        return side_by_side(groups, {k: _measure(read) for k, read in readers.items()}, label)
    if experiment.figure == "scaled":
        measure = {"": lambda group: group.values("scaled_accuracy")}
        figure = side_by_side(groups, measure, "scaled accuracy, each seed")
        for panel in figure.axes:
            panel.set_xlim(min(panel.get_xlim()[0], -0.1), 1.03)
        return figure
    if experiment.figure == "positions":
        return against_position(groups)
    if experiment.figure == "capacity":
        return against(groups, STATE_SIZE)
    if experiment.x == "model":
        return side_by_side(groups)
    minus = "gd" if experiment.figure == "excess" else None
    x = PARAMETERS if experiment.x == "parameters" else setting(experiment.x)
    return against(groups, x, "loss", minus=minus, marked=experiment.needed)


def tabulate(experiment: Experiment, groups: Sequence[Group]) -> list[Table]:
    """What the standard tables do not show: the leaderboard, each seed's analysis, or a paper's."""
    if experiment.published:
        return [published.published(experiment, groups)]
    if experiment.figure == "leaderboard":
        return [leaderboard(groups)]
    if not (keys := _COLUMNS.get(experiment.figure, "").split()):
        return []
    rows = [
        [
            group.label(),
            *map(_cell, (t.seed, t.result["eval"].get("loss"), *map(t.analysis.get, keys))),
        ]
        for group in groups
        for t in group.done
        if t.analysis
    ]
    return [Table("Analysis of each seed", ["model", "seed", "loss", *keys], rows)]


def _cell(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(term, dict) for term in value):
        return ", ".join(f"{term['coefficient']:.5f} {term['term']}" for term in value)
    return "–" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _measure(read: Reader) -> Measure:
    def values(group: Group) -> list[float]:
        found = (read(trial.analysis) for trial in group.done if trial.analysis)
        return [value for value in found if is_number(value)]

    return values


def _live_units(groups: Sequence[Group]) -> Figure | None:
    """Units against step, beside the counts that the paper ends with. A short run logs none."""
    figure, panels = new_figure("Units that pruning would leave", 1, 2, (5, 3.6))
    for panel, (kind, theirs) in zip(panels, {"hidden": 14, "output": 13}.items(), strict=True):
        for group, colour in zip(groups, cycle(COLOURS)):
            for index, trial in enumerate(group.done):
                rows = RunDirectory(trial.run_dir).read_metrics()
                counts = series([r for r in rows if r["seed"] == trial.seed], f"live_{kind}_units")
                if not counts:
                    return None
                label = None if index else literal(group.label())
                panel.plot(list(counts), list(counts.values()), ".-", color=colour, label=label)
        panel.axhline(theirs, color=GREY, linestyle=":", label="the paper, at the end")
        panel.set(ylabel=f"{kind} units", ylim=(0, None))
        label_steps(panel)
    figure.legend(
        *panels[0].get_legend_handles_labels(), frameon=False, ncols=3, loc="outside lower center"
    )
    return figure


def _weights(groups: Sequence[Group]) -> Figure | None:
    """The analysis's two weight figures for the first seed, one above the other."""
    trial = groups[0].trials[0]
    if not trial.analysis or trial.analysis.get("hidden_units") is None:
        return None
    files = [
        trial.run_dir / "analysis" / f"seed-{trial.seed}-{n}.png" for n in ("weights", "minimal")
    ]
    if missing := [file for file in files if not file.exists()]:
        raise ZooError(f"{missing[0]} is missing. Draw it again with: zoo analyze {trial.run_dir}")
    figure = Figure(figsize=(13.5, 9.2))
    for bottom, file in zip((0.5, 0.0), files, strict=True):
        panel = figure.add_axes((0, bottom, 1, 0.5))
        panel.imshow(imread(file))
        panel.axis("off")
    return figure
