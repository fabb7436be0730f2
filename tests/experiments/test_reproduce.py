"""The named experiments: their grids, figures and tables."""

from dataclasses import replace
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from made_runs import score
from support import Leaky, strict_json, tiered

import zoo
from zoo.experiments import reproduce, reproducing
from zoo.experiments.experiment import weight_matrices
from zoo.experiments.grid import expand
from zoo.experiments.literature import LITERATURE
from zoo.experiments.reproducing import EXPERIMENTS, experiment_sweeps
from zoo.report.collect import collect
from zoo.report.groups import Group, SeedRun
from zoo.runs.schema import Footprint, SeedResult
from zoo.training.train import new_record

pytestmark = pytest.mark.usefixtures("without_workers")

SCORES = list(enumerate([0.9, 0.1, 0.2]))
SMALL_TEACHER = {"size": 2, "length": 8}


@pytest.mark.parametrize("name", tiered(list(EXPERIMENTS), quick=["table1"]))
def test_each_experiment_is_a_valid_grid_under_both_recipes(name):
    for recipe in ("fast", "paper"):
        configs = [x.job.config for sweep in experiment_sweeps(name, recipe) for x in expand(sweep)]
        if recipe == "paper" and name not in LITERATURE:
            assert {config.recipe.steps for config in configs} <= {300_000, 781_250}
        if len({config.model.name for config in configs}) > 1:
            assert not any(config.recipe.guided for config in configs)


@pytest.mark.parametrize(("name", "depths"), [("figure4a", {1, 2}), ("figure4b", {1})])
def test_the_papers_networks_have_no_norm_and_no_skip(name, depths):
    options = [point.job.model_options for point in expand(*experiment_sweeps(name))]
    assert {(x["layers"], x["norm"], x["skip"]) for x in options} == {
        (depth, False, False) for depth in depths
    }


@pytest.mark.slow
def test_reproduce_adds_a_model_without_rerunning_the_others(cli, monkeypatch):
    listed = strict_json(cli("reproduce", "--json").out)["experiments"]
    assert [row["name"] for row in listed] == list(EXPERIMENTS)
    zoo.register_model("mine", Leaky)
    monkeypatch.setattr("zoo.report.writing.standard_figures", lambda _: {})
    sweep = {"models": ["support:Leaky"], "tasks": "mqar", "optimizer": "sgd", "eval_size": 64}
    experiment = replace(EXPERIMENTS["regular-languages"], sweeps=[sweep])
    monkeypatch.setitem(EXPERIMENTS, "ours", experiment)
    command = ("reproduce", "ours", "--steps", 5, "--seeds", 1)
    assert cli(*command).status == 0
    done = cli(*command, "--model", "mine")
    assert "[1/1] done: mine-" in done.err and "published" in done.out
    assert "support:Leaky" in done.out
    assert Path("runs/ours/report/ours.pdf").read_bytes().startswith(b"%PDF")
    # At another budget, the experiment's table is of that budget, and the report of both.
    own, scores = reproduce("ours", steps=6, seeds=1)[1].tables
    assert len(own.rows) == 1
    assert "5 or 6 steps" in scores.title and any("mine" in row[0] for row in scores.rows)


def cut(sweep):
    """One tiny, barely trained gated RNN on the sweep's task, so that experiments share runs.

    What a figure reads stays: the task, the analysis and the scoring under other options.
    """
    task = sweep["tasks"]
    if sweep.get("eval_size"):  # Another paper's, which may score at great lengths.
        far = sweep.get("eval_options", {})
        sweep = sweep | {"eval_size": 64, "eval_options": far and far | {"length": 42}}
    return sweep | {
        "models": ["gated-rnn"],
        "layers": None,
        "task_options": SMALL_TEACHER
        if task == "teacher-student"
        else sweep.get("task_options", {}),
        "model_options": {"hidden_size": 4},
        "recipe": "general",
        "optimizer": "sgd",
        "lr": 1e-4,
        "batch_size": 2,
        "weight_decay": None,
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
        if experiment.figure is weight_matrices:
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
    hidden, output = EXPERIMENTS["pruning"].figure(collect(tmp_path)).axes
    assert hidden.lines[0].get_xydata().tolist() == [[1, 4], [2, 4], [3, 4]]
    assert list(output.lines[0].get_ydata()) == [2, 2, 2]


@pytest.mark.parametrize("name", LITERATURE)
def test_each_setting_stands_beside_a_published_result(name):
    experiment, groups = EXPERIMENTS[name], []
    for point in (point for sweep in experiment_sweeps(name) for point in expand(sweep)):
        seeds = [score(x, seed, eval={"accuracy": x, "scaled_accuracy": x}) for seed, x in SCORES]
        runs = [SeedRun.of(Path(), SeedResult(**seed)) for seed in seeds]
        groups.append(Group(new_record(point.job, Footprint(1, 1, 1, 1, 1)), runs))
    table = experiment.table(groups)
    assert {row[table.columns.index("as trained")] for row in table.rows} == {"0.200 (0.900)"}
    found = {row[table.columns.index("published")] for row in table.rows}
    assert found == {text for _, text in experiment.table.results}
