"""Analyse the checkpoints of a stored run, and save `analysis.json` and the figures."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.analysis import summary
from zoo.errors import ZooError
from zoo.registry import ANALYSES, Factory
from zoo.report.style import literal, render
from zoo.runs.directory import ANALYSIS_FILE, RunDirectory, slug
from zoo.runs.files import check_outputs, to_json, write_outputs
from zoo.runs.migrations import analyses_to_repeat
from zoo.training.batches import key_for
from zoo.training.job import Job
from zoo.training.snapshots import restore_model
from zoo.training.stored import Code, newest_checkpoint, open_job, started_seeds

_FILE = Path(ANALYSIS_FILE)


def analyze(
    run_dir: str | Path,
    *,
    model: str | Factory | None = None,
    task: str | Factory | None = None,
    layer: Any = None,
    out: str | Path | None = None,
    only: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Run `zoo.analysis.analyze` on each seed of a run, and save the findings and figures.

    They are merged with stored findings of the same checkpoint, and replace those of any other.

    Args:
        run_dir: The run directory.
        model: The model's code, for a run that was not made from a registered name.
        task: The same for the task.
        layer: The same for the layers of its pattern.
        out: The folder for `analysis.json` and the figures. By default it is `RUN/analysis`.
        only: The analyses to run, if not all.

    Returns:
        The contents of `analysis.json`.
    """
    run = RunDirectory(run_dir)
    job, seeds = open_job(run, Code(model=model, task=task, layer=layer)), started_seeds(run)
    names = [entry.name for entry in summary.select_analyses(only)]
    own_folder = run.path / _FILE.parent
    folder = Path(out).expanduser() if out else own_folder
    is_own = folder.resolve() == own_folder.resolve()
    stored, stored_figures = _read_stored(folder)
    if not is_own:
        _require_free(folder, stored, run)
    repeat = analyses_to_repeat(stored, ANALYSES.names())
    if repeat and only is not None:
        loadable = {entry.name for entry in summary.select_analyses(None)}
        names = sorted({*names, *loadable.intersection(repeat)})

    entries, files = [], {}
    for seed in seeds:
        with job.jax_context():
            entry, images = _analyze_seed(run, job, seed, names)
        for earlier in stored["seeds"]:
            with suppress(KeyError, TypeError, AttributeError):  # A damaged entry is replaced.
                if (earlier["seed"], earlier["checkpoint"]) == (seed, entry["checkpoint"]):
                    entry = summary.merge_findings(earlier, entry)
        drawn = (name for source in entry["sources"].values() for name in source["figures"])
        figures = dict.fromkeys(_figure_file(seed, name) for name in drawn)
        entry["figures"] = [name for name in figures if name in images or (folder / name).exists()]
        entries.append(entry)
        files |= images

    analysed = [entry["sources"] for entry in entries if entry["checkpoint"]]
    done = [name for name in ANALYSES.names() if all(name in sources for sources in analysed)]
    document = {
        "model": job.model.name,
        "pattern": job.config.model.pattern,
        "task": job.task.name,
        "recipe": job.config.recipe.name,
        "method": job.config.recipe.label,
        "guided": job.config.recipe.guided,
        "run_dir": str(run.path),
        "analysis_dir": str(folder),
        "only": None if only is None or done == ANALYSES.names() else done,
        "seeds": entries,
    }
    files[_FILE.name] = to_json(document, indent=2) + "\n"
    write_outputs(folder, files, remove=stored_figures - _figures(document), overwrite=is_own)
    return document


def _analyze_seed(
    run: RunDirectory, job: Job, seed: int, names: list[str]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The seed's entry in `analysis.json`, and its figures as PNG files by name."""
    record = run.read()
    if failure := record.failure(seed):
        origin = {"seed": seed, "step": record.ended[seed].step, "checkpoint": None}
        return origin | summary.Analysis(verdict=f"No verdict: {failure}").to_json(), {}
    checkpoint = newest_checkpoint(run, seed)
    model = restore_model(checkpoint, job.model_outline, record.recipe)
    task = job.build_task(seed)
    found = summary.analyze(
        model,
        task,
        key=key_for(seed, "analysis"),
        untrained=job.build_model(seed, task),
        only=names,
    )
    caption = f"{record.model.pattern or job.model.name} on {job.task.name}, seed {seed}"
    images = {}
    for name, draw in found.figures.items():
        figure = draw()
        title = f"{figure.get_suptitle()}\n{literal(caption)}, recipe {record.recipe.label}"
        figure.suptitle(title, fontsize=10, wrap=True)
        images[_figure_file(seed, name)] = render(figure)
    origin = {"seed": seed, "step": checkpoint.step, "checkpoint": checkpoint.digest}
    return origin | found.to_json(), images


def _read_stored(folder: Path) -> tuple[dict[str, Any], set[str]]:
    """The folder's `analysis.json` and its figures. A missing or damaged one has no seeds."""
    try:
        stored = json.loads((folder / _FILE.name).read_bytes())
        return stored, _figures(stored)
    except (OSError, ValueError, KeyError, TypeError):
        return {"seeds": []}, set()


def _require_free(folder: Path, stored: dict[str, Any], run: RunDirectory) -> None:
    """Refuse an `--out` in which `analysis.json` is a user's file, or another run's."""
    check_outputs(folder, [_FILE.name])
    owner = RunDirectory(stored.get("run_dir", run.path))
    if owner.exists() and not owner.path.samefile(run.path):
        raise ZooError(f"{folder} holds the analysis of {owner.path}. Choose another --out.")


def _figures(document: dict[str, Any]) -> set[str]:
    return {name for entry in document["seeds"] for name in entry["figures"]}


def _figure_file(seed: int, figure: str) -> str:
    return f"seed-{seed}-{slug(figure)}.png"
