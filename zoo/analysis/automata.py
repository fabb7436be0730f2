"""Which automaton a model runs: extracted from its answers, and compared with the task's."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from zoo.analysis import machine_figures
from zoo.analysis.applicability import NotApplicable, require_length
from zoo.analysis.batching import affordable
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.machines import Learner, Machine, OutOfBudget, Word, Words
from zoo.analysis.queries import Network, first_difference, walks
from zoo.errors import require_positive
from zoo.model import SequenceModel
from zoo.task import Task, has_ids, with_rows

MAX_STATES, MAX_SECONDS, MAX_POSITIONS = 400, 30.0, 2_000_000
"""The caps on learning. The last counts the tokens of its questions."""

LONG, KEPT = 512, 0.99
"""The longest input, and the share of inputs on which a network must keep to a machine."""

_TESTED_POSITIONS = 2**18


@dataclass(frozen=True)
class Extraction:
    """A machine read out of a network. Without a small one, most attributes are `None`.

    Attributes:
        states: Of the minimal machine.
        equivalent: Whether that is proved equal to the task's.
        counterexample: A shortest input on which the two differ, where the network errs too. With
            no machine, the shortest found on which the network errs.
        holds_to_length: How far the network keeps to its machine on 99% of random inputs.
        tested_to_length: The longest of those.
        tested_positions: How many tokens the machine was tested on against the network.
        stray: The shortest input found on which the network leaves its machine.
        kept: At each length, the share of random inputs on which it has not.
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
    """Learn a machine from a model's answers alone, and compare it with the task's automaton.

    Which tokens may come, and where an answer is asked for, is taken from the task.
    """
    require_positive(max_states=max_states, seconds=seconds)
    subject = Subject(model, task, jax.random.key(0) if key is None else key)
    with jax.default_matmul_precision("highest"):
        return _extract(subject, max_states, seconds)


def _extract(subject: Subject, max_states: int, seconds: float) -> Extraction:
    declared, count = subject.task.automaton(), max(200, min(1000, 2**15 // subject.length))
    if declared is None or not has_ids(examples := subject.examples(count)):
        raise NotApplicable("the task has no automaton over token ids.")
    truth, longest = Machine.of(declared), LONG
    try:
        rows = with_rows(subject.task, examples).inputs[0]
        require_length("the model", subject.model, rows, longest)
    except NotApplicable:
        longest = min(subject.length, LONG)
    rng, short = np.random.default_rng(jax.random.key_data(subject.key).tolist()), min(32, longest)
    positions = affordable(subject.model, _TESTED_POSITIONS)
    inputs = [
        np.asarray(examples.inputs)[:, :longest],
        walks(truth, rng, positions // short, short),
        walks(truth, rng, positions // short, short, odd=True),
        walks(truth, rng, positions // (4 * LONG), longest, odd=True),
        walks(truth, rng, max(128, positions // LONG), longest),
    ]
    network = Network(subject.model, truth, longest)
    tests = [(words, network.run(words)) for words in inputs]
    network.allow(MAX_POSITIONS, seconds)
    machine, tested = _learn(network, tests, max_states), (longest, sum(x.size for x in inputs))
    if machine is None:
        return Extraction(None, False, _listed(_stray(truth, tests)), None, *tested)
    machine, (words, answers) = machine.minimal(), tests[-1]
    left, asked = (
        np.maximum.accumulate(x, 1) for x in (machine.run(words) != answers, answers >= 0)
    )
    kept = 1 - left.sum(0) / np.maximum(asked.sum(0), 1)
    holds, differs = int(np.argmin([*(kept >= KEPT), False])), machine.difference(truth)
    found = (len(machine), differs is None, _listed(differs), holds, *tested)
    return Extraction(*found, _listed(_stray(machine, tests)), machine, kept)


def _learn(network: Network, tests: list[tuple[Words, Words]], cap: int) -> Machine | None:
    """The machine that passes every test or, failing that, the first that fits the task's examples.

    A network that drifts has no exact machine, but may well have learned one.
    """
    learner, nearly = Learner(network.last, network.truth.answers.shape[1], cap), None
    with suppress(OutOfBudget):
        while True:
            machine = learner.machine()
            # Where the machine differs from the task's, it must be the network that does.
            wrong = machine.difference(network.truth)
            if wrong and learner.answers([wrong])[0] == machine.run(np.array([wrong]))[0, -1]:
                wrong = None
            if not wrong:
                examples, answers = tests[0]
                if nearly is None and (machine.run(examples) == answers).all(1).mean() >= KEPT:
                    nearly = machine
                if not (wrong := _stray(machine, tests[:1]) or _stray(machine, tests)):
                    return machine
            learner.refine(machine, wrong)
    return nearly


def _stray(machine: Machine, tests: list[tuple[Words, Words]]) -> Word | None:
    found = (first_difference(words, machine.run(words), answers) for words, answers in tests)
    return min(filter(None, found), key=len, default=None)


def _listed(word: Word | None) -> list[int] | None:
    return None if word is None else list(word)


def automaton(subject: Subject) -> Finding:
    """The finite machine that the model runs, and whether it is the task's."""
    found = _extract(subject, MAX_STATES, MAX_SECONDS)
    values = {name: x for name, x in vars(found).items() if name not in ("machine", "kept")}
    figures = {}
    if found.machine and found.kept is not None:
        figures["automaton"] = partial(machine_figures.diagram, found.machine)
        figures["holds"] = partial(machine_figures.keeping, found.kept, subject.length)
    return Finding({"automaton": values}, _words(found), figures, decisive=True)


def _spelled(word: list[int]) -> str:
    return " ".join(map(str, word)) if len(word) <= 24 else f"an input of {len(word)} tokens"


def _words(found: Extraction) -> str:
    if found.states is None:
        errs = f" It errs on {_spelled(found.counterexample)}." if found.counterexample else ""
        return (
            f"No small machine fits it, within {MAX_STATES} states, {MAX_SECONDS:.0f} s and "
            f"questions of {MAX_POSITIONS:,} tokens.{errs}"
        )
    outcome = "proved equal to the task's"
    if found.counterexample:
        outcome = f"not the task's: it and the network both err on {_spelled(found.counterexample)}"
    runs, keeps = "It runs", f"on every input tried, up to length {found.tested_to_length}"
    if found.stray:
        runs = "On the task's examples it runs"
        keeps = (
            f"on {KEPT:.0%} of random inputs up to length {found.holds_to_length}, and the "
            f"shortest input found on which it strays has {len(found.stray)} tokens"
        )
    return (
        f"{runs} a machine of {found.states} state{'s' * (found.states > 1)}, which is {outcome}. "
        f"The network keeps to that machine {keeps}. The comparison is about the extracted "
        f"machine, which was only tested against the network, on {found.tested_positions:,} tokens."
    )
