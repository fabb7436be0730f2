"""Sweeps in other processes: killed, and on Slurm, real and mocked."""

import json
import os
import pickle
import random
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from support import ZOO, Leaky, RunningSum, final_checkpoints, wait_for, zoo_process

from zoo.experiments import Slurm, Sweep, pool, run_sweep, slurm, work
from zoo.runs.directory import RunDirectory
from zoo.training.checks import check_shapes
from zoo.training.planning import plan
from zoo.training.stored import Code

needs_slurm = pytest.mark.skipif(
    "ZOO_TEST_SLURM" not in os.environ, reason="run under .ci/with-slurm"
)

# Checkpoints come all the time here, so that a kill may land inside one. The first Slurm job is
# slowed until it has been requeued twice, counts its logs in a file, and saves only when stopped.
PLUGIN = """
import os, time
import zoo.training.recorder, zoo.training.loop
from support import Leaky, RunningSum
zoo.training.recorder.CHECKPOINT_SECONDS = 0
if os.environ.get("SLURM_ARRAY_TASK_ID") == "0" and os.environ.get("SLURM_RESTART_COUNT") != "2":
    zoo.training.recorder.CHECKPOINT_SECONDS, log = 1e9, zoo.training.loop._log

    def slow_log(seed, *arguments):
        with open("step.txt", "a") as file:
            print(seed.step, file=file)
        time.sleep(0.5)
        return log(seed, *arguments)

    zoo.training.loop._log = slow_log
"""
SUBMITTED = ("--model", "elman", "--task", "icl-regression", "--cluster", "slurm")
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
    path = filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    where = {"cwd": folder, "env": os.environ | {"PYTHONPATH": os.pathsep.join(path)}}
    done = zoo_process("sweep", "grid.toml", "--out", "alone", **where)
    assert done.returncode == 0, done.stderr
    return folder, where


@pytest.mark.slow
@pytest.mark.parametrize("kills", [8, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_a_sweep_killed_many_times_ends_like_one_left_alone(undisturbed, kills):
    (folder, where), rng = undisturbed, random.Random(0)
    command = [*ZOO, "sweep", "grid.toml", "--out", f"killed-{kills}"]

    def files():
        return set((folder / f"killed-{kills}").glob("*/checkpoints/*/step-*"))

    for kill in range(kills):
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
    assert outcome(folder / f"killed-{kills}") == outcome(folder / "alone")


def queue(*filters):
    listing = ["squeue", "--all", "--array", "--noheader", "--format=%i", *filters]
    return sorted(subprocess.check_output(listing, text=True).split())


@pytest.mark.slow
@needs_slurm
def test_slurm_gives_the_same_results_with_a_job_warned_and_then_terminated(undisturbed):
    folder, where = undisturbed
    (folder / "step.txt").write_text("0\n")
    command = [*ZOO, "sweep", "grid.toml", "--out", "cluster", "--cluster", "slurm"]
    refused = subprocess.run([*command, "--partition", "absent"], capture_output=True, **where)
    assert refused.returncode == 2 and b"partition" in refused.stderr

    def saved():
        files = folder.glob("cluster/*seed0/checkpoints/*/step-*")
        return max((int(file.stem.removeprefix("step-")) for file in files), default=0)

    def logged():
        return int((folder / "step.txt").read_text().split()[-1])

    options = ["--partition", "main", "--time-limit", "9", "--sbatch", "comment=ours"]
    with subprocess.Popen([*command, *options], **where) as sweep:
        try:
            wait_for(saved)
            job = queue("--name=zoo")[0]
            assert queue(f"--jobs={job}", "--format=%k") == ["ours"]
            # The warning ahead of the time limit, and then what Slurm does to pre-empt. Do not
            # hurry the restart: Slurm kills a job that starts in the same second as its requeue.
            for stop in (["scancel", "--signal=USR2", job], ["scontrol", "requeue", job]):
                before = saved()
                wait_for(lambda before=before: logged() > before + 900)
                subprocess.run(stop, check=True)
                wait_for(lambda: job in queue("--states=PENDING"))
                assert before < saved() < 30_000
            assert sweep.wait(300) == 0
        finally:
            sweep.terminate()
    assert outcome(folder / "cluster") == outcome(folder / "alone")


@pytest.mark.slow
@needs_slurm
def test_one_run_submitted_from_inside_an_array_job_to_a_hidden_partition(tmp_path):
    inside = {"SLURM_ARRAY_JOB_ID": "999", "SLURM_ARRAY_TASK_ID": "7", "SLURM_JOB_ID": "1006"}
    grid = ("--model", "elman", "-m", "hidden_size=2", "--task", "icl-regression", "--steps", 2)
    cluster = ("--cluster", "slurm", "--partition", "hidden", "--sbatch", "job-name=inner")
    done = zoo_process("sweep", *grid, *cluster, cwd=tmp_path, env=os.environ | inside)
    assert done.returncode == 0 and "1/1" in done.stdout, done.stderr


@pytest.fixture
def mocked(tmp_path, monkeypatch):
    """Commands that record their calls. The job stays in the queue for twelve polls."""
    scripts = {
        "sbatch": 'cp "$1" script; env > variables; echo Submitted batch job 5',
        "squeue": 'echo "$@" >> polls; [ $(wc -l < polls) -gt 12 ] || echo 5',
        "srun": "",
        "scancel": 'echo "$@" $SCANCEL_STATE >> cancelled',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    waits = {}

    def sleep(seconds):
        polls = (tmp_path / "polls").read_text().count("\n") if (tmp_path / "polls").exists() else 0
        waits[polls] = waits.get(polls, 0) + seconds

    monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=sleep))
    return waits


def test_what_reaches_sbatch_and_squeue(cli, mocked, monkeypatch):
    for name in ("SLURM_ARRAY_JOB_ID", "SLURM_CONF", "SBATCH_QOS"):
        monkeypatch.setenv(name, "7")
    options = ("--sbatch", "account=my lab", "--sbatch", "--exclusive", "--sbatch", "job-name=mine")
    done = cli("sweep", *SUBMITTED, *options)
    assert done.status == 1 and "its Slurm job ended early" in done.err
    script, variables = Path("script").read_text(), Path("variables").read_text()
    assert "--account='my lab'\n" in script and "--exclusive\n" in script and "wckey" not in script
    assert script.count("job-name") == 1 and "--job-name=mine" in script
    assert "SLURM_CONF=7" in variables and "SBATCH_QOS=7" in variables
    assert "SLURM_ARRAY_JOB_ID" not in variables and os.environ["SLURM_ARRAY_JOB_ID"] == "7"
    assert all("--all" in line for line in Path("polls").read_text().splitlines())
    waits = list(mocked.values())
    assert waits == sorted(waits) and waits[0] < 3 and waits[-1] > 30
    assert "export PJRT_NPROC=1" in script


@pytest.fixture
def interrupted(mocked, monkeypatch):
    """The sweep is interrupted after its first look at the queue."""

    def sleep(_seconds):
        if Path("polls").exists():
            raise KeyboardInterrupt

    monkeypatch.setattr(slurm.time, "sleep", sleep)


@pytest.mark.parametrize("by", ["--sbatch", "SBATCH_CLUSTERS"])
def test_jobs_are_watched_and_cancelled_on_the_cluster_that_got_them(
    cli, interrupted, monkeypatch, by
):
    monkeypatch.setenv("SCANCEL_STATE", "PENDING")
    if by != "--sbatch":
        monkeypatch.setenv(by, "far")
    cli("sweep", *SUBMITTED, *(["--sbatch", "clusters=far"] if by == "--sbatch" else []))
    assert "--clusters=far" in Path("polls").read_text().split()
    assert Path("cancelled").read_text().split() == ["--clusters=far", "5"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a GPU here")
@pytest.mark.parametrize("flags", ["--gpus 1", "--sbatch gres=gpu:a100:1", "--sbatch gpus=1"])
def test_a_job_that_holds_a_gpu_fails_if_jax_cannot_use_it(cli, interrupted, flags):
    cli("sweep", *SUBMITTED, "--steps", 1, *flags.split())
    assert "PJRT_NPROC" not in Path("script").read_text()
    (submitted,) = Path("runs/sweep/slurm").glob("*_submitted.pkl")
    (items,) = pickle.loads(submitted.read_bytes()).args
    work.execute_batch(items)
    assert "GPU" in items[0].run.read_error() and "train" in items[0].remaining()


@pytest.mark.slow
def test_memory_is_estimated_for_the_jobs_device(cli, interrupted):
    options = {"model_options": {"layers": 1}, "task_options": {"length": 512}}
    job, needed = plan("mamba", "mqar", recipe="general", **options), []
    for gpus in (0, 1):
        Path("polls").unlink(missing_ok=True)
        with pytest.raises(KeyboardInterrupt):
            run_sweep(Sweep("mamba", "mqar", **options), f"{gpus}", cluster=Slurm(gpus=gpus))
        (record,) = Path(f"{gpus}").glob("*/run.json")
        needed.append(json.loads(record.read_text())["footprint"]["bytes"])
    # A GPU's associative scan keeps Mamba's float32 state at every position; a CPU's does not.
    mixer = job.model_outline.blocks[0].layer.recurrence
    states = 4 * mixer.a_log.size * 512 * job.config.recipe.stages[0].batch_size
    assert needed[1] > needed[0] + states


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lru", "gated-deltanet", "lstm"])
def test_a_machine_without_a_gpu_can_size_a_layer_for_one(name):
    options = {"pattern": name, "layers": 1}
    job = plan("stack", "icl-regression", model_options=options, optimizer="sgd")
    assert check_shapes(job, 2**40, device="gpu").bytes > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--partition", "main\ntouch x"], "--partition must be one line"),
        (["--partition", "main\rtouch x"], "--partition must be one line"),
        (["--sbatch", "comment=a\nb"], "--comment must be one line"),
        (["--out", "a\nb"], "--out must be one line"),
        (["--sbatch", "clusters=a,b"], "name one cluster"),
        (["--gpus", 1, "--device", "cpu"], "--device cpu would leave idle"),
    ],
)
def test_what_slurm_would_misread_is_refused(cli, mocked, flags, words):
    done = cli("sweep", *SUBMITTED, *flags)
    assert done.status == 2 and words in done.err and not Path("script").exists()


def test_only_a_cpu_worker_is_kept_to_one_thread():
    for platform in ("cpu", "gpu"):
        slot, *_ = pool._slots([SimpleNamespace(platform=platform)], None)
        assert slot.variables.get("PJRT_NPROC") == {"cpu": "1", "gpu": None}[platform]


def test_the_parent_of_a_sweep_computes_on_the_cpu_whatever_jax_would_choose(tmp_path):
    seen = set()

    def noting(factory):
        def build(*sizes, key):
            seen.add(jax.default_device.value)
            return factory(*sizes, key=key)

        return build

    sweep = Sweep(noting(Leaky), noting(RunningSum), weight_decay=0.1)
    run_sweep(sweep, tmp_path, device="cpu", dry_run=True)
    assert seen == {jax.devices("cpu")[0]}


def test_a_batch_that_runs_out_of_memory_says_so_and_its_runs_go_on_alone(monkeypatch):
    def resume_together(*_):
        raise MemoryError("RESOURCE_EXHAUSTED")

    items = [work.WorkItem(RunDirectory(name), Code(), "cpu", {}, None, False) for name in "ab"]
    alone = []
    monkeypatch.setattr(work, "select_devices", lambda _: jax.devices() * 2)
    monkeypatch.setattr(work, "resume_together", resume_together)
    monkeypatch.setattr(work.WorkItem, "execute", lambda item: alone.append(item))
    with pytest.warns(UserWarning, match="a and 1 more .* one at a time.*RESOURCE_EXHAUSTED"):
        work.execute_batch(items)
    assert alone == items


def test_slurm_flags_are_checked(cli, monkeypatch):
    grid = ("sweep", "--model", "lstm", "--task", "mqar")
    assert "need --cluster slurm" in cli(*grid, "--gpus", 1).err
    monkeypatch.setenv("PATH", "")
    done = cli(*grid, "--cluster", "slurm")
    assert done.status == 2 and "sbatch is not on the PATH" in done.err
    assert "itself" in cli(*grid, "--cluster", "slurm", "--sbatch", "array=1").err
