"""The reference layers, and their results as they ship in `reference/`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zoo.ranking import suite
from zoo.ranking.entrant import Size
from zoo.ranking.scores import SkillResult
from zoo.registry import LAYERS, OURS

FOLDER = Path(__file__).with_name("reference")

_BEYOND_THE_BUILT_IN: tuple[tuple[str, dict[str, Any]], ...] = (
    ("deltanet", {"negative": True}),
    ("deltaproduct", {"conv_size": 0, "gated": False}),
    ("mamba", {"negative": True}),
    ("mamba+attention", {}),
    ("gated-deltanet+attention", {}),
)

STALE = {
    "lru": "it was trained with `max_phase=6.28`",
    "mlstm": "it was trained with `multiple_of=1`",
    "slstm": "it was trained with another forget bias, under which its regression is far worse",
}
"""The rows whose layer has changed since, and how."""


def flagged(label: str) -> str:
    """A row's label as tables and figures show it."""
    return f"{label} (stale)" if label in STALE else label


def label(name: str, options: Mapping[str, Any]) -> str:
    """A layer and its options, as the command line takes them."""
    return " -m ".join([name, *(f"{key}={str(value).lower()}" for key, value in options.items())])


def layers() -> dict[str, tuple[str, dict[str, Any]]]:
    """By its label, the pattern and options of each layer that is to have a row."""
    built_in = [(name, {}) for name in LAYERS.names() if LAYERS.get(name).package == OURS]
    return {label(*layer): layer for layer in (*built_in, *_BEYOND_THE_BUILT_IN)}


@dataclass(frozen=True)
class Row:
    """One layer's results on the whole suite and on the quick one, and how they were made."""

    label: str
    size: Size
    speed: float
    whole: Mapping[str, SkillResult]
    quick: Mapping[str, SkillResult]
    suite: int
    made: Mapping[str, Any]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Row":
        results = {
            mode: {name: SkillResult(**result) for name, result in data[mode].items()}
            for mode in ("whole", "quick")
        }
        fields: dict[str, Any] = {**data, **results, "size": Size(**data["size"])}
        return cls(**fields)


def shipped() -> list[Row]:
    """The rows of this version of the suite. Any other's are never read."""
    stored = (json.loads(file.read_bytes()) for file in sorted(FOLDER.glob("*.json")))
    return [Row.from_json(data) for data in stored if data["suite"] == suite.VERSION]


def in_skill(rows: list[Row], skill: str, quick: bool) -> dict[str, SkillResult]:
    """Each row's result, from the best score down."""
    results = {row.label: (row.quick if quick else row.whole)[skill] for row in rows}
    return dict(sorted(results.items(), key=lambda pair: -pair[1].score))
