"""Values and gradients on a batch that is split. `test_meshes.py` runs this on two devices."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from backbones import blank, every_call, randomised
from support import assert_close

from zoo import ops
from zoo.ops import triangle

SPLIT = jax.P("batch")


@pytest.fixture
def mesh():
    assert jax.device_count() == 2
    return jax.make_mesh((2,), ("batch",))


@pytest.mark.parametrize("by_hand", [True, False], ids=["shard_map", "explicit"])
def test_each_example_has_its_own_ids_masks_and_positions(mesh, by_hand):
    pattern = "attention+rg-lru+deltaproduct"
    model = randomised(blank("stack", pattern=pattern, layers=3, hidden_size=8), np.float32)
    ids, positions = np.random.default_rng(0).integers(5, size=(2, 2, 5), dtype=np.int32)
    valid = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], bool)
    reset = np.array([[0, 0, 0, 0, 0], [0, 0, 0, 1, 0]], bool)

    def loop(ids):
        return oracles.run(model, np.eye(5)[ids])

    whole, zeros = [loop(row) for row in ids], np.zeros((1, 5))
    masked = [
        np.concatenate([loop(ids[0, :3]), zeros, zeros]),
        np.concatenate([zeros, loop(ids[1, 1:3]), loop(ids[1, 3:])]),
    ]
    wanted = np.array([(whole[i], masked[i], whole[i][positions[i]]) for i in range(2)])
    function = jax.vmap(every_call, (None, 0, 0, 0, 0))
    with jax.set_mesh(mesh):
        function = jax.shard_map(function, out_specs=SPLIT) if by_hand else function
        found = jax.jit(function)(model, *jax.device_put((ids, valid, reset, positions), SPLIT))
    assert [shard.data.shape for shard in found.addressable_shards] == [(1, 3, 5, 5)] * 2
    assert_close(found, wanted, 1e-4)


def test_the_embeddings_gradient_sums_over_the_devices(mesh):
    model = randomised(blank("stack", pattern="diagonal", layers=1, hidden_size=8), np.float32)
    ids = np.random.default_rng(0).integers(5, size=(2, 5), dtype=np.int32)
    apply = jax.vmap(lambda model, ids: model(ids), (None, 0))

    def gradient(function, ids):
        return jax.jit(jax.grad(lambda model, ids: jnp.sin(function(model, ids)).sum()))(model, ids)

    wanted = gradient(apply, ids)
    with jax.set_mesh(mesh):
        for function in (apply, jax.shard_map(apply, out_specs=SPLIT)):
            assert_close(gradient(function, jax.device_put(ids, SPLIT)), wanted, 1e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("length", [8, 70])
def test_the_delta_rule_is_differentiable(mesh, monkeypatch, platform, length):
    monkeypatch.setattr(triangle, "current_platform", lambda: platform)
    xs = np.random.default_rng(0).uniform(size=(2, length, 3)) / 2

    @jax.vmap
    def apply(x):
        return ops.matrix_recurrence(x, x, x, x[:3], beta=x[:, 0])[1]

    def gradient(function, xs):
        return jax.jit(jax.grad(lambda xs: function(xs).sum()))(xs)

    wanted = gradient(apply, xs)
    with jax.set_mesh(mesh):
        for function in (apply, jax.shard_map(apply, out_specs=SPLIT)):
            assert_close(gradient(function, jax.device_put(xs, SPLIT)), wanted, 1e-5)
