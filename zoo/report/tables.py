"""Groups as tables for people."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

import numpy as np

from zoo.report.groups import (
    TASK,
    Group,
    bucket,
    by_task,
    headline_metric,
    is_number,
    metrics_of,
    scored_curves,
    spell,
    without_scored_curves,
)

_BEST = "best rate on validation data"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        cells = (map(_as_text, line) for line in lines)
        return f"{_as_text(self.title)}\n\n" + "".join(
            f"| {' | '.join(line)} |\n" for line in cells
        )


def _as_text(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word means nothing there."""
    line = html.escape(" ".join(text.splitlines()), quote=False)
    return re.sub(r"[\\|`*\[\]~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def spread(values: Sequence[float], digits: int = 4) -> str:
    """The mean, and the standard deviation if there are several values."""
    if not values:
        return "–"
    return f"{np.mean(values):.{digits}g}" + (
        f" ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else ""
    )


def with_repeats(score: str, group: Group) -> str:
    """A score, and any share of its held-out sequences that repeat training ones."""
    return f"{score} ({group.repeated} repeated)" if group.repeated else score


def result_tables(groups: Sequence[Group]) -> list[Table]:
    """A table per task, and one more for a task that was scored at several settings."""
    return [
        *(_scores(task, own) for task, own in by_task(without_scored_curves(groups)).items()),
        *(_scored_curve(task, own) for task, own in scored_curves(groups).items()),
    ]


def _scores(task: str, groups: Sequence[Group]) -> Table:
    """Each group's held-out scores over its seeds, then the baselines'."""
    metrics, rows = metrics_of(groups), []
    stops = any("stop_at" in group.settings for group in groups)
    for group in groups:
        seeds = f"{len(group.done)}/{len(group.trials)}"
        taken = [_steps_taken(group)] * stops
        scores = [spread(group.values(metric)) for metric in metrics]
        notes = "; ".join([*_repeats(group), *_standing(group), *group.problems])
        rows.append([group.label(), f"{group.parameters:,}", seeds, *taken, *scores, notes])
    for label, scores in _baselines(groups).items():
        cells = [_spread_of(scores, metric) for metric in metrics]
        rows.append([label, "", str(len(scores)), *[""] * stops, *cells, "baseline"])
    title = f"{task}: held-out mean ± s.d. over seeds; recipe {recipes_of(groups)}"
    columns = ["model", "parameters", "seeds", *["steps taken"] * stops, *metrics, ""]
    return Table(title, columns, rows)


def _steps_taken(group: Group) -> str:
    if not (steps := [trial.result["step"] for trial in group.done]):
        return "–"
    span = f" ({min(steps):,}–{max(steps):,})" * (min(steps) < max(steps))
    return f"{mean(steps):,.0f}{span}"


def _repeats(group: Group) -> list[str]:
    if not group.repeated:
        return []
    return [f"{group.repeated} of held-out sequences repeat training ones"]


def _standing(group: Group) -> list[str]:
    if not (group.tuned and group.chosen and group.done):
        return []
    return [f"{_BEST}, on the edge of its grid" if group.at_edge else _BEST]


def _scored_curve(task: str, scored: Sequence[Group]) -> Table:
    """A row per model at its best rate, and a column per setting."""
    scored = [group for group in scored if group.chosen] or scored
    lines = bucket(scored, lambda group: group.trained or group)
    groups, metric = [*lines, *scored], headline_metric(scored)
    names = list(dict.fromkeys(name for group in scored for name in group.scored_at))

    def setting(group: Group) -> str:
        return spell({name: group.scored_option(name) for name in names})

    def order(group: Group) -> list[float]:
        return [v if is_number(v) else 0 for v in map(group.scored_option, names)]

    columns, rows = bucket(sorted(groups, key=order), setting), []
    for trained, own in lines.items():
        cells = {setting(g): with_repeats(spread(g.values(metric)), g) for g in (*own, trained)}
        notes = [*_standing(trained), *trained.problems]
        notes += [f"{setting(group)}: {text}" for group in own for text in group.own_problems]
        rows.append([trained.label(), *(cells.get(c, "–") for c in columns), "; ".join(notes)])
    baselines = [_baselines(own) for own in columns.values()]
    for label in dict.fromkeys(label for own in baselines for label in own):
        cells = [_spread_of(own.get(label, []), metric) for own in baselines]
        rows.append([label, *cells, "baseline"])
    home = {setting(trained) for trained in lines}
    heads = [f"{column} (trained)" if {column} == home else column for column in columns]
    title = f"{task}: held-out {metric} at each scored setting, mean ± s.d. over seeds"
    return Table(title, ["model", *heads, ""], rows)


def recipes_of(groups: Sequence[Group]) -> str:
    steps = sorted({group.settings["steps"] for group in groups})
    methods = " and ".join(dict.fromkeys(group.method for group in groups))
    text = f"{methods}, {' or '.join(f'{n:,}' for n in steps)} steps"
    goals = dict.fromkeys(str(g.settings["stop_at"]) for g in groups if "stop_at" in g.settings)
    return f"{text} or until {' or '.join(goals)}" if goals else text


def _baselines(groups: Sequence[Group]) -> dict[str, list[dict[str, Any]]]:
    """Each baseline's scores per seed, apart for each setting of the task."""
    found: dict[str, dict[int, Any]] = {}
    for group in groups:
        setting = [f"{k}={v}" for k, v in group.swept.items() if k.startswith(TASK)]
        for trial in group.done:
            for name, scores in trial.result["baselines"].items():
                found.setdefault(" ".join([name, *setting]), {})[trial.seed] = scores
    return {label: list(scores.values()) for label, scores in found.items()}


def _spread_of(scores: Sequence[dict[str, Any]], metric: str) -> str:
    return spread([own[metric] for own in scores if own.get(metric) is not None])


def leaderboard(groups: Sequence[Group]) -> Table:
    """A row per model, ordered by mean rank. Size and speed are those on the first task."""
    groups = [group for group in groups if group.chosen]
    tasks = by_task(groups)
    metric = {task: headline_metric(own) for task, own in tasks.items()}
    cells = {(group.name, group.task): group for group in groups}

    def badness(group: Group) -> float:
        values = group.values(metric[group.task])
        if group.problems or not values:
            return float("inf")
        return round(-mean(values), 3) if metric[group.task] == "accuracy" else mean(values)

    def row(model: str) -> tuple[float, list[str]]:
        own = [cells[model, task] for task in tasks if (model, task) in cells]
        rank = mean(1 + sum(badness(o) < badness(g) for o in tasks[g.task]) for g in own)
        scores = [
            "; ".join([with_repeats(spread(group.values(metric[task]), 3), group), *group.problems])
            if (group := cells.get((model, task)))
            else "–"
            for task in tasks
        ]
        paces = [trial.steps_per_second for trial in own[0].trials if trial.steps_per_second]
        sizes = [f"{own[0].parameters:,}", f"{own[0].state_size:,}"]
        return rank, [
            model,
            f"{rank:.1f}",
            *scores,
            *sizes,
            f"{median(paces):.0f}" if paces else "–",
        ]

    rows = [cells for _, cells in sorted(map(row, dict.fromkeys(group.name for group in groups)))]
    scores = [f"{task} {metric[task]}" for task in tasks]
    columns = ["model", "mean rank", *scores, "parameters", "state", "steps/s"]
    return Table(f"Held-out mean ± s.d. over seeds; recipe {recipes_of(groups)}", columns, rows)
