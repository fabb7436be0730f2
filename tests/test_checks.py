"""Each conformance check fails for a model or task with the fault that it looks for."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Leaky, RunningSum, strict_json

import zoo
from zoo.registry import MODELS, TASKS
from zoo.testing import run_checks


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
    assert words in run_checks(MODELS.get(factory), {})[check]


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
