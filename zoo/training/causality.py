"""Testing that no scored output depends on a later input, without compiling anything new."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from zoo.model import SequenceModel, trainable
from zoo.task import Example, Task
from zoo.training.scoring import sequence_losses

# The shares of one position's loss and of a sequence's by which rounding may move the latter. It
# does where earlier outputs are computed along with later ones, as in a convolution by FFT.
_OF_POSITION, _OF_SEQUENCE = 1e-2, 1e-5

# Training cannot undo a weight this large, such as an additive mask's.
_OUT_OF_REACH = 50


def looks_ahead(model: SequenceModel, task: Task, batch: Example) -> bool:
    """Whether a sequence's loss up to some position changes with its inputs after that.

    Each sequence is cut at a random scored position and continued by another. The same is done with
    the inputs swapped among the sequences, since a loss near its minimum hides a change.
    """
    inputs, weights = np.asarray(batch.inputs), np.asarray(batch.weights)
    can_cut = weights[:, :-1] != 0
    if not can_cut.any():
        return False
    random = np.random.default_rng(0)

    def losses(shift: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Up to each cut, before and after the splice, and how many positions those sum over."""
        cuts = (can_cut * random.random(can_cut.shape)).argmax(1)
        kept = np.arange(weights.shape[1]) <= cuts[:, None]
        own, other = np.roll(inputs, shift, 0), np.roll(inputs, shift + 1, 0)
        spliced = np.where(kept.reshape(kept.shape + (1,) * (inputs.ndim - 2)), own, other)
        scored = jnp.asarray(weights * kept)
        before, after = (
            sequence_losses(model, task, Example(jnp.asarray(xs), batch.targets, scored))
            for xs in (own, spliced)
        )
        finite = np.isfinite(before) & np.isfinite(after)
        return before[finite], after[finite], int(np.count_nonzero((weights * kept)[finite]))

    swapped, matched = losses(1), losses(0)
    typical = np.abs(swapped[0]).sum() / max(swapped[2], 1)
    return any(
        (np.abs(after - before) > _OF_POSITION * typical + _OF_SEQUENCE * np.abs(before)).any()
        for before, after, _ in (swapped, matched)
    )


def unsaturated(model: SequenceModel) -> SequenceModel:
    """The model with small, noisy weights, so that no gate that starts shut hides a path."""
    random = np.random.default_rng(0)

    def opened(weight: Any) -> Any:
        values = np.asarray(weight)
        fan_in = values.shape[-1] if values.ndim > 1 and values.size else 1
        noise = random.normal(0, 0.3 / np.sqrt(fan_in), values.shape)
        moved = np.where(np.abs(values) < _OUT_OF_REACH, values.clip(-1, 1) + noise, values)
        return jnp.asarray(moved.astype(values.dtype))

    weights, rest = eqx.partition(model, trainable(model))
    return eqx.combine(jax.tree.map(opened, weights), rest)
