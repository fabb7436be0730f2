"""Every score as a row, for pandas and for `results.csv`. Nothing here imports Matplotlib."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from zoo.report.collect import collect
from zoo.report.groups import Group, Trial

_MEASURED = ("predictor", "split", "metric", "value", "stderr")


def results(folder: str | Path) -> list[dict[str, Any]]:
    """The rows of `results.csv` for the runs in or under a folder, ready for `pandas.DataFrame`.

    There is a row per seed, predictor, split and metric. Every row has the same keys, with `None`
    where one does not apply. Nothing is written.

    Args:
        folder: A sweep, a run, or any folder with runs under it.
    """
    return tidy_rows(collect(Path(folder).expanduser()))


def tidy_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """A seed without scores has one row without."""
    settings = dict.fromkeys(name for group in groups for name in group.settings)
    scored = dict.fromkeys(name for group in groups for name in group.scored_at)
    rows = []
    for group in groups:
        for trial in group.trials:
            row = _facts(group, trial)
            row |= {
                f"model.{name}" if name in row or name in _MEASURED else name: value
                for name, value in zip(settings, map(group.settings.get, settings), strict=True)
            }
            row |= {f"scored.{name}": group.scored_option(name) for name in scored}
            rows += [row | dict(zip(_MEASURED, score, strict=True)) for score in _scores(trial)]
    return rows


def _facts(group: Group, trial: Trial) -> dict[str, Any]:
    return {
        "run_dir": trial.run_dir.name,
        "model": group.model,
        "task": group.task,
        "parameters": group.parameters,
        "seed": trial.seed,
        "status": trial.status,
        "note": trial.note,
        "chosen_rate": group.chosen,
        "at_edge": group.at_edge,
        "task_name": group.task_name,
        "measured_state_size": group.state_size,
        "step": trial.result.get("step"),
        "best_step": trial.result.get("best_step"),
        "repeated": trial.repeated,
    }


def _scores(trial: Trial) -> Iterator[tuple[Any, ...]]:
    if trial.status != "done":
        yield "model", "eval", "loss", None, None
        return
    sources = [("model", split, trial.result[split]) for split in ("eval", "validation")]
    sources += [(name, "eval", scores) for name, scores in trial.result["baselines"].items()]
    for predictor, split, scores in sources:
        for metric in (name for name in scores if not name.endswith("_stderr")):
            yield predictor, split, metric, scores[metric], scores.get(f"{metric}_stderr")


def tidy_csv(groups: Sequence[Group]) -> str:
    rows, text = tidy_rows(groups), io.StringIO()
    lines = [*(row.keys() for row in rows[:1]), *(row.values() for row in rows)]
    csv.writer(text).writerows(map(_inert, line) for line in lines)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless a quote comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
