"""Putting inputs to a network in batches, and making the inputs that test a machine against it."""

import math
import time
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from zoo.analysis.machines import Machine, OutOfBudget, Word, Words
from zoo.model import SequenceModel, as_inputs

_BATCH_POSITIONS = 8192


@eqx.filter_jit
def _answers(
    model: SequenceModel, words: Int[ArrayLike, "words time"], tokens: int
) -> Int[Array, "words time"]:
    return jax.vmap(lambda ids: model(as_inputs(model, ids, tokens)).argmax(1))(words)


class Network:
    """A model's answers, wherever the task's machine allows an input and asks for one.

    Args:
        longest: The most positions that the model is given.
    """

    def __init__(self, model: SequenceModel, truth: Machine, longest: int) -> None:
        self.model, self.truth, self.longest = model, truth, longest
        self.allow(0, 0)

    def allow(self, positions: int, seconds: float) -> None:
        """Past so many more positions or seconds, `last` raises `OutOfBudget`."""
        self.left, self.deadline = positions, time.monotonic() + seconds

    def run(self, words: Words, deadline: float = math.inf) -> Words:
        """The answer after each token. Past the deadline it raises `OutOfBudget`."""
        # Few shapes, since each is compiled.
        length = min(
            next(n for n in (8, 32, 128, self.longest) if n >= words.shape[1]), self.longest
        )
        size = max(1, _BATCH_POSITIONS // length)
        padded = np.pad(words, [(0, -len(words) % size), (0, length - words.shape[1])])
        batches, tokens = (
            padded.reshape(-1, size, length).astype(np.int32),
            self.truth.answers.shape[1],
        )
        answers = []
        for batch in batches:
            if time.monotonic() > deadline:
                raise OutOfBudget
            answers.append(np.asarray(_answers(self.model, batch, tokens)))
        found, wanted = np.concatenate(answers), self.truth.run(words)
        return np.where(wanted < 0, wanted, found[: len(words), : words.shape[1]])

    def last(self, words: Sequence[Word]) -> list[int]:
        """The answer at the end of each input, within the budget."""
        lengths = np.array([len(word) for word in words])
        self.left -= lengths.sum()
        if self.left < 0 or lengths.max() > self.longest:
            raise OutOfBudget
        answers, bands = np.empty(len(words), int), np.digitize(lengths, (9, 33, 129))
        for own in (np.flatnonzero(bands == band) for band in np.unique(bands)):
            padded = np.zeros((len(own), lengths[own].max()), int)
            padded[np.arange(padded.shape[1]) < lengths[own, None]] = [
                t for i in own.tolist() for t in words[i]
            ]
            answers[own] = self.run(padded, self.deadline)[np.arange(len(own)), lengths[own] - 1]
        return answers.tolist()


def walks(
    truth: Machine, rng: np.random.Generator, count: int, length: int, *, odd: bool = False
) -> Words:
    """Inputs that the task allows, with each token drawn uniformly.

    `odd` ones hold what that makes rare: each favours some tokens, or keeps repeating its last few.
    A walk enters a state that it cannot leave, such as that after `=`, only past a random length.
    """
    moves, each = truth.transitions, np.arange(count)
    stuck = ((moves < 0) | (moves == np.arange(len(moves))[:, None])).all(1)
    ends, periods = rng.integers(length, size=count), rng.integers(1, 4, count)
    liking = odd * (each % 2)[:, None] * rng.normal(0, 2, (count, moves.shape[1]))
    habit = odd * (1 - each % 2) * rng.uniform(2, 6, count)
    words, states = np.zeros((count, length), int), np.zeros(count, int)
    for at in range(length):
        scores = liking + rng.gumbel(size=liking.shape)
        scores[each, words[each, at - periods]] += habit * (at >= periods)
        scores -= 1e3 * stuck[moves[states]] * (at < ends)[:, None] + 1e6 * (moves[states] < 0)
        words[:, at] = scores.argmax(1)
        states = np.maximum(moves[states, words[:, at]], 0)
    return words


def first_difference(words: Words, ours: Words, theirs: Words) -> Word | None:
    """The shortest start of an input at whose end two sets of answers differ."""
    times, which = np.nonzero((ours != theirs).T)
    return tuple(words[which[0], : times[0] + 1].tolist()) if len(times) else None
