"""The report on a folder of runs: CSV, figures and one self-contained page."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from zoo.errors import ZooError
from zoo.report.collect import collect
from zoo.report.comparisons import standard_figures
from zoo.report.groups import Group
from zoo.report.rows import tidy_csv
from zoo.report.tables import Table, result_tables
from zoo.runs.directory import slug
from zoo.runs.files import write_atomically
from zoo.style import render


@dataclass(frozen=True)
class Report:
    """The groups reported on, their tables, and the folder that holds the files."""

    groups: list[Group]
    tables: list[Table]
    folder: Path


def write_report(folder: str | Path, out: str | Path | None = None) -> Report:
    """Report on the runs in or under `folder`, into `out` (`folder/report` by default)."""
    folder = Path(folder).expanduser()
    return publish(collect(folder), folder.resolve().name, Path(out) if out else folder / "report")


def publish(
    groups: list[Group],
    title: str,
    out: Path,
    figures: Mapping[str, Figure] | None = None,
    tables: Sequence[Table] = (),
) -> Report:
    """Write the standard report, with any further figures and tables ahead of its own."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(f"cannot write to {out}: {error.strerror}. Choose an --out.") from None
    tables, images = [*tables, *result_tables(groups)], {}
    for name, figure in {**(figures or {}), **standard_figures(groups)}.items():
        images[name] = render(figure)
        write_atomically(out / f"{slug(name)}.png", images[name])
        write_atomically(out / f"{slug(name)}.pdf", render(figure, "pdf"))
    write_atomically(out / "results.csv", tidy_csv(groups))
    write_atomically(out / "results.md", "\n".join(table.markdown() for table in tables))
    page = template("report/page.html").render(
        title=title,
        tables=tables,
        problems=[f"{g.label()} on {g.task}: {text}" for g in groups for text in g.own_problems],
        edges=[f"{g.label()} on {g.task}" for g in groups if g.at_edge and not g.trained],
        rates=not all(group.chosen for group in groups),
        figures={name: encode(image) for name, image in images.items()},
        analyses=[entry for group in groups if not group.trained for entry in _analyses(group)],
    )
    write_atomically(out / "index.html", page)
    return Report(groups, tables, out)


def _analyses(group: Group) -> list[dict[str, Any]]:
    """Every seed's verdict, and the first seed's figures."""
    entries, name = [], f"{group.label()} on {group.task}, recipe {group.method}"
    for trial in group.trials:
        if trial.analysis:
            files = (
                [] if entries else (trial.run_dir / "analysis").glob(f"seed-{trial.seed:d}-*.png")
            )
            entries.append(
                {
                    "name": f"{name}, seed {trial.seed}",
                    "verdict": trial.analysis["verdict"],
                    "figures": {file.stem: encode(file.read_bytes()) for file in sorted(files)},
                }
            )
    return entries


def template(path: str) -> jinja2.Template:
    """A page of this package, in which whatever is filled in stays text."""
    loader = jinja2.PackageLoader("zoo", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(path)


def encode(image: bytes) -> str:
    return base64.b64encode(image).decode()
