"""The tasks of the card, each replayed token by token in plain Python."""

import collections
import itertools
import math

import jax
import numpy as np
import pytest
from support import KEY, assert_close

import zoo
import zoo.config
from zoo.task import example_outline


def examples(name, count=16, **options):
    task = zoo.create_task(name, key=KEY, **options)
    batch = jax.jit(jax.vmap(lambda key: task.sample(key)))(jax.random.split(KEY, count))
    return task, list(zip(*(x.tolist() for x in jax.tree.leaves(batch)), strict=True))


def replay(tokens, targets, weights):
    """Check rounds of key, value and query. Yield the dictionary and the query's weight."""
    memory = {}
    for start in range(0, len(tokens), 3):
        key, value, query = tokens[start : start + 3]
        assert 32 <= key < 80 and 0 <= value < 16 and weights[start : start + 2] == [0, 0]
        memory[key] = value
        assert targets[start + 2] == memory[query]
        yield memory, weights[start + 2]


@pytest.mark.parametrize("overwrites", [0, 3])
def test_growing_recall_asks_for_the_latest_value_at_a_load_that_the_position_gives(overwrites):
    _, rows = examples("growing-recall", length=144, overwrites=overwrites)
    for row in rows:
        for index, (memory, weight) in enumerate(replay(*row)):
            assert len(memory) == min(index + 1, 4 + max(index - 3, 0) // (overwrites + 1))
            assert weight == pytest.approx(1 / (len(memory) + 2))
    # Queries reach old and new keys alike.
    ages = [list(dict.fromkeys(x[::3])).index(q) for x, _, _ in rows for q in x[-10::3]]
    assert np.mean(ages) / len(memory) == pytest.approx(0.46, abs=0.12)


@pytest.mark.parametrize("writes", [0, 0.25])
def test_flip_flop_fills_its_registers_and_then_mostly_distracts(writes):
    _, rows = examples("flip-flop", length=120, writes=writes)
    for row in rows:
        assert [weight for _, weight in replay(*row)] == [1] * 40
    tokens = np.array([row[0] for row in rows]) - 32
    assert (tokens[:, :24:3] == np.arange(8)).all() and set(tokens[:, 2::3].flat) == set(range(8))
    assert (tokens[:, 24::3] < 8).mean() == pytest.approx(writes, rel=0.25)


def test_two_hops_follow_a_name_to_its_key_and_its_value():
    for tokens, targets, weights in examples("two-hops", length=144)[1]:
        values, links = {}, {}
        for count, start in enumerate(range(0, 144, 12), 1):
            key, value, name, link, *queries = tokens[start : start + 12]
            values[key], links[name] = value, link
            assert len(values) == len(links) == count and not values.keys() & links.keys()
            answers = [values[link], *(values[links[query]] for query in queries)]
            assert targets[start + 3 : start + 12] == answers
            assert weights[start : start + 12] == pytest.approx([0] * 3 + [1 / (count + 2)] * 9)


def test_markov_draws_from_the_dirichlet_mixture_and_bayes_is_its_posterior():
    options = {"symbols": 2, "order": 1, "concentration": 0.3, "length": 3}
    _, rows = examples("markov", 20_000, **options)
    seen = collections.Counter((*tokens, targets[-1]) for tokens, targets, _ in rows)
    ones = np.random.default_rng(0).beta(0.3, 0.3, (2, 200_000))  # P(1 | context) in each chain
    for string in itertools.product((0, 1), repeat=4):
        moves = zip((0, *string), string, strict=False)
        chance = math.prod(ones[a] if b else 1 - ones[a] for a, b in moves).mean()
        assert seen[string] / 20_000 == pytest.approx(chance, abs=0.012)

    task, ((tokens, targets, _),) = examples("markov", 1, symbols=5, order=2, concentration=0.2)
    assert tokens[1:] == targets[:-1]
    found = jax.nn.softmax(task.baselines()["bayes"](jax.nn.one_hot(np.array(tokens), 80)))
    counts, padded = np.full((5, 5, 5), 0.2), [0, 0, *tokens]
    for at in range(48):
        counts[tuple(padded[at : at + 3])] += 1
        after = counts[tuple(padded[at + 1 : at + 3])]
        assert_close(found[at, :5], after / after.sum(), 1e-5)


def test_running_product_follows_cups_that_are_swapped():
    task, rows = examples("running-product", group="S3", generators="swaps")
    orders = list(itertools.permutations(range(3)))
    for tokens, targets, weights in rows:
        cups = (0, 1, 2)
        for token, target in zip(tokens, targets, strict=True):
            assert sum(a != b for a, b in enumerate(orders[token])) <= 2
            cups = tuple(cups[i] for i in orders[token])
            assert orders[target] == cups
        assert task.automaton().run(tokens) == targets
        assert weights == pytest.approx(1 / np.arange(3, 51))
    assert task.automaton().transitions.shape == (6, task.in_size)


@pytest.mark.parametrize(
    ("name", "options", "digest"),
    [
        ("growing-recall", {"overwrites": 3}, "ff4861ee8485"),
        ("flip-flop", {}, "9da59042ab8e"),
        ("two-hops", {}, "292e47ab6e73"),
        ("markov", {}, "12f1cf806e0a"),
        ("running-product", {"group": "S3", "generators": "swaps"}, "c8f759a82f6b"),
    ],
)
def test_they_draw_the_data_that_the_leaderboard_was_trained_on(name, options, digest):
    tokens = [row[:2] for row in examples(name, **options)[1]]
    assert zoo.config.digest(tokens)[:12] == digest


def test_they_have_one_shape_so_that_a_model_compiles_once():
    names = ["growing-recall", "flip-flop", "two-hops", "markov", "running-product"]
    first, *others = (
        (task.in_size, task.out_size, task.objective, jax.tree.leaves(example_outline(task)))
        for task in (zoo.create_task(name, key=KEY) for name in names)
    )
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        ("growing-recall", {"length": 50}, "multiple of 3"),
        ("growing-recall", {"length": 147}, "vocab_size must be at least 81"),
        ("growing-recall", {"overwrites": -1}, "from 0 to length"),
        ("flip-flop", {"registers": 17}, "from 1 to 16"),
        ("flip-flop", {"writes": 2}, "from 0 to 1"),
        ("two-hops", {"length": 156}, "names must be at least 13"),
        ("two-hops", {"names": 25}, "32 \\+ 2 × names"),
        ("markov", {"order": 10**9}, "at most 4,096"),
        ("markov", {"length": 10**9}, "up to 16,384"),
        ("running-product", {"group": "A5"}, "at most 32 elements"),
        ("running-product", {"vocab_size": 6}, "above 32"),
    ],
)
def test_impossible_settings_are_refused_with_their_rule(name, options, rule):
    with pytest.raises(zoo.ZooError, match=rule):
        zoo.create_task(name, key=KEY, **options)
