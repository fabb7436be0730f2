"""A trained model's result: its scores, unless they would be false."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from zoo.model import SequenceModel, parameter_count
from zoo.task import Example, Task, is_finite, sequence_length
from zoo.training.batches import held_out, key_for
from zoo.training.causality import looks_ahead, unsaturated
from zoo.training.examples import BadExample
from zoo.training.job import Job
from zoo.training.repeats import repeated_share, sequences
from zoo.training.results import SeedResult
from zoo.training.scoring import by_position, held_out_size, score

_LOOKS_AHEAD = (
    "the model is not causal: at length {length}, an output depends on a later input{when}. "
    "Look for a shift, a mask or a sum over time that reaches forward."
)


def unscored(
    seed: int, status: str, step: int, model: SequenceModel, error: str | None
) -> SeedResult:
    """The result of a seed that has no score."""
    return SeedResult(
        seed, status, step, {"loss": None}, {}, {}, parameter_count(model), None, error
    )


def refusal(model: SequenceModel, task: Task, seed: int) -> SeedResult | None:
    """The result of a seed that is not worth training, since its model can look ahead."""
    if not looks_ahead(unsaturated(model), task, _probe(task, seed)):
        return None
    error = _LOOKS_AHEAD.format(length=sequence_length(task), when="")
    return unscored(seed, "invalid", 0, model, error)


def assess(
    job: Job,
    model: SequenceModel,
    task: Task,
    seed: int,
    step: int,
    progress: Callable[[float], None],
    trained_on: Task | None = None,
) -> SeedResult:
    """Score a model on held-out and on validation data, and the baselines on the first.

    Args:
        step: How many steps the model has trained.
        progress: Called with the share of the scoring that is done.
        trained_on: The task as it was in training, if `task` has other options.
    """
    length, seen = sequence_length(task), list[int]()
    if looks_ahead(model, task, _probe(task, seed), seed=1):
        error = _LOOKS_AHEAD.format(length=length, when=" after training")
        return unscored(seed, "invalid", step, model, error)
    scoring = partial(score, model, task, positions=job.eval_size)
    try:
        evaluation, baselines = scoring(
            key_for(seed, "evaluation"),
            progress=lambda share: progress(share / 2),
            watch=lambda batch: seen.extend(map(hash, sequences(batch))),
        )
        validation, _ = scoring(
            key_for(seed, "validation"),
            split="validation",
            with_baselines=False,
            progress=lambda share: progress((1 + share) / 2),
        )
    except BadExample as fault:
        return unscored(seed, "diverged", step, model, f"the task is at fault: {fault}")
    if not (math.isfinite(evaluation["loss"]) and math.isfinite(validation["loss"])):
        error = f"the model's outputs are not finite on held-out sequences of length {length}."
        return unscored(seed, "diverged", step, model, error)
    size = parameter_count(model)
    result = SeedResult(seed, "done", step, evaluation, baselines, validation, size, model)
    if is_finite(task):
        return result
    return replace(
        result, repeated=repeated_share(seen, trained_on or task, seed, job.recipe, step)
    )


def position_scores(job: Job, model: SequenceModel, task: Task, seed: int) -> dict[str, Any] | None:
    """The model at each position of the held-out data, if the task has a label for those."""
    return by_position(model, task, key_for(seed, "evaluation"), job.eval_size)


def _probe(task: Task, seed: int) -> Example:
    """A batch of the shape for which scoring is compiled."""
    return next(held_out(task, key_for(seed, "validation"), "validation", held_out_size(task)))
