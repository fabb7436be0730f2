"""The results that the README leads with, at the smallest sizes that show them."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import pytest
from made_runs import score
from support import KEY

import zoo
from zoo.experiments import published, reproduce, reproducing
from zoo.experiments.catalogue import EXPERIMENTS
from zoo.experiments.exhibits import figure_of
from zoo.experiments.grid import expand
from zoo.experiments.reproducing import experiment_sweeps
from zoo.registry import TASKS
from zoo.report.collect import _group, collect
from zoo.report.reading import Found
from zoo.runs.directory import RunDirectory
from zoo.training import Recipe, Stage

SCORES = list(enumerate([0.9, 0.1, 0.2]))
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


def cut(sweep):
    """One tiny, barely trained gated RNN on the sweep's task, so that experiments share runs.

    What a figure reads stays: the task, the analysis and the shifted scoring.
    """
    task = sweep["tasks"]
    if sweep.get("eval_size"):  # Another paper's, which may score at great lengths.
        far = sweep.get("eval_options", {})
        sweep = sweep | {"eval_size": 64, "eval_options": far and far | {"length": 42}}
    return sweep | {
        "models": "gated-rnn",
        "layers": None,
        # A factory, unlike a name, trains in this process.
        "tasks": TASKS.get(task).factory,
        "task_options": SMALL_TEACHER
        if task == "teacher-student"
        else sweep.get("task_options", {}),
        "model_options": {"hidden_size": 4},
        "recipe": "general",
        "optimizer": "sgd",
        "lr": 1e-4,
        "batch_size": 2,
        "weight_decay": None,
        "parameters": None,
    }


@pytest.fixture(scope="module")
def shared_runs(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_figure_of_each_experiment_holds_data(name, shared_runs, monkeypatch):
    experiment, drawn = EXPERIMENTS[name], {}
    sweeps = tuple(map(cut, experiment.sweeps))
    monkeypatch.setitem(EXPERIMENTS, name, replace(experiment, sweeps=sweeps))
    # Rendering the whole report takes longer than the runs do.
    monkeypatch.setattr(
        reproducing, "publish", lambda _groups, _title, _out, figures, *_: drawn.update(figures)
    )
    runs, _ = reproduce(name, steps=2, seeds=1, out=shared_runs)
    assert {(run.status, run.error) for run in runs} == {("done", None)}
    panels = drawn[name].axes
    assert len(panels) >= len({sweep["tasks"] for sweep in sweeps})
    for panel in panels:
        if experiment.figure == "weights":
            (image,) = panel.images
            # Text and frames are grey; only weights have colour.
            assert (np.ptp(image.get_array()[..., :3], axis=-1) > 0.2).mean() > 0.1
            continue
        # Baselines are level lines across the panel, or entries in the legend that draw nothing.
        series = [
            line.get_xydata()
            for line in panel.lines
            if line.get_transform() is panel.transData and line.get_marker() != "None"
        ]
        assert series
        for points in series:
            assert len(points) and np.isfinite(points).all()
            assert panel.get_yscale() != "log" or (points[:, 1] > 0).all()


@pytest.mark.slow
def test_a_long_stage_logs_its_live_units_and_the_figure_follows_them(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.training.loop._COUNTED_STEPS", 3)

    def half_dead(*sizes, key):
        model = zoo.create_model("gated-rnn", *sizes, key=key, hidden_size=4)
        return eqx.tree_at(lambda m: m.readout.weight, model, model.readout.weight.at[:, 2:].set(0))

    settings = {"task_options": SMALL_TEACHER, "optimizer": "sgd", "lr": 1e-12, "steps": 3}
    zoo.train(half_dead, "teacher-student", out=tmp_path / "run", **settings)
    hidden, output = figure_of("pruning", EXPERIMENTS["pruning"], collect(tmp_path)).axes
    assert hidden.lines[0].get_xydata().tolist() == [[1, 4], [2, 4], [3, 4]]
    assert list(output.lines[0].get_ydata()) == [2, 2, 2]


@pytest.mark.parametrize("name", [name for name, own in EXPERIMENTS.items() if own.published])
def test_each_setting_stands_beside_a_published_result(name):
    experiment, groups = EXPERIMENTS[name], []
    for point in (point for sweep in experiment_sweeps(name) for point in expand(sweep)):
        seeds = [score(x, seed, eval={"accuracy": x, "scaled_accuracy": x}) for seed, x in SCORES]
        footprint = {"parameters": 1, "state_size": 1}
        record = point.record | {"seeds": [0, 1, 2], "footprint": footprint}
        groups.append(_group(Found(RunDirectory("none"), record | {"result": {"seeds": seeds}})))
    table = published.published(experiment, groups)
    assert {row[table.columns.index("as trained")] for row in table.rows} == {"0.200 (0.900)"}
    found = {row[table.columns.index("published")] for row in table.rows}
    assert found == {text for _, text in experiment.published}
