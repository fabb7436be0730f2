"""`--lr auto`: a run for each rate under `trials/`, and the best one's files in the run itself."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from zoo.api.session import Session
from zoo.errors import RunError
from zoo.runs.directory import INITIAL_FILE, RunDirectory, exclusive
from zoo.training.identity import digest, identity
from zoo.training.job import Job
from zoo.training.rates import Merit, best_rate, merit, next_rates
from zoo.training.results import Status


def search_rate(
    run: RunDirectory, job: Job, devices: Sequence[Any], progress: Callable[[Status], None] | None
) -> Job:
    """Finish the search, and return the job at the best rate. The caller holds the run's lock."""
    record, tried = run.read(), dict[float, Merit]()
    search = record.pop("search")
    invalid = None  # A model that looks ahead at one rate has no score at any.
    while not invalid and (rates := next_rates(search["centre"], tried)):
        for rate in rates:
            trial, own = run.trial(rate), job.at_rate(rate)
            if not trial.exists():
                initial = (run.path / INITIAL_FILE).read_bytes() if job.initial else None
                planned = record | {"recipe": own.recipe.to_json()}
                planned["identity"] = digest(identity(planned))
                RunDirectory.create(trial.path, "", planned, initial)

            def tell(status: Status, rate: float = rate) -> None:
                if progress:
                    progress(replace(status, run_dir=run.path, lr=rate))

            with exclusive(trial.path, "run"):
                Session(trial, own, devices, tell).run()
            tried[rate] = merit(seeds := trial.read()["result"]["seeds"])
            if any(seed["status"] == "invalid" for seed in seeds):
                invalid = rate
                break
    best = run.trial(rate := invalid or best_rate(tried))
    try:
        skipped = shutil.ignore_patterns("run.json", ".*")
        shutil.copytree(best.path, run.path, ignore=skipped, dirs_exist_ok=True)
    except OSError as error:
        raise RunError(f"could not copy {best.path}: {error}. The trials are intact.") from None
    record = best.read()
    record["result"]["seconds"] = round(
        sum(run.trial(r).read()["result"]["seconds"] for r in tried), 2
    )
    run.write(record | {"search": search | {"rates": sorted(tried)}})
    return job.at_rate(rate)
