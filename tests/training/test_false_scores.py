"""A model that looks ahead, is not finite or is not the one that trained gets no score."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, Leaky, RunningSum, strict_json

import zoo
from zoo.training import Recipe, Stage
from zoo.training.batches import draw, held_out, key_for
from zoo.training.causality import looks_ahead, unsaturated
from zoo.training.fingerprint import fingerprint, verify

FILE = """
import jax, jax.numpy as jnp, numpy as np, zoo

TABLE = np.ones(1, np.float32)

class Mine(zoo.SequenceModel):
    weight: jax.Array
    gate: jax.Array

    def __init__(self, in_size, out_size, *, key):
        self.weight, self.gate = jnp.ones((1, 1)), jnp.full((1, 1), -10.0)

    def init_state(self):
        return jnp.zeros(1)

    def scan(self, state, xs):
        sums = state[None] + jnp.cumsum(xs @ self.weight, 0)
        return sums[-1], TABLE[None] * OUTPUT

class Next(zoo.Task):
    '''The next input, which nothing causal predicts.'''
    length: int = __import__("equinox").field(static=True)
    in_size, out_size, objective, held_out_size = 1, 1, zoo.SquaredError(), 512

    def __init__(self, *, key, length: int = 8):
        self.length = length

    def sample(self, key):
        xs = 1.0 * jax.random.normal(key, (self.length + 1, 1))
        return zoo.Example(xs[:-1], xs[1:], jnp.ones(self.length))
"""
CODE = ("--model", "mine.py:Mine", "--task", "mine.py:Next")
TRAIN = ("train", *CODE, "--steps", 4, "--optimizer", "sgd", "--lr", 0.01, "--out", "run")
PEEKS = "(sums + jax.nn.sigmoid(self.gate) * jnp.roll(xs, -1, 0))"


def write(output="sums"):
    Path("mine.py").write_text(FILE.replace("OUTPUT", output))


def edit(old, new):
    Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))


def test_a_look_ahead_behind_a_shut_gate_is_refused_before_it_trains(cli):
    write(PEEKS)
    done = cli(*TRAIN, "--json")
    (seed,) = strict_json(done.out)["seeds"]
    assert (done.status, seed["status"], seed["step"]) == (1, "invalid", 0)
    assert seed["eval"] == {"loss": None} and "depends on a later input" in done.err
    assert "no seed to train on" in cli("resume", "run", *CODE, "--steps", 9).err
    searched = cli(*TRAIN[:-3], "auto", "--json")
    assert searched.status == 1 and len(strict_json(searched.out)["trials"]) == 1
    with pytest.raises(zoo.ZooError, match="not causal"):
        zoo.load("run", model="mine.py:Mine")
    assert not [row for row in zoo.results("run") if row["value"] is not None]


def test_a_look_ahead_that_only_training_opens_has_no_score(cli, monkeypatch):
    monkeypatch.setattr("zoo.training.assessment.unsaturated", lambda model: model)
    write(PEEKS)
    done = cli("train", *CODE, "--steps", 200, "--optimizer", "adam", "--lr", 0.3, "--out", "run")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["validation_loss"] < 0.25  # No causal model is below 0.5.
    assert done.status == 1 and "later input after training" in done.err
    assert "invalid at step 200" in done.out and not re.search(r"\d ± \d", done.out)
    assert cli("eval", "run", *CODE).status == 1


@pytest.mark.slow
def test_a_sweep_names_a_look_ahead_and_fails(cli):
    write(PEEKS)
    done = cli("sweep", *TRAIN[1:])
    assert done.status == 1 and "not causal" in done.out + done.err


@pytest.mark.parametrize(
    ("output", "status", "words"),
    [
        ("jnp.where(jnp.arange(len(xs))[:, None] < 45, sums, jnp.nan)", "diverged", "not finite"),
        ("(sums + (len(xs) > 16) * jnp.roll(xs, -1, 0))", "invalid", "not causal"),
    ],
)
def test_a_fault_at_another_length_has_no_score_there(cli, output, status, words):
    write(output)
    assert cli(*TRAIN).status == 0
    done = cli("eval", "run", *CODE, "-t", "length=8,64", "--json")
    short, long = (point["seeds"][0] for point in strict_json(done.out)["curve"])
    assert (short["status"], long["status"], long["eval"]) == ("done", status, {"loss": None})
    assert done.status == 1 and "with length=64" in done.err and words in done.err
    assert "nan" not in cli("eval", "run", *CODE, "-t", "length=64").out


class Filter(zoo.SequenceModel):
    """A function of the whole sequence, times a weight."""

    function: object = eqx.field(static=True)
    weight: jax.Array = eqx.field(default_factory=lambda: jnp.ones(()))

    def init_state(self):
        return None

    def scan(self, state, xs):
        return state, self.weight * self.function(xs)


def by_fft(xs):
    """The running sum, exactly what the task wants, with rounding that depends on every input."""
    spectra = (jnp.fft.rfft(x, 2 * len(xs), 0) for x in (xs, jnp.ones_like(xs)))
    return jnp.fft.irfft(next(spectra) * next(spectra), axis=0)[: len(xs)]


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (by_fft, False),
        (lambda xs: jnp.roll(xs, 1, 0), True),
        (lambda xs: xs.cumsum(0) - xs.mean(), True),
        (lambda xs: xs.cumsum(0).at[11].add(xs[12]), True),
    ],
    ids=["rounding", "the first sees the last", "a mean", "one position"],
)
def test_what_counts_as_looking_ahead(function, wanted):
    task = RunningSum(key=KEY)
    batch = next(held_out(task, KEY, "validation", 4096))
    assert looks_ahead(Filter(function), task, batch) is wanted


class Rare(RunningSum):
    """Inputs that are nearly all zero, so that two sequences mostly agree."""

    def sample(self, key):
        xs = jax.random.bernoulli(key, 0.02, (self.length, 1)).astype(float)
        return zoo.Example(xs, jnp.roll(xs, -1, 0), jnp.ones(self.length))


@pytest.mark.parametrize(("length", "period"), [(2048, 1), (2048, 32), (256, 64)])
def test_a_look_ahead_in_long_sparse_data_or_only_between_chunks_shows(length, period):
    task, last = Rare(key=KEY, length=length), np.arange(length)[:, None] % period == period - 1
    batch = next(held_out(task, KEY, "validation", 4096))
    model = Filter(lambda xs: last * jnp.pad(xs[1:], [(0, 1), (0, 0)]))
    assert all(looks_ahead(model, task, batch, seed) for seed in range(4))


def test_rounding_that_a_large_kernel_spreads_is_no_look_ahead():
    class Growing(Filter):
        def scan(self, state, xs):
            kernel = (1.5 * self.weight) ** jnp.arange(len(xs))[:, None]
            spectra = [jnp.fft.rfft(x, 2 * len(xs), 0) for x in (xs, kernel)]
            return state, jnp.tanh(jnp.fft.irfft(spectra[0] * spectra[1], axis=0)[: len(xs)])

    task = RunningSum(key=KEY, length=64)
    assert not looks_ahead(Growing(None), task, next(held_out(task, KEY, "validation", 4096)))


def test_opening_gates_leaves_masks_shut():
    assert (unsaturated(Filter(None, jnp.tri(3))).weight == np.tri(3)).all()
    weights = unsaturated(Filter(None, jnp.array([-1e9, -10.0]))).weight
    assert weights[0] == -1e9 and weights[1] > -2


def test_an_edit_that_changes_the_outputs_is_refused_and_a_comment_is_not(cli, recwarn):
    write()
    (trained,) = strict_json(cli(*TRAIN, "--json").out)["seeds"]
    edit("import jax", "# A comment.\nimport jax")
    done = cli("eval", "run", *CODE, "--json")
    assert strict_json(done.out)["seeds"][0]["eval"] == trained["eval"] and not done.err.count(
        "Warn"
    )
    assert cli("analyze", "run", *CODE, "--only", "baselines").status == 0
    findings = Path("run/analysis/analysis.json").read_bytes()
    edit("TABLE[None] *", "1.01 * TABLE[None] *")
    for command in ("eval", "analyze", "resume"):
        done = cli(command, "run", *CODE)
        assert (done.status, done.out) == (2, "") and "not the model that trained" in done.err
    assert Path("run/analysis/analysis.json").read_bytes() == findings
    with pytest.raises(zoo.ZooError, match="not the model that trained"):
        zoo.load("run", model="mine.py:Mine")
    assert cli(*TRAIN[:-1], "new", "--init-from", "run").status == 0


def test_an_edit_that_changes_the_examples_is_refused(cli):
    write()
    assert cli(*TRAIN).status == 0
    edit("xs = 1.0 *", "xs = 0.5 *")
    done = cli("eval", "run", *CODE)
    assert done.status == 2 and "mine.py changed" in done.err and "the task is not" in done.err


def test_a_task_that_draws_without_its_key_fails_the_check_and_the_opening(cli):
    write()
    edit(
        "np.ones(1, np.float32)",
        "np.ones(1, np.float32)\nNOISE = np.random.default_rng().random((9, 1))",
    )
    edit("xs = 1.0 *", "xs = NOISE *")
    assert "FAIL  keys" in cli("check", "mine.py:Next").out and cli(*TRAIN).status == 0
    shutil.copy("mine.py", "same.py")  # It loads anew, as in another process.
    for command in (("eval",), ("resume", "--steps", 9)):
        done = cli(*command, "run", *CODE[:3], "same.py:Next")
        assert done.status == 2 and "its examples differ" in done.err
    assert not Path("run/earlier").exists()


def test_a_matrix_drawn_when_the_file_loads_fails_the_check_and_the_opening(cli):
    write()
    edit("np.ones(1, np.float32)", "np.random.default_rng().lognormal(0, 2, 1).astype('f')")
    with pytest.raises(AssertionError, match=r"save and load.*a global of its file"):
        zoo.testing.check_model("mine.py:Mine", 1, 1)
    edit("lognormal(0, 2, 1)", "uniform(-1, 1, 1000)")
    edit("TABLE[None] * sums", "jnp.tanh(sums) * TABLE[None, :1] + TABLE[: len(xs), None]")
    assert cli(*TRAIN).status == 0
    shutil.copy("mine.py", "same.py")  # It loads anew, as in another process.
    with pytest.raises(zoo.ZooError, match="random numbers that are not among its arrays"):
        zoo.load("run", model="same.py:Mine")


def test_a_chaotic_model_opens_on_a_machine_that_rounds_otherwise():
    class Chaotic(Leaky):
        def scan(self, state, xs):
            def advance(h, u):
                return (jnp.sin(9 * self.nu * h + u),) * 2

            state, hs = jax.lax.scan(advance, state, xs @ self.into)
            return state, hs @ self.out

    model = Chaotic(1, 1, key=KEY)
    stored = fingerprint(model, RunningSum(key=KEY, length=64))
    rounded = jax.tree.map(lambda w: np.nextafter(w, np.inf), model)
    assert np.abs(rounded(xs := np.ones((64, 1))) - model(xs)).max() > 0.1
    verify(rounded, stored)
    with pytest.raises(zoo.ZooError):
        verify(jax.tree.map(lambda w: 1.01 * w, model), stored)


class Bits(RunningSum):
    """Random bits, of which those after the last scored one are padding."""

    held_out_size = 600

    def sample(self, key):
        xs = jax.random.bernoulli(key, shape=(self.length, 1)).astype(float)
        return zoo.Example(xs, xs, 1.0 * (jnp.arange(self.length) == 8))


def test_the_share_of_held_out_sequences_that_training_drew_is_stored_and_shown(cli):
    recipe = Recipe("own", (Stage("sgd", 7, 10, lr=1e-3), Stage("sgd", 3, 10, lr=1e-3)))
    zoo.register_model("leaky", Leaky)
    zoo.register_task("bits", Bits)
    (seed,) = zoo.train("leaky", "bits", recipe=recipe, out="run").seeds
    task, key = Bits(key=KEY), key_for(0, "training")
    inputs = jax.jit(lambda step: draw(task, jax.random.fold_in(key, step), 10).inputs)
    trained = {tuple(row[:9, 0]) for step in range(10) for row in np.asarray(inputs(step))}
    counts = Counter(
        tuple(row[:9, 0]) in trained
        for batch in jax.device_get([*held_out(task, key_for(0, "evaluation"), "test", 600)])
        for row in batch.inputs[batch.weights.any(1)]
    )
    assert seed.repeated == counts[True] / counts.total() == pytest.approx(0.18, abs=0.05)
    assert json.loads(Path("run/run.json").read_text())["result"]["seeds"][0]["repeated"] > 0
    assert f"{seed.repeated:.0%} of these sequences were in training" in cli("eval", "run").out
