"""Arithmetic modulo a number, with or without brackets."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

import zoo
from zoo_tasks import _tracking as tracking
from zoo_tasks._tokens import require

MAX_LENGTH, MAX_MODULUS = 4096, 32

# A symbol's token is the modulus plus its number here.
PLUS, MINUS, TIMES, EQUALS, OPEN, CLOSE = range(6)


class ModularArithmetic(tracking.TrackingTask):
    """Give the value of an expression, modulo a number, at its `=` (Delétang et al. 2023).

    The digits are the first tokens, and then come `+ - × =` and `( )`. More `=` pad. Without
    brackets, digits and operators alternate and `×` binds tighter.

    Args:
        modulus: The number of digits and of answers.
        brackets: Put every operation in brackets, which makes the language non-regular.
        length: The number of symbols in the longest example, with its `=`.
        min_length: The number in the shortest. Without brackets, only even lengths occur.
    """

    modulus: int = eqx.field(static=True)
    brackets: bool = eqx.field(static=True)
    lengths: range = eqx.field(static=True)
    max_scored = 1
    held_out_size = tracking.ONE_ANSWER_SEQUENCES

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        modulus: int = 5,
        brackets: bool = False,
        length: int = 40,
        min_length: int = 2,
    ) -> None:
        rule = f"modulus must be from 2 to {MAX_MODULUS}"
        require(2 <= modulus <= MAX_MODULUS, rule, modulus=modulus)
        tracking.require_lengths(min_length, length, 2, MAX_LENGTH)
        self.modulus, self.brackets = modulus, brackets
        self.length, self.min_length = length, min_length
        self.in_size = modulus + 1 + (CLOSE if brackets else EQUALS)
        if brackets:
            self.lengths, frequencies = range(min_length, length + 1), _nested_frequencies
        else:
            self.lengths, frequencies = tracking.even_lengths(min_length, length), _flat_frequencies
        self._set_classes(frequencies(modulus, self.lengths), several=False)

    def automaton(self) -> zoo.Automaton | None:
        return None if self.brackets else _automaton(self.modulus)

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        keys, shape = jax.random.split(key, 4), (self.length,)
        end, places = tracking.draw_length(keys[0], self.lengths) - 1, jnp.arange(self.length)
        digits = jax.random.randint(keys[1], shape, 0, self.modulus, jnp.int32)
        operators = jax.random.randint(keys[2], shape, PLUS, TIMES + 1, jnp.int32)
        if self.brackets:
            tokens, answer = _nested(self.modulus, end, digits, operators, keys[3])
            tokens = jnp.where(places < end, tokens, self.modulus + EQUALS)
        else:
            machine = _automaton(self.modulus)
            tokens = jnp.where(places % 2, self.modulus + operators, digits)
            tokens = jnp.where(places < end, tokens, self.modulus + EQUALS)
            states = tracking.states_along(machine.transitions, tokens)
            answer = jnp.asarray(machine.outputs, jnp.int32)[states[end]]
        return zoo.Example(
            tokens, jnp.where(places == end, answer, 0), (places == end).astype(float)
        )


@functools.cache
def _automaton(m: int) -> zoo.Automaton:
    """A state is the sum `s` of the finished terms and the product `p` so far, or an answer."""
    s, p = np.divmod(np.arange(m * m), m)

    def before_digit(s: Any, p: Any) -> Any:
        return s % m * m + (p - 1) % m  # The start, `(0, 1)`, is state 0.

    after_digit, done = m * m + s * m + p, 2 * m * m
    moves = np.full((done + m, m + EQUALS + 1), -1)
    moves[before_digit(s, p), :m] = (m * m + s * m)[:, None] + np.outer(p, np.arange(m)) % m
    moves[after_digit, m + PLUS] = before_digit(s + p, 1)
    moves[after_digit, m + MINUS] = before_digit(s + p, -1)
    moves[after_digit, m + TIMES] = before_digit(s, p)
    moves[after_digit, m + EQUALS] = done + (s + p) % m
    return zoo.Automaton(moves, np.concatenate([np.full(done, -1), np.arange(m)]))


@functools.cache
def _flat_frequencies(m: int, lengths: range) -> tuple[float, ...]:
    """How often each digit is the answer."""
    moves = _automaton(m).transitions
    now, total = np.eye(1, len(moves))[0], np.zeros(m)
    for length in range(2, lengths.stop, 2):
        now = tracking.propagate(now, moves[:, :m])
        if length in lengths:
            total += tracking.propagate(now, moves[:, m + EQUALS, None])[-m:]
        now = tracking.propagate(now, moves[:, m : m + EQUALS])
    return tuple((total / len(lengths)).tolist())


def _nested(
    m: int,
    size: Int[Array, ""],
    digits: Int[Array, " time"],
    operators: Int[Array, " time"],
    key: PRNGKeyArray,
) -> tuple[Int[Array, " time"], Int[Array, ""]]:
    """The tokens and value of `E(size)`. Each part takes the digit or operator at its first place.

    `E(1)` is a digit, `E(2)` is `-E(1)`, and `E(3)` and `E(4)` put those in brackets. A longer
    `E(n)` is `(E(a) op E(n - 3 - a))`, with `a` uniform from 1 to `n - 4`.
    """
    length, draws = len(digits), jax.random.uniform(key, digits.shape)
    places = jnp.arange(length)

    def divide(sizes: Array, place: Array) -> tuple[Array, Array]:
        """Record the operand sizes of the expression here. Writes at `length` are dropped."""
        n = sizes[place]
        cut = jnp.minimum(1 + (draws[place] * (n - 4)).astype(n.dtype), n - 4)
        left = jnp.where(n > 4, cut, jnp.maximum(n - 2, 1))
        starts = jnp.where(jnp.stack([n > 1, n > 4]), place + jnp.stack([1, left + 2]), length)
        return sizes.at[starts].set(jnp.stack([left, n - 3 - left]), mode="drop"), left

    def evaluate(values: Array, place: Array) -> tuple[Array, None]:
        n, a, b = sizes[place], values[place + 1], values[place + lefts[place] + 2]
        joined = jnp.stack([a + b, a - b, a * b])[operators[place]]
        value = jnp.select([n == 1, n == 2, n <= 4], [digits[place], -a, a], joined)
        return values.at[place].set(value % m), None

    sizes, lefts = jax.lax.scan(divide, jnp.zeros_like(digits).at[0].set(size), places)
    values, _ = jax.lax.scan(evaluate, jnp.zeros_like(digits), places, reverse=True)
    tokens = jnp.select(
        [sizes == 1, sizes == 2, sizes > 2], [digits, m + MINUS, m + OPEN], m + CLOSE
    )
    middles = jnp.where(sizes > 4, places + lefts + 1, length)
    return tokens.at[middles].set(m + operators, mode="drop"), values[0]


@functools.cache
def _nested_frequencies(m: int, lengths: range) -> tuple[float, ...]:
    """How often each digit is the answer with brackets, by recursion over `E(n)`."""
    a, b = np.divmod(np.arange(m * m), m)
    results = np.concatenate([a + b, a - b, a * b]) % m
    frequencies = np.full((lengths.stop, m), 1 / m)
    for n in range(5, lengths.stop):
        pairs = frequencies[1 : n - 3].T @ frequencies[n - 4 : 0 : -1].copy()
        counts = np.bincount(results, np.tile(pairs.ravel(), 3), m)
        frequencies[n] = counts / counts.sum()
    return tuple(frequencies[np.array(lengths) - 1].mean(0).tolist())
