"""What a named experiment consists of, and the figures and tables that it may hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from statistics import median
from typing import Any

from matplotlib.figure import Figure
from matplotlib.image import imread

from zoo.errors import ZooError
from zoo.report.comparisons import Measure, side_by_side
from zoo.report.groups import Group, is_number
from zoo.report.labels import TASK, spell
from zoo.report.panels import label_steps, series
from zoo.report.style import COLOURS, GREY, literal, new_figure
from zoo.report.tables import Table, with_repeats


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Sweeps, and the figure and table that are made from their runs.

    Attributes:
        finding: What the paper reports.
        minutes: Roughly how long it takes on 2 CPU cores.
        sweeps: The keywords of each `Sweep`, at a budget for a laptop.
        paper: The keywords that `--recipe paper` sets, besides the recipe's steps and batch size.
        figure: Draws the experiment's figure, or gives `None` if the runs lack what it shows.
        table: Makes a table to go ahead of the report's own.
    """

    finding: str
    minutes: int
    sweeps: Sequence[dict[str, Any]]
    paper: dict[str, Any] = field(default_factory=lambda: {"seeds": 4})
    figure: Callable[[Sequence[Group]], Figure | None]
    table: Callable[[Sequence[Group]], Table] | None = None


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


def analysis_table(groups: Sequence[Group], keys: Sequence[str]) -> Table:
    """A row for each analysed seed, with its loss and these keys of its analysis."""
    rows = []
    for group in groups:
        for run in group.done:
            if run.result and run.analysis:
                values = [run.seed, run.result.eval.get("loss"), *map(run.analysis.get, keys)]
                rows.append([group.label(), *map(_cell, values)])
    return Table("Analysis of each seed", ["model", "seed", "loss", *keys], rows)


def _cell(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, list):
        return ", ".join(f"{term['coefficient']:.5f} {term['term']}" for term in value)
    return f"{value:.3g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Published:
    """Makes a table of our scores, at each best learning rate, beside those of another paper.

    Attributes:
        results: Pairs of settings and what the paper reports. A row gets the first that it matches.
        metric: The held-out score to show.
    """

    results: Sequence[tuple[Mapping[str, Any], str]]
    metric: str = "accuracy"

    def __call__(self, groups: Sequence[Group]) -> Table:
        chosen = [group for group in groups if group.chosen]
        rows = sorted(map(self._row, chosen), key=lambda row: list(row.values()))
        columns = list(dict.fromkeys(name for row in rows for name in row))
        metric = self.metric.replace("_", " ")
        title = f"Held-out {metric}: the median seed, and the best in brackets"
        return Table(title, columns, [[row.get(name, "–") for name in columns] for row in rows])

    def _row(self, group: Group) -> dict[str, str]:
        settings = group.settings | {"task": group.task_name}
        published = (text for wanted, text in self.results if wanted.items() <= settings.items())
        of_task = {k: v for k, v in group.swept.items() if k.startswith(TASK)}
        of_model = {k: v for k, v in group.swept.items() if k != "lr" and k not in of_task}
        row = {
            "task": _label(group.task_name, of_task),
            "model": _label(group.pattern or group.model, of_model),
            "state": f"{group.state_size:,}",
            "lr": f"{settings['lr']:g}",
            "as trained": self._median_and_best(group.trained or group),
        }
        if group.trained:
            row[spell(group.scored_at)] = self._median_and_best(group)
        return row | {"published": next(published, "–"), "": "; ".join(group.problems)}

    def _median_and_best(self, group: Group) -> str:
        values = group.values(self.metric)
        return with_repeats(f"{median(values):.3f} ({max(values):.3f})", group) if values else "–"


def _label(name: str, options: Mapping[str, Any]) -> str:
    bare = {key.rpartition(".")[2]: value for key, value in options.items()}
    return f"{name} {spell(bare)}".strip()
