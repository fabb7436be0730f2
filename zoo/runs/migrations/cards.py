"""Cards of `zoo rank` from before `write_outputs` kept a list of the files that it wrote."""

import json
from contextlib import suppress
from pathlib import Path

from zoo.runs.files import write_outputs


def adopt_card(folder: Path) -> None:
    """Let a new card replace such a one, which is recognised by the keys of its JSON."""
    with suppress(OSError, ValueError, TypeError):
        files = {name: (folder / name).read_bytes() for name in ("card.html", "card.json")}
        is_card = {"suite", "skills", "page"} <= set(json.loads(files["card.json"]))
        if is_card and not (folder / ".zoo-files").exists():
            write_outputs(folder, files, overwrite=True)
