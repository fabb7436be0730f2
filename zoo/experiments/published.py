"""Our scores beside those that another paper gives."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from zoo.experiments.experiment import Experiment
from zoo.report.groups import TASK, Group, spell
from zoo.report.tables import Table, with_repeats


def published(experiment: Experiment, groups: Sequence[Group]) -> Table:
    """Each setting at its best rate, with the median seed and, as papers give it, the best."""
    groups = [group for group in groups if group.chosen]
    groups = [group for group in groups if group.trained] or groups
    metric = "scaled_accuracy" if experiment.figure == "scaled" else "accuracy"
    rows = sorted(
        (_row(experiment, group, metric) for group in groups), key=lambda r: [*r.values()]
    )
    columns = list(dict.fromkeys(name for row in rows for name in row))
    title = f"Held-out {metric.replace('_', ' ')}: the median seed, and the best in brackets"
    return Table(title, columns, [[row.get(name, "–") for name in columns] for row in rows])


def _row(experiment: Experiment, group: Group, metric: str) -> dict[str, str]:
    facts = group.settings | {"task": group.task_name}
    theirs = (text for own, text in experiment.published if own.items() <= facts.items())
    task = {k: v for k, v in group.swept.items() if k.startswith(TASK)}
    model = {k: v for k, v in group.swept.items() if k != "lr" and k not in task}
    scored = {spell(group.scored_at): _median_and_best(group, metric)}
    return {
        "task": _label(group.task_name, task),
        "model": _label(group.pattern or group.model, model),
        "state": f"{group.state_size:,}",
        "lr": f"{group.settings['lr']:g}",
        "as trained": _median_and_best(group.trained or group, metric),
        **(scored if group.trained else {}),
        "published": next(theirs, "–"),
        "": "; ".join(group.problems),
    }


def _label(name: str, options: Mapping[str, Any]) -> str:
    return f"{name} {spell({key.rpartition('.')[2]: x for key, x in options.items()})}".strip()


def _median_and_best(group: Group, metric: str) -> str:
    values = group.values(metric)
    return with_repeats(f"{median(values):.3f} ({max(values):.3f})", group) if values else "–"
