"""The state-tracking tasks, against oracles that read only the inputs."""

import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, strict_json, tiered

import zoo
from zoo.training import Recipe, Stage
from zoo.training.assessment import repeated_share, sequences
from zoo.training.batches import draw
from zoo.training.compiling import run_once
from zoo.training.scoring import measure, measure_baselines

ORDERS = {"Z2": 2, "Z60": 60, "S3": 6, "S4": 24, "A5": 60, "S5": 120}


def sample(name, count=1024, **options):
    task = zoo.create_task(name, key=KEY, **options)
    return task, jax.device_get(run_once(draw)(task, KEY, count))


def ends(batch):
    return batch.weights.shape[1] - batch.weights[:, ::-1].argmax(1)


@pytest.mark.parametrize("group", ORDERS)
def test_the_tables_are_groups(group):
    table = zoo.create_task("word-problem", key=KEY, group=group).automaton().transitions
    elements = np.arange(ORDERS[group])
    assert (table[0] == elements).all() and (table[:, 0] == elements).all()
    assert (np.sort(table, 1) == elements).all()  # Closed, and with inverses.
    assert (table[table] == table[:, table]).all()
    assert (table == table.T).all() == group.startswith("Z")


def test_a5_is_told_from_z60_by_the_orders_of_its_elements():
    machine = zoo.create_task("word-problem", key=KEY, group="a5").automaton()
    orders = Counter(machine.run([element] * 5).index(0) + 1 for element in range(60))
    assert orders == {1: 1, 2: 15, 3: 20, 5: 24}


def rearrange(degree):
    orders = list(itertools.permutations(range(degree)))

    def answer(tokens):
        cups = list(range(degree))
        for token in tokens:
            cups = [cups[place] for place in orders[token]]
        return orders.index(tuple(cups))

    return answer


def calculate(modulus):
    symbols = [*map(str, range(modulus)), *"+-*=()"]

    def answer(tokens):
        *expression, last = (symbols[token] for token in tokens)
        assert last == "="
        return eval(" ".join(expression)) % modulus

    return answer


def innermost(tokens, kinds=3, depth=3):
    stack = []
    for token in tokens:
        if token < kinds:
            stack.append(token)
        else:
            assert stack.pop() == token - kinds
        assert len(stack) <= depth
    return stack[-1] if stack else None


ORACLES = [
    ("word-problem", {"min_length": 3}, rearrange(3), range(3, 13)),
    ("word-problem", {"group": "S4", "generators": "swaps"}, rearrange(4), [12]),
    ("word-problem", {"group": "Z2", "scored": "last"}, lambda x: sum(x) % 2, range(1, 13)),
    (
        "word-problem",
        {"group": "Z9", "generators": "steps", "scored": "last", "min_length": 4},
        lambda x: (x.count(1) - x.count(8)) % 9,
        range(4, 13),
    ),
    ("modular-arithmetic", {"modulus": 6, "min_length": 3}, calculate(6), range(4, 13, 2)),
    ("modular-arithmetic", {"brackets": True, "length": 30}, calculate(5), range(2, 31)),
    # A word's last bracket leaves nothing open, and is not scored.
    ("dyck", {"kinds": 3, "depth": 3}, innermost, range(1, 12, 2)),
]


@pytest.mark.parametrize(
    ("name", "options", "oracle", "lengths"),
    tiered(ORACLES, quick=[ORACLES[0], ORACLES[4], ORACLES[6]]),
)
def test_an_oracle_is_perfect_and_the_best_constant_scores_0(name, options, oracle, lengths):
    task, batch = sample(name, 4096, **{"length": 12} | options)
    assert set(ends(batch)) == set(lengths)
    machine, places = task.automaton(), np.argwhere(batch.weights[:200])
    assert (machine is None) == ("brackets" in options)
    for row, place in places:
        seen = batch.inputs[row, : place + 1].tolist()
        assert oracle(seen) == batch.targets[row, place]
        assert machine is None or machine.run(seen)[-1] == batch.targets[row, place]
    answers = batch.targets[batch.weights > 0]
    shares = np.bincount(answers, minlength=task.out_size) / len(answers)
    np.testing.assert_allclose(task.frequencies, shares, atol=0.02)
    constant = np.eye(task.out_size)[np.full(len(answers), np.argmax(task.frequencies))]
    assert abs(task.objective(constant, answers)["scaled_accuracy"].mean()) < 0.03
    assert (task.objective(np.eye(task.out_size)[answers], answers)["scaled_accuracy"] == 1).all()


def test_the_class_frequencies_of_short_expressions_are_exact():
    task = zoo.create_task("modular-arithmetic", key=KEY, min_length=6, length=6)
    expressions = itertools.product("01234", "+-*", "01234", "+-*", "01234")
    counts = np.bincount([eval("".join(symbols)) % 5 for symbols in expressions])
    np.testing.assert_allclose(task.frequencies, counts / counts.sum())
    assert counts.argmax() == 0 and counts[0] > 1.1 * counts[1]


def test_dyck_words_are_balanced_and_scored_wherever_a_bracket_is_open():
    _, batch = sample("dyck", 200, kinds=3, depth=3, length=12)
    for tokens, weights, end in zip(batch.inputs, batch.weights, ends(batch), strict=True):
        tops = [innermost(tokens[:count]) for count in range(1, end + 2)]
        assert tops[-1] is None and [top is not None for top in tops] == list(weights[: end + 1])


def test_swaps_are_the_identity_and_the_transpositions():
    task, batch = sample("word-problem", 64, group="S5", generators="swaps")
    orders = np.array(list(itertools.permutations(range(5))))
    assert sorted((orders[np.unique(batch.inputs)] != np.arange(5)).sum(1)) == [0] + [2] * 10
    with pytest.raises(zoo.ZooError, match="the token 3 cannot come at position 1"):
        task.automaton().run([1, 3])


class ParityOfFirst(zoo.SequenceModel):
    """Right for 4 positions, and wrong from then on."""

    in_size = 2

    def init_state(self):
        return None

    def scan(self, state, xs):
        answers = jnp.cumsum(xs[:, 1]) + (jnp.arange(len(xs)) >= 4)
        return state, jax.nn.one_hot(answers.astype(int) % 2, 2)


@pytest.mark.slow
def test_a_sequence_counts_once_and_only_if_it_is_right_throughout():
    task = zoo.create_task("word-problem", key=KEY, group="Z2", min_length=1, length=10)
    scores, by_position = measure(ParityOfFirst(), task, KEY)
    baselines = {name: x.scores for name, x in measure_baselines(task, KEY).items()}
    assert abs(scores["sequence_accuracy"] - 0.4) < 3 * scores["sequence_accuracy_stderr"] < 0.02
    assert scores["accuracy"] == pytest.approx(34 / 55, abs=0.01)
    assert scores["scaled_accuracy"] == pytest.approx(2 * scores["accuracy"] - 1)
    assert baselines["chance"]["scaled_accuracy"] == baselines["chance"]["sequence_accuracy"] == 0
    assert baselines["chance"]["loss"] == pytest.approx(math.log(2))
    assert by_position["accuracy"] == [1] * 4 + [0] * 6


def test_short_examples_do_not_make_the_long_ones_seem_memorised():
    options = {"group": "Z2", "scored": "last"}
    recipe, shares = Recipe("own", (Stage("sgd", 1000, 64),)), []
    for length in (40, 6):
        task, batch = sample("word-problem", length=length, **options)
        shares.append(repeated_share(map(hash, sequences(batch)), task, 0, recipe, 1000))
    assert 0.1 < shares[0] < 0.35 and shares[1] == 1


@pytest.mark.slow
def test_negative_eigenvalues_carry_parity_past_the_training_length(cli):
    model = ["--layer", "deltanet", "-m", "layers=1", "-m", "hidden_size=16", "-m", "conv_size=0"]
    task = ["--task", "word-problem", "-t", "group=Z2", "-t", "length=12", "--eval-size", 2048]
    budget = ["--steps", 400, "--stop-at", "sequence_accuracy=1", "--out", "run"]
    assert cli("train", *model, "-m", "negative=true", *task, *budget).status == 0
    (point,) = strict_json(cli("eval", "run", "-t", "length=20", "--json").out)["curve"]
    assert point["seeds"][0]["step"] < 400 and min(point["by_position"]["0"]["accuracy"][:14]) > 0.9


def test_mqar_asks_for_the_latest_value():
    _, batch = sample("mqar", 64, pairs=4, updates=3)
    for tokens, targets, weights in zip(batch.inputs, batch.targets, batch.weights, strict=True):
        keys, values, asked = tokens[:14:2], tokens[1:14:2], weights > 0
        assert len(set(keys)) == 4 and len(set(keys[4:])) == 3 and len(set(values)) == 7
        assert sorted(tokens[asked]) == sorted(keys[:4]) and not asked[:14].any()
        latest = dict(zip(keys, values, strict=True))
        assert [latest[key] for key in tokens[asked]] == list(targets[asked])


def test_mqar_draws_its_number_of_pairs():
    _, batch = sample("mqar", 128, pairs=5, min_pairs=2)
    counts = set()
    for tokens, targets, weights in zip(batch.inputs, batch.targets, batch.weights, strict=True):
        counts.add(count := int((asked := weights > 0).sum()))
        stored = dict(tokens[: 2 * count].reshape(-1, 2).tolist())
        assert dict(zip(tokens[asked].tolist(), targets[asked].tolist(), strict=True)) == stored
        assert len(stored) == count and np.count_nonzero(tokens) == 3 * count
    assert counts == {2, 3, 4, 5}


@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        ("word-problem", {"group": "S9"}, "group must be one of Z2 to Z256, S2 to S5, A3 to A5"),
        ("word-problem", {"group": "A5", "generators": "swaps"}, "must be all in the group A5"),
        ("word-problem", {"min_length": 25}, "min_length must be from 1 to length"),
        ("word-problem", {"length": 10**9}, "length must be from 1 to 16,384"),
        ("modular-arithmetic", {"modulus": 1}, "modulus must be from 2"),
        ("modular-arithmetic", {"min_length": 7, "length": 7}, "an even length must lie"),
        ("dyck", {"kinds": 1}, "kinds must be from 2"),
        ("dyck", {"depth": 0}, "depth must be from 1"),
        ("mqar", {"min_pairs": 7}, "min_pairs must be from 1 to pairs"),
        ("mqar", {"min_pairs": 2, "updates": 1}, "updates need a fixed number of pairs"),
        ("mqar", {"updates": 7}, "updates must be from 0 to pairs"),
        ("mqar", {"updates": 5}, "2 × updates must be at most length"),
        ("mqar", {"updates": 4, "vocab_size": 16}, "since values are distinct"),
    ],
)
def test_impossible_settings_are_refused_with_their_rule(name, options, rule):
    with pytest.raises(zoo.ZooError, match=rule):
        zoo.create_task(name, key=KEY, **options)
