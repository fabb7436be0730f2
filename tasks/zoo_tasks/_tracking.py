"""The base class, metrics and helpers of the state-tracking tasks."""

from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real

import zoo
from zoo.errors import require_positive
from zoo.task import Objective, Predictor
from zoo_tasks._tokens import require

ONE_ANSWER_SEQUENCES = 2048
"""The held-out size with one answer per sequence. Accuracy's standard error is at most 0.011."""


class ScaledAccuracy(zoo.CrossEntropy):
    """Cross-entropy that also reports accuracy rescaled so that chance is 0 and perfect is 1.

    Attributes:
        chance: The accuracy of the best constant answer.
        per_sequence: Whether to report the fraction of sequences that are entirely correct.
    """

    chance: float = eqx.field(static=True)
    per_sequence: bool = eqx.field(static=True)
    maximised: ClassVar = ("accuracy", "scaled_accuracy", "sequence_accuracy")

    def __call__(
        self, predictions: Float[ArrayLike, "*position out"], targets: Real[ArrayLike, "..."]
    ) -> dict[str, Float[Array, "*position"]]:
        metrics = super().__call__(predictions, targets)
        scaled = (metrics["accuracy"] - self.chance) / (1 - self.chance)
        # Rounding must not leave a right answer just short of 1.
        return metrics | {"scaled_accuracy": jnp.where(metrics["accuracy"] == 1, 1, scaled)}

    def throughout(self) -> Mapping[str, str]:
        return {"sequence_accuracy": "accuracy"} if self.per_sequence else {}


class TrackingTask(zoo.Task):
    """A task whose examples vary in length, and are padded to `length` with unscored tokens."""

    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    frequencies: tuple[float, ...] = eqx.field(static=True)
    length: int = eqx.field(static=True)
    min_length: int = eqx.field(static=True)
    objective: Objective

    def _set_classes(self, frequencies: tuple[float, ...], *, several: bool) -> None:
        """Declare how often each class is the answer, and whether an example has several."""
        self.frequencies, self.out_size = frequencies, len(frequencies)
        self.objective = ScaledAccuracy(max(frequencies), per_sequence=several)

    def training_defaults(self) -> dict[str, dict[str, Any]]:
        """With one answer, learning starts from the few short examples, so the batch is larger.

        There is no weight decay: it keeps gates from saturating, so states fade on long inputs.
        """
        several_answers = bool(self.objective.throughout())
        size = 32 if several_answers else 64
        return {"general": {"steps": 2000, "batch_size": size, "lr": 1e-2}}

    def baselines(self) -> dict[str, Predictor]:
        """Predict each class's overall frequency, whatever the input."""
        logits = np.log(np.maximum(self.frequencies, 1e-30), dtype=np.float32)
        return {"chance": lambda inputs: jnp.broadcast_to(logits, (len(inputs), self.out_size))}


def require_lengths(min_length: int, length: int, least: int, most: int) -> None:
    """Refuse a range of lengths that is empty, or reaches outside `least` to `most`."""
    require_positive(length=length, min_length=min_length)
    require(least <= length <= most, f"length must be from {least} to {most:,}", length=length)
    rule = f"min_length must be from {least} to length"
    require(least <= min_length <= length, rule, min_length=min_length, length=length)


def draw_length(key: PRNGKeyArray, lengths: range) -> Int[Array, ""]:
    """Sample one of the lengths uniformly."""
    return lengths.start + lengths.step * jax.random.randint(key, (), 0, len(lengths), jnp.int32)


def even_lengths(min_length: int, length: int) -> range:
    """The even lengths from `min_length` to `length`. There must be at least one."""
    lengths = range(min_length + min_length % 2, length + 1, 2)
    rule = "an even length must lie from min_length to length"
    require(len(lengths) > 0, rule, min_length=min_length, length=length)
    return lengths


def states_along(
    transitions: Int[np.ndarray, "states tokens"], tokens: Int[Array, " time"]
) -> Int[Array, " time"]:
    """An automaton's state after each token."""
    table = jnp.asarray(transitions, jnp.int32)

    def advance(state: Array, token: Array) -> tuple[Array, Array]:
        state = table[state, token]
        return state, state

    return jax.lax.scan(advance, jnp.zeros((), jnp.int32), tokens)[1]


def propagate(
    frequencies: Float[np.ndarray, " states"], moves: Int[np.ndarray, "states choices"]
) -> Float[np.ndarray, " states"]:
    """Advance a distribution over states by one uniformly random move."""
    live, choices = frequencies > 0, moves.shape[1]
    reached = np.bincount(moves[live].ravel(), frequencies[live].repeat(choices), len(frequencies))
    return reached / choices
