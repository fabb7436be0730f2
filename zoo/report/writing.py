"""The report on a folder of runs: CSV, figures and one self-contained page."""

import base64
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from zoo.report.collect import collect
from zoo.report.comparisons import standard_figures
from zoo.report.groups import Group, Trial
from zoo.report.rows import tidy_csv
from zoo.report.style import render
from zoo.report.tables import Table, result_tables
from zoo.runs.directory import slug
from zoo.runs.files import adopt_outputs, check_outputs, write_outputs

REPORT_FOLDER = "report"

_TEXT_FILES = ("results.csv", "results.md", "index.html")
_FIGURE_IN_PAGE = re.compile(r'<img class="figure" alt="([^"]*)" src="data:image/png;base64,')


@dataclass(frozen=True)
class Report:
    """The groups reported on, their tables, and the folder that holds the files."""

    groups: list[Group]
    tables: list[Table]
    folder: Path


def write_report(folder: str | Path, out: str | Path | None = None) -> Report:
    """Report on the runs in or under `folder`, into `out` (`folder/report` by default)."""
    folder = Path(folder).expanduser()
    out = Path(out).expanduser() if out else folder / REPORT_FOLDER
    return publish(collect(folder), folder.resolve().name, out)


def check_report_folder(out: Path) -> None:
    """Refuse a folder where a report's tables or page would overwrite a user's file."""
    # A report that has no ledger is known by its page, which names its figures.
    with suppress(OSError, ValueError):
        if figures := _FIGURE_IN_PAGE.findall((out / "index.html").read_text("utf-8")):
            drawn = [f"{slug(name)}.{kind}" for name in figures for kind in ("png", "pdf")]
            adopt_outputs(out, [*_TEXT_FILES, *drawn])
    check_outputs(out, _TEXT_FILES)


def publish(
    groups: list[Group],
    title: str,
    out: Path,
    figures: Mapping[str, Figure] | None = None,
    tables: Sequence[Table] = (),
) -> Report:
    """Write the standard report, with any further figures and tables ahead of its own."""
    check_report_folder(out)
    tables, images = [*tables, *result_tables(groups)], {}
    files: dict[str, bytes | str] = {}
    for name, figure in {**(figures or {}), **standard_figures(groups)}.items():
        files[f"{slug(name)}.png"] = images[name] = render(figure)
        files[f"{slug(name)}.pdf"] = render(figure, "pdf")
    files["results.csv"] = tidy_csv(groups)
    files["results.md"] = "\n".join(table.markdown() for table in tables)
    files["index.html"] = template("report/page.html").render(
        title=title,
        tables=tables,
        problems=[f"{g.label()} on {g.task}: {text}" for g in groups for text in g.own_problems],
        edges=[f"{g.label()} on {g.task}" for g in groups if g.at_edge and not g.trained],
        rates=not all(group.chosen for group in groups),
        figures={name: encode(image) for name, image in images.items()},
        analyses=[entry for group in groups if not group.trained for entry in _analyses(group)],
    )
    write_outputs(out, files)
    return Report(groups, tables, out)


def _analyses(group: Group) -> list[dict[str, Any]]:
    """Every seed's verdict, and the first seed's figures."""
    entries, name = [], f"{group.label()} on {group.task}, recipe {group.method}"
    for trial in group.trials:
        if trial.analysis:
            files = [] if entries else _figure_files(trial)
            entries.append(
                {
                    "name": f"{name}, seed {trial.seed}",
                    "verdict": trial.analysis["verdict"],
                    "figures": {file.stem: encode(file.read_bytes()) for file in files},
                }
            )
    return entries


def _figure_files(trial: Trial) -> list[Path]:
    """Those that the findings name. Others in the folder may show earlier weights."""
    files = sorted((trial.run_dir / "analysis").glob(f"seed-{trial.seed:d}-*.png"))
    named = (trial.analysis or {}).get("figures")
    return [file for file in files if not isinstance(named, list) or file.name in named]


def template(path: str) -> jinja2.Template:
    """A page of this package, in which whatever is filled in stays text."""
    loader = jinja2.PackageLoader("zoo", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(path)


def encode(image: bytes) -> str:
    return base64.b64encode(image).decode()
