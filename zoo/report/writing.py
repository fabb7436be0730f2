"""Write a report: tables, a CSV, figures and one self-contained page."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from zoo.report.collect import collect
from zoo.report.comparisons import standard_figures
from zoo.report.groups import Group
from zoo.report.rows import results_csv
from zoo.report.style import render
from zoo.report.tables import Table, result_tables
from zoo.runs.directory import slug
from zoo.runs.files import check_outputs, write_outputs
from zoo.runs.migrations.outputs import adopt_report

REPORT_FOLDER = "report"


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
    adopt_report(out)
    check_outputs(out, ("results.csv", "results.md", "index.html"))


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
    files["results.csv"] = results_csv(groups)
    files["results.md"] = "\n".join(table.markdown() for table in tables)
    trained = [group for group in groups if not group.trained]
    files["index.html"] = template("report/page.html").render(
        title=title,
        tables=tables,
        problems=[f"{g.label()} on {g.task}: {text}" for g in groups for text in g.own_problems],
        edges=[f"{group.label()} on {group.task}" for group in trained if group.at_edge],
        is_tuned=any(group.tuned for group in groups),
        figures={name: encode(image) for name, image in images.items()},
        analyses=[entry for group in trained for entry in _analyses(group)],
    )
    write_outputs(out, files)
    return Report(groups, tables, out)


def _analyses(group: Group) -> Iterator[dict[str, Any]]:
    """Every seed's verdict, and the first seed's figures."""
    name = f"{group.label()} on {group.task}, recipe {group.record.recipe.label}"
    analysed = [(run, run.analysis) for run in group.seeds if run.analysis]
    for index, (run, analysis) in enumerate(analysed):
        files = [] if index else sorted(run.run_dir.glob(f"analysis/seed-{run.seed}-*.png"))
        if isinstance(named := analysis.get("figures"), list):
            # Other figures in the folder may show earlier weights.
            files = [file for file in files if file.name in named]
        yield {
            "name": f"{name}, seed {run.seed}",
            "verdict": analysis["verdict"],
            "figures": {file.stem: encode(file.read_bytes()) for file in files},
        }


def template(path: str) -> jinja2.Template:
    """An HTML template of this package. It escapes whatever is filled in."""
    loader = jinja2.PackageLoader("zoo", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(path)


def encode(image: bytes) -> str:
    """An image as base64, for a `data:` URL."""
    return base64.b64encode(image).decode()
