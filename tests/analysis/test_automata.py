"""Extracting a machine, from networks that are built by hand to run a known one."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, RunningSum

import zoo
from zoo.analysis import NotApplicable, analyze, extract_automaton
from zoo.analysis.lstar import LStar, Machine

S3 = zoo.create_task("word-problem", key=KEY, group="S3")
TABLE = S3.automaton().transitions


class Tabled(zoo.SequenceModel):
    """A linear RNN whose state is an automaton's, as a one-hot vector."""

    moves: jax.Array
    answers: jax.Array
    in_size: int = eqx.field(static=True)

    def __init__(self, transitions, outputs, classes):
        self.moves = jax.nn.one_hot(np.transpose(transitions), len(outputs))
        self.answers, self.in_size = jax.nn.one_hot(outputs, classes), len(transitions[0])

    def init_state(self):
        return jax.nn.one_hot(0, len(self.answers))

    def scan(self, state, xs):
        def advance(state, x):
            return (state := state @ jnp.tensordot(x, self.moves, 1)), state @ self.answers

        return jax.lax.scan(advance, state, xs)


def errs_after(run):
    """S3, but for a wrong answer whenever the last tokens are this run."""

    def matched(tokens):
        return max(n for n in range(len(run) + 1) if not n or tokens[-n:] == run[:n])

    states = list(itertools.product(range(6), range(len(run) + 1)))
    moves = [
        [states.index((TABLE[g, t], matched([*run[:n], t]))) for t in range(6)] for g, n in states
    ]
    return Tabled(moves, np.array([(g + (n == len(run))) % 6 for g, n in states]), 6)


class Drifting(zoo.SequenceModel):
    """S3 until the tokens add up to the limit, and noise from then on."""

    limit: jax.Array
    in_size = 6

    def init_state(self):
        return None

    def scan(self, state, xs):
        ids, exact = xs.argmax(1), Tabled(TABLE, np.arange(6), 6)(xs)
        noise = jax.nn.one_hot(((ids + 1) * jnp.arange(1, len(ids) + 1) ** 2).cumsum() // 7 % 6, 6)
        return state, jnp.where((ids.cumsum() < self.limit)[:, None], exact, noise)


def errs(model, task, word):
    return int(model(np.array(word))[-1].argmax()) != task.automaton().run(word)[-1]


def test_a_redundant_network_gives_the_six_states_and_its_parts_are_found():
    # Each element comes twice, once for each parity of the position.
    moves = np.concatenate([TABLE + 6, TABLE])
    found = analyze(Tabled(moves, np.arange(12) % 6, 6), S3)
    wanted = {"states": 6, "equivalent": True, "counterexample": None, "holds_to_length": 512}
    assert wanted.items() <= found.automaton.items() and found.automaton["stray"] is None
    assert "proved equal" in found.verdict and "only tested against the network" in found.verdict
    assert found.kept["sought"] == "state" and found.kept["scores"] == {"state (12)": 1}
    # Permutations have roots of unity, here of orders up to 6.
    assert list(found.transitions.values()) == pytest.approx([1, -1, np.sqrt(3) / 2])
    assert {"automaton", "holds", "kept", "transitions", "states"} <= found.figures.keys()
    for draw in found.figures.values():
        draw().canvas.draw()


@pytest.mark.slow
@pytest.mark.parametrize("run", [[4] * 9, [1, 2, 3, 4, 5, 1]])
def test_a_rare_error_gets_a_no_and_a_shortest_true_counterexample(run):
    found = extract_automaton(model := errs_after(run), S3)
    assert found.equivalent is False and found.counterexample == run and errs(model, S3, run)
    assert found.states > 6


@pytest.mark.slow
def test_a_network_that_drifts_has_its_machine_and_a_length_to_which_it_holds():
    found = extract_automaton(model := Drifting(jnp.array(250.0)), S3)
    assert (found.states, found.equivalent) == (6, True) and errs(model, S3, found.stray)
    # A token adds 2.5 on average, so one sequence in a hundred has reached the limit near 85.
    assert 78 <= found.holds_to_length <= 92


@pytest.mark.slow
def test_past_the_cap_there_is_no_small_machine():
    for model, caps in ((Drifting(jnp.array(9.0)), {}), (errs_after([1]), {"max_states": 3})):
        found = extract_automaton(model, S3, **caps)
        assert (found.states, found.equivalent, found.holds_to_length) == (None, False, None)
        assert errs(model, S3, found.counterexample)
    assert extract_automaton(errs_after([1]), S3, seconds=1e-9).states is None


@pytest.mark.parametrize(
    ("name", "options", "states"),
    [
        ("dyck", {"kinds": 2, "depth": 3}, 15),
        ("word-problem", {"group": "S4", "generators": "swaps", "scored": "last"}, 24),
    ],
)
@pytest.mark.slow
def test_tasks_that_refuse_some_tokens_or_ask_for_few_answers(name, options, states):
    task = zoo.create_task(name, key=KEY, **options)
    machine = task.automaton()
    found = extract_automaton(Tabled(machine.transitions, machine.outputs, task.out_size), task)
    assert (found.states, found.equivalent, found.stray) == (states, True, None)


def test_a_task_without_an_automaton_is_declined():
    with pytest.raises(NotApplicable, match="no automaton"):
        extract_automaton(zoo.create_model("gru", 1, 1, key=KEY), RunningSum(key=KEY))


@pytest.mark.parametrize("seed", range(20))
def test_learning_minimising_and_comparing_agree_with_trying_every_input(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        Machine(rng.integers(5, size=(5, 2)), rng.integers(7, size=(5, 2)) // 6) for _ in "ab"
    )
    words = np.array(list(itertools.product(range(2), repeat=10)))
    unlike = (first.run(words) != second.run(words)).any(0)
    difference = first.difference(second)
    assert (len(difference) if difference else None) == (
        unlike.argmax() + 1 if unlike.any() else None
    )

    learner = LStar(lambda asked: [first.run(np.array([w])).item(-1) for w in asked], 2, 99)
    while wrong := (learned := learner.hypothesis()).difference(first):
        learner.refine(learned, wrong)
    assert (learned.minimal().run(words) == first.run(words)).all()
    prefixes = [p for n in range(5) for p in itertools.product(range(2), repeat=n)]
    futures = {
        first.run(np.hstack([np.tile(p, (32, 1)), words[:32, 5:]]).astype(int))[:, -5:].tobytes()
        for p in prefixes
    }
    assert len(learned.minimal()) == len(futures)
