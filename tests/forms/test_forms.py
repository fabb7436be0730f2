"""One recurrence in all five forms, and what each form in JAX adds."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_forms import Step, Whole
from made_skills import SKILLS
from support import KEY, assert_close, final_checkpoints, wait_for, zoo_process

import zoo
from zoo.experiments.matching import matching_width
from zoo.forms.host import on_host
from zoo.layers import Dropout
from zoo.model import parameter_count, state_size, streams, with_dropout
from zoo.registry import LAYERS, find
from zoo.testing import run_checks
from zoo.training.assessment import refusal
from zoo.training.planning import plan

FILES = {"Scan": "jax_forms", "Step": "jax_forms", "Whole": "jax_forms"}
FILES |= {"Flax": "flax_form", "Torch": "torch_form"}
RANDOM = np.random.default_rng(0)


def path_of(name):
    if name in ("Flax", "Torch"):
        pytest.importorskip(name.lower())
    return f"{Path(__file__).parent / FILES[name]}.py:{name}"


@pytest.fixture(params=FILES)
def form(request):
    return path_of(request.param)


def by_name(layer):
    leaves = jax.tree.leaves_with_path(eqx.filter(layer, eqx.is_array))
    return {jax.tree_util.keystr(path[-1:], simple=True): leaf for path, leaf in leaves}


def with_weights(layer, weights):
    arrays, rest = eqx.partition(layer, eqx.is_array)
    return eqx.combine(jax.tree.structure(arrays).unflatten(map(weights.get, by_name(layer))), rest)


def oracle(weight, nu, xs):
    """The loss, and its gradients by backpropagation through time, in float64."""
    a, us, hs = 1 / (1 + np.exp(-nu)), np.tanh(xs @ weight), [np.zeros_like(xs[:, 0])]
    for t in range(xs.shape[1]):
        hs.append(a * hs[-1] + (1 - a) * us[:, t])
    d_h, d_a, d_sums = 0, 0, np.zeros_like(us)
    for t in reversed(range(xs.shape[1])):
        d_h = a * d_h + 8 * hs[t + 1] / xs.size
        d_a += (d_h * (hs[t] - us[:, t])).sum(0)
        d_sums[:, t] = d_h * (1 - a) * (1 - us[:, t] ** 2)
    gradients = {"weight": np.einsum("bti,bto->io", xs, d_sums), "nu": d_a * a * (1 - a)}
    return np.square(2 * np.array(hs[1:])).mean(), gradients, d_sums @ weight.T


def test_every_form_has_the_same_loss_and_gradients(form):
    shapes = {"weight": (4, 4), "nu": (4,), "xs": (3, 150, 4)}  # Chunks of 12, and 6 left over.
    values = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    layer = with_weights(zoo.create_layer(form, 4, key=KEY, gain="2"), values)
    gradient = eqx.filter_value_and_grad(lambda pair: jnp.square(jax.vmap(pair[0])(pair[1])).mean())
    loss, (of_layer, of_inputs) = eqx.filter_jit(gradient)((layer, values["xs"]))
    wanted = oracle(**{name: x.astype(float) for name, x in values.items()})
    assert_close((loss, by_name(of_layer), of_inputs), wanted, 1e-5)
    assert find(form).kind == "layer" and LAYERS.get(form).options["gain"].type is float
    assert not {"key", "rngs", "width"} & LAYERS.get(form).options.keys()


@pytest.mark.slow
def test_every_form_passes_the_checks_that_apply_to_it(form, cli):
    done = cli("check", form, "--length", 13, "--json")
    found, name = json.loads(done.out), form.rpartition(":")[2]
    titles = {check["name"] for check in found["checks"]}
    assert done.status == 0 and "causality" in titles
    assert ("split scans" in titles) == (name in ("Scan", "Step"))
    assert ("same as its framework" in titles) == (name in ("Flax", "Torch"))
    note = {"Scan": "", "Step": "zoo.ops.linear_recurrence"}.get(name, "do not apply")
    assert note in " ".join(found["notes"]) and len(found["notes"]) == bool(note)


@pytest.mark.slow
def test_a_hybrid_of_the_forms_resumes_after_a_kill_and_reloads(tmp_path, cli):
    layer = "+".join(map(path_of, ("Step", "Whole", "Flax", "Torch")))
    options = ["--layer", layer, "-m", "layers=4", "-m", "hidden_size=8", "-m", "dropout_rate=0.1"]
    options += ["--task", "icl-regression", "--optimizer", "adamw", "--steps", 400]
    options += ["--batch-size", 8, "--eval-size", 256]
    often = "import zoo.cli, zoo.training.recorder as r; r.CHECKPOINT_SECONDS = 0; zoo.cli.main()"
    command = [sys.executable, "-c", often, "train", *map(str, options), "--out", "killed"]
    with subprocess.Popen(command) as process:
        wait_for(lambda: list(tmp_path.glob("killed/checkpoints/seed-0/step-*")))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("killed/checkpoints/seed-0/step-*400*"))
    assert zoo_process("resume", "killed", "--layer", layer).returncode == 0
    assert cli("train", *options, "--out", "whole").status == 0
    assert final_checkpoints(tmp_path / "killed") == final_checkpoints(tmp_path / "whole")

    whole, flax, torch = zoo.unwrap(zoo.load("killed", layer=layer))
    start = np.linspace(-1, 3, 8)
    for nu in (whole.nu, flax.nu[...], torch.state_dict()["nu"].numpy()):
        assert 1e-3 < np.abs(nu - start).max() < 1
    assert cli("eval", "killed", "--layer", layer, "-t", "pairs=20").status == 0
    found = zoo.analyze("killed", layer=layer, only=["states", "gradient flow", "baselines"])
    skipped = found["seeds"][0]["skipped"]
    assert "expose a state" in skipped["states"] and "forward-mode" in skipped["baselines"]
    assert "gradient flow" not in skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Torch", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("Step", "Whole", "Flax"))],
)
def test_each_form_gets_a_card_from_workers(name, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("zoo.ranking.suite.SKILLS", SKILLS)
    monkeypatch.setattr("zoo.ranking.suite.PARAMETERS", 2000)
    monkeypatch.setattr("zoo.ranking.leaderboard.FOLDER", tmp_path / "rows")
    monkeypatch.setattr("zoo.ranking.candidate.Candidate.check", lambda *_: None)
    done = cli("rank", path_of(name), "--quick", "--out", "out")
    assert done.status == 0, done.err
    card = json.loads(Path("out/card.json").read_text())
    assert card["state_grows"] == (not card["streams"]) == (name != "Step")
    assert ("does not expose a state" in card["eigenvalues"]["words"]) == (name != "Step")
    assert [skill["score"] is not None for skill in card["skills"].values()] == [True, True]


def test_a_model_that_does_not_stream_says_what_does_not_apply():
    model = zoo.create_model("stack", 3, 2, key=KEY, pattern=[Whole, "elman"], hidden_size=4)
    xs = np.ones((5, 3), np.float32)
    assert not streams(model) and [state_size(model, n) for n in (1, 10)] == [4 + 4, 40 + 4]
    state, _ = model.scan(model.init_state(), xs)
    for call in (
        lambda: model.scan(state, xs),
        lambda: model.step(model.init_state(), xs[0]),
        lambda: zoo.scan_masked(model, model.init_state(), xs, valid=np.ones(5, bool)),
        lambda: zoo.analysis.hidden_states(model, xs),
    ):
        with pytest.raises(zoo.ZooError, match="whole sequences, and does not expose a state"):
            call()


def test_a_whole_sequence_layer_is_checked_for_causality():
    class Ahead(Whole):
        def __call__(self, xs):
            return xs[::-1] @ self.weight

    assert "changes an earlier output" in run_checks(LAYERS.get(Ahead), {}, (2,), [4])["causality"]


class AheadInTraining(Whole):
    def __call__(self, xs, train=False):
        return (xs[::-1] if train else xs) @ self.weight


def test_training_mode_is_checked_for_causality():
    problems = run_checks(LAYERS.get(AheadInTraining), {}, (2,), [4])
    assert not problems["causality"] and "an earlier output" in problems["training mode"]


@pytest.mark.slow
def test_a_look_ahead_in_training_mode_is_not_trained():
    job = plan(None, "icl-functions", layer=AheadInTraining, model_options={"hidden_size": 4})
    task = job.build_task(0)
    assert "later input in training mode" in refusal(job.build_model(0, task), task, 0).error


def test_matching_skips_a_width_at_which_only_the_call_fails():
    class FourHeads(Whole):
        def __call__(self, xs):
            return xs.reshape(len(xs), 4, -1).reshape(xs.shape) @ self.weight

    job = plan(None, "icl-regression", layer=FourHeads, model_options={"layers": 1})
    target = parameter_count(job.with_model_options({"hidden_size": 11}).model_outline)
    assert matching_width(job, target) == 12


def test_a_function_that_takes_its_key_in_kwargs_is_still_a_jax_layer():
    layer = zoo.create_layer(lambda width, **kwargs: Step(width, **kwargs), 2, key=KEY)
    assert isinstance(layer, Step)


def test_an_option_without_an_annotation_says_where_its_type_is_from():
    with pytest.raises(zoo.ZooError, match=r"an integer.*its default, 1\..*annotate"):
        zoo.create_layer(lambda width, key, decay=1: None, 2, key=KEY, decay="0.5")


def test_an_equinox_module_has_dropout_in_training_alone():
    layer = zoo.create_layer(lambda width, key: eqx.nn.Dropout(0.5), 4, key=KEY)
    xs = jnp.ones((50, 4))
    assert (layer(xs) == xs).all() and set(np.unique(with_dropout(layer, KEY)(xs))) == {0, 2}


class Cell(zoo.SequenceModel):
    """A step-only layer with any update."""

    weight: jax.Array
    update: object = eqx.field(static=True)
    shape: tuple = eqx.field(static=True)

    def init_state(self):
        return jnp.zeros(self.shape)

    def step(self, state, x):
        state = self.update(state, x @ self.weight)
        return state, state.reshape(-1, len(x)).sum(0)


def delta_rule(state, x):
    key = x / jnp.sqrt(1 + x @ x)
    return state + jnp.outer(key, x - key @ state)


def test_the_gradient_of_a_step_only_layer_keeps_few_states():
    layer, xs = Cell(jnp.eye(64), delta_rule, (64, 64)), jnp.ones((8, 4096, 64))
    gradient = jax.jit(jax.grad(lambda layer, xs: jax.vmap(layer)(xs).sum()))
    planned = gradient.lower(layer, xs).compile().memory_analysis().temp_size_in_bytes
    assert planned < 4 * xs.size * 64 / 5  # A fifth of one state for each position.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("update", "shape", "op"),
    [
        (delta_rule, (2, 2), "matrix_recurrence."),
        (lambda state, x: state / 2 + jnp.outer(x, x), (2, 2), "selective_scan."),
        (lambda state, x: jnp.tanh(state + x), (2,), "cell_scan."),
    ],
)
def test_a_loop_is_pointed_to_its_op(update, shape, op):
    notes, entry = [], LAYERS.get(lambda width, key: Cell(jnp.eye(width), update, shape))
    run_checks(entry, {}, (2,), [4], advise=notes.append)
    assert notes[0].endswith(op)


def test_a_step_only_layer_draws_a_mask_for_each_position():
    class Noisy(zoo.SequenceModel):
        dropout: Dropout

        def init_state(self):
            return None

        def step(self, state, x):
            return state, self.dropout(x)

    assert len(np.unique(with_dropout(Noisy(Dropout(0.5)), KEY)(jnp.ones((9, 32))), axis=0)) == 9


def test_a_subclass_of_a_step_only_layer_scans_its_own_step():
    class Doubled(Step):
        def step(self, state, x):
            state, y = super().step(state, x)
            return state, 2 * y

    xs = jnp.ones((3, 2))
    assert_close(Doubled(2, key=KEY)(xs), 2 * Step(2, key=KEY)(xs), 1e-6)


class Unfinished(zoo.SequenceModel):
    def __init__(self, width, *, key):
        pass


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Unfinished, "does not define init_state or scan.*either scan or step"),
        (lambda width, key: 3, "gives a int, which is no layer"),
        (lambda width, key: eqx.nn.Lambda(lambda xs: xs[0]), r"maps \(3, 2\) to the shape \(2,\)"),
    ],
)
def test_what_is_no_layer_is_refused(factory, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.create_layer(factory, 2, key=KEY)(jnp.ones((3, 2)))


@pytest.mark.parametrize("extra", ["torch", "flax"])
def test_a_missing_extra_names_the_install(extra, cli, monkeypatch):
    Path("mine.py").write_text(f"import {extra}\n")
    monkeypatch.setitem(sys.modules, extra, None)
    done = cli("check", "--layer", "mine.py:Mine")
    assert done.status == 2 and f'pip install ".[{extra}]"' in done.err


@pytest.mark.slow
def test_a_jax_layer_loads_no_other_framework():
    code = "import sys, jax, zoo; zoo.train, zoo.rank, zoo.unwrap, zoo.testing; "
    code += "zoo.create_layer('elman', 2, key=jax.random.key(0)); "
    code += "assert not {'torch', 'flax'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_host_gets_numpy_arrays_under_jit_and_vmap():
    def add(x, y):
        assert type(x) is np.ndarray and x.shape == y.shape == (2,)
        return [x + y]

    xs, y = jnp.arange(6.0).reshape(2, 3), jnp.ones(2)
    found = jax.jit(jax.vmap(lambda x: on_host(add, [y], x, y)[0], 1))(xs)
    assert (found == xs.T + 1).all()
