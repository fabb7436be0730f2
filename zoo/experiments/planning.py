"""The runs that a sweep needs: which of them exist already, and their list in `sweep.json`."""

import itertools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from zoo.api.evaluation import scored_settings
from zoo.api.training import create_run
from zoo.errors import ZooError
from zoo.experiments.grid import Point
from zoo.experiments.worker import Order
from zoo.registry.data_file import DataFile
from zoo.registry.options import settings
from zoo.report.reading import read_shifted
from zoo.runs.directory import FORMAT_VERSION, SWEEP_FILE, RunDirectory
from zoo.runs.files import to_json, write_atomically
from zoo.runs.forms import lists_runs
from zoo.training.devices import free_compiled_code
from zoo.training.identity import KINDS, digest, identity, without_rate
from zoo.training.job import Footprint
from zoo.training.vetting import check_decay, check_shapes, check_values


@dataclass(frozen=True)
class SweptRun:
    """One run of a sweep.

    `status` is `new`, `unfinished`, `done`, `diverged`, `invalid` or `failed`, and `error` is the
    cause where one is known. `searched` says that `lr="auto"` tried its rate.
    """

    run_dir: Path
    model: str
    task: str
    seeds: tuple[int, ...]
    settings: dict[str, object]
    parameters: int
    status: str = "new"
    error: str | None = None
    searched: bool = False


@dataclass(frozen=True)
class Planned:
    """A run that the sweep needs, whether or not its folder exists."""

    run: RunDirectory
    point: Point
    seeds: tuple[int, ...]
    footprint: Footprint
    order: Order

    def describe(self) -> SweptRun:
        job, size = self.point.job, self.footprint.parameters
        names = (job.model.name, job.task.name)
        swept = SweptRun(
            self.run.path,
            *names,
            self.seeds,
            _settings(self.point),
            size,
            searched=self.point.searched,
        )
        if not self.run.exists():
            return swept
        try:
            results = self.run.read()["result"]["seeds"]
        except ZooError as error:
            return replace(swept, status="failed", error=str(error))
        is_invalid = any(result["status"] == "invalid" for result in results)
        if not is_invalid and self.order.remaining():
            error = self.order.failure()
            return replace(swept, status="failed" if error else "unfinished", error=error)
        if self.order.eval_options:
            results += [s for point in read_shifted(self.run)["curve"] for s in point["seeds"]]
        # Divergence is the mildest: a search for a rate expects some.
        unscored = [result for result in results if result["status"] != "done"]
        if worst := min(unscored, key=lambda result: result["status"] == "diverged", default=None):
            return replace(swept, status=worst["status"], error=worst.get("error"))
        return replace(swept, status="done")

    def results(self) -> list[dict[str, Any]]:
        """Each seed's result, with `{}` for one that has none."""
        record = self.run.read_if_whole()
        ended = {entry["seed"]: entry for entry in record["result"]["seeds"]} if record else {}
        return [ended.get(seed, {}) for seed in self.seeds]

    def prepare(self) -> None:
        """Make the run's folder, unless it is there."""
        if not self.run.exists():
            create_run(replace(self.point.job, seeds=self.seeds), self.footprint, self.run.path)


class Planner:
    """Finds each point's runs in a sweep's folder, and checks a point that has none yet.

    Args:
        out: The sweep's folder.
        device: What the runs are told to train on: `auto`, `cpu` or `gpu`.
        platform: What that comes to, which decides the ops' algorithms and so their memory.
        memory: The bytes that a run may take there.
    """

    def __init__(self, out: Path, device: str, platform: str, memory: int) -> None:
        self.out, self.device, self.platform, self.memory = out, device, platform, memory
        runs = map(RunDirectory, sorted(out.glob("*-seed*")))
        stored = [(run, record) for run in runs if (record := run.read_if_whole())]
        self.known = {(r.get("identity"), tuple(r["seeds"])): (run, r) for run, r in stored}
        self.taken = {run.path for run, _ in stored}
        self.footprints: dict[str, Footprint] = {}
        self.checked: set[str] = set()

    def runs_of(self, point: Point) -> list[Planned]:
        own = point.record["identity"]
        found = {name: self.known.get((own, job.seeds)) for name, job in point.runs.items()}
        records = [pair[1] for pair in found.values() if pair]
        footprint, planned = self._check(point, records), []
        scored = settings(point.job.task.options, point.eval_options)
        files = [
            x.digest for options in scored for x in options.values() if isinstance(x, DataFile)
        ]
        for (name, pair), seeds in zip(found.items(), point.batches, strict=True):
            run = pair[0] if pair else RunDirectory(self._free_folder(name))
            steps = (self.device, point.eval_options, point.analyze)
            code = (point.layer, point.optimizer, digest(files) if files else None)
            order = Order(str(run.path.resolve()), point.model, point.task, *steps, *code)
            planned.append(Planned(run, point, seeds, footprint, order))
            unscored = point.eval_options and (not pair or "evaluate" in order.remaining())
            if unscored and self._is_new(without_rate(identity(point.record)), point.eval_options):
                scored_settings(point.job, point.eval_options, footprint, self.memory)
        return planned

    def _free_folder(self, name: str) -> Path:
        """The run of that name may since have been trained on, which made it another."""
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        return next(path for name in names if (path := self.out / name) not in self.taken)

    def _check(self, point: Point, records: list[dict[str, Any]]) -> Footprint:
        free_compiled_code()
        job, key = point.job, without_rate(identity(point.record))
        if records:
            self.footprints.setdefault(key, Footprint(**records[0]["footprint"]))
        elif key not in self.footprints:
            self.footprints[key] = check_shapes(job, self.memory, device=self.platform)
            if self._is_new(point.record["task"]):
                check_values(job)
            if job.recipe.decays and self._is_new(point.record["model"]["name"], point.layer):
                check_decay(job)
        return self.footprints[key]

    def _is_new(self, *what: Any) -> bool:
        new = repr(what) not in self.checked
        self.checked.add(repr(what))
        return new


def check_manifest(out: Path) -> None:
    """Refuse to replace a `sweep.json` that no sweep wrote. Beside swept runs, it is one's."""
    if not os.path.lexists(file := out / SWEEP_FILE) or any(out.glob("*-seed*/run.json")):
        return
    with suppress(OSError, ValueError):
        if lists_runs(manifest := json.loads(file.read_bytes())) and "format_version" in manifest:
            return
    raise ZooError(f"{file} is not a sweep's list of runs. Move it, or choose another --out.")


def write_manifest(out: Path, planned: Sequence[Planned]) -> None:
    """With what each run is to be, so that a report can account for one that is lost."""
    points: dict[int, dict[str, Any]] = {}
    for run in planned:
        record = run.point.record | {"footprint": asdict(run.footprint), "seeds": {}}
        points.setdefault(id(run.point), record)["seeds"][run.run.path.name] = run.seeds
    names = [run.run.path.name for run in planned]
    manifest = {"format_version": FORMAT_VERSION, "runs": names, "points": list(points.values())}
    write_atomically(out / SWEEP_FILE, to_json(manifest, indent=2) + "\n")


def _settings(point: Point) -> dict[str, object]:
    """The training settings, and the options that are not at their defaults."""
    recipe = point.job.recipe
    changed = {
        name: point.record[kind]["options"][name]
        for kind in KINDS
        for name in point.record[kind]["changed"]
    }
    stage = recipe.stages[0]
    return changed | {"optimizer": stage.optimizer, "lr": stage.lr, "steps": recipe.steps}
