"""A trained model's result: its scores, unless they would be false."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import jax
import numpy as np

from zoo.config import Config, Recipe
from zoo.model import SequenceModel, parameter_count, streams, with_dropout
from zoo.runs.schema import ByPosition, SeedResult
from zoo.task import Example, Task, is_finite, sequence_length
from zoo.training.batches import draw, held_out, key_for, training_examples
from zoo.training.causality import looks_ahead, unsaturated
from zoo.training.compiling import run_once
from zoo.training.examples import BadExample, count_fault, value_fault
from zoo.training.scoring import Measurement, held_out_size, measure

_LOOKS_AHEAD = (
    "the model is not causal: at length {length}, an output depends on a later input{when}. "
    "Look for a shift, a mask or a sum over time that reaches forward."
)

# The count of repeats ends at 0 if it has found none after `_MAX_DRAWN` training sequences, or once
# held-out sequences × the share of training redrawn is `_ENOUGH`: a share of 1% then gives three.
_ENOUGH, _MAX_DRAWN = 300, 2**17


def refusal(model: SequenceModel, task: Task, seed: int) -> SeedResult | None:
    """The result of an untrained model that can look ahead, or `None` if it cannot."""
    modes = {"": unsaturated(model)}
    if not streams(model):  # A wrapped module is told its mode, and may run other code in each.
        modes[" in training mode"] = with_dropout(modes[""], jax.random.key(0))
    for when, opened in modes.items():
        if looks_ahead(opened, task, _probe(task, seed)):
            error = _LOOKS_AHEAD.format(length=sequence_length(task), when=when)
            return _unscored(seed, "invalid", 0, model, error)
    return None


def divergence(
    config: Config, model: SequenceModel, task: Task, seed: int, step: int
) -> SeedResult:
    """The result of a seed that diverged at this step, with the cause if that lies in the data."""
    key = jax.random.fold_in(key_for(seed, "training"), step - 1)
    batch = run_once(draw)(task, key, config.recipe.stage_at(step - 1)[1].batch_size)
    fault = value_fault(task, batch) or count_fault(task, batch)
    return _unscored(seed, "diverged", step, model, fault and str(BadExample(fault)))


def assess(
    config: Config,
    model: SequenceModel,
    task: Task,
    seed: int,
    step: int,
    baselines: dict[str, Measurement],
    progress: Callable[[float], None],
    trained_on: Task | None = None,
) -> tuple[SeedResult, ByPosition | None]:
    """Test a model for causality, and score it on held-out and on validation data.

    Args:
        step: How many steps the model has trained.
        baselines: Their scores on the held-out data.
        progress: Called with the share of the scoring that is done.
        trained_on: The task as it was in training, if `task` has other options.
    """
    length, size = sequence_length(task), config.eval_size
    if looks_ahead(model, task, _probe(task, seed), seed=1):
        error = _LOOKS_AHEAD.format(length=length, when=" after training")
        return _unscored(seed, "invalid", step, model, error), None

    key, seen = key_for(seed, "evaluation"), list[int]()
    try:
        scores, curves = measure(
            model,
            task,
            key,
            positions=size,
            progress=lambda share: progress(share / 2),
            watch=lambda batch: seen.extend(map(hash, sequences(batch))),
        )
        validation, _ = measure(
            model,
            task,
            key_for(seed, "validation"),
            split="validation",
            positions=size,
            progress=lambda share: progress((1 + share) / 2),
        )
    except BadExample as fault:
        return _unscored(seed, "diverged", step, model, str(fault)), None
    if not (math.isfinite(scores["loss"]) and math.isfinite(validation["loss"])):
        error = f"the model's outputs are not finite on held-out sequences of length {length}."
        return _unscored(seed, "diverged", step, model, error), None
    parameters, others = parameter_count(model), {name: x.scores for name, x in baselines.items()}
    result = SeedResult(seed, "done", step, scores, others, validation, parameters, model)
    if not is_finite(task):
        repeated = repeated_share(seen, trained_on or task, seed, config.recipe, step)
        result = replace(result, repeated=repeated)
    if not task.position_label:
        return result, None
    losses = {name: x.by_position["loss"] for name, x in baselines.items()}
    return result, ByPosition(task.position_label, curves["loss"], losses, curves.get("accuracy"))


def sequences(batch: Example) -> Iterator[bytes]:
    """The inputs of each sequence that is scored, up to its last scored position."""
    scored = np.asarray(batch.weights) != 0
    ends = scored.shape[1] - scored[:, ::-1].argmax(1)
    for inputs, end, counts in zip(np.asarray(batch.inputs), ends, scored.any(1), strict=True):
        if counts:
            yield inputs[:end].tobytes()


def repeated_share(
    held_out: Iterable[int], task: Task, seed: int, recipe: Recipe, steps: int
) -> float:
    """The share of these sequences, given by their `hash`, that the seed's first steps drew.

    The training data is drawn again, and is never kept.
    """
    unseen = Counter(held_out)
    total, repeats, drawn = unseen.total(), 0, 0
    for batch, done in training_examples(task, seed, recipe, steps):
        repeats += sum(unseen.pop(hash(sequence), 0) for sequence in sequences(batch))
        drawn += len(batch.weights)
        if not unseen or (not repeats and (total * done >= _ENOUGH or drawn >= _MAX_DRAWN)):
            break
    return repeats / total


def _unscored(
    seed: int, status: str, step: int, model: SequenceModel, error: str | None
) -> SeedResult:
    return SeedResult(
        seed, status, step, {"loss": None}, {}, {}, parameter_count(model), error=error
    )


def _probe(task: Task, seed: int) -> Example:
    """A batch of the shape for which scoring is compiled."""
    return next(held_out(task, key_for(seed, "validation"), "validation", held_out_size(task)))
