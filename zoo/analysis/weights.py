"""The weights of linear attention and of gated RNNs, as float64 NumPy arrays."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Bool, Float

from zoo.analysis.contract import NotApplicable
from zoo.model import SequenceModel
from zoo.models import GatedRNN, LinearAttention
from zoo.models.reduction import GatedWeights, Inputs
from zoo.task import Task

MAX_ATTENTION_INPUTS = 64
"""Comparing a model with an attention layer takes the square of this many values per position."""

DECAY_MARGIN = 0.05
"""A memory unit has a decay λ this near to 1, and a forget unit this near to 0."""


@dataclass(frozen=True)
class AttentionWeights:
    """`y_t = Σ_heads W_V (Σ_s x_s x_sᵀ) W_Kᵀ W_Q x_t`."""

    value: Float[np.ndarray, "heads out in"]
    key: Float[np.ndarray, "heads hidden in"]
    query: Float[np.ndarray, "heads hidden in"]

    @property
    def key_query(self) -> Float[np.ndarray, "heads in in"]:
        return self.key.mT @ self.query

    def outputs(self, inputs: Inputs) -> Float[np.ndarray, "batch time out"]:
        sums = np.einsum("bti,btj->btij", inputs, inputs).cumsum(1)
        heads = zip(self.value, self.key_query, strict=True)
        return np.sum([np.einsum("btij,btj->bti", sums, inputs @ a.T) @ v.T for v, a in heads], 0)


def attention_weights(layer: LinearAttention) -> AttentionWeights:
    arrays = (layer.value, layer.key, layer.query)
    return AttentionWeights(*(np.asarray(array, np.float64) for array in arrays))


def task_attention(task: Task) -> LinearAttention:
    """The linear attention layer that solves the task."""
    layer = task.reference()
    if not isinstance(layer, LinearAttention):
        raise NotApplicable("the task names no linear attention layer to compare with.")
    if layer.in_size > MAX_ATTENTION_INPUTS:
        raise NotApplicable(
            f"this takes an attention layer of at most {MAX_ATTENTION_INPUTS} inputs, and the "
            f"task's has {layer.in_size}."
        )
    return layer


def gated_weights(model: SequenceModel) -> GatedWeights:
    weights = model.weights() if isinstance(model, GatedRNN) else None
    if weights is None:
        raise NotApplicable(
            "this needs a one-layer, diagonal gated RNN with bilinear or side gates."
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model)):
        raise NotApplicable("the model's weights are not finite.")
    return weights


def memory_and_forget_units(weights: GatedWeights) -> tuple[Bool[np.ndarray, " hidden"], ...]:
    return weights.decay > 1 - DECAY_MARGIN, weights.decay < DECAY_MARGIN
