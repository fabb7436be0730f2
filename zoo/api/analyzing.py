"""Analysing a stored run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zoo.api.stored import diverged, newest_checkpoint, open_job, started_seeds
from zoo.errors import ZooError
from zoo.registry import Factory
from zoo.runs.directory import RunDirectory, pattern_of, slug
from zoo.runs.files import to_json, write_atomically
from zoo.training.batches import key_for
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
    from zoo.analysis.summary import chosen
    from zoo.style import literal, save

    run = RunDirectory(run_dir)
    record = run.read()
    job, seeds = open_job(record, Code(model, task, layer)), started_seeds(run, record)
    names = [entry.name for entry in chosen(only)]
    folder = Path(out) if out else run.path / "analysis"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(f"cannot write to {folder}: {error.strerror}. Choose an --out.") from None

    def one(seed: int) -> dict[str, Any]:
        if entry := diverged(record, seed):
            found = analysis.Analysis(f"No verdict: the seed diverged at step {entry['step']}.")
        else:
            network = restore_model(job, newest_checkpoint(run, record, seed))
            built, key = job.build_task(seed), key_for(seed, "analysis")
            untrained = job.build_model(seed, built)
            found = analysis.analyze(network, built, key=key, untrained=untrained, only=names)
        run_name = f"{pattern_of(record) or job.model.name} on {job.task.name}, seed {seed}"
        files = []
        for name, draw in found.figures.items():
            figure = draw()
            title = f"{figure.get_suptitle()}\n{literal(run_name)}, recipe {job.recipe.label}"
            figure.suptitle(title, fontsize=10, wrap=True)
            files.append(f"seed-{seed}-{slug(name)}.png")
            save(figure, folder / files[-1])
        return {"seed": seed, **found.to_json(), "figures": files}

    with job.settings():
        document = {
            "model": job.model.name,
            "pattern": pattern_of(record),
            "task": job.task.name,
            "recipe": job.recipe.name,
            "method": job.recipe.label,
            "guided": job.recipe.guided,
            "run_dir": str(run.path),
            "analysis_dir": str(folder),
            "only": None if only is None else names,
            "seeds": [one(seed) for seed in seeds],
        }
    write_atomically(folder / "analysis.json", to_json(document, indent=2) + "\n")
    return document
