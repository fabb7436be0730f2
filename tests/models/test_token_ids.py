"""Token ids as inputs, and tied weights."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from backbones import IDS, POSITIONS, ROWS, Map, blank
from support import KEY, Leaky, assert_close, random_model

import zoo
from zoo.layers import Stack
from zoo.model import (
    as_inputs,
    outputs_at,
    parameter_count,
)


class Argmax(zoo.SequenceModel):
    """Its outputs are finite whatever the inputs."""

    in_size = 5

    def init_state(self):
        return None

    def scan(self, state, xs):
        return state, jnp.eye(5)[xs.argmax(1)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gru", {"norm": False, "skip": False}),  # On vectors, the embedding is folded into it.
        ("lru", {"layers": 2, "mlp_ratio": 2, "norm": True, "skip": True}),
        ("gated-rnn", {}),
        ("gated-rnn", {"mlp_ratio": 1}),
        ("linear-attention", {}),
    ],
)
def test_ids_mean_one_hot_rows_in_every_call(x64, name, options):
    model = random_model(name, 5, 2, **options)

    @jax.jit
    def calls(model, ids, positions):
        start, padded = model.init_state(), jnp.concatenate([jnp.array([-1, 99]), ids])
        state, first = model.scan(start, ids[:-1])
        return (
            model(ids.astype(jnp.uint8)),
            jnp.concatenate([first, model.step(state, ids[-1])[1][None]]),
            zoo.scan_masked(model, start, padded, np.arange(9) >= 2)[1][2:],
            outputs_at(model, ids, positions),
            outputs_at(model, ROWS, positions),
        )

    with jax.numpy_dtype_promotion("strict"):
        found = calls(model, IDS, POSITIONS)
    wanted = oracles.run(model, ROWS)
    assert_close(found, [wanted] * 3 + [wanted[POSITIONS]] * 2, 1e-10)


def tied_oracle(p, rows):
    hs = rows @ p.embedding.weight
    for block in p.blocks:
        hs = oracles.run(block.layer, [oracles.rms(block.norm, h) for h in hs]) + block.skip * hs
    return np.array([p.embedding.weight @ oracles.rms(p.norm, h) for h in hs])


@pytest.mark.parametrize(("tie", "oracle"), [(False, oracles.run), (True, tied_oracle)])
def test_gathered_values_and_gradients_match_a_numpy_loop(x64, tie, oracle):
    model = random_model("elman", 5, 5, tie=tie, mlp_ratio=1, norm=True, skip=True)
    rng = np.random.default_rng(2)
    direction = jax.tree.map(lambda w: rng.normal(size=w.shape), model)
    weights = rng.normal(size=(4, 5))

    def moved(by):
        nearby = jax.tree.map(lambda w, d: w + by * d, model, direction)
        return (oracle(nearby, ROWS)[POSITIONS] * weights).sum()

    def loss(model):
        ys = jax.vmap(outputs_at, (None, 0, 0))(model, IDS[None], POSITIONS[None])
        return (ys[0] * weights).sum(), (model(IDS), model(ROWS))

    gradient, outputs = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert_close(outputs, [oracle(model, ROWS)] * 2, 1e-10)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((moved(1e-7) - moved(-1e-7)) / 2e-7, rel=1e-5)


def test_a_tied_embedding_is_the_only_matrix_and_starts_at_one_over_root_width():
    model = Stack(500, 500, lambda _: Map(), key=KEY, hidden_size=16, tie=True)
    assert parameter_count(model) == 500 * 16
    assert model.embedding.weight.std() == pytest.approx(0.25, rel=0.03)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gru", {"hidden_size": 128}), ("gru", {"tie": True}), ("gated-rnn", {"layers": 2})],
)
def test_nothing_holds_the_vocabulary_at_every_position(name, options):
    model = blank(name, 101, 101, mlp_ratio=3, **{"hidden_size": 8, "layers": 1} | options)

    def program(inputs):
        loss = jax.grad(lambda model: outputs_at(model, inputs, POSITIONS).sum())
        return str(jax.make_jaxpr(loss)(model))

    on_ids = program(np.arange(37))
    assert "[37,101]" in program(np.eye(101, dtype=np.float32)[:37])
    assert "[37,101]" not in on_ids and "[37,102]" not in on_ids
    if name == "gru":
        inner = len(model.blocks[-1].layer.recurrence.up.weight)
        assert f"[4,{inner}]" in on_ids and f"[37,{inner}]" not in on_ids


def test_a_subclass_that_overrides_scan_gets_rows_and_is_not_bypassed():
    class Residual(Stack):
        def scan(self, state, xs):
            state, ys = super().scan(state, xs)
            return state, ys + xs

    plain, own = (kind(5, 5, lambda _: Map(), key=KEY, hidden_size=4) for kind in (Stack, Residual))
    wanted = np.asarray(plain(ROWS)) + ROWS
    assert_close((own(IDS), outputs_at(own, IDS, POSITIONS)), (wanted, wanted[POSITIONS]), 1e-6)
    assert as_inputs(plain, IDS, 5) is IDS and as_inputs(own, ROWS, 5) is ROWS
    np.testing.assert_array_equal(as_inputs(own, IDS, 5), ROWS)


def test_a_plugin_without_in_size_needs_to_be_told_it():
    model = Leaky(5, 2, key=KEY)
    with pytest.raises(zoo.ZooError, match="Leaky has no in_size"):
        model(IDS)
    np.testing.assert_array_equal(as_inputs(model, IDS, 5), ROWS)
    assert_close(outputs_at(model, IDS, POSITIONS, 5), model(ROWS)[POSITIONS], 1e-6)


@pytest.mark.parametrize("bad", [-1, 5])
@pytest.mark.parametrize("kind", ["stack", "tied", "plugin"])
def test_an_id_out_of_range_is_an_error_or_nan(kind, bad):
    forgetful = Map(jnp.nan_to_num)
    model = Stack(5, 5, lambda _: forgetful, key=KEY, hidden_size=4, tie=kind == "tied")
    model = Argmax() if kind == "plugin" else model
    ids, state = np.array([1, 2, bad]), model.init_state()
    calls = [
        lambda ids: model(ids)[2],
        lambda ids: model.step(state, ids[2])[1],
        lambda ids: zoo.scan_masked(model, state, ids, np.array([False, True, True]))[1][2],
        lambda ids: outputs_at(model, ids, np.array([0])),
    ]
    for call in calls:
        with pytest.raises(zoo.ZooError, match=f"token id {bad} is outside the range 0 to 4"):
            call(ids)
    traced = jax.jit(lambda ids: [call(ids) for call in calls])
    assert all(np.isnan(ys).all() for ys in traced(ids))
    assert all(np.isfinite(ys).all() for ys in traced(np.array([1, 2, 4])))
    padded = zoo.scan_masked(model, state, ids, [True, True, False])[1]
    assert_close(padded, np.pad(model(ids[:2]), [(0, 1), (0, 0)]), 1e-6)


def test_bytes_are_ids_and_a_python_integer_is_one():
    model = Stack(256, 2, lambda _: Map(), key=KEY, hidden_size=4)
    table = np.asarray(model.embedding.weight)
    wanted = np.asarray(model.readout.weight) @ (table[:, 255] + table[:, 256])
    assert_close(jax.jit(lambda ids: model(ids))(np.array([255], np.uint8))[0], wanted, 1e-5)
    assert_close(model.step(model.init_state(), 255)[1], wanted, 1e-5)


def test_bad_ids_and_positions_are_named():
    model = Argmax()
    with pytest.raises(TypeError, match=r"ids of shape \(time,\).*\(2, 7\).*vmap"):
        model(np.stack([IDS, IDS]))
    with pytest.raises(TypeError, match="at least one position"):
        model(IDS[:0])
    with pytest.raises(TypeError, match=r"'positions'.*float"):
        outputs_at(model, IDS, np.ones(2))
    with pytest.raises(zoo.ZooError, match="position 7 is outside the range 0 to 6"):
        outputs_at(model, IDS, np.array([7]))
    ys = jax.jit(lambda positions: outputs_at(model, IDS, positions))(np.array([-1, 6, 7]))
    assert np.isnan(ys).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("pattern", ["attention", "deltanet"])
def test_a_traced_id_out_of_range_leaves_the_earlier_outputs(pattern):
    model = random_model("stack", 5, 2, np.float32, pattern=pattern)
    ys = np.asarray(jax.jit(lambda model, ids: model(ids))(model, np.array([*IDS, -1, 0])))
    assert_close(ys[:7], oracles.run(model, ROWS), 1e-5)
    assert np.isnan(ys[7:]).all()
