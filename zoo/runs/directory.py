"""One run's folder. Reading it needs no JAX and imports nothing that the run names."""

import json
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from zoo.errors import RunError, ZooError, summarise
from zoo.runs.files import to_json, write_atomically

if TYPE_CHECKING:
    from zoo.runs.checkpoint import Checkpoint

FORMAT_VERSION = 1
SWEEP_FILE, SHIFTED_FILE, ERROR_FILE = "sweep.json", "shifted.json", "error.txt"
CURVE_FILE, ANALYSIS_FILE = "learning-curve.png", "analysis/analysis.json"
_OWN_FILES = ("run.json", "metrics.jsonl", "checkpoints", CURVE_FILE)
_FIELDS = {"model": dict, "task": dict, "recipe": dict, "seeds": list, "result": dict}
_FIELDS |= {"footprint": dict}


@contextmanager
def exclusive(folder: Path, what: str, wait: float = 0) -> Iterator[None]:
    """Hold a folder against other writers. The system lets go when the process dies."""
    lock = filelock.FileLock(folder / ".lock", timeout=wait)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ZooError(f"the {what} in {folder} is in use by another process.") from None
    except OSError as error:
        raise ZooError(f"cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


class RunDirectory:
    """`run.json`, `metrics.jsonl`, checkpoints and figures."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @classmethod
    def create(cls, out: str | Path | None, name: str, record: dict[str, Any]) -> "RunDirectory":
        """Start a run in `out`, or in a new folder under `runs/`."""
        run = cls(out or "runs")
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            if out is None:
                run = cls(_new_folder(run.path, name))
        except OSError as error:
            reason = "it is a file" if run.path.is_file() else error.strerror
            raise ZooError(f"cannot write to {run.path}: {reason}.") from None
        with exclusive(run.path, "run"):
            if (run.path / "run.json").exists():
                raise ZooError(
                    f"{run.path} already holds a run. Choose another --out, or continue it with: "
                    f"zoo resume {run.path}"
                )
            if taken := [name for name in _OWN_FILES if (run.path / name).exists()]:
                raise ZooError(f"{run.path} already holds '{taken[0]}'. Choose another --out.")
            try:
                run.write({"format_version": FORMAT_VERSION} | record)
            except RunError as error:
                raise ZooError(str(error)) from None
        return run

    def read(self) -> dict[str, Any]:
        """The contents of `run.json`."""
        file = self.path / "run.json"
        if not file.is_file():
            reason = "has no run.json" if self.path.exists() else "does not exist"
            raise ZooError(f"{self.path} is not a run: it {reason}.")
        try:
            record = json.loads(file.read_bytes())
            newer = record["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ZooError(f"{file} is damaged ({summarise(error)}).") from None
        if newer:
            raise ZooError(
                f"{self.path} has run format {record['format_version']}, newer than this release's "
                f"format {FORMAT_VERSION}. Upgrade gated-rnn-zoo to open it."
            )
        for name, kind in _FIELDS.items():
            if not isinstance(record.get(name), kind):
                raise ZooError(f"{file} is damaged (its '{name}' is missing or malformed).")
        return record

    def write(self, record: dict[str, Any]) -> None:
        write_atomically(self.path / "run.json", to_json(record, indent=2) + "\n")

    def read_extra(self, name: str) -> Any:
        """A JSON file that the folder may hold, or `None`."""
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise ZooError(f"{self.path / name} is damaged ({summarise(error)}).") from None

    def read_error(self) -> str | None:
        """Why a sweep could not finish this run, if it could not."""
        file = self.path / ERROR_FILE
        return file.read_text().strip() if file.exists() else None

    def read_metrics(self) -> list[dict[str, Any]]:
        file = self.path / "metrics.jsonl"
        try:
            return [json.loads(line) for line in file.read_text().splitlines()]
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise ZooError(f"{file} is damaged ({summarise(error)}).") from None

    def write_metrics(self, rows: Iterable[dict[str, Any]]) -> None:
        write_atomically(self.path / "metrics.jsonl", "".join(to_json(row) + "\n" for row in rows))

    def save_checkpoint(self, seed: int, step: int, checkpoint: "Checkpoint") -> None:
        """Add a checkpoint; once it is whole, keep only it and the one before."""
        path = self._folder(seed) / f"step-{step:010d}.safetensors"
        checkpoint.save(path)
        for old in [file for file in self._checkpoints(seed) if file < path][1:]:
            old.unlink()

    def load_checkpoint(self, seed: int) -> "Checkpoint | None":
        """The seed's newest whole checkpoint, with a warning for each newer, damaged one."""
        from zoo.runs.checkpoint import Checkpoint

        for path in self._checkpoints(seed):
            try:
                return Checkpoint.read(path)
            except ZooError as error:
                warnings.warn(f"{error} Using the previous one, if any.", stacklevel=2)
        return None

    def has_checkpoint(self, seed: int) -> bool:
        return bool(self._checkpoints(seed))

    def _folder(self, seed: int) -> Path:
        return self.path / "checkpoints" / f"seed-{seed:d}"

    def _checkpoints(self, seed: int) -> list[Path]:
        return sorted(self._folder(seed).glob("step-*.safetensors"), reverse=True)


def slug(text: str) -> str:
    """Text as part of a file name."""
    return re.sub(r"[^\w.=+]+", "-", text, flags=re.ASCII).strip("-.")[-80:]


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir()
            return path
    raise AssertionError
