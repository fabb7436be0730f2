"""What the state-tracking tasks share: lengths that vary, and their scores."""

from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real

import zoo
from zoo.errors import require_positive
from zoo.task import Predictor
from zoo_tasks._tokens import require

ONE_ANSWER_SEQUENCES = 2048
"""Held out where each gives one answer. Accuracy then has a standard error of at most 0.011."""


class ScaledAccuracy(zoo.CrossEntropy):
    """Also reports accuracy on a scale from 0, for the best constant answer, to 1.

    Attributes:
        chance: The accuracy of that answer.
        whole: Whether to report the share of sequences that are right throughout.
    """

    chance: float = eqx.field(static=True)
    whole: bool = eqx.field(static=True)
    maximised: ClassVar = ("accuracy", "scaled_accuracy", "sequence_accuracy")

    def __call__(
        self, predictions: Float[ArrayLike, "*position out"], targets: Real[ArrayLike, "..."]
    ) -> dict[str, Float[Array, "*position"]]:
        metrics = super().__call__(predictions, targets)
        scaled = (metrics["accuracy"] - self.chance) / (1 - self.chance)
        # Rounding must not leave a right answer just short of 1.
        return metrics | {"scaled_accuracy": jnp.where(metrics["accuracy"] == 1, 1, scaled)}

    def throughout(self) -> Mapping[str, str]:
        return {"sequence_accuracy": "accuracy"} if self.whole else {}


class TrackingTask(zoo.Task):
    """Each example has its own length, and unscored padding fills the rest of `length`."""

    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    shares: tuple[float, ...] = eqx.field(static=True)
    length: int = eqx.field(static=True)
    min_length: int = eqx.field(static=True)
    objective: ScaledAccuracy  # pyright: ignore[reportIncompatibleVariableOverride]

    def _answers(self, shares: tuple[float, ...], *, several: bool) -> None:
        """Declare how often each class is the answer, and whether an example has several."""
        self.shares, self.out_size = shares, len(shares)
        self.objective = ScaledAccuracy(max(shares), whole=several)

    def training_defaults(self) -> dict[str, dict[str, Any]]:
        """With one answer, learning starts from the few short examples in a batch.

        Weight decay would keep gates from saturating, and a state would then fade on long inputs.
        """
        size = 32 if self.objective.whole else 64
        return {"general": {"steps": 2000, "batch_size": size, "lr": 1e-2}}

    def baselines(self) -> dict[str, Predictor]:
        """Each answer with its own frequency, whatever the input."""
        logits = np.log(np.maximum(self.shares, 1e-30), dtype=np.float32)
        return {"chance": lambda inputs: jnp.broadcast_to(logits, (len(inputs), self.out_size))}


def require_lengths(min_length: int, length: int, least: int, most: int) -> None:
    """Refuse a range of lengths that is empty, or reaches outside `least` to `most`."""
    require_positive(length=length, min_length=min_length)
    require(least <= length <= most, f"length must be from {least} to {most:,}", length=length)
    rule = f"min_length must be from {least} to length"
    require(least <= min_length <= length, rule, min_length=min_length, length=length)


def draw_length(key: PRNGKeyArray, lengths: range) -> Int[Array, ""]:
    """One of the lengths, uniformly."""
    return lengths.start + lengths.step * jax.random.randint(key, (), 0, len(lengths), jnp.int32)


def even_lengths(min_length: int, length: int) -> range:
    """Those from `min_length` to `length`, of which there must be one."""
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
        return (state := table[state, token]), state

    return jax.lax.scan(advance, jnp.zeros((), jnp.int32), tokens)[1]


def spread(
    shares: Float[np.ndarray, " states"], moves: Int[np.ndarray, "states choices"]
) -> Float[np.ndarray, " states"]:
    """The probability of each state after one of its moves, drawn uniformly."""
    live, choices = shares > 0, moves.shape[1]
    reached = np.bincount(moves[live].ravel(), shares[live].repeat(choices), len(shares))
    return reached / choices
