import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, RunningSum, small, strict_json

import zoo
from zoo.training.batches import key_for
from zoo.training.devices import select_devices

MODELS, TASKS = zoo.list_models(), zoo.list_tasks()
MAIN = "--model lru-inout --task icl-regression"


def pairs():
    """A few pairs whose tasks no other test trains on; the other pairs are exhaustive."""
    usual = {
        "elman": "icl-functions",
        "gru": "selective-copy",
        "lru": "noisy-recall",
        "s5": "fuzzy-recall",
    }
    for model in MODELS:
        for task in TASKS:
            yield pytest.param(
                model, task, marks=() if usual.get(model) == task else pytest.mark.exhaustive
            )


@pytest.mark.slow
@pytest.mark.parametrize(("model", "task"), list(pairs()))
def test_any_model_trains_on_any_task(cli, monkeypatch, model, task):
    monkeypatch.setattr("zoo.training.scoring.EVALUATION_POSITIONS", 256)
    options = [part for k, v in small(model).items() for part in ("-m", f"{k}={v}")]
    if "path" in zoo.registry.TASKS.get(task).options:  # Any bytes are text too.
        inputs, targets = np.random.default_rng(0).normal(size=(2, 40, 8, 2))
        np.savez("data.npz", inputs=inputs, targets=targets)
        options += ["-t", "path=data.npz"]
    budget = ("--steps", 3, "--batch-size", 2, "--optimizer", "sgd", "--lr", 1e-3)
    done = cli("train", "--model", model, "--task", task, *options, *budget, "--json")
    assert done.status == 0, done.err
    result = strict_json(done.out)
    assert (result["model"], result["task"], result["steps"]) == (model, task, 3)
    assert result["seeds"][0]["status"] == "done" and result["seeds"][0]["eval"]["loss"] > 0
    assert isinstance(zoo.load(result["run_dir"]), zoo.SequenceModel)


def test_train_and_eval_show_the_model_beside_its_baselines(cli):
    done = cli("train", *TINY, "--steps", 20, "--out", "run", "--tensorboard")
    assert done.status == 0 and "step 20/20" in done.err and "step 20/20" not in done.out
    assert all(word in done.out for word in ("gated-rnn", "gd", "least-squares", "zero", "±"))
    events = next(Path("run/tensorboard/seed-0").iterdir()).read_bytes()
    assert events.count(b"spectral_radius") == 20
    (seed,) = strict_json(cli("eval", "run", "-t", "weight_scale=2", "--json").out)["seeds"]
    gd = seed["baselines"]["gd"]
    assert abs(gd["loss"] - 0.1892) < 3 * gd["loss_stderr"] < 0.007
    refused = cli("eval", "run", "-t", "x_size=4")
    assert refused.status == 2 and "(7, 3), but the model has (6, 3)" in refused.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--model lru-inot --task mqar", "Did you mean 'lru-inout'?"),
        ("--model lru --task icl-regresion", "Did you mean 'icl-regression'?"),
        ("--model absent.py:Model --task mqar", "absent.py does not exist"),
        ("--model no_such_module:Model --task mqar", "No module named"),
        (f"{MAIN} -m hiden_size=8", "Did you mean 'hidden_size'?"),
        (f"{MAIN} -m hidden_size", "KEY=VALUE"),
        (f"{MAIN} -m hidden_size=big", "must be an integer"),
        (f"{MAIN} -m hidden_size=0", "must be positive"),
        (f"{MAIN} -m input_gate=gru", "none | bilinear | glu | mlp"),
        (f"{MAIN} -t pairs=-1", "pairs must be positive"),
        (f"{MAIN} -m hidden_size=3000000", "limit of"),
        (f"{MAIN} -t pairs=2000000000", "limit of"),
        (f"{MAIN} --batch-size 1000000000", "limit of"),
        (f"{MAIN} --steps 0", "steps must be greater than 0, got '0'"),
        (f"{MAIN} --steps many", "steps must be an integer, got 'many'"),
        (f"{MAIN} --lr nan", "lr must be a finite number"),
        (f"{MAIN} --weight-decay -1", "weight_decay must be greater than or equal to 0"),
        (f"{MAIN} --warmup 100", "warmup must be less than or equal to 1"),
        (f"{MAIN} --scan fast", "scan must be 'auto', 'sequential',"),
        (f"{MAIN} --seeds 0", "seeds must be greater than 0"),
        (f"{MAIN} --seed -1", "seed must be greater than or equal to 0"),
        (f"{MAIN} --optimizer adan", "Did you mean 'adam'?"),
        (f"{MAIN} --recipe papr", "Did you mean 'paper'?"),
        (f"{MAIN} --device tpu", "unknown device"),
        (f"{MAIN} --out file/run", "cannot write to file/run"),
        (f"{MAIN} --out file", "it is a file"),
        (f"{MAIN} --stop-at accuracy=0.9", "has no metric 'accuracy' to stop at"),
        (f"{MAIN} --stop-at 0.9", "METRIC=VALUE"),
        (f"{MAIN} --stop-at accuracy=99", "between 0 and 1"),
        (f"{MAIN} --eval-size 0", "eval_size must be greater than 0"),
        (f"{MAIN} --init-from absent", "absent is not a run"),
        (f"{MAIN} --optimizer math:sqrt", "optimizer 'math:sqrt' failed"),
        (f"{MAIN} -m tie=true", "as many outputs as inputs"),
        ("--model lru --task mqar -t length=31", "length must be even"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, arguments, words):
    Path("file").write_text("mine")
    done = cli("train", *arguments.split())
    assert (done.status, done.out) == (2, "")
    assert words in done.err and done.err.count("Error") >= 1 and "Traceback" not in done.err
    assert [path.name for path in Path().iterdir()] == ["file"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a GPU here")
def test_a_gpu_that_jax_cannot_use_is_named_with_the_fix(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("train", *TINY, "--device", "gpu")
    assert done.status == 2 and "none was found" in done.err
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA Mock (UUID: GPU-1)'")
    os.chmod("nvidia-smi", 0o755)  # noqa: PTH101
    done = cli("train", *TINY, "--device", "gpu")
    assert done.status == 2 and "(NVIDIA Mock)" in done.err and '".[cuda]"' in done.err
    assert "cuda12" in done.err
    with pytest.warns(UserWarning, match="NVIDIA Mock"):
        assert select_devices("auto")[0].platform == "cpu"


class Cursed(RunningSum):
    """The task of seed 1 has targets that are not numbers."""

    factor: jax.Array

    def __init__(self, *, key):
        cursed = jnp.all(jax.random.key_data(key) == jax.random.key_data(key_for(1, "task")))
        self.length, self.factor = 4, jnp.where(cursed, np.nan, 1)

    def sample(self, key):
        example = RunningSum.sample(self, key)
        return eqx.tree_at(lambda e: e.targets, example, self.factor * example.targets)


def test_a_seed_that_diverges_is_reported_and_the_others_carry_on(cli):
    zoo.register_task("cursed", Cursed)
    job = ("--model", "support:Leaky", "--task", "cursed", "--steps", 20, "--seeds", 3)
    done = cli("train", *job, "--out", "run", "--json")
    seeds = [(seed["status"], seed["step"]) for seed in strict_json(done.out)["seeds"]]
    assert seeds == [("done", 20), ("diverged", 1), ("done", 20)]
    assert done.status == 1 and "seed 1 diverged at step 1" in done.err
    with pytest.raises(zoo.ZooError, match="diverged at step 1"):
        zoo.load("run", seed=1)
    with pytest.raises(zoo.ZooError, match=r"has seeds \[0, 1, 2\]"):
        zoo.load("run")
    assert "seed 1 diverged at step 1" in cli("report", "run").out
