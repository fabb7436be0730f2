"""A layer's card: its results beside the baselines', as JSON, as a table and as a page."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from zoo.ranking import suite
from zoo.ranking.candidate import MEASURED_LENGTH, SPEED_BASELINE, Candidate
from zoo.ranking.leaderboard import CANDIDATE_COLOUR, Row, label_of, results_in, scores_figure
from zoo.ranking.results import describe
from zoo.ranking.training import Finding, SkillRuns
from zoo.report.style import GREY, new_figure, render
from zoo.report.tables import Table
from zoo.report.writing import encode, template


@dataclass(frozen=True)
class Card:
    """All that `zoo rank` found. `skills` and `findings` are by the skill's name."""

    candidate: Candidate
    quick: bool
    speed: float
    skills: Mapping[str, SkillRuns]
    findings: Mapping[str, Finding]
    baselines: list[Row]

    def to_json(self) -> dict[str, Any]:
        """docs/ranking.md defines each key."""
        return {
            "layer": self.candidate.name,
            "label": label_of(self.candidate.name, self.candidate.options),
            "suite": suite.VERSION,
            "quick": self.quick,
            **asdict(self.candidate.size),
            "speed": self.speed,
            "skills": {skill.name: self._skill_to_json(skill) for skill in suite.SKILLS},
        }

    def _skill_to_json(self, skill: suite.Skill) -> dict[str, Any]:
        result, finding = self.skills[skill.name].result(), self.findings.get(skill.name)
        baselines = results_in(self.baselines, skill.name, quick=self.quick)
        content = {
            "score": result.score,
            "spread": list(result.spread) if result.spread else None,
            "seeds": result.seeds,
            "grades": result.scores,
            "rank": result.rank(baselines),
            "of": len(baselines) + 1,
            "ties": result.ties(baselines),
            "lr": result.lr,
            "rates": {f"{lr:g}": score for lr, score in result.validation.items()},
            "searched": {f"{lr:g}": scores for lr, scores in result.validation_by_seed.items()},
            "at_edge": result.at_edge,
            "trained": result.in_distribution,
            "improving": result.improving,
            "diverged": result.diverged,
            "words": describe(skill, result),
            "algorithm": finding.words if finding else None,
        }
        if result.always_diverged:
            content |= dict.fromkeys(("score", "spread", "rank", "ties", "lr"))
        return content

    def to_html(self) -> str:
        """One page that needs no other file."""
        content = self.to_json()
        candidate = content["label"], {name: runs.result() for name, runs in self.skills.items()}
        figures = {
            "Scores": scores_figure(self.baselines, quick=self.quick, candidate=candidate),
            "Length generalisation": self._positions_figure(),
            "Learning rates": self._search_figure(),
        }
        return template("ranking/card.html").render(
            title=content["label"],
            card=content,
            heading=heading(content),
            table=summary(content),
            descriptions={skill.name: skill.description for skill in suite.SKILLS},
            figures={name: render(figure) for name, figure in figures.items()},
            findings=self.findings,
            encode=encode,
        )

    def _positions_figure(self) -> Figure:
        title = "Each seed's score by position. The training length is shaded."
        skills = [skill for skill in suite.SKILLS if skill.tasks[0].extrapolates]
        figure, panels = new_figure(title, 1, len(skills), (5.75, 2.9))
        for panel, skill in zip(panels, skills, strict=True):
            panel.axvspan(0, skill.tasks[0].length, color="0.9")
            for seed in self.skills[skill.name].final(skill.tasks[0]):
                positions = range(1, len(seed.by_position) + 1)
                panel.plot(positions, seed.by_position, color=CANDIDATE_COLOUR, alpha=0.6, lw=1)
            panel.set(title=skill.name, xlabel="position", ylabel="score")
            panel.set(xmargin=0, ylim=(-0.25, 1.05))
        return figure

    def _search_figure(self) -> Figure:
        title = "The dotted line is the chosen learning rate. At a cross, every run diverged."
        figure, panels = new_figure(title, 1, len(self.skills), (2.3, 2.5))
        limits = (suite.LEARNING_RATES[0] / 1.5, suite.LEARNING_RATES[-1] * 1.5)
        for panel, (name, runs) in zip(panels, self.skills.items(), strict=True):
            result = runs.result()
            lrs, scores = np.array(list(result.validation.items()), float).T  # None becomes NaN.
            panel.plot(lrs, scores, "o-", color=CANDIDATE_COLOUR, markersize=4)
            panel.plot(lrs, np.where(np.isnan(scores), 0, np.nan), "x", color=GREY)
            panel.axvline(result.lr, color=GREY, linestyle=":", linewidth=1)
            panel.set(title=name, xlabel="learning rate")
            panel.set(xscale="log", xlim=limits, ylim=(-0.05, 1.05))
        panels[0].set_ylabel("validation score")
        return figure


def heading(card: Mapping[str, Any]) -> str:
    """The lines under the layer's name, from the card's JSON."""
    seeds = "one seed at the easiest difficulty" if card["quick"] else f"{suite.SEEDS} seeds"
    return (
        f"Suite {card['suite']}, {seeds}. {card['layers']} layers of width {card['width']}, with "
        f"{card['parameters']:,} parameters and a state of {card['state_size']:,} values after "
        f"{MEASURED_LENGTH} tokens. It trains {card['speed']:g} times as fast as "
        f"{SPEED_BASELINE} here."
    )


def summary(card: Mapping[str, Any]) -> Table:
    """A row for each skill, from the card's JSON."""
    columns = ["skill", "score", "spread", "rank", "learning rate", "by difficulty"]
    if card["quick"]:
        columns.remove("spread")
    rows = []
    for name, skill in card["skills"].items():
        cells = {"skill": name, "score": "diverged"}
        if skill["score"] is not None:
            rank = f"{skill['rank']} of {skill['of']}"
            if skill["ties"]:
                rank += f", tied with {len(skill['ties'])}"
            means = (f"{label}: {mean(scores):.2f}" for label, scores in skill["grades"].items())
            cells |= {
                "score": f"{skill['score']:.2f}",
                "spread": " to ".join(f"{end:.2f}" for end in skill["spread"] or ()),
                "rank": rank if skill["of"] > 1 else "–",
                "learning rate": f"{skill['lr']:g}",
                "by difficulty": ", ".join(means),
            }
        rows.append([cells.get(column, "") for column in columns])
    return Table("", columns, rows)
