"""Finite machines that answer as they move, and learning one by asking questions (Angluin 1987)."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from jaxtyping import Int

from zoo.task import Automaton

Word: TypeAlias = tuple[int, ...]
Words: TypeAlias = Int[np.ndarray, "_words _time"]

UNASKED, REFUSED = -1, -2
"""In place of an answer: none is asked for, or this token or an earlier one cannot come."""


@dataclass(frozen=True, eq=False)
class Machine:
    """It starts in state 0. An answer belongs to a move, since a network gives none at the start.

    Attributes:
        transitions: The state after each state and token, or -1 where that token cannot come.
        answers: What it answers on that move.
    """

    transitions: Int[np.ndarray, "states tokens"]
    answers: Int[np.ndarray, "states tokens"]

    @classmethod
    def of(cls, automaton: Automaton) -> "Machine":
        moves = np.asarray(automaton.transitions)
        return cls(moves, np.where(moves < 0, REFUSED, np.asarray(automaton.outputs)[moves]))

    def __len__(self) -> int:
        return len(self.transitions)

    def run(self, words: Words) -> Words:
        """The answer after each token."""
        states, answers = np.zeros(len(words), int), np.empty(words.shape, int)
        for time, tokens in enumerate(words.T):
            answers[:, time] = np.where(states < 0, REFUSED, self.answers[states, tokens])
            states = np.where(states < 0, -1, self.transitions[states, tokens])
        return answers

    def minimal(self) -> "Machine":
        """With the states merged that no input tells apart (Moore 1956)."""
        rows, count = self.answers, 0
        while True:
            _, first, kinds = np.unique(rows, axis=0, return_index=True, return_inverse=True)
            kinds = np.argsort(np.argsort(first))[kinds.ravel()]
            moves = np.where(self.transitions < 0, -1, kinds[self.transitions])
            if len(first) == count:
                return Machine(moves[np.sort(first)], self.answers[np.sort(first)])
            rows, count = np.column_stack([kinds, moves]), len(first)

    def difference(self, other: "Machine") -> Word | None:
        """A shortest input on whose last token the two answer differently, if there is any."""
        paths: dict[tuple[int, int], Word] = {(0, 0): ()}
        queue = deque(paths)
        while queue:
            ours, theirs = pair = queue.popleft()
            if len(unlike := np.flatnonzero(self.answers[ours] != other.answers[theirs])):
                return (*paths[pair], int(unlike[0]))
            moves = zip(
                self.transitions[ours].tolist(), other.transitions[theirs].tolist(), strict=True
            )
            for token, reached in enumerate(moves):
                if reached[0] >= 0 and reached not in paths:
                    paths[reached] = (*paths[pair], token)
                    queue.append(reached)
        return None


class OutOfBudget(Exception):
    """Learning met its cap on states, questions or time."""


class Learner:
    """L*, with the handling of counterexamples of Rivest and Schapire (1993).

    A state is an input that reaches it. Two inputs reach the same state as long as the system
    answers alike after both for every suffix so far, and each counterexample adds a suffix.

    Args:
        ask: The system's answer at the end of each input.
    """

    def __init__(self, ask: Callable[[list[Word]], list[int]], tokens: int, cap: int) -> None:
        self.ask, self.tokens, self.cap = ask, tokens, cap
        self.known: dict[Word, int] = {}
        self.access: list[Word] = [()]
        self.suffixes: list[Word] = []

    def answers(self, words: Sequence[Word]) -> list[int]:
        if new := list(dict.fromkeys(word for word in words if word not in self.known)):
            self.known |= zip(new, self.ask(new), strict=True)
        return [self.known[word] for word in words]

    def machine(self) -> Machine:
        """The machine that agrees with the answers so far. State `i` is that of `access[i]`."""
        states = {row: index for index, row in enumerate(self._rows(self.access))}
        targets, answers = [], []
        while (done := len(answers) // self.tokens) < len(self.access):
            moves = [(*word, token) for word in self.access[done:] for token in range(self.tokens)]
            answers += self.answers(moves)
            allowed = [move for move in moves if self.known[move] != REFUSED]
            rows = dict(zip(allowed, self._rows(allowed), strict=True))
            for move, row in rows.items():
                if states.setdefault(row, len(self.access)) == len(self.access):
                    self.access.append(move)
            if len(self.access) > self.cap:
                raise OutOfBudget
            targets += [states[rows[move]] if move in rows else -1 for move in moves]
        return Machine(*(np.reshape(x, (-1, self.tokens)) for x in (targets, answers)))

    def refine(self, machine: Machine, word: Word) -> None:
        """Learn from an input on whose last token the latest machine is first wrong."""
        states = [0]
        for token in word[:-1]:
            states.append(machine.transitions[states[-1], token])
        # Ever more of the input is replaced by its state's own. Somewhere the answer turns.
        answers = self.answers([self.access[state] + word[i:] for i, state in enumerate(states)])
        if not len(turns := np.flatnonzero(np.diff(answers))):
            raise OutOfBudget  # The system is so near a tie that rounding decides its answer.
        self.suffixes.append(word[turns[-1] + 1 :])

    def _rows(self, words: Sequence[Word]) -> list[Word]:
        answers = self.answers([word + suffix for word in words for suffix in self.suffixes])
        count = len(self.suffixes)
        return [tuple(answers[i * count : (i + 1) * count]) for i in range(len(words))]
