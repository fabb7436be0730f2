"""The tables of experiments: each seed's analysis, or our scores beside published ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from zoo.report.groups import Group
from zoo.report.labels import TASK, spell
from zoo.report.tables import Table, with_repeats


def findings(groups: Sequence[Group], keys: Sequence[str]) -> Table:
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
