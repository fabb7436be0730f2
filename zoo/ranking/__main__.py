"""`python -m zoo.ranking [LABEL...]`, in a clone: make reference rows, and redraw their page."""

import argparse
import platform
import shlex
from contextlib import closing
from importlib import metadata
from pathlib import Path

from zoo.experiments.sweeping import Sweeper
from zoo.ranking import figures, leaderboard, references, suite
from zoo.ranking.entrant import Entrant
from zoo.ranking.speed import Race
from zoo.ranking.training import train_suite
from zoo.report.style import save
from zoo.runs.directory import slug
from zoo.runs.files import to_json, write_atomically
from zoo.training import compile_cache
from zoo.training.devices import select_devices


def make_row(label: str, entrant: Entrant, runs: Path, workers: int | None) -> references.Row:
    """The quick results come from the same runs as the whole suite's."""
    device = select_devices("auto")[0]
    with closing(Sweeper(runs, workers=workers)) as sweeper:
        modes = train_suite(entrant, sweeper, [False, True], 0)
    whole, quick = ({c.skill.name: c.result() for c in courses} for courses in modes)
    made = {
        "command": shlex.join(["python", "-m", "zoo.ranking", label]),
        "on": f"{platform.machine()} {device.device_kind}, JAX {metadata.version('jax')}",
    }
    speed = Race(entrant, device).relative_speed()
    return references.Row(label, entrant.size, speed, whole, quick, suite.VERSION, made)


def main() -> None:
    layers = references.layers()
    parser = argparse.ArgumentParser("python -m zoo.ranking", description=__doc__)
    parser.add_argument("labels", nargs="*", metavar="LABEL", help="by default, the missing rows")
    parser.add_argument("--runs", type=Path, default=Path("runs/reference"))
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    if unknown := set(given.labels) - layers.keys():
        parser.error(f"unknown row '{min(unknown)}'. Choose from: {', '.join(layers)}.")
    compile_cache.use_cache()  # For the workers, which share what they compile.
    references.FOLDER.mkdir(exist_ok=True)
    present = {row.label for row in references.shipped()}
    for label in given.labels or [label for label in layers if label not in present]:
        print(label, flush=True)
        row = make_row(label, Entrant.of(*layers[label]), given.runs / slug(label), given.workers)
        write_atomically(references.FOLDER / f"{slug(label)}.json", to_json(row.to_json()) + "\n")
    page, rows = Path("docs/leaderboard.md"), references.shipped()
    write_atomically(page, leaderboard.redrawn(page.read_text(encoding="utf-8"), rows))
    save(figures.standings(rows, quick=False), Path("docs/figures/leaderboard.png"))


if __name__ == "__main__":
    main()
