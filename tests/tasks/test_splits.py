"""Tokens as ids and scored positions, and finite tasks from file to score."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import (
    KEY,
    Leaky,
    RunningSum,
    assert_close,
    final_checkpoints,
    on_jax,
    random_model,
    tiered,
)

import zoo
from zoo.task import with_one_hot
from zoo.training.batches import draw, held_out
from zoo.training.losses import batch_loss
from zoo.training.planning import plan
from zoo.training.scoring import measure
from zoo_tasks.mqar import MultiQueryRecall

MQAR = {"vocab_size": 16, "length": 8, "pairs": 2}


@pytest.mark.parametrize("name", tiered(["lstm", "leaky"], quick=["leaky"]))
def test_ids_and_scored_positions_give_the_loss_of_one_hot_vectors_at_every_position(name):
    task = zoo.create_task("mqar", key=KEY, **MQAR)
    model = (
        Leaky(16, 16, key=KEY)
        if name == "leaky"
        else on_jax(random_model(name, 16, 16, np.float32))
    )
    ids = draw(task, KEY, 5)
    one_hot = with_one_hot(task, ids)

    def plain(model):
        chosen = jnp.take_along_axis(
            jax.nn.log_softmax(jax.vmap(model)(one_hot.inputs)), ids.targets[..., None], -1
        )
        return -(chosen[..., 0] * ids.weights).sum() / ids.weights.sum()

    found = jax.jit(jax.value_and_grad(lambda model: batch_loss(model, task, ids)))(model)
    assert ids.inputs.shape == (5, 8)
    assert_close(found, jax.jit(jax.value_and_grad(plain))(model), 1e-5)


def test_published_mqar_holds_no_one_hot_vector_and_no_logit_for_an_unscored_position():
    task = zoo.create_task("mqar", key=KEY, vocab_size=8192, length=64, pairs=4)
    model = jax.eval_shape(
        lambda: zoo.create_model("stack", 8192, 8192, key=KEY, pattern="diagonal", tie=True)
    )
    text = (
        jax.jit(jax.grad(lambda m: batch_loss(m, task, draw(task, KEY, 3)))).lower(model).as_text()
    )
    assert "3x4x8192x" in text and "3x64x8192x" not in text and "192x8192x" not in text


@pytest.mark.slow
def test_large_vocabularies_are_scored_on_the_examples_of_their_keys():
    task = zoo.create_task("mqar", key=KEY, vocab_size=8192, length=64, pairs=4)
    (batch,) = held_out(task, KEY, "test", 70)
    wanted = [draw(task, jax.random.fold_in(KEY, block), 8).inputs for block in range(3)]
    assert (batch.inputs[batch.weights.any(1)] == np.concatenate(wanted)).all()


def test_a_subclass_that_changes_sample_is_trained_on_what_it_draws():
    class Everywhere(MultiQueryRecall):
        def sample(self, key):
            example = super().sample(key)
            return zoo.Example(example.inputs[::-1], example.targets, jnp.ones(8))

    task, model = Everywhere(key=KEY, **MQAR), Leaky(16, 16, key=KEY)
    batch = draw(task, KEY, 2)
    assert batch.weights.all() and np.isfinite(batch_loss(model, task, batch))


class Noise(RunningSum):
    """64 fixed sequences with noise for targets, so that no honest loss is far below 0.5."""

    def sample(self, key):
        keys = jax.random.split(jax.random.key(jax.random.randint(key, (), 0, 64)))
        return zoo.Example(
            *(jax.random.normal(k, (self.length, 1)) for k in keys), jnp.ones(self.length)
        )


@pytest.mark.slow
def test_a_task_with_few_sequences_is_scored_beside_the_share_that_training_drew(tmp_path):
    for task, share in ((Noise, 1), (RunningSum, 0)):
        (seed,) = zoo.train(Leaky, task, steps=10, out=tmp_path / task.__name__).seeds
        assert seed.repeated == share


def test_more_scored_positions_than_declared_are_refused():
    with pytest.raises(zoo.ZooError, match="max_scored is 2, but an example has 16"):
        zoo.train(Leaky, type("Few", (RunningSum,), {"max_scored": 2}))


@pytest.fixture
def noise(tmp_path):
    inputs, targets = np.random.default_rng(0).normal(size=(2, 300, 4, 8))
    np.savez(tmp_path / "noise.npz", inputs=inputs, targets=targets[..., :1])
    return {"task": "arrays", "task_options": {"path": tmp_path / "noise.npz"}}


@pytest.mark.slow
def test_a_model_that_memorises_noise_never_scores_below_the_floor(noise, tmp_path):
    settings = noise | {"model_options": {"hidden_size": 32}, "steps": 300, "lr": 0.02}
    (seed,) = zoo.train("gru", out=tmp_path / "run", **settings).seeds
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    best = min(rows, key=lambda row: row["validation_loss"])
    # The floor on so small a split is that sample's own variance, which the mean attains.
    assert rows[-1]["loss"] < 0.1 and seed.eval["loss"] > 0.95 * seed.baselines["mean"]["loss"]
    assert seed.best_step == best["step"] < 100 and seed.validation["loss"] == pytest.approx(
        best["validation_loss"]
    )

    # The loaded model is that one, and its score is the plain mean over the test split.
    task, model = (
        zoo.create_task("arrays", key=KEY, **noise["task_options"]),
        zoo.load(tmp_path / "run"),
    )
    test = jax.vmap(lambda i: task.split_example("test", i))(jnp.arange(task.split_size("test")))
    assert seed.eval["loss"] == pytest.approx(
        0.5 * np.square(jax.vmap(model)(test.inputs) - test.targets).mean(), rel=1e-4
    )

    def interrupt(status):
        if status.step > 200:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        zoo.train("gru", out=tmp_path / "cut", progress=interrupt, **settings)
    assert zoo.resume(tmp_path / "cut").seeds == [seed] == zoo.evaluate(tmp_path / "cut").seeds
    assert final_checkpoints(tmp_path / "cut") == final_checkpoints(tmp_path / "run")


@pytest.mark.slow
def test_windows_of_white_noise_score_no_better_than_the_mean(tmp_path):
    rng = np.random.default_rng(0)
    both = rng.permutation(sliding_window_view(rng.normal(size=400), 17))
    np.savez(path := tmp_path / "windows.npz", inputs=both[:, :-1], targets=both[:, 1:])
    settings = {"task_options": {"path": path}, "model_options": {"hidden_size": 32}, "steps": 300}
    (seed,) = zoo.train("gru", "arrays", out=tmp_path / "run", **settings).seeds
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["loss"] < 0.3 and seed.eval["loss"] > 0.95 * seed.baselines["mean"]["loss"]


def tiny_run(task, path, **options):
    """One step on a file, and the model."""
    run = zoo.train(
        Leaky,
        task,
        task_options={"path": path, **options},
        steps=1,
        optimizer="sgd",
        out=path.with_name("run"),
    )
    return run.run_dir, run.seeds[0]


def test_another_npz_is_scored_whole_beside_the_training_mean(tmp_path):
    inputs, targets = np.random.default_rng(0).normal(size=(2, 47, 5, 1))
    np.savez(own := tmp_path / "own.npz", inputs=inputs[7:, :4], targets=np.full((40, 4, 1), 2.5))
    # Too few to split, longer, and whole numbers that would be refused on their own.
    targets = np.abs(targets[:7] * 3).astype(int)
    np.savez(other := tmp_path / "other.npz", inputs=inputs[:7], targets=targets * 1.0)
    run, trained = tiny_run("arrays", own)
    (seed,) = zoo.evaluate(run, model=Leaky, task_options={"path": other}).seeds
    outputs = jax.jit(jax.vmap(trained.model))(jnp.asarray(inputs[:7]))
    assert seed.eval["loss"] == pytest.approx(0.5 * np.square(outputs - targets).mean(), rel=1e-5)
    assert seed.baselines["mean"]["loss"] == pytest.approx(0.5 * np.square(2.5 - targets).mean())
    assert seed.validation == pytest.approx(trained.validation)
    with pytest.raises(zoo.ZooError, match="the 'overlap' that it was trained with"):
        zoo.evaluate(run, model=Leaky, task_options={"overlap": "ignore"})

    # A copy is the same data, so only its test part is scored.
    (copy := tmp_path / "copy.npz").write_bytes(own.read_bytes())
    (seed,) = zoo.evaluate(run, model=Leaky, task_options={"path": copy}).seeds
    assert seed.eval == pytest.approx(trained.eval)


@pytest.mark.slow
def test_another_text_is_scored_whole_beside_the_training_counts(tmp_path):
    (own := tmp_path / "own.txt").write_bytes(b"aab" * 400)
    (other := tmp_path / "other.txt").write_bytes(content := b"c" * 40 + b"ab" * 11)
    run, trained = tiny_run("text", own, length=8)
    (seed,) = zoo.evaluate(run, model=Leaky, task_options={"path": other, "length": 16}).seeds
    ids, rows = np.array(list(content)), jnp.eye(256)
    # Zeros after the last window change no earlier output.
    laid = rows[np.pad(ids[:-1], (0, 3)).reshape(4, 16)]
    logits = jax.jit(jax.vmap(trained.model))(laid).reshape(64, 256)
    losses = -jax.nn.log_softmax(logits)[np.arange(61), ids[1:]]
    assert seed.eval["loss"] == pytest.approx(float(losses.mean()), rel=1e-5)
    # 1,080 bytes train. Each of the two letters gives up a discount of 1/2 to all 256.
    counts = np.bincount([ord("a"), ord("b")], [719.5, 359.5], 256) + 1 / 256
    wanted = -np.log(counts[ids[1:]] / 1080).mean()
    assert seed.baselines["unigram"]["loss"] == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(zoo.ZooError, match="has 62 bytes, and length=64 needs 66"):
        zoo.evaluate(run, model=Leaky, task_options={"path": other, "length": 64})


def test_a_split_of_several_batches_is_scored_whole_and_once():
    class Counted(RunningSum):
        def split_size(self, split):
            return 601

        def split_example(self, split, index):
            return zoo.Example(
                jnp.zeros((16, 1)), jnp.full((16, 1), jnp.sqrt(2.0 * index)), jnp.ones(16)
            )

    assert measure(Leaky(1, 1, key=KEY), Counted(key=KEY), KEY).scores["loss"] == pytest.approx(300)


@pytest.mark.slow
def test_the_data_file_is_part_of_a_runs_identity(cli, monkeypatch):
    Path("a.txt").write_bytes(np.random.default_rng(0).bytes(20_000))
    job = (
        "--model",
        "elman",
        "-m",
        "hidden_size=2",
        "--task",
        "text",
        "-t",
        "path=a.txt",
        "-t",
        "length=8",
        "--steps",
        2,
    )
    assert "bits_per_byte" in cli("train", *job, "--out", "run").out
    planned = cli("sweep", *job, "--dry-run", "--json").out
    Path("a.txt").write_bytes(Path("a.txt").read_bytes()[::-1])
    assert cli("sweep", *job, "--dry-run", "--json").out != planned
    monkeypatch.chdir("run")
    changed = cli("eval", ".")
    assert changed.status == 2 and "a.txt changed" in changed.err
    refused = cli("train", *job)
    assert refused.status == 2 and "a.txt" in refused.err and not Path("runs").exists()


@pytest.mark.slow
def test_seeds_on_several_devices_share_the_data_and_match_a_lone_run(tmp_path):
    np.savez(
        path := str(tmp_path / "large.npz"),
        inputs=np.random.default_rng(0).normal(size=(3000, 4, 3)),
        targets=np.ones(3000),
    )
    settings = {
        "model_options": {"hidden_size": 2},
        "task_options": {"path": path},
        "steps": 4,
        "optimizer": "sgd",
    }
    script = f"import zoo; zoo.train('elman', 'arrays', seeds=2, out='both', **{settings})"
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        check=True,
    )
    (lone,) = zoo.train("elman", "arrays", seed=1, out=tmp_path / "lone", **settings).seeds
    assert_close(zoo.load(tmp_path / "both", seed=1), lone.model, 1e-4)


def test_a_data_file_that_is_replaced_between_seeds_is_refused(noise):
    job = plan("elman", "arrays", task_options=noise["task_options"], seeds=2)
    job.build_task(0)
    np.savez(
        noise["task_options"]["path"], inputs=np.arange(99.0).reshape(33, 3), targets=np.ones(33)
    )
    with pytest.raises(zoo.ZooError, match="changed while this run was reading it"):
        job.build_task(1)


def test_a_finite_tasks_training_examples_are_checked_too():
    class Unweighted(RunningSum):
        def split_size(self, split):
            return 4

        def split_example(self, split, index):
            return RunningSum.sample(self, jax.random.key(index))

        def sample(self, key):
            return jax.tree.map(jnp.zeros_like, RunningSum.sample(self, key))

    with pytest.raises(zoo.ZooError, match="all weights are 0"):
        zoo.train(Leaky, Unweighted)
