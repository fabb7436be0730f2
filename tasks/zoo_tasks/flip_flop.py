"""Registers that must be kept through a long run of distractors."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

import zoo
from zoo_tasks import _graded as graded
from zoo_tasks._tokens import require

_VALUES = 16


class FlipFlop(graded.GradedTask):
    """Keep the values written to a few registers, and ignore all others (Liu et al. 2023).

    A round is a key, a value and a query for a register. The first rounds fill each register in
    turn. After them, a round either writes to a register or is a distractor, whose key is never
    asked for.

    Args:
        length: The number of tokens, three for each round.
        registers: How many of the keys are registers.
        writes: The probability that a later round writes. With 0, the gap only grows.
        vocab_size: Tokens 0 to 15 are values, and those from 32 on are keys, the registers first.
    """

    rounds: int = eqx.field(static=True)
    registers: int = eqx.field(static=True)
    writes: float = eqx.field(static=True)
    position_label = "earlier rounds"

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        length: int = 48,
        registers: int = 8,
        writes: float = 0.25,
        vocab_size: int = graded.VOCAB_SIZE,
    ) -> None:
        self.rounds, self.registers, self.writes = graded.count_rounds(length, 3), registers, writes
        self._set_sizes(vocab_size, _VALUES)
        require(0 <= writes <= 1, "writes must be from 0 to 1", writes=writes)
        most = min(self.rounds, vocab_size - graded.CLASSES - 1)
        rule = f"at this length and vocab_size, registers must be from 1 to {most}"
        require(1 <= registers <= most, rule, registers=registers)

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        kind_key, register_key, other_key, value_key, query_key = jax.random.split(key, 5)
        rounds, keys = np.arange(self.rounds), self.in_size - graded.CLASSES
        later = jnp.where(
            jax.random.bernoulli(kind_key, self.writes, rounds.shape),
            jax.random.randint(register_key, rounds.shape, 0, self.registers),
            jax.random.randint(other_key, rounds.shape, self.registers, keys),
        )
        written = jnp.where(rounds < self.registers, rounds, later)
        values = jax.random.randint(value_key, rounds.shape, 0, _VALUES)
        asked = graded.below(query_key, np.minimum(rounds + 1, self.registers))
        return graded.in_rounds(
            tokens=[graded.CLASSES + written, values, graded.CLASSES + asked],
            targets=[0, 0, values[graded.latest_write(written, asked)]],
            weights=[0, 0, 1],
        )
