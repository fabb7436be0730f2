"""Layers as plugins, and the model `stack`."""

import json
from pathlib import Path

import equinox as eqx
import jax
import pytest
from support import KEY, strict_json, tiered

import zoo
from zoo.experiments import read_sweep
from zoo.experiments.grid import expand
from zoo.layers import AttentionLayer, Linear, MambaLayer
from zoo.registry import MODELS

MINE = """
import jax.numpy as jnp
import zoo
from zoo.layers import Linear

open("imported", "w").close()


class Mine(zoo.SequenceModel):
    mix: Linear

    def __init__(self, width, *, key, heads: int = 1, grow: int = 0):
        self.mix = Linear(width, width + grow, key=key)

    def init_state(self):
        return jnp.zeros(())

    def scan(self, state, xs):
        return state, self.mix(xs)
"""
BRIEF = ("--task", "icl-regression", "--steps", 2, "--optimizer", "sgd", "-m", "hidden_size=4")


@pytest.fixture
def mine(cli):
    Path("mine.py").write_text(MINE)


def mixers(**options):
    model = eqx.filter_eval_shape(lambda: zoo.create_model("stack", 3, 2, key=KEY, **options))
    return [block.layer.recurrence for block in model.blocks]


@pytest.mark.parametrize("name", tiered(zoo.list_layers(), quick=["diagonal"]))
def test_every_layer_keeps_the_contract_in_the_backbone(name):
    zoo.testing.check_model("stack", pattern=name, hidden_size=8, layers=1)


def test_layers_cycle_and_an_option_reaches_one_layer_or_all_that_have_it():
    found = mixers(pattern="Mamba + attention", layers=5, **{"mamba.state_size": "8", "heads": 4})
    assert [type(x) for x in found] == [MambaLayer, AttentionLayer] * 2 + [MambaLayer]
    assert (len(found[0].a_log), found[1].heads) == (8, 4)
    options = {"pattern": "gated-deltanet+attention", "Gated_DeltaNet.heads": 8, "heads": 4}
    resolved = MODELS.get("stack").resolve(options)
    assert (resolved["gated-deltanet.heads"], resolved["attention.heads"]) == (8, 4)


@pytest.mark.slow
def test_a_layer_is_registered_listed_described_and_checked(cli, mine):
    factory = zoo.registry.LAYERS.get("mine.py:Mine").factory
    assert zoo.register_layer("own")(factory) is factory
    assert zoo.create_layer("own", 5, key=KEY).mix.weight.shape == (5, 5)
    assert {"name": "own"}.items() <= {
        r["name"]: r for r in strict_json(cli("list", "--json").out)["layers"]
    }["own"].items()
    for arguments in (["--layer", "own"], ["mine.py:Mine"]):
        about = strict_json(cli("describe", *arguments, "--json").out)
        assert (about["kind"], about["options"][0]["name"]) == ("layer", "heads")
    assert "mine.grow" in cli("describe", "--layer", "mine.py:Mine+lstm").out
    assert cli("check", "--layer", "own").status == 0
    with pytest.raises(AssertionError, match=r"outputs of shape \(13, 16\), not \(13, 17\)"):
        zoo.testing.check_layer(factory, grow=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--layer", "mamab"], "unknown layer 'mamab'. Did you mean 'mamba'?"),
        (["--layer", ""], "a pattern is layers joined by +"),
        (["--layer", "lstm+"], "a pattern is layers joined by +"),
        (["--layer", "lstm+gru", "-m", "heads=2"], "pattern=lstm+gru has no option 'heads'"),
        (["--layer", "mamba", "-m", "mamba.state=2"], "Did you mean 'mamba.state_size'?"),
        (["--layer", "mamba", "-m", "expand=0"], "layer 'mamba': expand must be positive"),
        (["--layer", "mine.py:Mine", "-m", "grow=1"], "must keep the width of 4"),
        (["--layer", "lstm+gru+elman"], "Set layers to at least 3"),
        (["--layer", "lstm", "-m", "pattern=gru"], "only one of the two"),
        (["--layer", "lstm", "--model", "gru"], "has no option 'pattern'"),
        ([], "name a model with --model, or a layer with --layer"),
    ],
)
def test_a_bad_pattern_is_refused(cli, mine, arguments, words):
    done = cli("train", *BRIEF, *arguments)
    assert done.status == 2 and words in done.err and not Path("runs").exists()


@pytest.mark.slow
def test_a_stored_pattern_loads_code_only_when_it_is_named_again(cli, mine):
    options = ("--layer", "mine.py:Mine+elman", "-m", "mine.heads=3", "--out", "run", "--json")
    result = strict_json(cli("train", *BRIEF, *options).out)
    assert (result["model"], result["pattern"]) == ("stack", "mine.py:Mine+elman")
    Path("imported").unlink()
    Path("mine.py").rename("moved.py")
    Path("mine.py").write_text(MINE + "# edited")
    for command in ("eval", "resume", "analyze"):
        done = cli(command, "run")
        assert done.status == 2 and "--layer mine.py:Mine" in done.err
    record = json.loads(Path("run/run.json").read_text())
    Path("other").mkdir()
    Path("other/run.json").write_text(
        json.dumps(record | {"model": record["model"] | {"layers": []}})
    )
    assert "never imports code" in cli("resume", "other").err and not Path("imported").exists()
    for pattern in ("moved.py:Mine", "moved.py:Mine+elman"):
        done = cli("eval", "run", "--layer", pattern, "--json")
        assert strict_json(done.out)["seeds"] == result["seeds"] and "Warning" not in done.err
    assert isinstance(zoo.load("run", layer="moved.py:Mine").blocks[0].layer.recurrence.mix, Linear)


def test_a_sweep_over_layers_has_one_backbone_and_a_row_for_each(cli, mine):
    Path("grid").mkdir()
    Path("mine.py").rename("grid/mine.py")
    Path("grid/g.toml").write_text(
        'layers = ["lstm", "mine.py:Mine+mamba"]\nmodels = "gru"\ntasks = "mqar"\n'
        "[model_options]\nmlp_ratio = 2\nmamba.state_size = [2, 4]\n"
    )
    records = [point.job.config.model for point in expand(read_sweep("grid/g.toml"))]
    assert [record.changed for record in records] == [
        {"mlp_ratio": 2},
        {"mlp_ratio": 2, "pattern": "lstm"},
        {"mlp_ratio": 2, "pattern": "mine+mamba", "mamba.state_size": 2},
        {"mlp_ratio": 2, "pattern": "mine+mamba", "mamba.state_size": 4},
    ]
    assert [list(record.code) for record in records] == [[], [], ["mine.py"], ["mine.py"]]


@pytest.mark.slow
def test_python_takes_a_layer_as_an_object(tmp_path):
    def layer(width, *, key):
        return zoo.layers.DiagonalLayer(width, key=key)

    settings = {"model_options": {"hidden_size": 4, "layers": 1}, "steps": 2, "optimizer": "sgd"}
    (seed,) = zoo.train(layer=layer, task="icl-regression", out=tmp_path, **settings).seeds
    assert eqx.tree_equal(
        jax.device_get(zoo.load(tmp_path, layer=layer)), jax.device_get(seed.model)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["mqar", "icl-regression"])
@pytest.mark.parametrize("name", zoo.list_layers())
def test_every_layer_trains_without_diverging(tmp_path, name, task):
    budget = {"steps": 200, "batch_size": 8, "eval_size": 256, "out": tmp_path}
    run = zoo.train(layer=name, task=task, model_options={"hidden_size": 16}, **budget)
    assert run.seeds[0].status == "done"
