"""Analysing a stored run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.api.stored import failed, newest_checkpoint, open_job, started_seeds
from zoo.registry import ANALYSES, Factory
from zoo.runs.directory import RunDirectory, pattern_of, slug
from zoo.training.batches import key_for
from zoo.training.results import failure
from zoo.training.storage import Code, restore_model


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

    They are added to stored findings of the same weights, and replace those of any others.

    Args:
        run_dir: The run directory.
        model: The model's code, for a run that was not made from a registered name.
        task: The same for the task.
        layer: The same for the layers of its pattern.
        out: The folder for `analysis.json` and the figures; `analysis` in the run by default.
        only: The analyses to run, if not all.

    Returns:
        What `analysis.json` holds.
    """
    # SciPy and Matplotlib are slow to import, and training needs neither.
    from zoo import analysis
    from zoo.analysis.folder import AnalysisFolder
    from zoo.analysis.summary import merge_findings as merged
    from zoo.analysis.summary import select_analyses as chosen
    from zoo.report.style import literal, render

    run = RunDirectory(run_dir)
    record = run.read()
    job, seeds = open_job(run, Code(model, task, layer)), started_seeds(run, record)
    names = [entry.name for entry in chosen(only)]
    folder = AnalysisFolder(run, out)
    stored = folder.read()
    if only is not None and any("checkpoint" not in entry for entry in stored["seeds"]):
        # Findings that do not name their weights can be neither kept nor dropped: draw them again.
        had = stored.get("only")
        names = sorted({*names, *(x.name for x in chosen(None) if had is None or x.name in had)})
    earlier = {(entry["seed"], entry.get("checkpoint")): entry for entry in stored["seeds"]}
    images: dict[str, bytes] = {}

    def one(seed: int) -> dict[str, Any]:
        if ended := failed(record, seed):
            found = analysis.Analysis(f"No verdict: {failure(ended)}")
            origin = {"seed": seed, "step": ended["step"], "checkpoint": None}
            return origin | found.to_json() | {"figures": []}
        checkpoint = newest_checkpoint(run, record, seed)
        network = restore_model(job, checkpoint)
        built, key = job.build_task(seed), key_for(seed, "analysis")
        untrained = job.build_model(seed, built)
        found = analysis.analyze(network, built, key=key, untrained=untrained, only=names)
        run_name = f"{pattern_of(record) or job.model.name} on {job.task.name}, seed {seed}"
        for name, draw in found.figures.items():
            figure = draw()
            title = f"{figure.get_suptitle()}\n{literal(run_name)}, recipe {job.recipe.label}"
            figure.suptitle(title, fontsize=10, wrap=True)
            images[_file_name(seed, name)] = render(figure)
        entry = {"seed": seed, "step": checkpoint.record["step"], "checkpoint": checkpoint.digest}
        entry |= found.to_json()
        if same_weights := earlier.get((seed, entry["checkpoint"])):
            with suppress(KeyError, TypeError, AttributeError):  # A damaged entry is replaced.
                entry = merged(same_weights, entry)
        drawn = (name for source in entry["sources"].values() for name in source["figures"])
        files = dict.fromkeys(_file_name(seed, name) for name in drawn)
        return entry | {"figures": [x for x in files if x in images or (folder.path / x).exists()]}

    with job.settings():
        entries = [one(seed) for seed in seeds]
    analysed = [entry["sources"] for entry in entries if entry["checkpoint"]]
    done = [name for name in ANALYSES.names() if all(name in sources for sources in analysed)]
    document = {
        "model": job.model.name,
        "pattern": pattern_of(record),
        "task": job.task.name,
        "recipe": job.recipe.name,
        "method": job.recipe.label,
        "guided": job.recipe.guided,
        "run_dir": str(run.path),
        "analysis_dir": str(folder.path),
        "only": None if only is None or done == ANALYSES.names() else done,
        "seeds": entries,
    }
    folder.write(document, images)
    return document


def _file_name(seed: int, figure: str) -> str:
    return f"seed-{seed}-{slug(figure)}.png"
