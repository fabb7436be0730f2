"""The files of a card or a comparison: JSON, a page, and a table and figures for a paper."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from zoo.ranking.skill import Skill
from zoo.report.style import render
from zoo.report.tables import Table
from zoo.report.writing import encode, template
from zoo.runs.directory import slug
from zoo.runs.files import check_outputs, to_json, write_outputs


class Summary(NamedTuple):
    """What the command prints, and the page opens with."""

    title: str
    heading: str
    tables: list[Table]
    """Each has its method as its title. The last one holds the scores."""
    commands: list[str]
    """The command behind each row of the scores."""
    notes: list[str]


@dataclass(frozen=True)
class Section:
    """A part of the page. Its `figures` are saved as PDF files too, and its `images` are not."""

    title: str
    paragraphs: Sequence[str]
    figures: Mapping[str, Figure]
    images: Sequence[Path] = ()


def figure_name(skill: Skill, kind: str) -> str:
    return f"{slug(skill.name)}-{kind}"


def check_folder(folder: Path, stem: str, skills: Iterable[Skill]) -> None:
    """Refuse a folder where one of these files would overwrite a user's."""
    figures = ["seeds", *(figure_name(x, kind) for x in skills for kind in ("curve", "state"))]
    documents = [f"{stem}.{kind}" for kind in ("json", "html", "tex")]
    check_outputs(folder, [*documents, *(f"{stem}-{name}.pdf" for name in figures)])


def write(
    folder: Path,
    stem: str,
    content: Any,
    summary: Summary,
    sections: Sequence[Section],
    pdf: bool = True,
) -> None:
    """Write `STEM.json`, `.html` and `.tex`, and replace the `STEM-*.pdf` of an earlier call."""
    figures = {name: figure for section in sections for name, figure in section.figures.items()}
    images = {name: encode(render(figure)) for name, figure in figures.items()}
    *others, scores = summary.tables
    scores = replace(scores, title=f"{summary.title}. {summary.heading} {scores.title}")
    files: dict[str, bytes | str] = {
        f"{stem}.json": to_json(content, indent=2) + "\n",
        f"{stem}.html": template("ranking/card.html").render(
            title=summary.title, summary=summary, sections=sections, images=images, encode=encode
        ),
        f"{stem}.tex": "\n".join([scores.latex(summary.commands), *(x.latex() for x in others)]),
    }
    if pdf:  # They take seconds, most of that to embed the font.
        files |= {f"{stem}-{name}.pdf": render(figure, "pdf") for name, figure in figures.items()}
    earlier = {file.name for file in folder.glob(f"{stem}-*.pdf")}
    write_outputs(folder, files, remove=earlier - files.keys())
