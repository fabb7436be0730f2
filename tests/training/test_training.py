import os
import re
import subprocess
import sys
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, Leaky, RunningSum, assert_close, on_jax, random_model, small, tiered

import zoo
from zoo.runs.directory import RunDirectory
from zoo.training import Recipe, Stage, optimizers, second_order, step
from zoo.training.batches import draw, key_for, training_batches
from zoo.training.losses import predict
from zoo.training.planning import plan
from zoo.training.soap import scale_by_soap
from zoo.training.step import apply_update, hyperparameters, learning_rate, penalty


def one_update(model, optimizer, **settings):
    schedule = hyperparameters(Stage(optimizer, 100, lr=0.1, **settings))
    optimizer = getattr(optimizers, optimizer)
    zeros, state = jax.tree.map(jnp.zeros_like, model), optimizer.init(model)
    return eqx.filter_jit(apply_update)(optimizer, schedule, jnp.array(0), model, zeros, state)[0]


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("lru", {"nu", "theta", "log_gamma"}),
        ("mamba", {"a_log", "dt_bias", "d"}),
        ("leaky", {"nu"}),
    ],
)
def test_decay_spares_recurrence_parameters(name, kept):
    zoo.register_model("leaky", Leaky)
    model = on_jax(random_model(name, dtype=np.float32))
    moved = jax.tree.leaves(one_update(model, "adamw", weight_decay=0.1))
    for (path, before), after in zip(jax.tree.leaves_with_path(model), moved, strict=True):
        np.testing.assert_allclose(after, before * (1 if path[-1].name in kept else 0.99), 1e-6)


def decaying(rate, weight_decay=0.1):
    return optax.adamw(rate, weight_decay=weight_decay)


@pytest.mark.parametrize(
    ("source", "decay"),
    [
        (partial(optax.adamw, weight_decay=0.2), 0.2),
        (decaying, 0.1),
        (optax.adamw, 0),
        (partial(optax.lion, b1=0.8), 0),
        (lambda rate, weight_decay: decaying(rate, weight_decay), 0),
    ],
)
def test_an_optimiser_keeps_the_decay_that_its_user_chose(source, decay):
    optimizer, weights = optimizers.Optimizer(source).at(jnp.float32(1)), jnp.ones(2)
    update, _ = optimizer.update(0 * weights, optimizer.init(weights), weights)
    np.testing.assert_allclose(update, -decay, 1e-6)


@pytest.mark.parametrize(
    ("first", "last", "middle"), [(4, None, 4), (4, 1, 2), (4, 0, 2), (0, 4, 2)]
)
def test_the_penalty_moves_to_its_final_value(first, last, middle):
    schedule = hyperparameters(Stage("adam", 100, penalty=first, final_penalty=last))
    found = [penalty(schedule, count) for count in (0, 50, 100)]
    np.testing.assert_allclose(found, [first, middle, first if last is None else last], 1e-6)


@pytest.mark.parametrize("warmup", [0, 0.1, 1])
def test_the_learning_rate_rises_linearly_and_falls_along_a_cosine(warmup):
    schedule = hyperparameters(Stage("adam", 100, lr=0.5, warmup=warmup, floor=0.1))
    counts, rising = np.arange(100), round(100 * warmup)
    cosine = 0.1 + 0.45 * (1 + np.cos(np.pi * (counts - rising) / max(100 - rising, 1)))
    wanted = 0.5 * np.where(counts < rising, (counts + 1) / max(rising, 1), cosine)
    np.testing.assert_allclose([learning_rate(schedule, n) for n in range(100)], wanted, 1e-5)


def test_the_gradient_is_clipped_as_a_whole():
    stage, grads = hyperparameters(Stage("sgd", 9, lr=1, clip=2.5)), [*jnp.array([3.0, 4.0])]
    sgd, zeros = optimizers.sgd, [jnp.zeros(())] * 2
    moved, _ = apply_update(sgd, stage, jnp.array(0), zeros, grads, sgd.init(zeros))
    np.testing.assert_allclose(moved, [-1.5, -2], 1e-6)


class Scale(zoo.SequenceModel):
    weight: jax.Array

    def init_state(self):
        return None

    def scan(self, state, xs):
        return state, xs @ self.weight


@pytest.mark.parametrize("limit", [4000, 0], ids=["exact", "by conjugate gradients"])
def test_a_levenberg_marquardt_step_of_any_size_solves_least_squares(limit, monkeypatch):
    monkeypatch.setattr(second_order, "MAX_PARAMETERS", limit)
    task = zoo.create_task("teacher-student", key=KEY, size=2, length=4)
    batch = jax.device_get(eqx.filter_jit(draw)(task, KEY, 8))
    wanted = np.linalg.lstsq(batch.inputs.reshape(-1, 2), batch.targets.reshape(-1, 2))[0]
    found = second_order.levenberg_marquardt_step(Scale(jnp.ones((2, 2))), task, KEY, 8, 1e-9, 0)
    assert_close(found.model.weight, wanted, 1e-4)


def test_levenberg_marquardt_on_classes_is_refused(tmp_path):
    recipe = Recipe("own", (Stage("levenberg-marquardt", 1, 2),))
    with pytest.raises(zoo.ZooError, match="needs a squared error"):
        zoo.train(Leaky, "mqar", recipe=recipe, out=tmp_path)


@pytest.mark.parametrize("most_fed", [5000, 0], ids=["fed by the host", "drawn in the loop"])
def test_the_trainer_takes_the_steps_of_a_plain_optax_loop(tmp_path, monkeypatch, most_fed):
    monkeypatch.setattr("zoo.training.steppers._MOST_FED_STEPS", most_fed)
    stage = Stage("adamw", 30, batch_size=4, lr=0.01, weight_decay=0.1)
    result = zoo.train(Leaky, RunningSum, recipe=Recipe("own", (stage,)), seed=5, out=tmp_path)
    task, model = RunningSum(key=KEY), Leaky(1, 1, key=key_for(5, "model"))
    decayed = jax.tree.map(lambda w: w.ndim > 1, model)
    rate = optax.cosine_decay_schedule(0.01, 30, alpha=1e-3)
    optimizer = optax.adamw(rate, weight_decay=0.1, mask=lambda _: decayed)

    @jax.jit
    def update(model, state, key):
        batch = jax.vmap(task.sample)(jax.random.split(key, 4))
        grads = jax.grad(lambda m: optax.l2_loss(jax.vmap(m)(batch.inputs), batch.targets).mean())
        updates, state = optimizer.update(grads(model), state, model)
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(model)
    for n in range(30):
        model, state = update(model, state, jax.random.fold_in(key_for(5, "training"), n))
    assert_close(result.seeds[0].model, model, 1e-5)
    assert result.seeds[0].eval != result.seeds[0].validation


@pytest.mark.parametrize(("batch_size", "start", "stop"), [(5, 49, 54), (300, 1, 3)])
def test_the_host_feeds_each_step_the_batch_of_its_key(batch_size, start, stop):
    """A call draws 256 examples, so these batches straddle calls."""
    task = RunningSum(key=KEY)
    wanted = [draw(task, jax.random.fold_in(KEY, n), batch_size) for n in range(start, stop)]
    found = training_batches(task, KEY, batch_size)(start, stop)
    assert_close(found, jax.tree.map(lambda *xs: np.stack(xs), *wanted), 1e-6)


class Counting(Leaky):
    """Notes the number of positions of each trace."""

    traced: ClassVar[list[int]] = []

    def scan(self, state, xs):
        self.traced.append(len(xs))
        return super().scan(state, xs)


class Negation(RunningSum):
    position_label = "position"

    def sample(self, key):
        xs = jax.random.normal(key, (self.length, 1))
        return zoo.Example(inputs=xs, targets=-xs, weights=jnp.ones(self.length))


@pytest.mark.slow
def test_a_second_task_of_one_shape_traces_the_model_no_more_and_is_learned(tmp_path, traces):
    settings = {"steps": 300, "lr": 0.1, "optimizer": "adamw", "batch_size": 4}
    zoo.train(Counting, RunningSum, out=tmp_path / "a", **settings)
    before = list(Counting.traced)
    (seed,) = zoo.train(Counting, Negation, out=tmp_path / "b", **settings).seeds
    assert Counting.traced == before and len(traces) == 1
    assert seed.eval["loss"] < 0.01
    curve = RunDirectory(tmp_path / "b").read().result.by_position[0].model
    assert len(curve) == 16 and np.mean(curve) == pytest.approx(seed.eval["loss"])


def test_soap_keeps_its_eigenbases_inside_the_loop_that_mostly_does_not_run():
    soap, grads = scale_by_soap(refresh=20), jnp.ones((3, 3))
    update = jax.jit(lambda state, count: soap.update(grads, state, count=count))
    text = update.lower(soap.init(grads), jnp.array(1)).compile().as_text()
    entry = text[text.index("ENTRY") :]
    assert "syev" in text and entry.count(" while(") == 1 and "syev" not in entry


def test_unscored_outputs_are_never_computed():
    task = zoo.create_task("icl-regression", key=KEY)
    model = on_jax(random_model("gated-rnn", 6, 3, np.float32, hidden_size=64))
    xs = draw(task, KEY, 1).inputs[0]
    lean, full = (jax.jit(f) for f in (lambda m: predict(m, task, xs), lambda m: m(xs)[-1:]))
    assert_close(lean(model), full(model), 1e-5)
    lean, full = (f.lower(model).compile().cost_analysis()["flops"] for f in (lean, full))
    assert lean < full / 3


# tests/layers lowers every layer, so a few of each kind are enough inside the whole step.
LAYERS_LEFT_OUT = set(zoo.list_layers()) - {"attention", "gated-deltanet", "lstm", "mamba", "s5"}


@pytest.mark.parametrize(
    "name",
    [
        *tiered([name for name in zoo.list_models() if name not in LAYERS_LEFT_OUT], ["gated-rnn"]),
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in sorted(LAYERS_LEFT_OUT)),
    ],
)
def test_the_steps_lower_for_cuda_at_full_precision_with_no_host_callback(name, monkeypatch):
    for module in [module for name, module in sys.modules.items() if name.startswith("zoo.ops.")]:
        monkeypatch.setattr(module, "current_platform", lambda: "gpu", raising=False)
    job = plan(name, "teacher-student", model_options=small(name), task_options={"length": 40})
    model, task, stage = job.model_outline, job.task_outline, job.config.recipe.stages[0]
    state = step.state_outline(model, optimizer := job.optimizer(stage))
    span = step.Span(*np.arange(3, dtype=np.int32))
    with job.jax_context():
        traced = jax.jit(lambda *arrays: step.run_steps(*arrays, optimizer, 2)).trace(
            state, task, KEY, span, hyperparameters(stage)
        )
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products and all(line.count("HIGHEST") == 2 for line in products)
    assert not re.search("callback|lapack|zoo_kernels", text)
    # Only a choice by platform, which compiles away, may branch: a `cond` copies what it passes on.
    program = str(traced.jaxpr)
    assert program.count(" cond[") == program.count("branches_platforms=")


@pytest.mark.slow
def test_the_step_is_traced_once_over_spans_rates_seeds_and_a_resume(tmp_path, traces):
    def interrupt(status):
        if status.step > 5:
            raise KeyboardInterrupt

    settings = {"model_options": {"hidden_size": 11}, "steps": 400}
    with pytest.raises(KeyboardInterrupt):
        zoo.train(Leaky, RunningSum, **settings, out=tmp_path / "a", progress=interrupt)
    zoo.resume(tmp_path / "a", model=Leaky, task=RunningSum)
    zoo.train(Leaky, RunningSum, **settings, lr=0.02, seeds=3, out=tmp_path / "b")
    assert len(traces) == 1


@pytest.mark.slow
def test_seeds_are_sharded_over_any_count_of_devices_and_match_lone_runs(tmp_path):
    settings = {"model_options": {"hidden_size": 4}, "steps": 12, "optimizer": "adamw"}
    script = f"""
import zoo
for seeds in (2, 4):
    zoo.train("gated-rnn", "teacher-student", seed=1, seeds=seeds, out=str(seeds), **{settings})
"""
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
    assert '"count": 3' in (tmp_path / "4" / "run.json").read_text()
    for seed, folders in ((2, "24"), (4, "4")):
        lone = zoo.train(
            "gated-rnn", "teacher-student", seed=seed, out=tmp_path / f"s{seed}", **settings
        )
        for folder in folders:
            assert_close(zoo.load(tmp_path / folder, seed=seed), lone.seeds[0].model, 1e-4)


@pytest.mark.slow
def test_a_sweep_that_has_room_trains_rates_and_seeds_as_one_batch(tmp_path):
    script = """
from zoo.experiments import Sweep, pool, run_sweep, work
from zoo.training import steppers

def run_here(self, groups, _first):
    for group in groups.values():
        work.execute_batch(group)
        self.ended += group

start = steppers.first_order
steppers.first_order = lambda *a, **k: print(len(k["stages"])) or start(*a, **k)
pool.Pool.add = run_here
grid = Sweep("elman", "icl-regression", seeds=2, lr=[0.01, 0.03], steps=6, optimizer="adamw")
run_sweep(grid, "sweep")
"""
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables)
    assert set(printed.split()) == {b"4"}
    wanted = {"predictor": "model", "split": "eval", "metric": "loss"}.items()
    rows = [row for row in zoo.results(tmp_path / "sweep") if wanted <= row.items()]
    losses = {(row["lr"], row["seed"]): row["value"] for row in rows}
    for lr, seed in ((0.01, 1), (0.03, 0)):
        settings = {"lr": lr, "seed": seed, "steps": 6, "optimizer": "adamw"}
        lone = zoo.train("elman", "icl-regression", out=tmp_path / str(lr), **settings)
        assert losses[lr, seed] == pytest.approx(lone.seeds[0].eval["loss"], rel=1e-4)


def test_recipes():
    def recipe(model="gated-rnn", task="teacher-student", **settings):
        return plan(model, task, **settings).config.recipe

    (stage,) = recipe(recipe="paper").stages
    assert (stage.optimizer, stage.steps, stage.batch_size) == ("adamw", 781_250, 64)
    assert recipe(task="mqar", recipe="paper").steps == 300_000
    assert plan("gated-rnn", "icl-regression", recipe="paper").model_options["hidden_size"] == 80
    assert not any(stage.is_penalised for stage in recipe(penalty=0).stages)
    assert recipe().guided and recipe(steps=1001).steps == 1001
    assert not recipe(optimizer="adam").guided and not recipe(recipe="general").guided
    assert not recipe(model_options={"input_gate": "glu"}).guided
    assert recipe(model_options={"hidden_size": 9}).guided and not recipe("gated-rnn-side").guided


def test_a_recipe_does_not_depend_on_how_the_model_or_task_is_spelled():
    spelled = plan("zoo.models:GatedRNN", "zoo_tasks.teacher_student:TeacherStudent").config.recipe
    assert spelled == plan("gated-rnn", "teacher-student").config.recipe and spelled.guided
    assert plan("lstm", "zoo_tasks.mqar:MultiQueryRecall").config.recipe.stages[0].lr == 1.5e-2


@pytest.mark.parametrize(
    ("pattern", "lr"), [("attention", 1.5e-3), ("mamba2", 1.5e-2), ("mamba2+attention", 1.5e-2)]
)
def test_attention_alone_has_a_learning_rate_of_its_own_on_mqar(pattern, lr):
    assert plan("stack", "mqar", model_options={"pattern": pattern, "heads": 3}).config.lr == lr


@pytest.mark.slow
def test_mamba2_learns_mqar_at_the_default_learning_rate(tmp_path):
    small = {"vocab_size": 32, "length": 16, "pairs": 4}
    settings = {"steps": 1500, "stop_at": "accuracy=0.95", "eval_size": 2048, "out": tmp_path}
    run = zoo.train(
        "mamba2", "mqar", model_options={"hidden_size": 36}, task_options=small, **settings
    )
    assert run.seeds[0].eval["accuracy"] > 0.9


def test_a_plugin_brings_its_own_training_defaults():
    class Brief(RunningSum):
        def training_defaults(self):
            return {"general": {"steps": 7, "optimizer": "adamw", "lr": 0.5}}

    own = Recipe("fast", (Stage("sgd", 3),))
    model = zoo.special_recipe("brief", own)(lambda *sizes, key: Leaky(*sizes, key=key))
    zoo.register_task("brief", Brief)
    (stage,) = plan(model, Brief, recipe="general").config.recipe.stages
    assert (stage.steps, stage.optimizer, stage.lr) == (7, "adamw", 0.5)
    assert plan(model, Brief).config.recipe == own != plan(model, RunningSum).config.recipe


@pytest.mark.slow
def test_the_main_job_beats_gradient_descent(tmp_path):
    """At the compiler's usual optimisation level, in a process of its own."""
    script = """
import zoo
(seed,) = zoo.train("lru-inout", "icl-regression").seeds
assert seed.eval["loss"] <= 0.08 < seed.baselines["gd"]["loss"], seed
"""
    variables = os.environ | {"XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
    assert next(tmp_path.glob("runs/*/learning-curve.png")).stat().st_size > 10_000
