"""The local workers: which takes what, and when one is replaced."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest
from support import TINY, ZOO, wait_for

from zoo.experiments import Sweep
from zoo.experiments.pool import Pool, next_group
from zoo.experiments.sweeping import Sweeper
from zoo.experiments.work import WorkItem
from zoo.runs.manifest import read_manifest

# In place of training, a worker notes its process, and then does as the seed says.
PLUGIN = """
import os, sys
import zoo.training.train
from support import Leaky, RunningSum

def finish(run, job, *_):
    (run.path / "pid").write_text(str(os.getpid()))
    if job.config.seeds == (1,):
        raise MemoryError("out of memory")
    if job.config.seeds == (2,):
        os._exit(7)
    print("from the plugin")

if "conftest" not in sys.modules:
    zoo.training.train._train_to_end = finish
"""


@pytest.mark.parametrize(
    ("own", "known", "taken"),
    [("c", "ac", "c"), ("z", "az", "b"), ("z", "abz", "c"), ("z", "abcz", "b"), ("", "", "a")],
)
def test_a_worker_keeps_to_what_it_has_compiled_and_helps_another_last(own, known, taken):
    assert next_group({"a": 1, "b": 3, "c": 2}, set(own), set(known)) == taken


def test_work_that_is_queued_first_goes_ahead_in_its_group_and_among_groups(monkeypatch):
    monkeypatch.setattr(Pool, "_assign", lambda _: None)
    pool, items = Pool(jax.devices("cpu")[:1], 1), [Mock(WorkItem) for _ in range(4)]
    pool.add({"a": items[:1], "b": items[1:2]}, first=False)
    pool.add({"b": items[2:3]}, first=True)
    pool.add({"a": items[3:]}, first=False)
    assert [items.index(x) for group in pool.waiting.values() for (x,) in group] == [2, 1, 0, 3]


@pytest.mark.slow
def test_runs_are_heard_of_as_they_end_and_more_can_be_submitted_meanwhile(tmp_path):
    settings = {"steps": 2, "optimizer": "sgd", "eval_size": 64}
    sweep = Sweep("gated-rnn", "icl-regression", {"hidden_size": 4}, seeds=3, **settings)
    executed, heard = [], []
    progress = {"progress": lambda run, *counts: executed.append((*run.seeds, *counts))}
    with closing(Sweeper(tmp_path, workers=1, curves=False, **progress)) as sweeper:
        sweeper.start()
        assert [run.status for run in sweeper.submit([sweep])] == ["unfinished"] * 3
        for run in sweeper.as_ended():
            heard.append((*run.seeds, run.status))
            if len(heard) == 1:  # Seed 0 has ended, 1 is training and 2 waits.
                sweeper.submit([replace(sweep, seeds=[0, 3])], first=True)
                sweeper.submit([replace(sweep, seeds=[2], eval_options={"pairs": 5})])
    assert heard == [(seed, "done") for seed in (0, 0, 1, 3, 2, 2)]
    assert executed == [(0, 1, 3), (1, 2, 4), (3, 3, 4), (2, 4, 5), (2, 5, 5)]
    assert len(read_manifest(tmp_path)) == 4 and not list(tmp_path.rglob("*.png"))
    assert [file.parent.name[-5:] for file in tmp_path.rglob("shifted.json")] == ["seed2"]


@pytest.mark.slow
def test_a_worker_lasts_until_it_fails_or_dies_and_takes_no_other_run_with_it(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    Path("plugin.py").write_text(PLUGIN)
    sweep = Sweep("plugin.py:Leaky", "plugin.py:RunningSum", seeds=4)
    with closing(Sweeper("out", workers=1)) as sweeper:
        runs = sweeper.run([sweep]) + sweeper.run([replace(sweep, seeds=[4])])
        os.kill(idle := int((runs[-1].run_dir / "pid").read_text()), signal.SIGKILL)
        os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
        runs += sweeper.run([replace(sweep, seeds=[5])])
    pids = [int((run.run_dir / "pid").read_text()) for run in runs]
    assert [pids.index(pid) for pid in pids] == [0, 0, 2, 3, 3, 5]
    errors = {run.seeds[0]: run.error for run in runs if run.error}
    assert errors.keys() == {1, 2} and "out of memory" in errors[1] and "status 7" in errors[2]
    assert not any(Path("/proc", str(pid)).exists() for pid in pids)
    out, err = capfd.readouterr()
    assert not out and err.count("from the plugin") == 4


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_workers_find_the_modules_beside_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text("from zoo.layers import ElmanLayer as Mine")
    (tmp_path / "code/script.py").write_text(
        "from zoo.experiments import Sweep, run_sweep\n"
        "print('started')\n"
        "settings = dict(steps=2, optimizer='sgd', eval_size=64)\n"
        "sweep = Sweep(None, 'icl-regression', {'layers': 1}, layers='mine:Mine', **settings)\n"
        "print(run_sweep(sweep, 'out')[0].status)\n"
    )
    command = [sys.executable, "code/script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr) == ("started\ndone\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_worker_saves_its_run_and_ends_when_its_sweep_is_stopped(tmp_path, number):
    # This worker saves only when it is stopped, and leaves a file once it trains.
    (tmp_path / "plugin.py").write_text(
        "import pathlib, zoo.training.recorder as recorder\n"
        "from zoo.models import GatedRNN as Mine\n"
        "recorder.CHECKPOINT_SECONDS, update = 1e9, recorder.Recorder.update\n"
        "recorder.Recorder.update = lambda *a: (update(*a), pathlib.Path('training').touch())\n"
    )
    command = [*ZOO, "sweep", "--model", "plugin.py:Mine", *TINY[2:], "--optimizer", "sgd"]
    command += ["--lr", "1e-6", "--steps", "100000000"]
    where = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **where) as sweep:
        try:
            wait_for((tmp_path / "training").exists)
            # A terminal sends Ctrl-C to the workers too.
            (os.killpg if number == signal.SIGINT else os.kill)(sweep.pid, number)
            err = sweep.communicate(timeout=60)[1]  # The workers hold stderr until they end.
        finally:
            sweep.kill()
    assert sweep.returncode == (-number if number == signal.SIGKILL else 130)
    assert "Traceback" not in err and "Warning" not in err
    assert list(tmp_path.glob("runs/sweep/*/checkpoints/seed-0/step-*"))
