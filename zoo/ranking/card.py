"""A layer's card: its results, and where they stand among the reference layers'."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zoo.ranking import suite
from zoo.ranking.entrant import STATE_LENGTH, Size
from zoo.ranking.references import Row, in_skill
from zoo.ranking.scores import SkillResult
from zoo.ranking.speed import YARDSTICK
from zoo.ranking.words import describe
from zoo.report.tables import Table


@dataclass(frozen=True)
class Reading:
    """What an analysis says of the model of a skill's best seed, and the figures behind that."""

    words: str
    figures: list[Path]


@dataclass(frozen=True)
class Card:
    """All that `zoo rank` found.

    Attributes:
        label: The layer and its options.
        curves: For a skill that is scored on long inputs, each seed's score by position.
    """

    layer: str
    label: str
    quick: bool
    size: Size
    speed: float
    results: Mapping[str, SkillResult]
    references: list[Row]
    curves: Mapping[str, list[tuple[float, ...]]]
    readings: Mapping[str, Reading]

    def others(self, skill: str) -> dict[str, SkillResult]:
        return in_skill(self.references, skill, self.quick)

    def to_json(self) -> dict[str, Any]:
        """docs/ranking.md defines each key."""
        about = {"layer": self.layer, "label": self.label, "suite": suite.VERSION}
        about |= {"quick": self.quick, **asdict(self.size), "speed": self.speed}
        return about | {"skills": {skill.name: self._skill(skill) for skill in suite.SKILLS}}

    def _skill(self, skill: suite.Skill) -> dict[str, Any]:
        result, others = self.results[skill.name], self.others(skill.name)
        placed = {"score": result.score, "spread": result.spread, "lr": result.lr}
        placed |= {"rank": result.rank(others), "ties": result.ties(others)}
        reading = self.readings.get(skill.name)
        return {
            **asdict(result),
            **(dict.fromkeys(placed) if result.always_diverged else placed),
            "seeds": result.seeds,
            "of": len(others) + 1,
            "at_edge": result.at_edge,
            "words": describe(skill, result),
            "algorithm": reading and reading.words,
        }


def heading(card: Mapping[str, Any]) -> str:
    """The lines under the layer's name, from the card's JSON."""
    seeds = "one seed and the easy grades" if card["quick"] else f"{suite.SEEDS} seeds"
    return (
        f"Suite {card['suite']}, {seeds}. {card['layers']} layers of width {card['width']}, with "
        f"{card['parameters']:,} parameters and a state of {card['state_size']:,} values after "
        f"{STATE_LENGTH} tokens. It trains {card['speed']:g} times as fast as {YARDSTICK} here."
    )


def summary(card: Mapping[str, Any]) -> Table:
    """A row for each skill, from the card's JSON. A quick card has no spreads."""
    columns = ["skill", "score", "spread", "place", "rate", "grades"]
    if card["quick"]:
        columns.remove("spread")
    rows = []
    for name, skill in card["skills"].items():
        cells = {"skill": name, "score": "diverged"}
        if skill["score"] is not None:
            place = f"{skill['rank']} of {skill['of']}"
            if skill["ties"]:
                place += f", tied with {len(skill['ties'])}"
            grades = (f"{label}: {sum(x) / len(x):.2f}" for label, x in skill["grades"].items())
            cells |= {
                "score": f"{skill['score']:.2f}",
                "spread": " to ".join(f"{end:.2f}" for end in skill["spread"] or ()),
                "place": place if skill["of"] > 1 else "–",
                "rate": f"{skill['lr']:g}",
                "grades": ", ".join(grades),
            }
        rows.append([cells.get(column, "") for column in columns])
    return Table("", columns, rows)
