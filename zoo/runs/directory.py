"""One run's folder. Reading it needs no JAX and imports nothing that the run names."""

import errno
import json
import os
import re
import shlex
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from zoo.errors import RunError, ZooError, summarise
from zoo.runs import forms
from zoo.runs.files import to_json, write_atomically
from zoo.runs.migrations import upgraded

if TYPE_CHECKING:
    from zoo.runs.checkpoint import Checkpoint

FORMAT_VERSION = 2
SWEEP_FILE, SHIFTED_FILE, ERROR_FILE = "sweep.json", "shifted.json", "error.txt"
CURVE_FILE, ANALYSIS_FILE = "learning-curve.png", "analysis/analysis.json"
INITIAL_FILE, TRIALS_FOLDER, EARLIER_FOLDER = "initial.safetensors", "trials", "earlier"
POSITIONS_FILE, SCORED_FILE = "loss-by-position.png", "scored-curve.png"

# What a run needs to go on, and what belongs to its result at one length of training.
_STATE = ("run.json", "metrics.jsonl", "checkpoints", INITIAL_FILE, "tensorboard", CURVE_FILE)
_FINDINGS = (POSITIONS_FILE, SCORED_FILE, SHIFTED_FILE, "analysis", TRIALS_FOLDER)
_OWN_FILES = (*_STATE, *_FINDINGS, ERROR_FILE, EARLIER_FOLDER)


@contextmanager
def exclusive(folder: Path, what: str, wait: float = 0) -> Iterator[None]:
    """Hold a folder against other writers. The system lets go when the process dies."""
    if os.environ.get("ZOO_NO_LOCK") == "1":
        yield
        return
    lock = filelock.FileLock(folder / ".lock", timeout=wait)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ZooError(f"the {what} in {folder} is in use by another process.") from None
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise ZooError(
                f"the file system of {folder} offers no locks ({error.strerror}), as some NFS "
                "mounts do not. Choose an --out on another, or set ZOO_NO_LOCK=1 and take care "
                f"that only one process works on a {what}."
            ) from None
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
    def create(
        cls, out: str | Path | None, name: str, record: dict[str, Any], initial: bytes | None = None
    ) -> "RunDirectory":
        """Start a run in `out`, or in a new folder under `runs/`, with any initial weights."""
        run = cls(out or "runs")
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            if out is None:
                run = cls(_new_folder(run.path, name))
        except OSError as error:
            reason = "it is a file" if run.path.is_file() else error.strerror
            raise ZooError(f"cannot write to {run.path}: {reason}.") from None
        with exclusive(run.path, "run"):
            if run.exists():
                raise ZooError(
                    f"{run.path} already holds a run. Choose another --out, or continue it with: "
                    f"{run.resume_command()}"
                )
            taken = [name for name in _OWN_FILES if (run.path / name).exists()]
            if taken == [INITIAL_FILE] and initial == (run.path / INITIAL_FILE).read_bytes():
                taken = []  # This very run was killed as it was made.
            if taken:
                raise ZooError(f"{run.path} already holds '{taken[0]}'. Choose another --out.")
            try:
                if initial:
                    write_atomically(run.path / INITIAL_FILE, initial)
                run.write({"format_version": FORMAT_VERSION} | record)
            except RunError as error:
                raise ZooError(str(error)) from None
        return run

    def trial(self, rate: float) -> "RunDirectory":
        """The run at one of the rates that `--lr auto` tries."""
        return RunDirectory(self.path / TRIALS_FOLDER / f"lr-{rate}")

    def keep_as_earlier(self, name: str) -> None:
        """Copy the run into `earlier/`, and leave here only what training on needs."""
        kept = self.path / EARLIER_FOLDER / name
        partial = self.path / ".earlier.partial"
        try:
            if not kept.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                for part in _STATE:
                    if (source := self.path / part).exists():
                        copy = shutil.copytree if source.is_dir() else shutil.copy2
                        copy(source, partial / part)
                kept.parent.mkdir(exist_ok=True)
                partial.rename(kept)
            for part in _FINDINGS:
                if (self.path / part).exists() and not (kept / part).exists():
                    (self.path / part).rename(kept / part)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise RunError(f"could not copy the run to {kept}: {error}. It is intact.") from None

    def earlier_note(self) -> str:
        """A sentence that names the results kept from before the run was lengthened, if any."""
        kept = sorted(str(file.parent) for file in self.path.glob(f"{EARLIER_FOLDER}/*/run.json"))
        return f" Its result before it trained on is kept in {' and '.join(kept)}." if kept else ""

    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def read_if_whole(self) -> dict[str, Any] | None:
        """As `read`, with `None` for what is not a run that this release can open."""
        with suppress(ZooError):
            return self.read()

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
            raise self._damaged(summarise(error)) from None
        if newer:
            raise ZooError(
                f"{self.path} has run format {record['format_version']}, newer than this release's "
                f"format {FORMAT_VERSION}. Upgrade gated-rnn-zoo to open it."
            )
        if fault := forms.record_fault(record):
            raise self._damaged(fault)
        return upgraded(record)

    def _damaged(self, reason: str) -> ZooError:
        return ZooError(
            f"{self.path / 'run.json'} is damaged ({reason}). Restore it, or delete its folder "
            "and train that run again."
        )

    def resume_command(self) -> str:
        """The command that continues this run, with any code that must be named again."""
        words = ["zoo", "resume", str(self.path)]
        if record := self.read_if_whole():
            layers = pattern_of(record) or ""
            named = {
                "model": record["model"]["name"],
                "layer": layers,
                "task": record["task"]["name"],
            }
            named["optimizer"] = next(iter(record.get("optimizers", ())), "")
            words += [word for k, name in named.items() if ":" in name for word in (f"--{k}", name)]
        return shlex.join(words)

    def write(self, record: dict[str, Any]) -> None:
        write_atomically(self.path / "run.json", to_json(record, indent=2) + "\n")

    def read_extra(self, name: str, check: Callable[[Any], str | None]) -> Any:
        """A JSON file that the folder may hold, or `None`, with a warning if it is damaged."""
        try:
            content = json.loads((self.path / name).read_bytes())
            fault = check(content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            content, fault = None, summarise(error)
        if fault:
            warnings.warn(f"{self.path / name} is damaged ({fault}). It is left out.", stacklevel=2)
        return None if fault else content

    def read_error(self) -> str | None:
        """Why a sweep could not finish this run, if it could not."""
        file = self.path / ERROR_FILE
        return file.read_text().strip() if file.exists() else None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows that are whole. Scores do not depend on them, so damage is only a warning."""
        file, rows = self.path / "metrics.jsonl", []
        lines = file.read_bytes().splitlines() if file.exists() else []
        for line in lines:
            with suppress(ValueError):
                if not forms.row_fault(row := json.loads(line)):
                    rows.append(row)
        if len(rows) < len(lines):
            warnings.warn(f"{file} is damaged, so its learning curves have gaps.", stacklevel=2)
        return rows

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


def pattern_of(record: Mapping[str, Any]) -> str | None:
    """The layers of a run's model as they were spelled, if it has a pattern."""
    return "+".join(layer["name"] for layer in record["model"].get("layers", ())) or None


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
