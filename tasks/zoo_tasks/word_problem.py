"""The word problem of a finite group."""

import functools
from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

import zoo
from zoo.errors import require_choice
from zoo_tasks import _tracking as tracking
from zoo_tasks._groups import Generators, group_named

Scored = Literal["all", "last"]

MAX_LENGTH = 16_384


class WordProblem(tracking.TrackingTask):
    """Read elements of a group, and give their running product (Merrill et al. 2024).

    Token i is element i, and element 0 is the identity, which also pads. `Z2` is parity.

    Args:
        group: `Z2` to `Z256`, `S2` to `S5`, or `A3` to `A5`.
        generators: Which elements occur: `all`, `swaps` (in `Sn`, the identity and the
            transpositions) or `steps` (in `Zn`: -1, 0 and 1).
        length: The number of elements in the longest example.
        min_length: The number in the shortest. By default it is 1 if one answer is scored, and
            otherwise `length`, since each prefix is then a shorter example.
        scored: The product at `all` positions, or at an example's `last`.
    """

    group: str = eqx.field(static=True)
    generators: Generators = eqx.field(static=True)
    scored: Scored = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        group: str = "S3",
        generators: Generators = "all",
        length: int = 24,
        min_length: int | None = None,
        scored: Scored = "all",
    ) -> None:
        require_choice("generators", generators, get_args(Generators))
        require_choice("scored", scored, get_args(Scored))
        if min_length is None:
            min_length = length if scored == "all" else 1
        tracking.require_lengths(min_length, length, 1, MAX_LENGTH)
        group = group.upper()
        table, sets = group_named(group)
        if generators not in sets:
            raise zoo.ZooError(
                f"generators must be {' or '.join(sets)} in the group {group}, not {generators}."
            )
        self.group, self.generators, self.scored = group, generators, scored
        self.in_size, self.length, self.min_length = len(table), length, min_length
        frequencies = _frequencies(group, generators, scored, min_length, length)
        self._set_classes(frequencies, several=scored == "all")

    @property
    def max_scored(self) -> int | None:
        return 1 if self.scored == "last" else None

    @property
    def held_out_size(self) -> int | None:
        return tracking.ONE_ANSWER_SEQUENCES if self.scored == "last" else None

    @property
    def position_label(self) -> str | None:
        return "elements before this one" if self.scored == "all" else None

    def automaton(self) -> zoo.Automaton:
        """Its states are the elements."""
        table, sets = group_named(self.group)
        elements = sets["all"]
        return zoo.Automaton(
            np.where(np.isin(elements, sets[self.generators]), table, -1), elements
        )

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        table, sets = group_named(self.group)
        length_key, key = jax.random.split(key)
        last = tracking.draw_length(length_key, range(self.min_length, self.length + 1)) - 1
        places, among = jnp.arange(self.length), jnp.asarray(sets[self.generators], jnp.int32)
        tokens = jnp.where(places <= last, jax.random.choice(key, among, (self.length,)), 0)
        scored = places == last if self.scored == "last" else places <= last
        return zoo.Example(tokens, tracking.states_along(table, tokens), scored.astype(float))


@functools.cache
def _frequencies(
    group: str, generators: Generators, scored: Scored, min_length: int, length: int
) -> tuple[float, ...]:
    """How often each element is a scored answer."""
    table, sets = group_named(group)
    if generators == "all":
        return (1 / len(table),) * len(table)
    now, total = np.eye(len(table))[0], np.zeros(len(table))
    for count in range(1, length + 1):
        now = tracking.propagate(now, table[:, sets[generators]])
        if scored == "all":  # Weighted by the number of lengths at which this position is scored.
            total += now * (length + 1 - max(count, min_length))
        elif count >= min_length:
            total += now
    return tuple((total / total.sum()).tolist())
