"""The local workers: which takes what, and when one is replaced."""

import os
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from zoo.experiments import Sweep
from zoo.experiments.local import next_group
from zoo.experiments.sweeping import Sweeper

# In place of training, a worker notes its process, and then does as the seed says.
PLUGIN = """
import os, sys
import zoo.api.training
from support import Leaky, RunningSum

def finish(run, job, *_):
    (run.path / "pid").write_text(str(os.getpid()))
    if job.seeds == (1,):
        raise MemoryError("out of memory")
    if job.seeds == (2,):
        os._exit(7)
    print("from the plugin")

if "conftest" not in sys.modules:
    zoo.api.training._finish = finish
"""


@pytest.mark.parametrize(
    ("own", "known", "taken"),
    [("c", "ac", "c"), ("z", "az", "b"), ("z", "abz", "c"), ("z", "abcz", "b"), ("", "", "a")],
)
def test_a_worker_keeps_to_what_it_has_compiled_and_helps_another_last(own, known, taken):
    assert next_group({"a": 1, "b": 3, "c": 2}, set(own), set(known)) == taken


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
