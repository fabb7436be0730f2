"""Extract a finite-state machine from a model's answers, and compare it with the task's."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from zoo.analysis.contract import Finding, NotApplicable, Subject, require_length, scale_for_model
from zoo.analysis.lstar import LStar, Machine, OutOfBudget, Word, Words
from zoo.errors import require_positive
from zoo.model import SequenceModel, as_inputs
from zoo.report.style import COLOURS, new_figure
from zoo.task import Task, has_ids, with_one_hot

MAX_STATES = 400
MAX_SECONDS = 30.0
MAX_QUERY_TOKENS = 2_000_000
MAX_LENGTH = 512

MIN_AGREEMENT = 0.99
"""A machine describes a network on some inputs if the two agree on this share of them."""

Tests: TypeAlias = list[tuple[Words, Words]]
"""Sets of inputs, each with the network's answers. The first set is the task's own examples."""


@dataclass(frozen=True)
class Extraction:
    """A finite-state machine extracted from a network. If none fits, most attributes are `None`.

    Attributes:
        states: The number of states, after minimisation.
        equivalent: Whether the machine is proved equal to the task's.
        counterexample: A shortest input on which it differs from the task's. The network is wrong
            there too. Without a machine, the shortest input found on which the network is wrong.
        holds_to_length: The length up to which network and machine agree on 99% of random inputs.
        tested_to_length: The length of the longest test input.
        tested_positions: The number of tokens on which the machine was tested against the network.
        stray: The shortest input found on which network and machine disagree.
        machine: The machine, with its tables of `transitions` and `answers`.
        kept: For each length, the share of random inputs on which they agree up to there.
    """

    states: int | None
    equivalent: bool
    counterexample: list[int] | None
    holds_to_length: int | None
    tested_to_length: int
    tested_positions: int
    stray: list[int] | None = None
    machine: Machine | None = field(default=None, repr=False)
    kept: Float[np.ndarray, " length"] | None = field(default=None, repr=False)


def extract_automaton(
    model: SequenceModel,
    task: Task,
    *,
    key: PRNGKeyArray | None = None,
    max_states: int = MAX_STATES,
    seconds: float = MAX_SECONDS,
) -> Extraction:
    """Learn a finite-state machine from a model's answers by L*, and compare it with the task's.

    Args:
        model: Any model.
        task: A task with an `automaton`. Learning takes from it only which tokens are allowed,
            and where an answer is asked for.
        key: The random key for the test inputs.
        max_states: Learning stops at this many states.
        seconds: Learning stops after this time.
    """
    require_positive(max_states=max_states, seconds=seconds)
    subject = Subject(model, task, jax.random.key(0) if key is None else key)
    with jax.default_matmul_precision("highest"):
        return _extract(subject, max_states, seconds)


def automaton(subject: Subject) -> Finding:
    """Extract the finite-state machine that the model runs, and test whether it is the task's."""
    found = _extract(subject, MAX_STATES, MAX_SECONDS)
    values = {name: x for name, x in vars(found).items() if name not in ("machine", "kept")}
    figures = {}
    if found.machine and found.kept is not None:
        figures["automaton"] = partial(_draw_machine, found.machine)
        figures["holds"] = partial(_draw_agreement, found.kept, subject.length)
    return Finding({"automaton": values}, _describe(found), figures, decisive=True)


class _Oracle:
    """Answers queries with a model, wherever the task allows the input and asks for an answer."""

    def __init__(self, model: SequenceModel, truth: Machine, max_length: int) -> None:
        self.model, self.truth = model, truth
        self.tokens_left = MAX_QUERY_TOKENS
        # Inputs are padded to one of these lengths, since each shape is compiled.
        self.lengths = np.unique(np.minimum([8, 32, 128, max_length], max_length))

    def run(self, words: Words, deadline: float = math.inf) -> Words:
        """The answer after each token."""
        count, length = words.shape
        padded_length = self.lengths[np.searchsorted(self.lengths, length)]
        batch_size = 8192 // padded_length
        padded = np.pad(words, [(0, -count % batch_size), (0, padded_length - length)])
        answers = []
        for batch in padded.reshape(-1, batch_size, padded_length).astype(np.int32):
            if time.monotonic() > deadline:
                raise OutOfBudget
            answers.append(np.asarray(_predict(self.model, batch, self.truth.answers.shape[1])))
        expected = self.truth.run(words)
        return np.where(expected < 0, expected, np.concatenate(answers)[:count, :length])

    def ask(self, words: list[Word], deadline: float) -> list[int]:
        """The answer at the end of each word, within the budget."""
        lengths = np.array([len(word) for word in words])
        self.tokens_left -= lengths.sum()
        if self.tokens_left < 0 or lengths.max() > self.lengths[-1]:
            raise OutOfBudget
        answers, buckets = np.empty(len(words), int), np.searchsorted(self.lengths, lengths)
        for bucket in np.unique(buckets):
            members = np.flatnonzero(buckets == bucket)
            width = lengths[members].max()
            padded = np.array([words[i] + (0,) * (width - lengths[i]) for i in members])
            last = lengths[members] - 1
            answers[members] = self.run(padded, deadline)[np.arange(len(members)), last]
        return answers.tolist()


@eqx.filter_jit
def _predict(model: SequenceModel, words: Any, vocab_size: int) -> Array:
    return jax.vmap(lambda ids: model(as_inputs(model, ids, vocab_size)).argmax(1))(words)


def _extract(subject: Subject, max_states: int, seconds: float) -> Extraction:
    declared = subject.task.automaton()
    count = max(200, min(1000, 2**15 // subject.length))
    if declared is None or not has_ids(examples := subject.examples(count)):
        raise NotApplicable("the task has no automaton over token ids.")
    truth, long = Machine.of(declared), MAX_LENGTH
    try:
        require_length(subject.model, with_one_hot(subject.task, examples).inputs[0], long)
    except NotApplicable:
        long = min(subject.length, MAX_LENGTH)
    short, budget = min(32, long), scale_for_model(2**18, subject.model)
    rng = np.random.default_rng(jax.random.key_data(subject.key).tolist())
    inputs = [
        np.asarray(examples.inputs)[:, :long],
        _random_walks(truth, rng, budget // short, short),
        _random_walks(truth, rng, budget // short, short, skewed=True),
        _random_walks(truth, rng, budget // (4 * MAX_LENGTH), long, skewed=True),
        _random_walks(truth, rng, max(128, budget // MAX_LENGTH), long),
    ]
    oracle = _Oracle(subject.model, truth, long)
    tests = [(words, oracle.run(words)) for words in inputs]
    machine = _learn(oracle, tests, max_states, seconds)
    result = partial(
        Extraction, tested_to_length=long, tested_positions=sum(words.size for words in inputs)
    )
    if machine is None:
        error = _shortest_disagreement(truth, tests)
        return result(states=None, equivalent=False, counterexample=error, holds_to_length=None)
    words, answers = tests[-1]
    disagreed = np.maximum.accumulate(machine.run(words) != answers, axis=1)
    asked = np.maximum.accumulate(answers >= 0, axis=1)
    agreement = 1 - disagreed.sum(0) / np.maximum(asked.sum(0), 1)
    difference = machine.difference(truth)
    return result(
        states=len(machine),
        equivalent=difference is None,
        counterexample=None if difference is None else list(difference),
        holds_to_length=int(np.minimum.accumulate(agreement >= MIN_AGREEMENT).sum()),
        stray=_shortest_disagreement(machine, tests),
        machine=machine,
        kept=agreement,
    )


def _learn(oracle: _Oracle, tests: Tests, max_states: int, seconds: float) -> Machine | None:
    """The machine that passes every test or, failing that, the first that fits the task's examples.

    A network whose state drifts on long inputs has no exact machine, but may have learned one.
    """
    ask = partial(oracle.ask, deadline=time.monotonic() + seconds)
    learner = LStar(ask, oracle.truth.answers.shape[1], max_states)
    examples, answers = tests[0]
    fallback = None
    with suppress(OutOfBudget):
        while True:
            machine = learner.hypothesis()
            # Where the machine differs from the task's, the network must side with the machine.
            word = machine.difference(oracle.truth)
            if not word or learner.answers([word])[0] == machine.run(np.array([word]))[0, -1]:
                agreement = (machine.run(examples) == answers).all(1).mean()
                if fallback is None and agreement >= MIN_AGREEMENT:
                    fallback = machine.minimal()
                word = _shortest_disagreement(machine, tests[:1])
                word = word or _shortest_disagreement(machine, tests)
                if not word:
                    return machine.minimal()
            learner.refine(machine, tuple(word))
    return fallback


def _shortest_disagreement(machine: Machine, tests: Tests) -> list[int] | None:
    prefixes = []
    for words, answers in tests:
        times, rows = np.nonzero((machine.run(words) != answers).T)
        if len(times):
            prefixes.append(words[rows[0], : times[0] + 1].tolist())
    return min(prefixes, key=len, default=None)


def _random_walks(
    truth: Machine, rng: np.random.Generator, count: int, length: int, *, skewed: bool = False
) -> Words:
    """Inputs that the task allows, with each token drawn uniformly.

    `skewed` walks cover what that makes rare: half favour some tokens, and half tend to repeat
    their last few. A walk enters an absorbing state, such as that after `=`, only past a random
    length.
    """
    targets, each = truth.transitions, np.arange(count)
    absorbing = ((targets < 0) | (targets == np.arange(len(targets))[:, None])).all(1)
    ends, periods = rng.integers(length, size=count), rng.integers(1, 4, count)
    favours, repeats = skewed & (each % 2 == 1), skewed & (each % 2 == 0)
    token_bias = np.where(favours[:, None], rng.normal(0, 2, (count, targets.shape[1])), 0)
    repeat_bias = np.where(repeats, rng.uniform(2, 6, count), 0)
    words, states = np.zeros((count, length), int), np.zeros(count, int)
    for t in range(length):
        logits = token_bias + rng.gumbel(size=token_bias.shape)
        logits[each, words[each, t - periods]] += np.where(t >= periods, repeat_bias, 0)
        logits[absorbing[targets[states]] & (t < ends)[:, None]] -= 1e3
        logits[targets[states] < 0] -= 1e6
        words[:, t] = logits.argmax(1)
        states = np.maximum(targets[states, words[:, t]], 0)
    return words


def _describe(found: Extraction) -> str:
    error = found.counterexample or []
    error = " ".join(map(str, error)) if len(error) <= 24 else f"an input of {len(error)} tokens"
    if found.states is None:
        words = (
            f"No small machine fits it, within {MAX_STATES} states, {MAX_SECONDS:.0f} s and "
            f"queries of {MAX_QUERY_TOKENS:,} tokens."
        )
        return f"{words} It is wrong on {error}." if error else words
    states = "1 state" if found.states == 1 else f"{found.states} states"
    outcome = "proved equal to the task's"
    if error:
        outcome = f"not the task's: it and the network are both wrong on {error}"
    runs, agrees = "It runs", f"on every input tried, up to length {found.tested_to_length}"
    if found.stray:
        runs = "On the task's examples it runs"
        agrees = (
            f"on {MIN_AGREEMENT:.0%} of random inputs up to length {found.holds_to_length}, and "
            f"the shortest input found on which they disagree has {len(found.stray)} tokens"
        )
    return (
        f"{runs} a machine of {states}, which is {outcome}. The network agrees with that machine "
        f"{agrees}. The comparison is about the extracted machine, which was only tested against "
        f"the network, on {found.tested_positions:,} tokens."
    )


def _draw_machine(machine: Machine) -> Figure:
    """Draw a small machine as one graph for each token, and a larger one as a table."""
    tokens = np.flatnonzero((machine.transitions >= 0).any(0))
    if len(machine) > 12 or len(tokens) > 12:
        figure, (panel,) = new_figure(f"The extracted machine, of {len(machine)} states")
        table = np.where(machine.transitions < 0, np.nan, machine.transitions).T
        image = panel.imshow(table, aspect="auto", interpolation="none")
        figure.colorbar(image, label="next state")
        panel.set(xlabel="state", ylabel="token")
        panel.locator_params(integer=True)
        panel.grid(False)
        return figure
    rows = math.ceil(len(tokens) / 6)
    columns = math.ceil(len(tokens) / rows)
    title = "The extracted machine, which starts in the grey state. Numbers are its answers"
    figure, panels = new_figure(title, rows, columns, size=(max(2.2, 7 / columns), 3.0))
    for panel in panels:
        panel.axis("off")
    for panel, token in zip(panels, tokens.tolist(), strict=False):
        _draw_graph(panel, machine, token)
    return figure


def _draw_graph(panel: Any, machine: Machine, token: int) -> None:
    points = np.exp(1j * (np.pi - 2 * np.pi * np.arange(len(machine)) / len(machine)))
    write = partial(panel.text, ha="center", va="center", fontsize=8)
    arrow = {"arrowstyle": "-|>", "color": COLOURS[0], "shrinkA": 8, "shrinkB": 8}
    arrow["connectionstyle"] = "arc3,rad=0.2"
    # An answer that all transitions into a state share is written in the state, else on the arrow.
    incoming = [np.unique(machine.answers[machine.transitions == s]) for s in range(len(machine))]
    for state, start in enumerate(points):
        face = "white" if state else "0.8"
        panel.plot(start.real, start.imag, "o", markersize=15, color="0.2", markerfacecolor=face)
        if len(incoming[state]) == 1 and incoming[state][0] >= 0:
            write(start.real, start.imag, incoming[state][0])
        target, answer = machine.transitions[state, token], machine.answers[state, token]
        if target < 0:
            continue
        if target == state:
            centre, label = 1.22 * start, 1.58 * start
            loop = Circle((centre.real, centre.imag), 0.2, fill=False, color=COLOURS[0], zorder=1)
            panel.add_patch(loop)
        else:
            end = complex(points[target])
            label = (start + end) / 2 - 0.17j * (end - start)
            panel.annotate("", (end.real, end.imag), (start.real, start.imag), arrowprops=arrow)
        if answer >= 0 and len(incoming[target]) > 1:
            write(label.real, label.imag, answer)
    panel.set(xlim=(-1.65, 1.65), ylim=(-1.65, 1.65), aspect="equal")
    panel.set_title(f"token {token}", fontsize=10)


def _draw_agreement(agreement: Float[np.ndarray, " length"], training_length: int) -> Figure:
    title = "How far the network keeps to its machine, past the training length (shaded)"
    figure, (panel,) = new_figure(title, size=(7, 3.4))
    panel.axvspan(0, training_length, color="0.9")
    panel.plot(np.arange(len(agreement)) + 1, agreement, color=COLOURS[0])
    panel.set(xlabel="length", ylabel="share of random inputs", xmargin=0, ylim=(-0.03, 1.03))
    return figure
