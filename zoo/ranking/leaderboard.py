"""The shipped results as the tables of docs/leaderboard.md."""

from zoo.ranking import suite
from zoo.ranking.references import STALE, Row, flagged, in_skill
from zoo.ranking.scores import SkillResult, solving
from zoo.report.tables import Table

START, END = "<!-- drawn from the data -->\n", "<!-- end -->\n"
_FIGURE = "![Each layer's seeds, score and spread in each skill](figures/leaderboard.png)"


def redrawn(page: str, rows: list[Row]) -> str:
    """The page, with today's tables between its two marks."""
    before, rest = page.split(START)
    tables = "\n".join(table.markdown() for table in (_scores(rows), _grades(rows)))
    machines = "; ".join(sorted({row.made["on"] for row in rows}))
    stale = "".join(f"- `{label}`: {reason}.\n" for label, reason in STALE.items())
    drawn = f"These rows are stale:\n\n{stale}\n{tables}\nMade on {machines}.\n\n{_FIGURE}"
    return f"{before}{START}\n{drawn}\n\n{END}{rest.split(END)[1]}"


def _ordered(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -sum(result.score for result in row.whole.values()))


def _marks(result: SkillResult, grades: list[str]) -> str:
    return "↑" * bool(set(grades) & set(result.improving)) + "!" * result.at_edge


def _scores(rows: list[Row]) -> Table:
    def cell(row: Row, skill: str) -> str:
        result = row.whole[skill]
        place, marks = result.rank(in_skill(rows, skill, False)), _marks(result, [*result.grades])
        spread = "–".join(f"{end:.2f}" for end in result.spread or ())
        return f"{result.score:.2f}{marks} ({spread}) #{place}"

    skills = [skill.name for skill in suite.SKILLS]
    lines = [
        [
            flagged(row.label),
            *(cell(row, skill) for skill in skills),
            *(f"{x:,}" for x in (row.size.width, row.size.parameters, row.size.state_size)),
            f"{row.speed:g}",
        ]
        for row in _ordered(rows)
    ]
    columns = ["layer", *skills, "width", "parameters", "state", "speed"]
    return Table("Each skill's score, its spread, and the place.", columns, lines)


def _grades(rows: list[Row]) -> Table:
    grades = [(skill.name, grade.label) for skill in suite.SKILLS for grade in skill.grades(False)]

    def cell(result: SkillResult, grade: str) -> str:
        scores = result.grades[grade]
        solved = solving(scores)
        return f"{sum(scores) / len(scores):.2f}{_marks(result, [grade])}" + f" ({solved})" * bool(
            solved
        )

    lines = [
        [flagged(r.label), *(cell(r.whole[s], grade) for s, grade in grades)]
        for r in _ordered(rows)
    ]
    columns = ["layer", *(f"{skill}, {grade}" for skill, grade in grades)]
    return Table("Each grade's mean, and how many seeds solve it.", columns, lines)
