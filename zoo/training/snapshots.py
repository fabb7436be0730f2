"""A seed's `Snapshot` as a checkpoint, and back."""

from typing import Any

from zoo.config import Recipe
from zoo.model import SequenceModel
from zoo.runs.checkpoint import Checkpoint
from zoo.training.fingerprint import fingerprint, verify
from zoo.training.job import Job
from zoo.training.loop import Best, Snapshot
from zoo.training.step import TrainState, fresh_state, state_outline


def to_checkpoint(snapshot: Snapshot) -> Checkpoint:
    trees, best = snapshot.state._asdict(), snapshot.best
    metadata: dict[str, Any] = {
        "seed": snapshot.seed,
        "step": snapshot.step,
        "history": snapshot.history,
        "stopped": snapshot.stopped,
        "fingerprint": fingerprint(snapshot.final_model, snapshot.job.task_outline),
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
    model = checkpoint.restore(final_prefix(checkpoint), outline, resized=recipe.shrinks)
    if "fingerprint" in checkpoint.metadata:
        verify(model, checkpoint.metadata["fingerprint"])
    return model


def restore_snapshot(checkpoint: Checkpoint, job: Job) -> Snapshot:
    metadata, recipe = checkpoint.metadata, job.config.recipe
    model, best = restore_model(checkpoint, job.model_outline, recipe), None
    if "best" in metadata:
        best = Best(**metadata["best"], model=model)
        model = checkpoint.restore("model", job.model_outline, resized=recipe.shrinks)
    stage_start, stage = recipe.stage_at(checkpoint.step)
    optimizer = job.optimizer(stage)
    blank = state_outline(model, optimizer)
    tally = checkpoint.restore("tally", blank.tally)
    if checkpoint.step == stage_start:  # A stage may have been added since this was the end.
        state = fresh_state(model, optimizer, tally)
    else:
        state = TrainState(model, checkpoint.restore("optimizer", blank.optimizer), tally)
    history, stopped = tuple(metadata["history"]), job.config.stop_at and metadata.get("stopped")
    return Snapshot(job, metadata["seed"], checkpoint.step, state, history, best, bool(stopped))
