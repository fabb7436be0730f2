"""Going on from a stored run: its weights in a new run, or more steps in the run itself."""

from dataclasses import replace
from pathlib import Path

from zoo._validation import Count, parse
from zoo.config import digest
from zoo.errors import ZooError
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory
from zoo.runs.schema import Outcome
from zoo.training.job import Job
from zoo.training.snapshots import final_prefix, restore_snapshot
from zoo.training.stored import is_last, newest_checkpoint, require_same_results, require_unedited


def initial_weights(job: Job, source: str | Path) -> Checkpoint:
    """For each of the job's seeds, the weights of that seed in `source`, or of its only one.

    The `source` in its metadata says which experiment they come from, whatever the seeds.
    """
    run = RunDirectory(source)
    record, models, unfinished = run.read(), {}, []
    for seed in job.config.seeds:
        theirs = record.seeds[0] if len(record.seeds) == 1 else seed
        if theirs not in record.seeds:
            raise ZooError(
                f"{run.path} has the seeds {[*record.seeds]}, and none to start seed {seed} from."
            )
        if failure := record.failure(theirs):
            raise ZooError(f"in {run.path}, {failure}")
        checkpoint = newest_checkpoint(run, theirs)
        if not is_last(checkpoint, record):
            unfinished.append(checkpoint.digest)
        outline = job.model_outline
        try:
            models[f"seed-{seed}"] = checkpoint.restore(
                final_prefix(checkpoint), outline, advice=""
            )
        except ZooError as error:
            ours = job.config.model.options
            differing = [f"{k}={v}" for k, v in record.model.options.items() if ours.get(k, v) != v]
            hint = f" That run has {', '.join(differing)}." if differing else ""
            raise ZooError(
                f"the weights of {run.path} do not fit {job.model}: {error}{hint}"
            ) from None
    return Checkpoint.of(models, {"source": digest([record.identity, unfinished])})


def lengthen(run: RunDirectory, job: Job, steps: int) -> Job:
    """Make the run `steps` long in all, by one more stage like its last, and drop any `stop_at`."""
    record = run.read()
    recipe = record.recipe
    if record.is_searching:
        raise ZooError(f"first finish the search for a learning rate: {run.resume_command()}")
    require_unedited(run, job)
    more = parse(Count, steps, "steps") - recipe.steps
    if more < 0:
        raise ZooError(
            f"{run.path} has {recipe.steps:,} steps planned, and --steps counts those too."
        )
    if not more and not record.stop_at:
        return job
    if all(map(record.failure, record.seeds)):
        raise ZooError(f"{run.path} has no seed to train on: {record.failure(record.seeds[0])}")
    require_same_results(run, job)
    with job.jax_context():  # Nothing is changed of a run that cannot go on.
        for seed in record.seeds:
            if checkpoint := Checkpoint.newest(run, seed):
                restore_snapshot(checkpoint, job)

    if record.ended:
        run.keep_as_earlier(f"steps-{recipe.steps}-{record.identity[:8]}")
    if more:
        last = recipe.stages[-1]
        added = replace(last, steps=more, penalty=last.penalty_at_end, final_penalty=None)
        recipe = replace(recipe, stages=(*recipe.stages, added))
    failed = tuple(result for result in record.result.seeds if result.failure)
    outcome = Outcome(record.result.seconds, failed)
    run.write(replace(record, recipe=recipe, stop_at=None, search=None, result=outcome))
    return job.with_config(recipe=recipe, stop_at=None)
