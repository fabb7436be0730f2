import codecs
import json
import os
import random
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support import ZOO, Leaky, RunningSum, final_checkpoints, strict_json, wait_for, zoo_process

import zoo
from zoo.experiments import Sweep, read_sweep, run_sweep
from zoo.experiments.grid import expand
from zoo.experiments.paper import EXPERIMENTS
from zoo.experiments.reproducing import experiment_sweeps
from zoo.report.collect import collect

CLEAN = """\
models = ["lru", "lstm"]
tasks = ["icl-regression"]
seeds = 2
lr = [0.001]

[model_options]
hidden_size = [4, 8]
r_max = 0.9
"""


def names(sweep):
    return [name for cell in expand(sweep) for name in cell.runs]


def written(tmp_path, data):
    (path := tmp_path / "grid.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        CLEAN.replace("[0.001]", '"1e-3"').replace(
            'tasks = ["icl-regression"]', 'task = "ICL_regression"'
        ),
        CLEAN.replace("seeds = 2", "seeds = [1, 0, 1]").replace("hidden_size", "hidden-size"),
    ],
)
def test_a_file_as_people_save_it_works_like_a_clean_one(tmp_path, data):
    wanted = names(read_sweep(written(tmp_path, CLEAN)))
    assert len(set(wanted)) == 8 and names(read_sweep(written(tmp_path, data))) == wanted


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("seeds", "seedz", "line 3: unknown key 'seedz'. Did you mean 'seeds'?"),
        ("seeds = 2", "seeds = = 2", "line 3"),
        ("seeds = 2", "seeds = 1000000000", "past the limit of 10,000"),
        ("[0.001]", "[]", "'lr' is an empty list"),
        ("[0.001]", '[0.001, "fast"]', "lr must be a finite number"),
        ("[4, 8]", "[4, 0]", "must be positive"),
        ("[4, 8]", "[4, 3000000]", "limit of"),
        ("r_max = 0.9", "[eval_options]\nx_size = 4", "but the model has (6, 3)"),
        ("r_max", "rmax", "Did you mean 'r_max'?"),
        ('"lstm"', '"lstn"', "Did you mean 'lstm'?"),
        ('tasks = ["icl-regression"]', "", "has no 'tasks'"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(cli, tmp_path, old, new, words):
    done = cli("sweep", written(tmp_path, CLEAN.replace(old, new)))
    assert done.status == 2 and words in done.err and not Path("runs").exists()


def test_a_dry_run_at_a_matched_parameter_count(cli):
    grid = ("--model", "lstm,gated-rnn,mamba", "--task", "icl-regression", "--parameters", 20_000)
    runs = strict_json(cli("sweep", *grid, "--recipe", "fast", "--dry-run", "--json").out)["runs"]
    assert [run["parameters"] for run in runs] == pytest.approx([20_000] * 3, rel=0.03)
    assert {(r["settings"]["optimizer"], r["settings"]["steps"]) for r in runs} == {("soap", 4000)}
    assert not Path("runs").exists()


def test_a_sweep_carries_on_past_a_failure_and_then_redoes_only_that(tmp_path, monkeypatch):
    zoo.register_model("leaky", Leaky)
    sweep, trained = Sweep("leaky", RunningSum, seeds=3, steps=5), []
    resume = zoo.api.resume

    def flaky(folder, **settings):
        trained.append(folder.name[-1])
        if len(trained) == 2:
            raise MemoryError("out of memory")
        return resume(folder, **settings)

    monkeypatch.setattr(zoo.api, "resume", flaky)
    first = run_sweep(sweep, tmp_path)
    assert [run.status for run in first] == ["done", "failed", "done"]
    assert "out of memory" in first[1].error
    assert {run.status for run in run_sweep(replace(sweep, seeds=4), tmp_path)} == {"done"}
    assert trained == list("01213")
    for options, task in (({"length": 3}, "scored at length=3"), ({}, "RunningSum")):
        run_sweep(replace(sweep, seeds=1, eval_options=options), tmp_path)
        assert collect(tmp_path)[0].task.endswith(task)


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "leaderboard"])
def test_each_experiment_is_a_valid_grid_under_both_recipes(name):
    for recipe in ("fast", "paper"):
        jobs = [cell.job for sweep in experiment_sweeps(name, recipe) for cell in expand(sweep)]
        if recipe == "paper":
            assert {job.recipe.steps for job in jobs} <= {300_000, 781_250}
        if len({job.model.name for job in jobs}) > 1:
            assert not any(job.recipe.guided for job in jobs)


def test_reproduce_adds_a_model_without_rerunning_the_others(cli, monkeypatch):
    listed = strict_json(cli("reproduce", "--json").out)["experiments"]
    assert [row["name"] for row in listed] == list(EXPERIMENTS)
    assert max(row["minutes"] for row in listed) <= 30
    assert set(experiment_sweeps("leaderboard")[0].models) == set(zoo.list_models())
    zoo.register_model("leaky", Leaky)
    zoo.register_model(
        "mine", lambda *sizes, key, hidden_size=1: Leaky(*sizes, key=key, hidden_size=hidden_size)
    )
    monkeypatch.setattr("zoo.experiments.reproducing._loadable_models", lambda: ["leaky"])
    board = EXPERIMENTS["leaderboard"]
    sweeps = (board.sweeps[0] | {"parameters": 30},)
    monkeypatch.setitem(EXPERIMENTS, "leaderboard", replace(board, sweeps=sweeps))
    command = ("reproduce", "leaderboard", "--steps", 5, "--seeds", 1)
    assert cli(*command).status == 0
    done = cli(*command, "--model", "mine")
    assert "[1/1] done: mine-" in done.err and "mean rank" in done.out and "leaky" in done.out
    assert Path("runs/leaderboard/report/leaderboard.pdf").read_bytes().startswith(b"%PDF")


# Checkpoints come at every chunk here, so that a kill may land inside one. The first Slurm job is
# slowed until it is requeued, so that it cannot finish before the signal comes.
PLUGIN = """
import os, time
import zoo.api.session, zoo.training.loop
from support import Leaky, RunningSum
zoo.api.session.CHECKPOINT_SECONDS = 0
if os.environ.get("SLURM_ARRAY_TASK_ID") == "0" and "SLURM_RESTART_COUNT" not in os.environ:
    log = zoo.training.loop._log
    zoo.training.loop._log = lambda *arguments: time.sleep(0.5) or log(*arguments)
"""
GRID = """
models = "plugin.py:Leaky"
tasks = "plugin.py:RunningSum"
task_options = {length = 4}
batch_size = 4
steps = 30_000
optimizer = "adamw"
seeds = 2
"""


def outcome(folder):
    records = (json.loads(path.read_text()) for path in sorted(folder.glob("*/run.json")))
    metrics = [path.read_text() for path in sorted(folder.glob("*/metrics.jsonl"))]
    return final_checkpoints(folder), [record["result"]["seeds"] for record in records], metrics


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A folder with the sweep's files and its results, and the environment that finds its code."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "plugin.py").write_text(PLUGIN)
    (folder / "grid.toml").write_text(GRID)
    where = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(Path(__file__).parent)}}
    done = zoo_process("sweep", "grid.toml", "--out", "alone", **where)
    assert done.returncode == 0, done.stderr
    return folder, where


def test_a_sweep_killed_twenty_times_ends_like_one_left_alone(undisturbed):
    (folder, where), rng = undisturbed, random.Random(0)
    command = [*ZOO, "sweep", "grid.toml", "--out", "killed"]

    def files():
        return set((folder / "killed").glob("*/checkpoints/*/step-*"))

    for kill in range(20):
        before = files()
        with subprocess.Popen(command, start_new_session=True, **where) as process:
            try:
                if kill % 4 == 3:  # Amid training; the others fall anywhere in the start-up.
                    wait_for(lambda before=before: files() - before)
                time.sleep(rng.uniform(0, 0.1 if kill % 4 == 3 else 2.5))
                assert process.poll() is None
            finally:
                (os.kill if kill % 8 == 3 else os.killpg)(process.pid, signal.SIGKILL)
    assert zoo_process(*command[len(ZOO) :], **where).returncode == 0
    assert outcome(folder / "killed") == outcome(folder / "alone")


@pytest.mark.skipif("ZOO_TEST_SLURM" not in os.environ, reason="run under .ci/with-slurm")
def test_slurm_gives_the_same_results_with_a_job_requeued_midway(undisturbed):
    folder, where = undisturbed
    command = [*ZOO, "sweep", "grid.toml", "--out", "cluster", "--cluster", "slurm"]
    refused = subprocess.run([*command, "--partition", "absent"], capture_output=True, **where)
    assert refused.returncode == 2 and b"partition" in refused.stderr

    def queue(*filters):
        listing = ["squeue", "--array", "--noheader", "--format=%i", *filters]
        return sorted(subprocess.check_output(listing, text=True).split())

    with subprocess.Popen([*command, "--partition", "main", "--time-limit", "9"], **where) as sweep:
        try:
            wait_for(lambda: list(folder.glob("cluster/*seed0/checkpoints/*/step-*")))
            job = queue()[0]
            # The signal that Slurm sends ahead of pre-emption.
            subprocess.run(["scancel", "--signal=USR2", job], check=True)
            wait_for(lambda: job in queue("--states=PENDING"))
            stopped = max(folder.glob("cluster/*seed0/checkpoints/*/step-*"))
            subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
            assert sweep.wait(300) == 0
        finally:
            sweep.terminate()
    assert 0 < int(stopped.stem.removeprefix("step-")) < 30_000
    assert outcome(folder / "cluster") == outcome(folder / "alone")


def test_slurm_flags_are_checked(cli, monkeypatch):
    grid = ("sweep", "--model", "lstm", "--task", "mqar")
    assert "need --cluster slurm" in cli(*grid, "--gpus", 1).err
    monkeypatch.setenv("PATH", "")
    done = cli(*grid, "--cluster", "slurm")
    assert done.status == 2 and "sbatch is not on the PATH" in done.err
