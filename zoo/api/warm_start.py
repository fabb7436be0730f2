"""Going on from a stored run: its weights in a new run, or more steps in the run itself."""

from dataclasses import replace
from pathlib import Path

from zoo.api.stored import failed, is_last, newest_checkpoint, require_same_score
from zoo.errors import ZooError
from zoo.registry.values import convert
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory
from zoo.training.identity import digest, entry_to_json, identity
from zoo.training.job import Job
from zoo.training.results import failure
from zoo.training.sameness import require_same_task
from zoo.training.storage import reported_prefix, restore_progress


def initial_weights(job: Job, source: str | Path) -> Checkpoint:
    """For each of the job's seeds, the weights of that seed in `source`, or of its only one.

    Its record's `source` says which experiment they come from, whatever the seeds.
    """
    run = RunDirectory(source)
    record, outline, models = run.read(), job.outline()[0], {}
    unfinished = []
    for seed in job.seeds:
        theirs = record["seeds"][0] if len(record["seeds"]) == 1 else seed
        if theirs not in record["seeds"]:
            raise ZooError(
                f"{run.path} has the seeds {record['seeds']}, and none to start seed {seed} from."
            )
        if entry := failed(record, theirs):
            raise ZooError(f"in {run.path}, {failure(entry)}")
        checkpoint = newest_checkpoint(run, record, theirs)
        unfinished += [] if is_last(record, checkpoint) else [checkpoint.digest]
        try:
            models[f"seed-{seed}"] = checkpoint.restore(
                reported_prefix(checkpoint), outline, advice=""
            )
        except ZooError as error:
            ours = entry_to_json(job.model, job.model_options)["options"]
            differing = [
                f"{k}={v}" for k, v in record["model"]["options"].items() if ours.get(k, v) != v
            ]
            hint = f" That run has {', '.join(differing)}." if differing else ""
            raise ZooError(
                f"the weights of {run.path} do not fit {job.model}: {error}{hint}"
            ) from None
    return Checkpoint.of(models, {"source": digest([identity(record), unfinished])})


def lengthen(run: RunDirectory, job: Job, steps: int) -> Job:
    """Make the run `steps` long in all, by one more stage like its last, and with no target."""
    recipe, record = job.recipe, run.read()
    if (more := convert("steps", steps, int) - recipe.steps) < 0:
        raise ZooError(
            f"{run.path} has {recipe.steps:,} steps planned, and --steps counts those too."
        )
    if not more and not job.stop_at:
        return job
    if all(lost := [failed(record, seed) for seed in job.seeds]):
        raise ZooError(f"{run.path} has no seed to train on: {failure(lost[0] or {})}")
    require_same_task(record, job)
    require_same_score(run, job)
    with job.settings():  # Nothing is changed of a run that cannot go on.
        for checkpoint in filter(None, map(run.load_checkpoint, job.seeds)):
            restore_progress(job, checkpoint)
    last = recipe.stages[-1]
    stages = recipe.stages
    if more:
        stages += (replace(last, steps=more, penalty=last.penalty_at_end, final_penalty=None),)
    job = replace(job, recipe=replace(recipe, stages=stages), stop_at=None)
    if record["result"]["seeds"]:
        run.keep_as_earlier(f"steps-{recipe.steps}-{digest(identity(record))[:8]}")
    kept = {name: value for name, value in record.items() if name not in ("search", "stop_at")}
    ended = [seed for seed in record["result"]["seeds"] if seed["status"] != "done"]
    result = {"seconds": record["result"]["seconds"], "seeds": ended}
    kept |= {"recipe": job.recipe.to_json(), "result": result}
    run.write(kept | {"identity": digest(identity(kept))})
    return job
