"""A seed's progress as a checkpoint, and back."""

from typing import Any

import equinox as eqx

from zoo.config import Recipe
from zoo.model import SequenceModel
from zoo.runs.checkpoint import Checkpoint
from zoo.training.fingerprint import fingerprint, verify
from zoo.training.job import Job
from zoo.training.loop import Best, Progress
from zoo.training.step import TrainState, fresh_state


def to_checkpoint(progress: Progress) -> Checkpoint:
    trees, best = progress.state._asdict(), progress.best
    metadata: dict[str, Any] = {
        "seed": progress.seed,
        "step": progress.step,
        "history": progress.history,
        "stopped": progress.stopped,
        "fingerprint": fingerprint(progress.final_model, progress.job.task_outline),
    }
    if best:
        trees["best"] = best.model
        metadata["best"] = {"step": best.step, "loss": best.loss}
    return Checkpoint.of(trees, metadata)


def final_prefix(checkpoint: Checkpoint) -> str:
    """Which of a checkpoint's models is scored and loaded."""
    return "best" if "best" in checkpoint.metadata else "model"


def restore_model(checkpoint: Checkpoint, outline: SequenceModel, recipe: Recipe) -> SequenceModel:
    """The model that is scored and loaded, unless it no longer gives its stored outputs."""
    model = checkpoint.restore(final_prefix(checkpoint), outline, resized=_shrinks(recipe))
    if "fingerprint" in checkpoint.metadata:
        verify(model, checkpoint.metadata["fingerprint"])
    return model


def restore_progress(checkpoint: Checkpoint, job: Job) -> Progress:
    metadata, recipe = checkpoint.metadata, job.config.recipe
    model, best = restore_model(checkpoint, job.model_outline, recipe), None
    if "best" in metadata:
        best = Best(**metadata["best"], model=model)
        model = checkpoint.restore("model", job.model_outline, resized=_shrinks(recipe))
    origin, stage = recipe.stage_at(checkpoint.step)
    optimizer = job.optimizer(stage)
    blank = eqx.filter_eval_shape(fresh_state, model, optimizer)
    tally = checkpoint.restore("tally", blank.tally)
    if checkpoint.step == origin:  # A stage may have been added since this was the end.
        state = fresh_state(model, optimizer, tally)
    else:
        state = TrainState(model, checkpoint.restore("optimizer", blank.optimizer), tally)
    history, stopped = tuple(metadata["history"]), job.config.stop_at and metadata.get("stopped")
    return Progress(job, metadata["seed"], checkpoint.step, state, history, best, bool(stopped))


def _shrinks(recipe: Recipe) -> bool:
    return any(stage.shrink for stage in recipe.stages)
