"""`sweep.json`: the runs of a sweep's latest grid, so that a report can account for a lost one."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from zoo._validation import parse, validated
from zoo.errors import ZooError, summarise
from zoo.runs.directory import MALFORMED, record_from_json, record_to_json
from zoo.runs.files import write_json
from zoo.runs.schema import FORMAT_VERSION, Outcome, Record

SWEEP_FILE = "sweep.json"


@validated()
class _Manifest:
    format_version: int
    runs: list[Annotated[str, Field(pattern=r"^[^/\\\x00]*[^/\\\x00.][^/\\\x00]*$")]]
    """The names of folders that lie directly in the sweep's."""
    points: tuple[dict[str, Any], ...] = ()
    """A `run.json` for each point of the grid, whose `seeds` are by the name of their run."""


def read_manifest(folder: Path) -> dict[str, Record | None]:
    """By its folder's name, what each run was to be, if that is known. Raises `ZooError`."""
    try:
        manifest = parse(_Manifest, json.loads((folder / SWEEP_FILE).read_bytes()))
        planned = {
            name: record_from_json(point | {"seeds": seeds}, manifest.format_version)
            for point in manifest.points
            for name, seeds in point["seeds"].items()
        }
    except MALFORMED as error:
        raise ZooError(f"{folder / SWEEP_FILE} is damaged ({summarise(error)})") from None
    return {name: planned.get(name) for name in manifest.runs}


def write_manifest(folder: Path, runs: Mapping[str, Record]) -> None:
    """List the runs, by the names of their folders."""
    points: dict[str, dict[str, Any]] = {}
    for name, record in runs.items():
        identity = record.identity
        if identity not in points:
            points[identity] = record_to_json(replace(record, result=Outcome())) | {"seeds": {}}
        points[identity]["seeds"][name] = record.seeds
    manifest = {"format_version": FORMAT_VERSION, "runs": [*runs], "points": [*points.values()]}
    write_json(folder / SWEEP_FILE, manifest)


def check_manifest(folder: Path) -> None:
    """Refuse to replace a `sweep.json` that no sweep wrote. Beside swept runs, it is a sweep's."""
    file = folder / SWEEP_FILE
    if os.path.lexists(file) and not any(folder.glob("*-seed*/run.json")):
        try:
            read_manifest(folder)
        except ZooError:
            raise ZooError(
                f"{file} is not a sweep's list of runs. Move it, or choose another --out."
            ) from None
