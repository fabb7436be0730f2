"""The base class of the recall and copying tasks, and helpers for all token tasks."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

import zoo
from zoo.task import Predictor


class TokenTask(zoo.Task):
    """A task that maps tokens to tokens. Every target lies in the range `answers`."""

    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)
    answers: range = eqx.field(static=True)
    objective = zoo.CrossEntropy()
    recalls: ClassVar[bool] = True
    """Whether each target is a copy of an earlier token."""

    def offers(self, inputs: Float[Array, "time vocab"]) -> Int[Array, " time"] | None:
        if not self.recalls:
            return None
        tokens = inputs.argmax(1)
        return jnp.where((tokens >= self.answers.start) & (tokens < self.answers.stop), tokens, -1)

    def training_defaults(self) -> dict[str, dict[str, float]]:
        # At a higher learning rate, softmax attention never gets past guessing among the values.
        return {"general": {"steps": 3000, "batch_size": 32, "lr": 1.5e-3}}

    def baselines(self) -> dict[str, Predictor]:
        """The same probability for every token that can be an answer."""

        def chance(inputs: Float[Array, "time vocab"]) -> Float[Array, "time classes"]:
            # One row, broadcast, so that XLA never builds the rows of unscored positions.
            logits = jnp.full(self.out_size, -1e9).at[self.answers.start : self.answers.stop].set(0)
            return jnp.broadcast_to(logits, (len(inputs), self.out_size))

        return {"chance": chance}

    def _example(
        self,
        tokens: Int[Array, " time"],
        targets: Int[Array, " time"],
        scored: Bool[Array, " time"],
    ) -> zoo.Example:
        ids = tokens.astype(jnp.int32)
        return zoo.Example(ids, jnp.where(scored, targets, 0), scored.astype(float))


def distinct(key: PRNGKeyArray, count: int, among: range) -> Int[Array, " count"]:
    """Sample `count` values uniformly without replacement."""
    return among.start + jax.lax.top_k(jax.random.uniform(key, (len(among),)), count)[1]


def require(holds: bool, rule: str, **values: float) -> None:
    """Raise an error that states the rule and the offending options, unless it holds."""
    if not holds:
        got = ", ".join(f"{name}={value}" for name, value in values.items())
        raise zoo.ZooError(f"{rule}, but got {got}.")
