"""Balanced brackets of bounded depth."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

import zoo
from zoo_tasks import _tracking as tracking
from zoo_tasks._tokens import require

MAX_LENGTH, MAX_KINDS, MAX_DEPTH = 16_384, 1024, 1024
MAX_TRANSITIONS = 2**22


class Dyck(tracking.TrackingTask):
    """Read balanced brackets, and say which kind may close next (Hewitt et al. 2020).

    Token i opens kind i, and token `kinds + i` closes it. Where both are possible, opening and
    closing are equally likely. Every position with an open bracket is scored.

    Args:
        kinds: The number of kinds of bracket.
        depth: The maximum nesting depth.
        length: The number of brackets in the longest example.
        min_length: The number in the shortest. Only even lengths occur.
    """

    kinds: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    lengths: range = eqx.field(static=True)
    position_label = "brackets before this one"

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        kinds: int = 4,
        depth: int = 4,
        length: int = 40,
        min_length: int = 2,
    ) -> None:
        require(2 <= kinds <= MAX_KINDS, f"kinds must be from 2 to {MAX_KINDS:,}", kinds=kinds)
        require(1 <= depth <= MAX_DEPTH, f"depth must be from 1 to {MAX_DEPTH:,}", depth=depth)
        tracking.require_lengths(min_length, length, 2, MAX_LENGTH)
        self.kinds, self.depth, self.in_size = kinds, depth, 2 * kinds
        self.length, self.min_length = length, min_length
        self.lengths = tracking.even_lengths(min_length, length)
        self._set_classes((1 / kinds,) * kinds, several=True)

    def automaton(self) -> zoo.Automaton:
        """Its states are the stacks. Opening kind i leads from state s to `s × kinds + i + 1`."""
        count = sum(self.kinds**height for height in range(self.depth + 1))
        rule = f"an automaton must have at most {MAX_TRANSITIONS:,} transitions"
        require(count * self.in_size <= MAX_TRANSITIONS, rule, kinds=self.kinds, depth=self.depth)
        stacks, moves = np.arange(1, count), np.full((count, self.in_size), -1)
        below, top = np.divmod(stacks - 1, self.kinds)
        moves[below, top], moves[stacks, self.kinds + top] = stacks, below
        return zoo.Automaton(moves, np.concatenate([[-1], top]))

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        keys, shape = jax.random.split(key, 3), (self.length,)
        remaining = tracking.draw_length(keys[0], self.lengths) - jnp.arange(self.length)
        kinds = jax.random.randint(keys[1], shape, 0, self.kinds, jnp.int32)

        def advance(stack: Array, draws: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            """The stack has its top first, and -1 past its bottom."""
            (left, kind, coin), height = draws, (stack >= 0).sum()
            opens = (height < left) & (height < self.depth) & (coin | (height == 0))
            token = jnp.where(opens, kind, self.kinds + stack[0])
            stack = jnp.where(opens, jnp.append(kind, stack[:-1]), jnp.append(stack[1:], -1))
            return stack, (jnp.where(left > 0, token, self.kinds), stack[0])

        draws = (remaining, kinds, jax.random.bernoulli(keys[2], shape=shape))
        tokens, tops = jax.lax.scan(advance, jnp.full(self.depth, -1, jnp.int32), draws)[1]
        return zoo.Example(tokens, jnp.maximum(tops, 0), (tops >= 0).astype(float))
