"""Mealy machines, and Angluin's L* (1987), which learns one from a system's answers to queries."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from jaxtyping import Int

from zoo.task import Automaton

Word: TypeAlias = tuple[int, ...]
Words: TypeAlias = Int[np.ndarray, "_words _time"]

REFUSED = -2
"""The answer from a forbidden token on. The answer -1 means that none is asked for."""


@dataclass(frozen=True, eq=False)
class Machine:
    """A Mealy machine: it starts in state 0 and, like a network, answers after each token.

    Attributes:
        transitions: The next state for each state and token, or -1 if the token is forbidden.
        answers: The answer on each of those transitions.
    """

    transitions: Int[np.ndarray, "states tokens"]
    answers: Int[np.ndarray, "states tokens"]

    @classmethod
    def of(cls, automaton: Automaton) -> "Machine":
        targets = np.asarray(automaton.transitions)
        return cls(targets, np.where(targets < 0, REFUSED, np.asarray(automaton.outputs)[targets]))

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
        """Merge the states that no input tells apart, by partition refinement (Moore 1956)."""
        rows, count = self.answers, 0
        while True:
            _, first, blocks = np.unique(rows, axis=0, return_index=True, return_inverse=True)
            blocks = np.argsort(np.argsort(first))[blocks.ravel()]  # State 0 stays in block 0.
            targets = np.where(self.transitions < 0, -1, blocks[self.transitions])
            if len(first) == count:
                return Machine(targets[np.sort(first)], self.answers[np.sort(first)])
            rows, count = np.column_stack([blocks, targets]), len(first)

    def difference(self, other: "Machine") -> Word | None:
        """A shortest input on whose last token the two answer differently, if there is one."""
        paths: dict[tuple[int, int], Word] = {(0, 0): ()}
        queue = deque(paths)
        while queue:
            ours, theirs = queue.popleft()
            path = paths[ours, theirs]
            differing = np.flatnonzero(self.answers[ours] != other.answers[theirs])
            if len(differing):
                return (*path, int(differing[0]))
            targets = self.transitions[ours].tolist(), other.transitions[theirs].tolist()
            for token, pair in enumerate(zip(*targets, strict=True)):
                if pair[0] >= 0 and pair not in paths:
                    paths[pair] = (*path, token)
                    queue.append(pair)
        return None


class OutOfBudget(Exception):
    """Learning has reached its limit on states, queries or time."""


class LStar:
    """L*, with Rivest and Schapire's (1993) handling of counterexamples.

    Each state is represented by an access word, an input that reaches it. Two words reach the same
    state if the system answers alike after both for every known suffix. Each counterexample adds
    a suffix.

    Args:
        ask: Gives the system's answer at the end of each of a list of words.
        tokens: The size of the alphabet.
        max_states: With more states, learning raises `OutOfBudget`.
    """

    def __init__(
        self, ask: Callable[[list[Word]], list[int]], tokens: int, max_states: int
    ) -> None:
        self.ask, self.tokens, self.max_states = ask, tokens, max_states
        self.cache: dict[Word, int] = {}
        self.access: list[Word] = [()]
        self.suffixes: list[Word] = []

    def answers(self, words: Sequence[Word]) -> list[int]:
        new = list(dict.fromkeys(word for word in words if word not in self.cache))
        if new:
            self.cache |= zip(new, self.ask(new), strict=True)
        return [self.cache[word] for word in words]

    def hypothesis(self) -> Machine:
        """The machine that agrees with the answers so far. `access[i]` reaches its state `i`."""
        states = {row: state for state, row in enumerate(self._table_rows(self.access))}
        targets, answers, done = [], [], 0
        while done < len(self.access):
            words = [(*word, token) for word in self.access[done:] for token in range(self.tokens)]
            done = len(self.access)
            answers += self.answers(words)
            allowed = [word for word in words if self.cache[word] != REFUSED]
            rows = dict(zip(allowed, self._table_rows(allowed), strict=True))
            for word, row in rows.items():
                if row not in states:
                    states[row] = len(self.access)
                    self.access.append(word)
            if len(self.access) > self.max_states:
                raise OutOfBudget
            targets += [states[rows[word]] if word in rows else -1 for word in words]
        return Machine(np.reshape(targets, (done, -1)), np.reshape(answers, (done, -1)))

    def refine(self, hypothesis: Machine, counterexample: Word) -> None:
        """Learn from a word on whose last token the latest hypothesis is first wrong."""
        states = [0]
        for token in counterexample[:-1]:
            states.append(hypothesis.transitions[states[-1], token])
        # Replace ever longer prefixes by their access words. At some point the answer changes.
        words = [self.access[state] + counterexample[i:] for i, state in enumerate(states)]
        changes = np.flatnonzero(np.diff(self.answers(words)))
        if not len(changes):
            raise OutOfBudget  # The system is so near a tie that rounding decides its answer.
        self.suffixes.append(counterexample[changes[-1] + 1 :])

    def _table_rows(self, words: Sequence[Word]) -> list[Word]:
        answers = self.answers([word + suffix for word in words for suffix in self.suffixes])
        count = len(self.suffixes)
        return [tuple(answers[i * count : (i + 1) * count]) for i in range(len(words))]
