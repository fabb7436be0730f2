"""The results that the README leads with, at the smallest sizes that show them."""

import jax
import numpy as np
import pytest
from support import KEY

import zoo
from zoo.training import Recipe, Stage

SMALL_TEACHER = {"size": 2, "length": 8}


@pytest.mark.slow
def test_levenberg_marquardt_lowers_the_loss_by_orders_of_magnitude(tmp_path):
    task, rng = (
        zoo.create_task("teacher-student", key=KEY, **SMALL_TEACHER),
        np.random.default_rng(0),
    )
    exact = zoo.analysis.attention_to_rnn(task.reference())
    near = jax.tree.map(lambda w: w + rng.normal(0, 0.01, w.shape).astype(w.dtype), exact)
    batch = jax.jit(jax.vmap(lambda key: task.sample(key)))(jax.random.split(KEY, 64))
    before = (
        0.5 * np.square(near.weights().outputs(np.asarray(batch.inputs)) - batch.targets).mean()
    )
    recipe = Recipe("finish", (Stage("levenberg-marquardt", 10, 40),))
    run = zoo.train(lambda *_, key: near, lambda *, key: task, recipe=recipe, out=tmp_path / "run")
    assert before > 1e-4 and run.seeds[0].eval["loss"] < 1e-6 * before


@pytest.mark.slow
def test_a_small_student_is_identified(tmp_path):
    run = zoo.train(
        "gated-rnn",
        "teacher-student",
        model_options={"hidden_size": 24},
        task_options=SMALL_TEACHER,
        recipe="fast",
        steps=8000,
        out=tmp_path / "run",
    )
    (found,) = zoo.analyze(run.run_dir)["seeds"]
    # At d = 2 the construction has d(d + 1)/2 memory units and d forget units.
    assert [found[f"{kind}_units"] for kind in ("hidden", "memory", "forget")] == [5, 3, 2]
    assert found["is_attention"] is True and found["verdict"].startswith("Yes")
    assert found["skipped"].keys() == {"algorithm", "attention", "automaton"}
    assert found["pruned_hidden_units"] < 24
    # The first-order stages alone end above this.
    assert run.seeds[0].eval["loss"] < 1e-8
