"""`python -m zoo.ranking [LABEL...]`, in a clone: make baselines' rows, and redraw their page."""

import argparse
import platform
import shlex
from contextlib import closing
from importlib import metadata
from pathlib import Path
from statistics import mean

from zoo._validation import dump
from zoo.experiments.sweeping import Sweeper
from zoo.ranking import leaderboard, suite
from zoo.ranking.candidate import Candidate, SpeedTest
from zoo.ranking.leaderboard import Row, mark_if_stale
from zoo.ranking.results import SkillResult, count_solved
from zoo.ranking.training import train_suite
from zoo.report.style import save
from zoo.report.tables import Table
from zoo.runs.directory import slug
from zoo.runs.files import to_json, write_atomically
from zoo.training import compile_cache
from zoo.training.devices import select_devices

_START, _END = "<!-- drawn from the data -->\n", "<!-- end -->\n"


def make_row(label: str, runs: Path, workers: int | None) -> Row:
    """Train one baseline. The whole suite reuses the runs of the quick one."""
    name, options = leaderboard.baseline_layers()[label]
    candidate, device = Candidate.matched(name, options), select_devices("auto")[0]
    with closing(Sweeper(runs, workers=workers)) as sweeper:
        quick = train_suite(candidate, sweeper, quick=True)
        whole = train_suite(candidate, sweeper, quick=False)
    return Row(
        label=label,
        size=candidate.size,
        speed=SpeedTest(candidate, device).relative_speed(),
        whole={skill: runs.result() for skill, runs in whole.items()},
        quick={skill: runs.result() for skill, runs in quick.items()},
        suite=suite.VERSION,
        made={
            "command": shlex.join(["python", "-m", "zoo.ranking", label]),
            "on": f"{platform.machine()} {device.device_kind}, JAX {metadata.version('jax')}",
        },
    )


def redraw(page: str, rows: list[Row]) -> str:
    """The Markdown page, with the tables of these rows between its two marks."""
    rows = leaderboard.by_total_score(rows, quick=False)
    stale = "".join(f"- `{label}`: {reason}.\n" for label, reason in leaderboard.STALE.items())
    parts = [
        page.partition(_START)[0] + _START,
        f"These rows are stale, since their layer has changed:\n\n{stale}",
        _skills_table(rows).markdown(),
        _difficulties_table(rows).markdown(),
        f"Made on {'; '.join(sorted({row.made['on'] for row in rows}))}.\n",
        "![Each layer's seeds, score and spread in each skill](figures/leaderboard.png)\n",
        _END + page.partition(_END)[2],
    ]
    return "\n".join(parts)


def _marked(score: float, result: SkillResult, improving: bool) -> str:
    return f"{score:.2f}{'↑' if improving else ''}{'!' if result.at_edge else ''}"


def _skills_table(rows: list[Row]) -> Table:
    skills, lines = [skill.name for skill in suite.SKILLS], []
    for row in rows:
        cells = [mark_if_stale(row.label)]
        for skill in skills:
            result = row.whole[skill]
            score = _marked(result.score, result, bool(result.improving))
            spread = "–".join(f"{end:.2f}" for end in result.spread or ())
            rank = result.rank(leaderboard.results_in(rows, skill, quick=False))
            cells.append(f"{score} ({spread}) #{rank}")
        cells += [f"{x:,}" for x in (row.size.width, row.size.parameters, row.size.state_size)]
        lines.append([*cells, f"{row.speed:g}"])
    columns = ["layer", *skills, "width", "parameters", "state", "speed"]
    return Table("Each skill's score, its spread, and the layer's rank.", columns, lines)


def _difficulties_table(rows: list[Row]) -> Table:
    def cell(result: SkillResult, label: str) -> str:
        score = _marked(mean(result.scores[label]), result, label in result.improving)
        solved = count_solved(result.scores[label])
        return f"{score} ({solved})" if solved else score

    pairs = [(s.name, label) for s in suite.SKILLS for label in s.difficulties(quick=False)]
    lines = [
        [mark_if_stale(row.label), *(cell(row.whole[skill], label) for skill, label in pairs)]
        for row in rows
    ]
    columns = ["layer", *(f"{skill}, {label}" for skill, label in pairs)]
    return Table("The mean score at each difficulty, and how many seeds solve it.", columns, lines)


def main() -> None:
    labels = list(leaderboard.baseline_layers())
    parser = argparse.ArgumentParser("python -m zoo.ranking", description=__doc__)
    parser.add_argument("labels", nargs="*", metavar="LABEL", help="by default, the missing rows")
    parser.add_argument("--runs", type=Path, default=Path("runs/baselines"))
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    if unknown := set(given.labels) - set(labels):
        parser.error(f"unknown row '{min(unknown)}'. Choose from: {', '.join(labels)}.")
    compile_cache.use_cache()  # For the workers, which share what they compile.
    present = {row.label for row in leaderboard.read_rows()}
    for label in given.labels or [label for label in labels if label not in present]:
        print(label, flush=True)
        row = make_row(label, given.runs / slug(label), given.workers)
        write_atomically(leaderboard.FOLDER / f"{slug(label)}.json", to_json(dump(row)) + "\n")
    page, rows = Path("docs/leaderboard.md"), leaderboard.read_rows()
    write_atomically(page, redraw(page.read_text(encoding="utf-8"), rows))
    save(leaderboard.scores_figure(rows, quick=False), Path("docs/figures/leaderboard.png"))


if __name__ == "__main__":
    main()
