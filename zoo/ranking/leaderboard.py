"""The baseline layers, their results as they ship in `baselines/`, and the figure of those."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from zoo._validation import parse, validated
from zoo.ranking import suite
from zoo.ranking.candidate import Size
from zoo.ranking.results import SkillResult
from zoo.registry import LAYERS, OURS
from zoo.report.style import COLOURS, GREY, literal, new_figure

FOLDER = Path(__file__).with_name("baselines")

CANDIDATE_COLOUR = COLOURS[1]

_VARIANTS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("deltanet", {"negative": True}),
    ("deltaproduct", {"conv_size": 0, "gated": False}),
    ("mamba", {"negative": True}),
    ("mamba+attention", {}),
    ("gated-deltanet+attention", {}),
)

STALE = {
    "gla": "it was trained with `conv_size=0`",
    "linear-mha": "it was trained with `conv_size=0`",
    "lru": "it was trained with `max_phase=6.28`",
    "mlstm": "it was trained with `multiple_of=1`",
    "slstm": "it was trained with another forget bias, under which its regression is far worse",
}
"""The rows whose layer has changed since they were made, and how."""


@validated(kw_only=True)
class Row:
    """One baseline's results by skill, on the whole suite and on the quick one."""

    label: str
    size: Size
    speed: float
    whole: dict[str, SkillResult]
    quick: dict[str, SkillResult]
    suite: int
    made: dict[str, str]
    """The `command` that makes the row, and the machine that it ran `on`."""


def label_of(name: str, options: Mapping[str, Any]) -> str:
    """A layer and its options, as the command line takes them."""
    return " -m ".join([name, *(f"{key}={str(value).lower()}" for key, value in options.items())])


def mark_if_stale(label: str) -> str:
    return f"{label} (stale)" if label in STALE else label


def baseline_layers() -> dict[str, tuple[str, dict[str, Any]]]:
    """The pattern and options of each layer that should have a row, by its label."""
    built_in = [(name, {}) for name in LAYERS.names() if LAYERS.get(name).package == OURS]
    return {label_of(name, options): (name, options) for name, options in (*built_in, *_VARIANTS)}


def read_rows() -> list[Row]:
    """The rows of this version of the suite. Those of any other version are ignored."""
    stored = (json.loads(file.read_bytes()) for file in sorted(FOLDER.glob("*.json")))
    return [parse(Row, content) for content in stored if content["suite"] == suite.VERSION]


def results_in(rows: Sequence[Row], skill: str, *, quick: bool) -> dict[str, SkillResult]:
    """Each row's result in one skill by its label, from the best score down."""
    results = {row.label: (row.quick if quick else row.whole)[skill] for row in rows}
    return dict(sorted(results.items(), key=lambda pair: -pair[1].score))


def by_total_score(rows: Sequence[Row], *, quick: bool) -> list[Row]:
    """From the highest sum of scores down."""

    def total(row: Row) -> float:
        return sum(result.score for result in (row.quick if quick else row.whole).values())

    return sorted(rows, key=total, reverse=True)


def scores_figure(
    rows: Sequence[Row],
    *,
    quick: bool,
    candidate: tuple[str, Mapping[str, SkillResult]] | None = None,
) -> Figure:
    """A line for each layer and a panel for each skill, with a candidate's results on top."""
    layers: list[tuple[str, Mapping[str, SkillResult]]] = [
        (mark_if_stale(row.label), row.quick if quick else row.whole)
        for row in by_total_score(rows, quick=quick)
    ]
    if candidate:
        layers.insert(0, candidate)
    title = "Each seed's score (ticks), their mean (dot) and its spread (bar)"
    if quick:
        title = "The score of one seed of each layer"
    figure, panels = new_figure(title, 1, len(suite.SKILLS), (2.3, 1.3 + 0.23 * len(layers)))
    for panel, skill in zip(panels, suite.SKILLS, strict=True):
        for y, (_, results) in enumerate(layers):
            result, colour = results[skill.name], COLOURS[0]
            if candidate and y == 0:
                colour = CANDIDATE_COLOUR
                panel.axvline(result.score, color=colour, alpha=0.4, linewidth=1)
            if result.spread:
                panel.plot(result.spread, [y, y], color=colour, alpha=0.35, linewidth=4)
            panel.plot(result.seeds, [y] * len(result.seeds), "|", color=GREY, markersize=5)
            panel.plot(result.score, y, "o", color=colour, markersize=4)
        panel.set(title=skill.name, xlim=(-0.04, 1.04), ylim=(len(layers) - 0.4, -0.6))
        panel.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        panel.set_yticks(range(len(layers)), [""] * len(layers))
    labels = panels[0].set_yticklabels([literal(label, 34) for label, _ in layers], fontsize=8.5)
    if candidate:
        labels[0].set(color=CANDIDATE_COLOUR, weight="bold")
    return figure
