"""The folder that holds a run's `analysis.json` and the figures that it lists."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.runs.directory import ANALYSIS_FILE, RunDirectory
from zoo.runs.files import to_json, write_atomically

_FIGURE = re.compile(r"seed-[\w.=+-]+\.png")


class AnalysisFolder:
    """The run's own folder by default. In any other, only its earlier analysis is replaced."""

    def __init__(self, run: RunDirectory, out: str | Path | None) -> None:
        default = run.path / ANALYSIS_FILE
        self.run, self.path = run, Path(out).expanduser() if out else default.parent
        self.file = self.path / default.name
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ZooError(
                f"cannot write to {self.path}: {error.strerror}. Choose an --out."
            ) from None
        self.is_own = self.path.resolve() == default.parent.resolve()

    def read(self) -> dict[str, Any]:
        """The analysis that is there, which has no seeds if there is none."""
        try:
            stored = json.loads(self.file.read_bytes())
            run_dir, ours = Path(stored["run_dir"]), _is_analysis(stored)
        except (OSError, ValueError, KeyError, TypeError):
            stored, run_dir, ours = {}, self.run.path, False
        if not ours:
            self._refuse_to_replace(self.file)
            return {"only": [], "seeds": []}
        if (
            not self.is_own
            and RunDirectory(run_dir).exists()
            and not run_dir.samefile(self.run.path)
        ):
            raise ZooError(f"{self.path} holds the analysis of {run_dir}. Choose another --out.")
        return stored

    def write(self, document: dict[str, Any], images: Mapping[str, bytes]) -> None:
        """Save an analysis and its new figures, and remove the figures that it no longer lists."""
        before = _figures(self.read())
        for name in sorted(images.keys() - before):
            self._refuse_to_replace(self.path / name)
        for name, image in images.items():
            write_atomically(self.path / name, image)
        write_atomically(self.file, to_json(document, indent=2) + "\n")
        for name in before - _figures(document):
            (self.path / name).unlink(missing_ok=True)

    def _refuse_to_replace(self, file: Path) -> None:
        if not self.is_own and os.path.lexists(file):
            raise ZooError(
                f"{file} is not part of an analysis by zoo, and would be overwritten. Move it, or "
                "choose another --out."
            )


def _figures(document: dict[str, Any]) -> set[str]:
    return {name for entry in document["seeds"] for name in entry["figures"]}


def _is_analysis(stored: dict[str, Any]) -> bool:
    """Its figures may be deleted, so each must be a plain name of the kind that we give."""
    return (
        "analysis_dir" in stored
        and all(isinstance(entry["seed"], int) for entry in stored["seeds"])
        and all(map(_FIGURE.fullmatch, _figures(stored)))
    )
