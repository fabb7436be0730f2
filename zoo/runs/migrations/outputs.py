"""Reports and cards from before `write_outputs` kept a list of the files that it wrote."""

import json
import re
from contextlib import suppress
from pathlib import Path

from zoo.runs.directory import slug
from zoo.runs.files import write_outputs

_FIGURE_IN_PAGE = re.compile(r'<img class="figure" alt="([^"]*)" src="data:image/png;base64,')


def adopt_report(folder: Path) -> None:
    """Let a new report replace such a one. It is known by its page, which names its figures."""
    with suppress(OSError, ValueError):
        if (folder / ".zoo-files").exists():
            return
        if figures := _FIGURE_IN_PAGE.findall((folder / "index.html").read_text("utf-8")):
            names = ["results.csv", "results.md", "index.html"]
            names += [f"{slug(name)}.{kind}" for name in figures for kind in ("png", "pdf")]
            files = {name: (folder / name).read_bytes() for name in names}
            write_outputs(folder, files, overwrite=True)


def adopt_card(folder: Path) -> None:
    """Let a new card replace such a one, which is recognised by the keys of its JSON."""
    with suppress(OSError, ValueError, TypeError):
        files = {name: (folder / name).read_bytes() for name in ("card.html", "card.json")}
        is_card = {"suite", "skills", "page"} <= set(json.loads(files["card.json"]))
        if is_card and not (folder / ".zoo-files").exists():
            write_outputs(folder, files, overwrite=True)
