"""Dropout in the backbone and in plugins."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from backbones import IDS, ROWS, Map, paths
from support import KEY, assert_close, on_jax, random_model

import zoo
from zoo.layers import Stack
from zoo.layers.dropout import Dropout
from zoo.model import (
    has_dropout,
    with_dropout,
)

BARE = {"norm": False, "skip": False}


def test_dropout_adds_no_leaf_and_is_off_without_a_key():
    plain, model = (on_jax(random_model("gru", 5, dropout=rate)) for rate in (0.0, 0.5))
    assert paths(model) == paths(plain)
    assert has_dropout(model) and not has_dropout(plain) and not has_dropout(Dropout(0.0))
    assert with_dropout(plain, KEY) is plain
    assert_close(model(ROWS), oracles.run(random_model("gru", 5), ROWS), 1e-5)


@pytest.mark.parametrize("inputs", [IDS, ROWS], ids=["ids", "rows"])
def test_dropout_masks_the_embedding_and_each_blocks_output(x64, inputs):
    model = with_dropout(random_model("elman", 5, layers=2, dropout=0.25, **BARE), KEY)
    dropouts = [model.embedding_dropout, *(block.dropout for block in model.blocks)]
    first, *masks = (np.asarray(dropout(jnp.ones((7, 8)))) for dropout in dropouts)
    assert len({mask.tobytes() for mask in (first, *masks)}) == 3
    hs = first * [oracles.linear(model.embedding, np.append(row, 1)) for row in ROWS]
    for block, mask in zip(model.blocks, masks, strict=True):
        hs = mask * oracles.run(block.layer, hs)
    wanted = np.array([oracles.linear(model.readout, h) for h in hs])
    assert_close(on_jax(model)(inputs), wanted, 1e-10)


def test_dropout_spares_the_skip_connection():
    model = Stack(5, 5, lambda _: Map(), key=KEY, hidden_size=4, skip=True, dropout=0.5)
    ys = with_dropout(model.blocks[0], KEY)(jnp.ones((50, 4)))
    assert set(np.unique(ys)) == {1.0, 3.0}


def test_each_example_and_each_dropout_in_a_plugin_draws_its_own_mask():
    shared = Dropout(0.25)

    def masks(key):
        tree = with_dropout({"near": shared, "far": [(shared,)]}, key)
        return jnp.stack([part(jnp.ones(20_000)) for part in (tree["near"], tree["far"][0][0])])

    found = np.asarray(jax.jit(jax.vmap(masks))(jax.random.split(KEY))).reshape(4, -1)
    np.testing.assert_allclose(np.unique(found), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_allclose((found == 0).mean(1), 0.25, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(found), np.eye(4), atol=0.035)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_scan_masked_draws_a_mask_for_each_position(make_key):
    model = Stack(5, 5, lambda _: Map(), key=KEY, hidden_size=4, dropout=0.25)

    @jax.jit
    def masks(key):
        block = with_dropout(model.blocks[0], key)
        return zoo.scan_masked(block, None, jnp.ones((4, 20_000)), np.ones(4, bool))[1]

    found = np.asarray(masks(make_key(0)))
    np.testing.assert_allclose(np.unique(found), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_allclose((found == 0).mean(1), 0.25, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(found), np.eye(4), atol=0.035)
    np.testing.assert_array_equal(masks(make_key(0)), found)
