"""What an experiment needs of the trainer: validation, stopping, going on, and the best rate."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from support import Leaky, RunningSum, final_checkpoints, strict_json

import zoo
from zoo.experiments import Sweep, run_sweep
from zoo.report.collect import collect
from zoo.runs.lr_search import Cost, at_edge, best_lr, grid_around, next_lrs
from zoo.training.planning import plan

JOB = ("--model", "leaky", "--task", "sum", "-t", "length=4")
# For sweeps that are run twice: only code that is named by its file can be known again.
PATHS = {"model": "support:Leaky", "task": "support:RunningSum"}


@pytest.fixture(autouse=True)
def names(own_registry, without_workers):
    zoo.register_model("leaky", Leaky)
    zoo.register_task("sum", RunningSum)


def train(out, until=None, **settings):
    def interrupt(status):
        if until and until(status):
            raise KeyboardInterrupt

    settings = {"task_options": {"length": 4}, "steps": 400} | settings
    try:
        return zoo.train("leaky", "sum", out=out, progress=interrupt, **settings)
    except KeyboardInterrupt:
        return None


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_validation_shows_in_the_progress_the_metrics_and_tensorboard(cli):
    job = ("--model", "leaky", "--task", "associative-recall", "-t", "pairs=3", "--steps", 5)
    done = cli("train", *job, "--out", "run", "--tensorboard", "--eval-size", 256, "--json")
    last, (seed,) = rows("run")[-1], strict_json(done.out)["seeds"]
    # Here the watched sample is the whole validation set.
    assert (last["validation_loss"], last["validation_accuracy"]) == pytest.approx(
        (seed["validation"]["loss"], seed["validation"]["accuracy"])
    )
    assert f"accuracy {last['validation_accuracy']:.4g}" in done.err
    events = next(Path("run/tensorboard/seed-0").iterdir()).read_bytes()
    assert events.count(b"validation_accuracy") == 5


@pytest.mark.slow
def test_eval_size_sets_the_number_of_scored_positions(cli):
    cli("train", *JOB, "--steps", 2, "--eval-size", 400, "--out", "run")

    def error(*flags):
        return strict_json(cli("eval", "run", "--json", *flags).out)["seeds"][0]["eval"][
            "loss_stderr"
        ]

    assert error() / error("--eval-size", 40_000) == pytest.approx(10, rel=0.35)


@pytest.mark.slow
def test_a_seed_stops_at_its_target_and_at_the_same_step_after_an_interruption(tmp_path):
    settings = {"stop_at": "loss=0.2", "seeds": 2}
    whole = train(tmp_path / "whole", **settings)
    for seed in whole.seeds:
        own = [row for row in rows(whole.run_dir) if row["seed"] == seed.seed]
        assert seed.status == "done" and 8 < seed.step == own[-1]["step"] < 400
        assert seed.validation["loss"] < 0.2 < own[len(own) // 2]["validation_loss"]
    train(tmp_path / "cut", lambda status: status.step >= 8, **settings)
    assert zoo.resume(tmp_path / "cut").seeds == whole.seeds == zoo.evaluate(whole.run_dir).seeds
    assert final_checkpoints(tmp_path / "cut") == final_checkpoints(whole.run_dir)
    # Going on past the target ends where a run without one does.
    assert zoo.resume(whole.run_dir, steps=400).seeds == train(tmp_path / "free", seeds=2).seeds


@pytest.mark.slow
def test_more_steps_are_a_new_stage_from_the_end(cli):
    first = train("run", steps=20)
    (stage,) = plan("leaky", "sum", steps=20).config.recipe.stages
    both = zoo.training.Recipe("fast", (stage, zoo.training.Stage(**vars(stage) | {"steps": 50})))
    assert "20 steps planned" in cli("resume", "run", "--steps", 10).err
    longer = strict_json(cli("resume", "run", "--steps", 70, "--json").out)
    assert (
        longer["steps"] == 70 and longer["seeds"][0]["eval"]["loss"] < first.seeds[0].eval["loss"]
    )
    train("planned", recipe=both, steps=None)
    assert final_checkpoints(Path("run")).items() >= final_checkpoints(Path("planned")).items()


@pytest.mark.slow
def test_a_run_starts_from_anothers_weights_and_needs_that_run_no_more(cli):
    source = train("source").seeds[0]
    train("next", lambda _: True, init_from="source", seeds=2, steps=2, lr=1e-9)
    refused = cli("train", *JOB, "-m", "hidden_size=4", "--init-from", "source", "--out", "misfit")
    assert refused.status == 2 and "do not fit" in refused.err and not Path("misfit").exists()
    Path("source").rename("gone")
    for seed in zoo.resume("next").seeds:
        np.testing.assert_allclose(seed.model.into, source.model.into, atol=1e-6)
    train("plain", seeds=2, steps=2, lr=1e-9)
    assert len(collect(Path())) == 3


@pytest.mark.parametrize(("best", "count"), [(0.01, 3), (0.1, 5), (0.0032, 4), (50, 6), (None, 6)])
def test_the_grid_widens_until_its_best_rate_is_inside(best, count):
    tried = {}
    while wanted := next_lrs(grid_around(0.01), tried):
        for lr in wanted:
            scores = {"loss": abs(math.log(lr / best))} if best else {}
            seed = zoo.SeedResult(0, "done" if best else "diverged", 9, {}, {}, scores, 1)
            tried[lr] = Cost.of([seed])
    assert best_lr(tried) == {50: 1, None: 1e-4}.get(best, best) and len(tried) == count
    assert at_edge(tried) == (best in (50, None))


@pytest.mark.slow
def test_the_search_keeps_every_trial_compiles_once_and_resumes(cli, traces):
    settings = {"lr": "auto", "steps": 20, "model_options": {"hidden_size": 13}}
    assert train("run", lambda status: status.lr == 0.032, **settings) is None
    result = strict_json(cli("resume", "run", "--json").out)
    losses = {trial["lr"]: trial["seeds"][0]["validation"]["loss"] for trial in result["trials"]}
    assert result["lr"] == min(losses, key=losses.get) and min(losses) < 0.01 < result["lr"] < max(
        losses
    )
    assert len(traces) == 1 and len(list(Path("run/trials").iterdir())) == len(losses)
    (alone,) = train("alone", **settings | {"lr": result["lr"]}).seeds
    assert zoo.evaluate("run").seeds == [alone] and result["seeds"] == [alone.to_json()]
    assert all(f"{rate:g} " in cli("resume", "run").out for rate in losses)
    assert [g.settings["lr"] for g in collect(Path("run")) if g.chosen] == [result["lr"]]


@pytest.mark.slow
def test_a_sweep_searches_with_all_seeds_and_scores_at_several_settings(tmp_path):
    sweep = Sweep(
        *PATHS.values(),
        task_options={"length": 4},
        steps=20,
        seeds=2,
        lr="auto",
        eval_size=512,
        eval_options={"length": [4, 6]},
    )
    runs = run_sweep(sweep, tmp_path)
    groups = [group for group in collect(tmp_path) if not group.trained]
    (best,), tried = (
        (g.settings["lr"] for g in groups if g.chosen),
        [g.settings["lr"] for g in groups],
    )
    assert len(runs) == 2 * len(tried) > 6 and min(tried) < best < max(tried)
    assert run_sweep(sweep, tmp_path, progress=pytest.fail) == runs
    curve = json.loads((runs[0].run_dir / "shifted.json").read_text())["curve"]
    assert [point["options"] for point in curve] == [{"length": 4}, {"length": 6}]


@pytest.mark.slow
def test_a_swept_run_that_was_trained_on_is_no_longer_that_sweeps(tmp_path):
    sweep = Sweep(*PATHS.values(), task_options={"length": 4}, steps=20)
    (first,) = run_sweep(sweep, tmp_path)
    zoo.resume(first.run_dir, steps=30, **PATHS)
    (again,) = run_sweep(sweep, tmp_path)
    assert again.run_dir != first.run_dir and zoo.resume(again.run_dir, **PATHS).steps == 20


@pytest.mark.slow
def test_eval_at_several_lengths_gives_a_curve(cli):
    train("run", steps=20)
    result = strict_json(cli("eval", "run", "-t", "length=4,8,16", "--json").out)
    assert [point["options"] for point in result["curve"]] == [{"length": n} for n in (4, 8, 16)]
    assert (
        result["curve"][1]["seeds"]
        == zoo.evaluate("run", task_options={"length": 8}).to_json()["seeds"]
    )
    assert result["seeds"] == result["curve"][0]["seeds"] and Path("run/scored-curve.png").exists()
    assert cli("eval", "run", "-t", "length=4,x").status == 2


@pytest.mark.slow
def test_a_whole_sequence_may_outgrow_attentions_cache(tmp_path):
    options = {"model_options": {"hidden_size": 4, "capacity": 2, "layers": 1}, "eval_size": 64}
    run = zoo.train(
        layer="attention", task="icl-regression", steps=2, optimizer="sgd", out=tmp_path, **options
    )
    curve = zoo.evaluate(run.run_dir, task_options={"pairs": [12, 19]}).curve
    assert [point["state_size"] for point in curve] == [2 * 4 * 13, 2 * 4 * 20]
    assert all(np.isfinite(point["seeds"][0]["eval"]["loss"]) for point in curve)


@pytest.mark.slow
def test_a_rate_that_a_search_rejects_may_diverge_without_failing_the_sweep(cli):
    class Steep(RunningSum):
        def training_defaults(self):
            return {"general": {"optimizer": "sgd", "lr": 0.03, "clip": None, "steps": 40}}

    zoo.register_task("steep", Steep)
    grid = ("sweep", "--model", "leaky", "--task", "steep", "-t", "length=4", "--eval-size", 256)
    done = cli(*grid, "--lr", "auto", "--json")
    lost = [
        run["settings"]["lr"]
        for run in strict_json(done.out)["runs"]
        if run["status"] == "diverged"
    ]
    assert done.status == 0 and lost and cli(*grid, "--lr", lost[0]).status == 1
