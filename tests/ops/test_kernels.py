"""Choosing a plugin's kernels, with a plugin in pure JAX and with the native one."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, strict_json

import zoo
from zoo import ops
from zoo.ops import dispatch


def install(monkeypatch, **loaders):
    points = {
        name: SimpleNamespace(load=load, dist=SimpleNamespace(version="1.2"))
        for name, load in loaders.items()
    }
    monkeypatch.setattr(dispatch, "_installed", lambda: points)
    monkeypatch.setattr(dispatch, "_load", dispatch._load.__wrapped__)


def running_sums(arguments):
    """Not the recurrence, so that a result shows who computed it."""
    return (arguments[4].cumsum(1),), ()


def sevens(arguments, _saved, _cotangents):
    return [None if x is None else jnp.full_like(x, 7) for x in arguments]


def test_a_plugin_gives_values_and_gradients_only_where_it_is_chosen(monkeypatch):
    here = ops.Kernel(running_sums, sevens, jax.default_backend())
    elsewhere = ops.Kernel(running_sums, sevens, "tpu")
    tables = {"here": {"linear_recurrence": here}, "elsewhere": {"linear_recurrence": elsewhere}}
    install(monkeypatch, **{name: table.copy for name, table in tables.items()})

    @jax.jit
    @jax.value_and_grad
    def last(inputs):
        return ops.linear_recurrence(0.5, inputs)[1][-1]

    def under(choice):
        with ops.kernels(choice):
            value, gradient = last(jnp.ones(2))
        return value, gradient.tolist()

    assert under("auto") == under("here") == (2, [7, 7])
    assert under("reference") == under("elsewhere") == (1.5, [0.5, 1])
    assert last(jnp.ones(2))[0] == 1.5
    assert dispatch.chosen_plugins("auto", jax.default_backend()) == {"here": "1.2"}


def test_kernels_that_are_missing_or_broken(cli, monkeypatch):
    install(monkeypatch, broken=lambda: {"project": len})
    job = ("train", "--model", "gru", "--task", "mqar", "--kernels")
    for choice, cause in {
        "native": "pip install ./plugins/zoo-kernels",
        "broken": "must map the names of ops",
        "refrence": "reference",
    }.items():
        done = cli(*job, choice)
        assert done.status == 2 and cause in done.err and not Path("runs").exists()
    with pytest.warns(UserWarning, match="Continuing without them"):
        assert dispatch.chosen_plugins("auto") == {}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
@pytest.mark.slow
def test_a_native_run_is_recorded_equals_the_reference_and_resumes_without(cli, monkeypatch):
    pytest.importorskip("zoo_kernels")
    job = ("train", "--layer", "mamba+gated-deltanet+lstm", "-m", "layers=3", "-m", "hidden_size=6")
    job += ("--task", "icl-regression", "--optimizer", "sgd", "--steps", "3", "--eval-size", "64")
    printed = strict_json(cli(*job, "--kernels", "native", "--out", "native", "--json").out)
    stored = json.loads(Path("native/run.json").read_text())
    assert list(printed["kernels"]) == list(stored["device"]["kernels"]) == ["native"]
    install(monkeypatch)
    monkeypatch.setitem(sys.modules, "zoo_kernels", None)
    assert strict_json(cli(*job, "--out", "reference", "--json").out)["kernels"] == {}
    assert json.loads(Path("reference/run.json").read_text())["identity"] == stored["identity"]
    assert_close(zoo.load("native"), zoo.load("reference"), 1e-3)
    resumed = strict_json(cli("resume", "native", "--steps", "5", "--json").out)
    assert resumed["kernels"] == {} and np.isfinite(resumed["seeds"][0]["eval"]["loss"])
