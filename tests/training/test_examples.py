"""A task's values: no score comes from labels or weights that mean nothing."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Leaky

import zoo


def coins(labels=(0, 1), weight=lambda key: 1.0, rows=False):
    """Coin flips that nothing predicts, so no loss is below log 2."""

    class Coins(zoo.Task):
        in_size, out_size, objective = 1, 2, zoo.CrossEntropy()

        def __init__(self, *, key): ...

        def sample(self, key):
            keys = jax.random.split(key, 3)
            targets = jax.random.choice(keys[0], jnp.array(labels), (4,))
            targets = jax.nn.one_hot(targets, 2) if rows else targets
            inputs = jax.random.normal(keys[1], (4, 1))
            return zoo.Example(inputs, targets, jnp.full(4, weight(keys[2]), float))

    zoo.register_model("leaky", Leaky)
    zoo.register_task("coins", Coins)
    return "train", "--model", "leaky", "--task", "coins"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"labels": (-1, 1)}, "the label -1 lies outside the classes 0 to 1"),
        ({"labels": (1, 2)}, "the label 2 lies outside the classes 0 to 1"),
        ({"labels": (0, 1, -100)}, "the label -100 lies outside"),
        ({"labels": (-1, 1), "rows": True}, "probabilities are negative or all zero"),
        ({"weight": lambda key: 0.0}, "all weights are 0"),
        ({"weight": jax.random.normal}, "not negative"),
    ],
)
def test_bad_values_are_refused_before_there_is_a_run(cli, settings, words):
    command = coins(**settings)
    for done in (cli(*command), cli("sweep", *command[1:])):
        assert done.status == 2 and words in done.err and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "step"), [(1, "1"), (4000, "")], ids=["scoring", "training"])
def test_a_rare_bad_label_that_slips_past_ends_the_seed_and_is_named(cli, monkeypatch, steps, step):
    monkeypatch.setattr("zoo.training.train.check_values", lambda *_: None)
    done = cli(*coins(labels=(0, 1) * 2000 + (7,)), "--steps", steps, "--batch-size", 2)
    assert done.status == 1 and f"diverged at step {step}" in done.err and "label 7" in done.err
    assert np.isnan(zoo.CrossEntropy()(np.zeros((2, 2)), np.array([-1, 2]))["loss"]).all()


@pytest.mark.slow
def test_a_batch_without_a_scored_position_is_no_loss_of_zero(cli):
    command = coins(weight=lambda key: jax.random.bernoulli(key, 0.2))
    assert (
        cli(*command, "--steps", 300, "--batch-size", 2, "--lr", 1e-3, "--out", "run").status == 0
    )
    losses = [
        json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()
    ]
    assert None in losses and np.mean([x for x in losses if x is not None]) > 0.68
