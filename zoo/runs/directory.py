"""One run's folder. Reading it needs no JAX and imports nothing that the run names."""

import errno
import json
import os
import re
import shlex
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import filelock

from zoo._validation import dump, parse
from zoo.errors import RunError, ZooError, summarise
from zoo.runs import migrations
from zoo.runs.files import to_json, write_atomically, write_json
from zoo.runs.schema import FORMAT_VERSION, Findings, MetricsRow, Record, ScoredSetting, Shifted

T = TypeVar("T")

RUN_FILE, METRICS_FILE, ERROR_FILE = "run.json", "metrics.jsonl", "error.txt"
INITIAL_FILE, SHIFTED_FILE = "initial.safetensors", "shifted.json"
CURVE_FILE, POSITIONS_FILE = "learning-curve.png", "loss-by-position.png"
SCORED_FILE, ANALYSIS_FILE = "scored-curve.png", "analysis/analysis.json"
CHECKPOINTS_FOLDER, TRIALS_FOLDER, EARLIER_FOLDER = "checkpoints", "trials", "earlier"

# What a run needs to train on, and what belongs to its result at one length of training.
_STATE = (RUN_FILE, METRICS_FILE, CHECKPOINTS_FOLDER, INITIAL_FILE, "tensorboard", CURVE_FILE)
_FINDINGS = (POSITIONS_FILE, SCORED_FILE, SHIFTED_FILE, "analysis", TRIALS_FOLDER)
_OWN_FILES = (*_STATE, *_FINDINGS, ERROR_FILE, EARLIER_FOLDER)

MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError)
"""What reading a damaged JSON file can raise."""


def record_to_json(record: Record) -> dict[str, Any]:
    """The contents of `run.json`."""
    head = {"format_version": FORMAT_VERSION, "identity": record.identity}
    return head | dict.fromkeys(("model", "task")) | dump(record)


def record_from_json(content: dict[str, Any], version: int) -> Record:
    """From the contents of a `run.json` of this or an older format."""
    content = migrations.upgrade_record(content, version)
    return parse(Record, {k: v for k, v in content.items() if k in Record.__dataclass_fields__})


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
        cls, out: str | Path | None, record: Record, initial: bytes | None = None
    ) -> "RunDirectory":
        """Start a run in `out`, or in a new folder under `runs/`, with any initial weights."""
        name = f"{record.model.pattern or record.model.name}-{record.task.name}"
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
                run.write(record)
            except RunError as error:
                raise ZooError(str(error)) from None
        return run

    def trial(self, lr: float) -> "RunDirectory":
        """The run at one of the learning rates that `--lr auto` tries."""
        return RunDirectory(self.path / TRIALS_FOLDER / f"lr-{lr}")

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
        return (self.path / RUN_FILE).exists()

    def read(self) -> Record:
        """The contents of `run.json`, in today's format."""
        file = self.path / RUN_FILE
        if not file.is_file():
            reason = "has no run.json" if self.path.exists() else "does not exist"
            if inside := min(self.path.glob(f"*/{RUN_FILE}"), default=None):
                reason = f"is a folder of runs, such as {inside.parent}"
            raise ZooError(f"{self.path} is not a run: it {reason}.")
        try:
            content = json.loads(file.read_bytes())
            version = content["format_version"]
            if version <= FORMAT_VERSION:
                return record_from_json(content, version)
        except MALFORMED as error:
            raise ZooError(
                f"{file} is damaged ({summarise(error).rstrip('.')}). Restore it, or delete its "
                "folder and train that run again."
            ) from None
        raise ZooError(
            f"{self.path} has run format {version}, newer than this release's format "
            f"{FORMAT_VERSION}. Upgrade gated-rnn-zoo to open it."
        )

    def read_if_whole(self) -> Record | None:
        """As `read`, with `None` for what is not a run that this release can open."""
        with suppress(ZooError):
            return self.read()

    def write(self, record: Record) -> None:
        write_json(self.path / RUN_FILE, record_to_json(record))

    def resume_command(self) -> str:
        """The command that continues this run, with any code that must be named again."""
        words = ["zoo", "resume", str(self.path)]
        if record := self.read_if_whole():
            names = {
                "--model": record.model.name,
                "--layer": record.model.pattern or "",
                "--task": record.task.name,
                "--optimizer": next(iter(record.optimizers), ""),
            }
            words += [word for flag, name in names.items() if ":" in name for word in (flag, name)]
        return shlex.join(words)

    def read_shifted(self, record: Record) -> Shifted:
        """The scores that sweeps took under other task options, of the final weights alone."""
        shifted = self._read_optional(
            SHIFTED_FILE, lambda content: parse(Shifted, migrations.upgrade_shifted(content))
        )
        if shifted is None:
            return Shifted()

        def final(settings: Iterable[ScoredSetting]) -> tuple[ScoredSetting, ...]:
            kept = (
                replace(x, seeds=tuple(s for s in x.seeds if record.is_final(s.seed, s.step)))
                for x in settings
            )
            return tuple(setting for setting in kept if setting.seeds)

        return replace(shifted, curve=final(shifted.curve), earlier=final(shifted.earlier))

    def write_shifted(self, shifted: Shifted) -> None:
        write_json(self.path / SHIFTED_FILE, dump(shifted))

    def read_analysis(self) -> Findings | None:
        """The contents of `analysis.json`, if there is one."""
        return self._read_optional(ANALYSIS_FILE, lambda content: parse(Findings, content))

    def _read_optional(self, name: str, check: Callable[[Any], T]) -> T | None:
        """A JSON file that the folder may hold. A damaged one is left out, with a warning."""
        file = self.path / name
        if not file.is_file():
            return None
        try:
            return check(json.loads(file.read_bytes()))
        except MALFORMED as error:
            fault = summarise(error).rstrip(".")
            return warnings.warn(f"{file} is damaged ({fault}). It is left out.", stacklevel=3)

    def read_error(self) -> str | None:
        """Why a sweep could not finish this run, if it could not."""
        file = self.path / ERROR_FILE
        return file.read_text().strip() if file.exists() else None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows that are whole. Scores do not depend on them, so damage is only a warning."""
        file, rows = self.path / METRICS_FILE, []
        lines = file.read_bytes().splitlines() if file.exists() else []
        for line in lines:
            with suppress(ValueError):
                rows.append(parse(MetricsRow, json.loads(line)))
        if len(rows) < len(lines):
            warnings.warn(f"{file} is damaged, so its learning curves have gaps.", stacklevel=2)
        return rows

    def write_metrics(self, rows: Iterable[dict[str, Any]]) -> None:
        write_atomically(self.path / METRICS_FILE, "".join(to_json(row) + "\n" for row in rows))

    def checkpoint_file(self, seed: int, step: int) -> Path:
        return self.path / CHECKPOINTS_FOLDER / f"seed-{seed}" / f"step-{step:010d}.safetensors"

    def checkpoint_files(self, seed: int) -> list[Path]:
        """The seed's checkpoints, newest first."""
        return sorted(self.checkpoint_file(seed, 0).parent.glob("step-*.safetensors"), reverse=True)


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
