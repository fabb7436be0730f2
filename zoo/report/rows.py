"""Every score as a row, for pandas and for `results.csv`. Nothing here imports Matplotlib."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo.report.collect import collect
from zoo.report.groups import Group, SeedRun, union

_SCORE_COLUMNS = ("predictor", "split", "metric", "value", "stderr")


def results(folder: str | Path) -> list[dict[str, Any]]:
    """Read the scores of stored runs as the rows of `results.csv`, without writing anything.

    Example:
        ```python
        frame = pandas.DataFrame(zoo.results("runs/sweep"))
        frame.query("predictor == 'model' and split == 'eval' and metric == 'loss'")
        ```

    Args:
        folder: A sweep, a run, or any folder with runs under it.

    Returns:
        A row for each seed, predictor (the model or a baseline), split and metric. Every row has
        the same keys, with `None` where one does not apply.
    """
    return _rows(collect(Path(folder).expanduser()))


def results_csv(groups: Sequence[Group]) -> str:
    """The text of `results.csv`."""
    rows, text = _rows(groups), io.StringIO()
    for line in (rows[0].keys(), *(row.values() for row in rows)):
        csv.writer(text).writerow(map(_quote_formula, line))
    return text.getvalue()


def _rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    settings = union(group.settings for group in groups)
    scored = union(group.scored_at for group in groups)
    rows = []
    for group in groups:
        for run in group.seeds:
            row = {
                "run_dir": run.run_dir.name,
                "model": group.model,
                "task": group.task,
                "parameters": group.parameters,
                "seed": run.seed,
                "status": run.status,
                "note": run.note,
                "chosen_rate": group.chosen,
                "at_edge": group.at_edge,
                "task_name": group.task_name,
                "measured_state_size": group.state_size,
                "step": run.result and run.result.step,
                "best_step": run.result and run.result.best_step,
                "repeated": run.result and run.result.repeated,
            }
            for name in settings:
                column = f"model.{name}" if name in row or name in _SCORE_COLUMNS else name
                row[column] = group.settings.get(name)
            row |= {f"scored.{name}": group.scored_option(name) for name in scored}
            rows += [row | dict(zip(_SCORE_COLUMNS, score, strict=True)) for score in _scores(run)]
    return rows


def _scores(run: SeedRun) -> Iterator[tuple[Any, ...]]:
    """The score columns of a seed's rows. A seed without scores has one row without a value."""
    if run.status != "done" or not run.result:
        yield "model", "eval", "loss", None, None
        return
    sources = [("model", "eval", run.result.eval), ("model", "validation", run.result.validation)]
    sources += [(name, "eval", scores) for name, scores in run.result.baselines.items()]
    for predictor, split, scores in sources:
        for metric, value in scores.items():
            if not metric.endswith("_stderr"):
                yield predictor, split, metric, value, scores.get(f"{metric}_stderr")


def _quote_formula(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
