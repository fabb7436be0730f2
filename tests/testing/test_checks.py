"""Each conformance check fails for a model or task with the fault that it looks for."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Leaky, RunningSum, strict_json

import zoo
from zoo.registry import LAYERS, MODELS, TASKS
from zoo.testing import run_checks
from zoo.testing._checks import ModelChecks


def with_scan(fault):
    class Faulty(Leaky):
        def scan(self, state, xs):
            return fault(lambda state, xs: Leaky.scan(self, state, xs), state, xs)

    return Faulty


def with_outputs(change):
    return with_scan(lambda scan, state, xs: (scan(state, xs)[0], change(scan(state, xs)[1])))


@jax.custom_batching.custom_vmap
def mixes_the_batch(xs):
    return xs


mixes_the_batch.def_vmap(lambda _size, _batched, xs: (xs[::-1], True))


class Hidden(Leaky):
    gain: float

    def __init__(self, in_size, out_size, *, key):
        super().__init__(in_size, out_size, key=key)
        self.gain = float(jax.random.uniform(key))

    def scan(self, state, xs):
        return Leaky.scan(self, state, self.gain * xs)


def complex_model(in_size, out_size, *, key):
    return eqx.tree_at(
        lambda m: m.out, Leaky(in_size, out_size, key=key), replace_fn=lambda w: 1j * w
    )


@pytest.mark.parametrize(
    ("factory", "check", "words"),
    [
        (with_outputs(lambda ys: ys[-1]), "shapes under jit", "outputs of shape (13, 3)"),
        (with_outputs(lambda ys: ys if ys.sum() > 0 else -ys), "shapes under jit", "line"),
        (complex_model, "real leaves", "out is complex"),
        (with_outputs(lambda ys: ys - ys.mean(0, keepdims=True)), "causality", "earlier output"),
        (
            with_scan(lambda scan, state, xs: scan(0 * state, xs)),
            "split scans",
            "state it is given",
        ),
        (with_scan(lambda scan, state, xs: scan(state, mixes_the_batch(xs))), "vmap", "other"),
        (with_outputs(lambda ys: jnp.sqrt(ys**2)), "finite gradients", "gradient of into"),
        (with_outputs(jax.lax.stop_gradient), "finite gradients", "every gradient is zero"),
        (Hidden, "save and load", "must be an array field"),
    ],
)
def test_a_faulty_model(factory, check, words):
    assert words in run_checks(MODELS.get(factory), {}, lengths=[13])[check]


def gated_sum(recur):
    """The README's layer, around another recurrence."""

    class GatedSum(zoo.SequenceModel):
        project: zoo.layers.Linear
        gate: jax.Array

        def __init__(self, width, *, key):
            self.project = zoo.layers.Linear(width, 2 * width, key=key, use_bias=True)
            self.gate = jnp.full((1, width), -10.0)

        def init_state(self):
            return jnp.zeros(self.project.weight.shape[1])

        def scan(self, state, xs):
            gate, value = jnp.split(self.project(xs), 2, axis=1)
            keep = jax.nn.sigmoid(gate)
            ahead = jnp.roll(xs, -1, 0)
            return recur(keep, (1 - keep) * value, state, ahead, jax.nn.sigmoid(self.gate))

    return GatedSum


def peeking(amount):
    def recur(keep, inputs, state, ahead, gate):
        state, ys = zoo.ops.linear_recurrence(keep, inputs, state)
        return state, ys + amount(jnp.arange(len(ys))[:, None], gate) * ahead

    return recur


def forgetting(keep, inputs, state, *_):
    starts = (jnp.arange(len(keep)) % 32 == 0) & (jnp.arange(len(keep)) > 0)
    return zoo.ops.linear_recurrence(jnp.where(starts[:, None], 0, keep), inputs, state)


def chunks_from_zero(keep, inputs, state, *_):
    return zoo.ops.linear_recurrence(keep, inputs, state * (len(keep) < 32))


def losing_the_last_state(keep, inputs, state, *_):
    state, ys = zoo.ops.linear_recurrence(keep, inputs, state)
    return ys[63] if len(ys) > 64 else state, ys


def dividing(keep, inputs, state, *_):
    decays = jnp.cumprod(keep, 0)
    ys = decays * (state[None] + jnp.cumsum(inputs / decays, 0))
    return ys[-1], ys


@pytest.mark.parametrize(
    ("recur", "check", "words"),
    [
        (peeking(lambda at, gate: gate), "causality", "at length 13"),
        (peeking(lambda at, _: at > 16), "causality", "at length 64"),
        (peeking(lambda at, _: len(at) % 4 == 0), "causality", "at length 64"),
        (peeking(lambda at, _: at % 32 == 31), "causality", "at position 31"),
        (forgetting, "split scans", "from position 32 on"),
        (chunks_from_zero, "split scans", "one scan of 64 positions"),
        (losing_the_last_state, "split scans", "131 positions ends in another state"),
        (dividing, "finite outputs", "is not finite"),
    ],
)
def test_a_fault_that_a_short_sequence_or_a_shut_gate_hides(recur, check, words, monkeypatch):
    checks = ModelChecks.checks
    monkeypatch.setattr(
        ModelChecks,
        "checks",
        lambda self: ((k, v) for k, v in checks(self) if k in ("shapes under jit", check)),
    )
    assert words in run_checks(LAYERS.get(gated_sum(recur)), {}, (4,))[check]


def test_a_layer_whose_first_output_is_zero_passes():
    def delayed(keep, inputs, state, *_):
        last, ys = zoo.ops.linear_recurrence(keep, inputs, state)
        return last, jnp.concatenate([state[None], ys[:-1]])

    assert not any(run_checks(LAYERS.get(gated_sum(delayed)), {}, (4,), [13]).values())


def test_a_frozen_mask_and_a_small_cache_are_no_faults():
    class Masked(Leaky):
        mask: jax.Array = zoo.frozen_field()

        def __init__(self, in_size, out_size, *, key):
            Leaky.__init__(self, in_size, out_size, key=key)
            self.mask = jnp.zeros(())

        def scan(self, state, xs):
            return Leaky.scan(self, state, xs + self.mask * xs[::-1])

    assert not any(run_checks(MODELS.get(Masked), {}, lengths=[9]).values())
    assert not any(run_checks(LAYERS.get("attention"), {"capacity": 12}, lengths=[20]).values())


@pytest.mark.parametrize(
    "arguments",
    [
        "lstm -m hidden_size=100000",
        "--layer deltanet -m conv_size=1000000000",
        "--layer attention -m window=1000000000",
    ],
)
def test_a_size_past_the_memory_is_refused(cli, arguments):
    done = cli("check", *arguments.split())
    assert done.status == 2 and "limit" in done.err


def with_example(change, **members):
    def sample(self, key):
        return change(RunningSum.sample(self, key))

    return type("Faulty", (RunningSum,), {"sample": sample, **members})


def replacing(name, change):
    return with_example(lambda e: eqx.tree_at(lambda e: getattr(e, name), e, replace_fn=change))


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("factory", "check", "words"),
    [
        (replacing("targets", lambda t: t[:, 0]), "shapes under jit", "(16, 1), not (16,)"),
        (replacing("inputs", jnp.log), "values", "not finite"),
        (replacing("weights", jnp.zeros_like), "values", "some must be positive"),
        (replacing("inputs", lambda x: x + next(COUNTER)), "keys", "must come from the keys"),
        (replacing("inputs", jnp.ones_like), "keys", "same inputs"),
        (with_example(lambda e: e, scored_suffix=1), "scored suffix", "earlier position"),
        (
            with_example(lambda e: e, baselines=lambda _: {"odd": lambda xs: np.nan * xs}),
            "baselines and reference",
            "baseline 'odd' is not finite",
        ),
    ],
)
def test_a_faulty_task(factory, check, words):
    assert words in run_checks(TASKS.get(factory), {})[check]


def test_the_command_and_the_functions_report_alike(cli):
    zoo.testing.check_model(Leaky)
    zoo.register_model("hidden", Hidden)
    with pytest.raises(AssertionError, match="'hidden' breaks its contract:\n- save and load"):
        zoo.testing.check_model("hidden")
    done = cli("check", "hidden", "--json")
    failed = [check["name"] for check in strict_json(done.out)["checks"] if not check["passed"]]
    assert (done.status, failed) == (1, ["save and load"])
