"""`zoo.rank`: from a layer to its card."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.experiments.sweeping import Sweeper
from zoo.ranking import references, suite
from zoo.ranking.card import Card, Reading
from zoo.ranking.entrant import Entrant
from zoo.ranking.page import page
from zoo.ranking.speed import Race
from zoo.ranking.training import Course, analyse, train_suite
from zoo.registry import loading
from zoo.registry.provenance import one_version
from zoo.registry.values import MAX_INTEGER, convert
from zoo.runs.directory import ANALYSIS_FILE, slug
from zoo.runs.files import adopt_outputs, check_outputs, to_json, write_outputs
from zoo.training.devices import select_devices

_FILES = ("card.html", "card.json")


@one_version()
def rank(
    layer: Any,
    *,
    model_options: Mapping[str, Any] | None = None,
    quick: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    **execution: Any,
) -> dict[str, Any]:
    """Check a layer, train it on the suite, and place it among the reference layers.

    Finished runs are kept, so a second call goes on where the first was stopped, and the whole
    suite builds on a quick one.

    Args:
        layer: A name or path, several joined by `+`, a factory, or a list of those.
        model_options: The layer's options, or the backbone's gates.
        quick: One seed and the easy grades, compared with the same of the reference layers.
        seed: The first seed. The reference layers' is 0.
        out: The folder of the runs, `card.json` and `card.html`; `runs/rank-NAME` by default.
        execution: `device`, `workers`, `cluster` and `progress`, as for `run_sweep`.

    Returns:
        What `card.json` holds.
    """
    if not 0 <= (seed := convert("seed", seed, int)) <= MAX_INTEGER // 2:
        raise ZooError(f"seed must be between 0 and {MAX_INTEGER // 2}, got {seed}.")
    device = select_devices("auto" if execution.get("cluster") else execution.get("device", "auto"))
    entrant = Entrant.of(layer, model_options or {})
    folder = Path(out or Path("runs", f"rank-{slug(entrant.short_name)}")).expanduser()
    _check_folder(folder)
    # One card is of one version of the layer, however its file is edited meanwhile.
    with loading.pinned(), closing(Sweeper(folder, **execution)) as sweeper:
        entrant.check()
        (courses,) = train_suite(entrant, sweeper, [quick], seed)
        with ThreadPoolExecutor(1) as thread:  # The last round is too short to fill every core.
            race = thread.submit(copy_context().run, Race, entrant, device[0])
            opened = analyse(entrant, courses, sweeper)
    card = Card(
        entrant.name,
        references.label(entrant.name, entrant.options),
        quick,
        entrant.size,
        race.result().relative_speed(),
        {course.skill.name: course.result() for course in courses},
        references.shipped(),
        {c.skill.name: curves for c in courses if (curves := _curves(c))},
        {s.name: _reading(opened[s.name], s.analysis) for s in suite.SKILLS if s.name in opened},
    )
    document = card.to_json() | {"page": str(folder / "card.html")}
    write_outputs(
        folder, {"card.html": page(card), "card.json": to_json(document, indent=2) + "\n"}
    )
    return document


def _check_folder(folder: Path) -> None:
    """Refuse one where the card would overwrite a user's file."""
    # A card that has no ledger is known by its JSON.
    with suppress(OSError, ValueError, TypeError):
        if {"suite", "skills", "page"} <= set(json.loads((folder / "card.json").read_bytes())):
            adopt_outputs(folder, _FILES)
    check_outputs(folder, _FILES)


def _curves(course: Course) -> list[tuple[float, ...]]:
    lesson = course.lessons[0]
    return [trial.by_position for trial in course.at_best(lesson)] if lesson.goes_beyond else []


def _reading(run_dir: Path, name: str) -> Reading:
    (seed,) = json.loads((stored := run_dir / ANALYSIS_FILE).read_bytes())["seeds"]
    words = seed["words"].get(name) or seed["skipped"][name].capitalize()
    own = {slug(figure) for figure in seed["sources"][name]["figures"]}
    files = [file for file in seed["figures"] if Path(file).stem.split("-", 2)[2] in own]
    return Reading(words, [stored.with_name(file) for file in files])
