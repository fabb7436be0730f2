"""The base class of the tasks whose difficulty rises along each sequence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, Real

import zoo
from zoo_tasks._tokens import TokenTask, require

CLASSES = 32
"""Tokens below this can be answers. The rest of the vocabulary are keys."""

VOCAB_SIZE = 80
MAX_LENGTH = 16_384


class GradedTask(TokenTask):
    """A token task that is scored by position, so that one run gives a curve over the difficulty.

    At equal `length` and `vocab_size`, all of these tasks have the same shapes, and so share one
    compiled model.
    """

    def _set_sizes(self, vocab_size: int, answers: int) -> None:
        require(vocab_size > CLASSES, f"vocab_size must be above {CLASSES}", vocab_size=vocab_size)
        self.in_size, self.out_size, self.answers = vocab_size, CLASSES, range(answers)

    def training_defaults(self) -> dict[str, dict[str, float]]:
        return {"general": {"steps": 1500, "batch_size": 16}}


def count_rounds(length: int, size: int) -> int:
    """How many rounds of `size` tokens make a sequence."""
    rule = f"length must be a multiple of {size}, up to {MAX_LENGTH:,}"
    require(0 < length <= MAX_LENGTH and length % size == 0, rule, length=length)
    return length // size


def below(key: PRNGKeyArray, counts: Int[np.ndarray, "*shape"]) -> Int[Array, "*shape"]:
    """For each count, a uniform integer from 0 up to it."""
    return jax.random.randint(key, counts.shape, 0, counts, jnp.int32)


def latest_write(
    written: Int[Array, " rounds"], asked: Int[Array, " rounds"]
) -> Int[Array, " rounds"]:
    """For each round, the last round up to it that wrote the key which it asks for."""
    rounds = jnp.arange(len(written))
    matches = (asked[:, None] == written[None]) & (rounds[None] <= rounds[:, None])
    return jnp.where(matches, rounds[None], -1).max(1)


def in_rounds(
    tokens: Sequence[Int[ArrayLike, "..."]],
    targets: Sequence[Int[ArrayLike, "..."]],
    weights: Sequence[Real[ArrayLike, "..."]],
) -> zoo.Example:
    """Join rounds into a sequence. Each list has an entry for each position of a round.

    An entry has a value for each round, or one for all of them.
    """
    shape = jnp.shape(tokens[0])

    def join(columns: Sequence[ArrayLike], dtype: type) -> Array:
        return jnp.stack([jnp.broadcast_to(x, shape).astype(dtype) for x in columns], 1).ravel()

    return zoo.Example(
        join(tokens, jnp.int32), join(targets, jnp.int32), join(weights, jnp.float32)
    )
