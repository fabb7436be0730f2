"""Optimisers as plugins, frozen arrays and dropout."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, Leaky, RunningSum, assert_close, strict_json

import zoo
from zoo.training.batches import draw, key_for
from zoo.training.losses import batch_loss
from zoo.training.optimizers import muon
from zoo.training.planning import plan
from zoo.training.soap import scale_by_soap

SMALL = {"task_options": {"length": 4}, "eval_size": 256}


@pytest.mark.slow
def test_an_optax_transformation_is_applied_as_it_is(tmp_path):
    optimizer = optax.chain(optax.clip(0.5), optax.rmsprop(0.02))
    result = zoo.train(Leaky, RunningSum, optimizer=optimizer, steps=10, out=tmp_path, **SMALL)
    task, model = RunningSum(key=KEY, length=4), Leaky(1, 1, key=key_for(0, "model"))
    state, gradient = (
        optimizer.init(model),
        jax.jit(jax.grad(lambda m, b: optax.l2_loss(jax.vmap(m)(b.inputs), b.targets).mean())),
    )
    for step in range(10):
        updates, state = optimizer.update(
            gradient(model, draw(task, jax.random.fold_in(key_for(0, "training"), step), 64)), state
        )
        model = eqx.apply_updates(model, updates)
    assert_close(result.seeds[0].model, model, 1e-4)
    assert result.lr is None
    with pytest.raises(zoo.ZooError, match="lr cannot reach it"):
        plan(Leaky, RunningSum, optimizer=optimizer, lr=0.1)
    with zoo.registry.provenance.one_version():
        one, same, other = (
            plan("lru", "mqar", optimizer=own).config.identity
            for own in (optimizer, optimizer, optax.chain(optax.clip(0.5), optax.rmsprop(0.03)))
        )
    assert one == same != other


@pytest.mark.slow
def test_a_function_of_the_rate_gets_the_recipes_schedule_and_decay(cli):
    Path("mine.py").write_text("from optax import adamw")
    zoo.register_model("leaky", Leaky)
    zoo.register_task("sum", RunningSum)
    job = ("train", "--model", "leaky", "--task", "sum", "-t", "length=4")
    job += ("--steps", 20, "--weight-decay", 0.5)
    for name, out in (("mine.py:adamw", "own"), ("adamw", "ours")):
        assert cli(*job, "--optimizer", name, "--out", out).status == 0
    assert_close(zoo.load("own"), zoo.load("ours"), 1e-5)
    assert cli("eval", "own").status == 0
    assert "--optimizer mine.py:adamw" in cli("resume", "own").err
    assert cli("resume", "own", "--steps", 25, "--optimizer", "mine.py:adamw").status == 0
    zoo.register_optimizer("gentle", zoo.training.Optimizer(optax.lion, lr=1e-4, summary="Lion."))
    assert plan("lru", "mqar", optimizer="Gentle").config.lr == 1e-4
    listed = {
        row["name"]: row["summary"] for row in strict_json(cli("list", "--json").out)["optimizers"]
    }
    assert listed["gentle"] == "Lion." and "momentum" in listed["muon"]


def test_soap_takes_only_its_eigenbases_from_the_first_gradient():
    grads = np.random.default_rng(0).normal(size=(5, 4, 4)).astype(np.float32)
    soap = scale_by_soap(b1=0.9, b2=0.8)
    update = jax.jit(soap.update)
    left, _, right = np.linalg.svd(np.float64(grads[0]))
    found, state = update(grads[0], soap.init(jnp.zeros((4, 4))), count=np.int32(0))
    assert not found.any()
    first = second = 0
    for count, g in enumerate(grads[1:], 1):
        found, state = update(g, state, count=np.int32(count))
        rotated = left.T @ g @ right.T
        first, second = 0.9 * first + 0.1 * rotated, 0.8 * second + 0.2 * rotated**2
        ratio = first / (1 - 0.9 ** (count + 1)) / np.sqrt(second / (1 - 0.8 ** (count + 1)))
        assert_close(found, left @ ratio @ right, 1e-3)


def test_muon_evens_out_the_singular_values_of_each_matrix():
    rng = np.random.default_rng(0)
    grads = Leaky(6, 6, key=KEY, hidden_size=6)
    spread = np.linalg.qr(rng.normal(size=(2, 6, 6)))[0] * np.geomspace(1, 30, 6)
    grads = eqx.tree_at(lambda m: m.into, grads, jnp.asarray(spread, jnp.float32))
    optimizer = muon.at(jnp.float32(0.1))
    with jax.numpy_rank_promotion("allow"):
        updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
    values = np.linalg.svd(updates.into, compute_uv=False) / (0.1 * 0.2 * 6**0.5)
    assert 0.6 < values.min() < values.max() < 1.3 and (updates.into * grads.into).sum() < 0
    assert np.all(np.asarray(updates.nu) < 0)


@pytest.mark.slow
def test_muon_trains(tmp_path):
    with jax.numpy_rank_promotion("allow"):
        (seed,) = zoo.train(
            Leaky, RunningSum, optimizer="muon", steps=400, out=tmp_path, **SMALL
        ).seeds
    assert seed.eval["loss"] < 0.1  # Predicting zero gives 1.25.


def reservoir(field):
    class Reservoir(Leaky):
        mixing: jax.Array = field()

        def __init__(self, in_size, out_size, *, key):
            Leaky.__init__(self, in_size, out_size, key=key)
            self.mixing = jnp.full((in_size, in_size), 0.7)

        def scan(self, state, xs):
            return Leaky.scan(self, state, xs @ jax.lax.stop_gradient(self.mixing))

    return Reservoir


@pytest.mark.filterwarnings("error:.*gets no gradient")
@pytest.mark.slow
def test_a_frozen_array_is_saved_but_never_changed_or_counted(tmp_path):
    settings = SMALL | {"optimizer": "adam", "weight_decay": 1e-4, "steps": 30}
    with pytest.warns(UserWarning, match=r"^mixing of .* gets no gradient.*frozen_field"):
        (decayed,) = zoo.train(
            reservoir(eqx.field), RunningSum, out=tmp_path / "a", **settings
        ).seeds
    (kept,) = zoo.train(
        model := reservoir(zoo.frozen_field), RunningSum, out=tmp_path / "b", **settings
    ).seeds
    assert decayed.model.mixing < 0.69 and zoo.load(
        tmp_path / "b", model=model
    ).mixing == np.float32(0.7)
    assert (decayed.parameters, kept.parameters) == (10, 9)


@pytest.mark.slow
def test_dropout_acts_in_training_alone(tmp_path):
    def train(rate):
        options = {"hidden_size": 4, "layers": 1, "dropout": rate}
        settings = {"steps": 1, "lr": 1e-9, "optimizer": "sgd", "out": tmp_path / str(rate)}
        run = zoo.train(
            layer="diagonal", task=RunningSum, model_options=options, **settings, **SMALL
        )
        return run.seeds[0], zoo.runs.directory.RunDirectory(run.run_dir).read_metrics()[0]["loss"]

    (plain, plain_loss), (dropped, dropped_loss) = train(0.0), train(0.5)
    assert dropped.eval == pytest.approx(plain.eval) and dropped_loss != pytest.approx(plain_loss)
    # Two copies of one example get different masks, so their mean is neither's loss.
    task = RunningSum(key=KEY, length=4)
    one = draw(task, KEY, 1)
    loss = eqx.filter_jit(lambda batch: batch_loss(dropped.model, task, batch, KEY))
    assert loss(one) != pytest.approx(loss(jax.tree.map(lambda x: x.repeat(2, 0), one)))
