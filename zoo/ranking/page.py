"""The leaderboard as tables and figures: for its page in the manual, and for a paper."""

from collections.abc import Callable, Sequence
from itertools import combinations

from matplotlib.figure import Figure

from zoo.ranking import card, prediction, suite
from zoo.ranking.candidate import spelled
from zoo.ranking.document import figure_name
from zoo.ranking.figures import seeds_figure, skill_figures
from zoo.ranking.leaderboard import Row, baseline_layers, frontier, results_in
from zoo.ranking.results import SkillResult, with_margin
from zoo.ranking.significance import differences
from zoo.ranking.skill import Skill
from zoo.report.tables import Table

_START, _END = "<!-- drawn from the data -->\n", "<!-- end -->\n"

_NEAR_BEST = 0.02
_NAMED_CURVES = 6


def with_drawn(page: str, drawn: str) -> str:
    """A Markdown page with this text between its two marks."""
    return f"{page.partition(_START)[0]}{_START}\n{drawn}\n{_END}{page.partition(_END)[2]}"


def drawn_pages(rows: Sequence[Row]) -> dict[str, str]:
    """What stands between the marks of each page of the manual."""
    return {
        "ranking.md": skills_markdown(),
        "leaderboard.md": leaderboard_markdown(rows),
        "prediction.md": prediction.markdown(rows),
    }


def skills_markdown() -> str:
    """The suite, for the page that explains the card."""
    lines = []
    for skill in suite.SKILLS:
        curve, task = skill.curve, " ".join([skill.task, *spelled(skill.options)])
        scored = f"{curve.unit} {curve.scored[0]:g} to {curve.scored[1]:g}"
        if skill.eval_options:
            scored += f", with {' '.join(spelled(skill.eval_options))}"
        scale = f"{curve.trivial} to {curve.best or 'perfect'}"
        budget = f"{skill.steps:,} × {skill.batch_size}"
        lines.append([skill.name, skill.description, task, budget, f"{skill.lr:g}", scored, scale])
    columns = ["skill", "what to do", "task", "steps × batch", "default lr", "scored on", "0 to 1"]
    return Table(f"This is version {suite.VERSION} of the suite.", columns, lines).markdown()


def leaderboard_markdown(rows: Sequence[Row]) -> str:
    parts = []
    if missing := [label for label in baseline_layers() if label not in {x.label for x in rows}]:
        parts.append(f"These layers have no row yet: {', '.join(f'`{x}`' for x in missing)}.\n")
    if rows:
        scores, capacities, sizes = layer_tables(rows)
        parts += ["## Scores\n", scores.markdown(), _image("seeds", card.SEEDS_FIGURE)]
        parts += [capacities.markdown(), "## The layers\n", sizes.markdown()]
        parts.append(f"Trained on {'; '.join(sorted({row.machine for row in rows}))}.\n")
        parts += ["## Curves and states\n", f"{card.figures_in_words(rows)}\n"]
        for skill in _trained(rows):
            curve = _image(figure_name(skill, "curve"), f"The curves of {skill.name}")
            state = _image(figure_name(skill, "state"), f"Score and state in {skill.name}")
            parts.append(curve + state)
        parts += ["## How well the skills separate layers\n", _separation_table(rows).markdown()]
    parts += ["## Beside large models\n", prediction.orderings_table(rows).markdown()]
    return "\n".join(parts)


def _image(name: str, text: str) -> str:
    return f"![{text}](figures/leaderboard-{name}.png)\n"


def leaderboard_latex(rows: Sequence[Row]) -> str:
    commands = [row.command for row in rows]
    tables = [table.latex(commands) for table in layer_tables(rows)]
    others = (_separation_table(rows), prediction.orderings_table(rows), *prediction.tables(rows))
    return "\n".join([*tables, *(table.latex() for table in others)])


def layer_tables(rows: Sequence[Row]) -> tuple[Table, Table, Table]:
    """The scores, the capacities and the sizes."""

    def by_skill(title: str, cell: Callable[[Skill, SkillResult], str]) -> Table:
        lines = [
            [row.label]
            + [cell(x, row.skills[x.name]) if x.name in row.skills else "–" for x in suite.SKILLS]
            for row in rows
        ]
        return Table(title, ["layer", *(skill.name for skill in suite.SKILLS)], lines)

    def score(skill: Skill, result: SkillResult) -> str:
        mark = " !" if result.diverged or result.at_edge(skill) else ""
        return with_margin(result.scores(skill.curve)) + mark

    phrases = "; in ".join(f"{x.name}: {x.curve.phrase.format('N')}" for x in suite.SKILLS)
    scores = by_skill(
        f"The mean score of {suite.SEEDS} seeds, ± half its 95% interval. An exclamation mark "
        "means that a seed diverged and scores 0, or that the learning rate ends its grid.",
        score,
    )
    capacities = by_skill(
        f"The median seed's capacity N. In {phrases}.",
        lambda skill, result: result.capacity_in_words(skill.curve),
    )
    return scores, capacities, _sizes_table(rows)


def _sizes_table(rows: Sequence[Row]) -> Table:
    lines = []
    for row in rows:
        state = f"{row.size.state_size:,}{', grows' if row.size.state_grows else ''}"
        found = next((x.eigenvalues for x in row.skills.values() if x.eigenvalues), None)
        keys = ("least_real_part", "largest_imaginary_part", "largest_modulus")
        values = [f"{found[key]:z.2f}".replace("-", "−") if found else "–" for key in keys]
        sizes = [f"{row.size.width}", f"{row.size.parameters:,}", state]
        lines.append([row.label, *sizes, *values])
    source = " and ".join(skill.name for skill in suite.SKILLS if skill.eigenvalues)
    title = (
        f"The sizes, with the state after {suite.STATE_LENGTH} tokens. Then the least real part, "
        "the largest imaginary part and the largest modulus of the transitions' eigenvalues, in "
        f"the best seed on {source}."
    )
    columns = ["layer", "width", "parameters", "state", "real", "imaginary", "modulus"]
    return Table(title, columns, lines)


def _separation_table(rows: Sequence[Row]) -> Table:
    lines, fixed = [], {row.label for row in rows if not row.size.state_grows}
    for skill in _trained(rows):
        results = results_in(rows, skill)
        pairs = list(combinations((x.scores(skill.curve) for x in results.values()), 2))
        alone = [differences([pair])[0].verdict != "unclear" for pair in pairs]
        together = [difference.verdict != "unclear" for difference in differences(pairs)]
        means = {label: result.score(skill.curve) for label, result in results.items()}
        recurrent = [mean for label, mean in means.items() if label in fixed]
        near = [
            [mean >= max(among) - _NEAR_BEST for mean in recurrent]
            for among in (means.values(), recurrent)
        ]
        lines.append([skill.name, *map(_share, (alone, together, *near))])
    title = (
        "The pairs of rows that Welch's t-test tells apart at 5%: each pair alone, as zoo compare "
        "would, and with Holm's correction over all pairs. Then the recurrent rows that are within "
        f"{_NEAR_BEST} of the best row, and of the best recurrent row."
    )
    columns = ["skill", "told apart", "with Holm", "near the best", "near the best recurrent"]
    return Table(title, columns, lines)


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags) / len(flags):.0%} ({sum(flags)} of {len(flags)})" if flags else "–"


def _trained(rows: Sequence[Row]) -> list[Skill]:
    return [skill for skill in suite.SKILLS if results_in(rows, skill)]


def leaderboard_figures(rows: Sequence[Row]) -> dict[str, Figure]:
    """By name. The curves that have a colour are those of the frontier's best layers."""
    if not rows:
        return {}
    panels = {skill.name: card.row_scores(rows, skill) for skill in _trained(rows)}
    figures = {"seeds": seeds_figure([row.label for row in rows], panels, own=0)}
    for skill in _trained(rows):
        results = results_in(rows, skill)
        best = list(reversed(frontier(results, skill.curve)))
        figures |= skill_figures(skill, [], results, best[:_NAMED_CURVES])
    return figures
