"""The tables of a report."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from zoo.report.groups import (
    Group,
    baseline_scores,
    bucket,
    by_task,
    describe_recipes,
    headline_metric,
    is_number,
    split_scored_curves,
    union,
)
from zoo.report.labels import TASK, spell


@dataclass(frozen=True)
class Table:
    """Text in rows and columns, for the terminal, Markdown, HTML and LaTeX alike."""

    title: str
    columns: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        text = f"{_escape_markdown(self.title)}\n\n"
        for line in (self.columns, ["---"] * len(self.columns), *self.rows):
            text += f"| {' | '.join(map(_escape_markdown, line))} |\n"
        return text

    def latex(self, commands: Sequence[str] = ()) -> str:
        """A booktabs table, shrunk to fit the page. A comment after a row has its command."""

        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(_escape_latex, cells)) + r" \\"

        rows = [line(row) for row in self.rows]
        for index, command in enumerate(commands):
            rows[index] += f" % {_printable(command)}"
        widths = [max(map(len, cells)) for cells in zip(self.columns, *self.rows, strict=True)]
        columns = "".join("l" if x <= _LONG_CELL else r"p{0.3\linewidth}" for x in widths)
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table*}",
            r"\centering\footnotesize",
            rf"\caption{{{_escape_latex(self.title)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", line(self.columns), r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


_LONG_CELL = 45
"""A column with more characters in a cell wraps in LaTeX."""

_LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    # After a line's end, these would be read as its arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
}


def _escape_latex(text: str) -> str:
    """A character that pdfLaTeX may have no glyph for is shown as its code, such as `\\u30ab`."""
    shown = "".join(x if x in _LATEX else _printable(x) for x in " ".join(text.split()))
    escaped = (_LATEX.get(x, x) for x in shown)
    # Two hyphens in a row would become a dash.
    return "".join("-{}" if x == "-" and "--" in shown else x for x in escaped)


def _printable(text: str) -> str:
    return "".join(x if " " <= x <= "~" else x.encode("unicode_escape").decode() for x in text)


def _escape_markdown(text: str) -> str:
    line = html.escape(" ".join(text.splitlines()), quote=False)
    # An underscore inside a word means nothing to Markdown.
    return re.sub(r"[\\|`*\[\]~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def result_tables(groups: Sequence[Group]) -> list[Table]:
    """A table for each task, and one more for a task that was scored at several settings."""
    plain, curves = split_scored_curves(groups)
    tables = [_scores_table(task, own) for task, own in by_task(plain).items()]
    return tables + [_scored_curve_table(task, own) for task, own in curves.items()]


def _scores_table(task: str, groups: Sequence[Group]) -> Table:
    """A row for each group, then for each baseline, and a column for each metric."""
    names = union([["loss"], *(result.eval for group in groups for result in group.results)])
    metrics = [name for name in names if not name.endswith("_stderr")]
    steps_column = ["steps taken"] if any(group.record.stop_at for group in groups) else []
    rows = []
    for group in groups:
        row = [group.label(), f"{group.parameters:,}", f"{len(group.done)}/{len(group.seeds)}"]
        if steps_column:
            row.append(_steps_taken(group))
        row += [_mean_and_sd(group.values(metric)) for metric in metrics]
        notes = _notes(group)
        if share := _repeated_share(group):
            notes.insert(0, f"{share} of held-out sequences repeat training ones")
        rows.append([*row, "; ".join(notes)])
    baselines = [_baselines(groups, metric) for metric in metrics]
    for label in union(baselines):
        scores = [own.get(label, []) for own in baselines]
        row = [label, "", str(max(map(len, scores))), *("" for _ in steps_column)]
        rows.append([*row, *map(_mean_and_sd, scores), "baseline"])
    title = f"{task}: held-out mean ± s.d. over seeds; {describe_recipes(groups)}"
    return Table(title, ["model", "parameters", "seeds", *steps_column, *metrics, ""], rows)


def _scored_curve_table(task: str, scored: Sequence[Group]) -> Table:
    """A row for each model at its best learning rate, and a column for each setting."""
    scored = [group for group in scored if group.chosen] or scored
    by_trained = bucket(scored, lambda group: group.trained or group)
    metric, options = headline_metric(scored), union(group.scored_at for group in scored)

    def setting(group: Group) -> str:
        return spell({name: group.scored_option(name) for name in options})

    def order(group: Group) -> list[float]:
        return [value if is_number(value) else 0 for value in map(group.scored_option, options)]

    columns, rows = bucket(sorted([*by_trained, *scored], key=order), setting), []
    for trained, own in by_trained.items():
        cells = dict.fromkeys(columns, "–")
        for group in (*own, trained):
            cells[setting(group)] = with_repeats(_mean_and_sd(group.values(metric)), group)
        notes = _notes(trained)
        notes += [f"{setting(group)}: {text}" for group in own for text in group.own_problems]
        rows.append([trained.label(), *cells.values(), "; ".join(notes)])
    baselines = [_baselines(own, metric) for own in columns.values()]
    for label in union(baselines):
        rows.append([label, *(_mean_and_sd(own.get(label, [])) for own in baselines), "baseline"])
    trained_at = set(map(setting, by_trained))
    heads = [f"{column} (trained)" if {column} == trained_at else column for column in columns]
    title = f"{task}: held-out {metric} at each scored setting, mean ± s.d. over seeds"
    return Table(title, ["model", *heads, ""], rows)


def _baselines(groups: Sequence[Group], metric: str) -> dict[str, list[float]]:
    """Each baseline's scores, apart for each swept setting of the task."""

    def setting(group: Group) -> str:
        return spell({name: value for name, value in group.swept.items() if name.startswith(TASK)})

    found = {}
    for options, own in bucket(groups, setting).items():
        results = (result for group in own for result in group.results)
        for name, scores in baseline_scores(results, metric).items():
            found[f"{name} {options}".strip()] = scores
    return found


def _mean_and_sd(values: Sequence[float]) -> str:
    if len(values) > 1:
        return f"{fmean(values):.4g} ± {np.std(values, ddof=1):.2g}"
    return f"{values[0]:.4g}" if values else "–"


def _steps_taken(group: Group) -> str:
    steps = [result.step for result in group.results]
    if len(set(steps)) > 1:
        return f"{fmean(steps):,.0f} ({min(steps):,}–{max(steps):,})"
    return f"{steps[0]:,}" if steps else "–"


def _notes(group: Group) -> list[str]:
    if not (group.tuned and group.chosen and group.done):
        return group.problems
    edge = ", on the edge of its grid" if group.at_edge else ""
    return [f"best lr on validation data{edge}", *group.problems]


def with_repeats(score: str, group: Group) -> str:
    """A score, and any share of its held-out sequences that repeat training ones."""
    share = _repeated_share(group)
    return f"{score} ({share} repeated)" if share else score


def _repeated_share(group: Group) -> str | None:
    """The seeds' mean as a percentage, if it is 1% or more."""
    shares = [result.repeated for result in group.results if result.repeated is not None]
    return f"{fmean(shares):.0%}" if shares and fmean(shares) >= 0.01 else None
