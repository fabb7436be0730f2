"""The figures of experiments that the report's standard ones do not cover."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

from matplotlib.figure import Figure
from matplotlib.image import imread

from zoo.errors import ZooError
from zoo.report.comparisons import Measure, side_by_side
from zoo.report.groups import Group, is_number
from zoo.report.panels import label_steps, series
from zoo.report.style import COLOURS, GREY, literal, new_figure


def unit_counts(groups: Sequence[Group]) -> Figure:
    """The units that pruning leaves, and those of the minimal network."""
    measures = {
        "hidden, after pruning": _finding("pruned_hidden_units"),
        "output, after pruning": _finding("pruned_output_units"),
        "memory, minimal": _finding("memory_units"),
        "forget, minimal": _finding("forget_units"),
    }
    return side_by_side(groups, measures, "units, each seed")


def leading_terms(groups: Sequence[Group]) -> Figure:
    """The three largest coefficients of the network's polynomial, beside gradient descent's."""

    def coefficient(rank: int) -> Measure:
        return _finding("leading_terms", lambda x: x[rank]["coefficient"] if x[rank:] else None)

    measures = {f"leading term {rank + 1}": coefficient(rank) for rank in range(3)}
    measures["η*"] = _finding(
        "leading_terms", lambda terms: max(term["reference"] for term in terms)
    )
    measures["norm of the rest"] = _finding("rest_norm")
    return side_by_side(groups, measures, "coefficient in output 1, each seed")


def probe_errors(groups: Sequence[Group]) -> Figure:
    label = "1 − R² of a probe from the state to Σ v kᵀ, each seed"
    return side_by_side(groups, {"": _finding("probe_kv")}, label)


def scaled_accuracies(groups: Sequence[Group]) -> Figure:
    measures = {"": lambda group: group.values("scaled_accuracy")}
    figure = side_by_side(groups, measures, "scaled accuracy, each seed")
    for panel in figure.axes:
        panel.set_xlim(min(panel.get_xlim()[0], -0.1), 1.03)
    return figure


def live_units(groups: Sequence[Group]) -> Figure:
    """Units against step, beside the paper's final counts. Short runs log none, and get dots."""
    figure, panels = new_figure("Units that pruning would leave", 1, 2, (5, 3.6))
    for panel, (kind, published) in zip(panels, {"hidden": 14, "output": 13}.items(), strict=True):
        for group, colour in zip(groups, cycle(COLOURS)):
            for index, run in enumerate(group.done):
                counts = series(run.metrics, f"live_{kind}_units")
                if not counts:
                    return unit_counts(groups)
                label = None if index else literal(group.label())
                panel.plot(list(counts), list(counts.values()), ".-", color=colour, label=label)
        panel.axhline(published, color=GREY, linestyle=":", label="the paper, at the end")
        panel.set(ylabel=f"{kind} units", ylim=(0, None))
        label_steps(panel)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, frameon=False, ncols=3, loc="outside lower center")
    return figure


def weight_matrices(groups: Sequence[Group]) -> Figure | None:
    """The analysis's two figures of the first seed's weights, one above the other."""
    run = groups[0].seeds[0]
    if not run.analysis or run.analysis.get("hidden_units") is None:
        return None
    figure = Figure(figsize=(13.5, 9.2))
    for name, bottom in (("weights", 0.5), ("minimal", 0.0)):
        file = run.run_dir / "analysis" / f"seed-{run.seed}-{name}.png"
        if not file.exists():
            raise ZooError(f"{file} is missing. Draw it again with: zoo analyze {run.run_dir}")
        panel = figure.add_axes((0, bottom, 1, 0.5))
        panel.imshow(imread(file))
        panel.axis("off")
    return figure


def _finding(key: str, read: Callable[[Any], Any] = lambda value: value) -> Measure:
    """Measures each seed whose analysis has this key."""

    def measure(group: Group) -> list[float]:
        found = (run.analysis.get(key) for run in group.done if run.analysis)
        values = (read(value) for value in found if value not in (None, []))
        return [value for value in values if is_number(value)]

    return measure
