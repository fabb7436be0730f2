import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from support import TINY, ZOO, assert_close, final_checkpoints, strict_json, wait_for, zoo_process

import zoo
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory, exclusive
from zoo.runs.schema import FORMAT_VERSION
from zoo.training.snapshots import restore_snapshot
from zoo.training.stored import Code, stored_job

STORED = Path(__file__).parents[1] / "stored"


def train(out, stop_at=None, **settings):
    def interrupt(status):
        if status.step == stop_at:
            raise KeyboardInterrupt

    settings = {"model_options": {"hidden_size": 4}, "recipe": "general", "steps": 20} | settings
    try:
        return zoo.train("gated-rnn", "icl-regression", out=out, progress=interrupt, **settings)
    except KeyboardInterrupt:
        return None


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight")).run_dir


@pytest.fixture
def run(straight, tmp_path):
    return shutil.copytree(straight, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.slow
def test_seven_steps_and_thirteen_in_a_new_process_are_twenty(straight, tmp_path):
    train(tmp_path, stop_at=7)
    with pytest.warns(UserWarning, match="step 7 of 20"):
        zoo.load(tmp_path)
    assert zoo_process("resume", tmp_path).returncode == 0
    assert final_checkpoints(tmp_path) == final_checkpoints(straight)
    assert (tmp_path / "metrics.jsonl").read_text() == (straight / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_a_network_that_shrinks_resumes_in_any_stage(tmp_path):
    stages = (
        zoo.training.Stage("adam", 60, 8, lr=0.03, penalty=0.03, shrink=0.1),
        zoo.training.Stage("levenberg-marquardt", 3, 8),
    )
    settings = {"recipe": zoo.training.Recipe("own", stages), "steps": None}
    whole = train(tmp_path / "whole", **settings)
    assert whole.seeds[0].parameters < 104
    for step in (60, 61):
        train(tmp_path / str(step), stop_at=step, **settings)
        assert zoo.resume(tmp_path / str(step)).seeds == whole.seeds


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_gives_way_to_the_previous_one(straight, run, damage):
    newest = max(run.glob("checkpoints/seed-0/*"))
    data = bytearray(newest.read_bytes())
    data[-40] ^= 1
    newest.write_bytes(data[: len(data) // 2] if damage == "truncated" else data)
    with pytest.warns(UserWarning, match="is damaged.*previous one"):
        zoo.resume(run)
    assert final_checkpoints(run) == final_checkpoints(straight)


def test_eval_of_a_finished_run_that_lost_its_last_checkpoint_says_which_step_it_scored(cli, run):
    previous, newest = sorted(run.glob("checkpoints/seed-0/*"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    done = cli("eval", run)
    step = int(previous.stem.removeprefix("step-"))
    assert done.status == 1 and f"gated-rnn at step {step} " in done.out and "resume" in done.err


def test_a_file_system_without_locks_is_named_with_a_way_on(cli, run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", refuse)
    done = cli("resume", run)
    assert done.status == 2 and "offers no locks" in done.err and "ZOO_NO_LOCK=1" in done.err
    monkeypatch.setenv("ZOO_NO_LOCK", "1")
    assert cli("resume", run).status == 0


def test_arrays_that_are_not_contiguous_survive(run):
    tree = {"w": np.arange(6, dtype=np.float32).reshape(2, 3).T}
    Checkpoint.of({"model": tree}, {"seed": 7, "step": 1}).save(RunDirectory(run))
    assert (Checkpoint.newest(RunDirectory(run), 7).restore("model", tree)["w"] == tree["w"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(tmp_path, number):
    (tmp_path / "my model.py").write_text("from zoo.models import GatedRNN")
    job = ("--model", "my model.py:GatedRNN", *TINY[2:], "--recipe", "general")
    command = [*ZOO, "train", *job, "--steps", "100000000", "--out", "run"]
    hint = "zoo resume run --model 'my model.py:GatedRNN'"
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("run/checkpoints/seed-0/step-*")))
            second = zoo_process(*shlex.split(hint)[1:], cwd=tmp_path)
            process.send_signal(number)
            err = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert second.returncode == 2 and "in use by another process" in second.stderr
    assert process.returncode == 130 and hint in err and "Traceback" not in err
    saved = Checkpoint.newest(RunDirectory(tmp_path / "run"), 0).step
    shown = [int(line.split()[1].split("/")[0]) for line in err.splitlines() if line[:5] == "step "]
    assert saved >= max(shown) and saved > 1


@pytest.mark.slow
def test_a_full_disk_damages_nothing(cli, straight, tmp_path, monkeypatch):
    train(tmp_path / "run", stop_at=7)
    before = contents(tmp_path)

    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        done = cli("resume", "run")
    assert done.status == 1 and "No space left" in done.err and contents(tmp_path) == before
    assert not list(tmp_path.rglob("*.partial")) and cli("resume", "run").status == 0
    assert final_checkpoints(tmp_path / "run") == final_checkpoints(straight)


def test_training_on_keeps_the_finished_result_even_if_it_then_diverges(cli, run, monkeypatch):
    assert cli("analyze", run, "--only", "baselines").status == 0
    before = {path.relative_to(run): data for path, data in contents(run).items()}
    (finished,) = {row["value"] for row in zoo.results(run) if is_the_loss(row)}
    monkeypatch.setattr("zoo.training.loop._log", diverging)
    done = cli("resume", run, "--steps", 40)
    (kept,) = run.glob("earlier/steps-20-*")
    assert done.status == 1 and f"is kept in {kept}" in done.err
    assert {path.relative_to(kept): data for path, data in contents(kept).items()} == before
    assert finished in {row["value"] for row in zoo.results(run) if is_the_loss(row)}
    assert not (run / "analysis").exists() and cli("eval", kept).status == 0


def is_the_loss(row):
    return (row["predictor"], row["split"], row["metric"]) == ("model", "eval", "loss")


def diverging(seed, *_):
    tally = seed.state.tally._replace(diverged_at=np.int32(seed.step))
    return replace(seed, state=seed.state._replace(tally=tally))


@pytest.mark.parametrize("name", ["loss-by-position.png", "analysis", "shifted.json", "error.txt"])
def test_a_run_is_not_made_where_it_could_overwrite_a_file(cli, name):
    Path(name).write_text("mine")
    done = cli("train", *TINY, "--out", ".")
    assert done.status == 2 and name in done.err and Path(name).read_text() == "mine"


def test_an_existing_run_is_never_overwritten(cli, run):
    before = contents(run)
    done = cli("train", *TINY, "--out", run)
    assert done.status == 2 and "already holds a run" in done.err
    with exclusive(run, "run"):
        assert "in use" in cli("resume", run).err
    assert cli("resume", run).status == 0 and contents(run) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda r: r.update(format_version=99), "format 99, newer"),
        (lambda r: r["model"].update(name="gone", package="zoo-gone"), "Install zoo-gone"),
        (lambda r: r["model"].update(name="this:s"), "never imports code by path"),
        (lambda r: r["model"]["options"].update(hidden_size=5), "in the checkpoint"),
        (lambda r: r.pop("recipe"), "damaged"),
    ],
)
def test_a_run_that_cannot_be_opened_says_why(cli, run, change, words):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))
    for command in ("resume", "eval", "analyze"):
        done = cli(command, run)
        assert done.status == 2 and words in done.err


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_of_each_format_opens_whole(cli, version):
    """`finished` and `interrupted` are one job; `outputs.json` is what its model gave then."""
    folder = shutil.copytree(STORED / f"format-{version}", Path("stored"))
    then = json.loads((folder / "finished" / "run.json").read_text())["result"]["seeds"][0]
    model, xs = zoo.load(folder / "finished"), np.linspace(-1, 1, 18).reshape(3, 6)
    assert_close(model(xs), np.array(json.loads((folder / "outputs.json").read_text())), 1e-4)
    assert_close(model(xs), oracles.run(jax.device_get(model), xs), 1e-4)
    for command, name in (("eval", "finished"), ("resume", "interrupted")):
        (now,) = strict_json(cli(command, folder / name, "--json").out)["seeds"]
        assert now["eval"] == pytest.approx(then["eval"], rel=1e-3)
        assert now["baselines"]["gd"] == pytest.approx(then["baselines"]["gd"], rel=1e-4)
    assert cli("report", folder).status == 0


@pytest.mark.parametrize("stage", [{"warmup": 2}, {"warmup": -1}, {"optimizer": "SOAP"}])
def test_an_older_run_opens_with_settings_that_are_now_written_otherwise(tmp_path, stage):
    run = RunDirectory(shutil.copytree(STORED / "format-2" / "interrupted", tmp_path / "run"))
    record = json.loads((run.path / "run.json").read_text())
    record["recipe"]["stages"][0] |= stage
    (run.path / "run.json").write_text(json.dumps(record))
    job = stored_job(run, Code(), training=True)
    assert restore_snapshot(Checkpoint.newest(run, 0), job).step == 12


@pytest.mark.slow
def test_a_run_from_before_an_option_keeps_what_it_had(cli):
    """`mlstm` at an odd width, on windows that a new run would read and split otherwise."""
    run = shutil.copytree(STORED / "format-2-options", Path("moved")) / "run"
    (then,) = json.loads((run / "run.json").read_text())["result"]["seeds"]
    done = cli("eval", run, "--json")
    (now,) = strict_json(done.out)["seeds"]
    assert now["eval"] == pytest.approx(then["eval"], rel=1e-4) and "not held out" in done.err
    assert now["parameters"] == then["parameters"]
    assert cli("resume", run, "--steps", 6).status == 0
