"""Attention maps, learning rules and probes, on models whose algorithm is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import KEY, Leaky, RunningSum

import zoo
from zoo import analysis
from zoo.analysis.contract import map_in_batches, scale_for_model
from zoo.training.lapack import unbatched_lapack

REGRESSION = zoo.create_task("icl-regression", key=KEY)


class Whole(zoo.SequenceModel):
    """A function of the whole sequence."""

    function: object = eqx.field(static=True)

    def init_state(self):
        return None

    def scan(self, state, xs):
        return state, self.function(xs)


class Descent(zoo.SequenceModel):
    """Steps of gradient descent on all the examples. Its numbers are arrays, to compile once."""

    rates: jax.Array

    def init_state(self):
        return None

    def scan(self, state, inputs):
        xs, ys, _ = REGRESSION.demonstration(inputs)
        step = lambda weight, rate: (weight - rate * xs.T @ (xs @ weight - ys), None)  # noqa: E731
        return state, inputs[:, :3] @ jax.lax.scan(step, jnp.zeros((3, 3)), self.rates)[0]


def descent(rate, steps=1):
    return Descent(np.float32(rate) * (np.arange(8) < steps))


class Online(zoo.SequenceModel):
    """An update for each example in turn. Without the error term it is linear attention."""

    numbers: jax.Array

    def __init__(self, rate, decay=1, error=0, normalised=0, offset=0):
        self.numbers = np.float32([rate, decay, error, normalised, offset])

    def init_state(self):
        return jnp.zeros((3, 3))

    def scan(self, state, inputs):
        rate, decay, error, normalised, offset = self.numbers

        def update(weight, token):
            x, y, kept = token[:3], token[3:], decay * weight
            change = jnp.outer(x, y - error * x @ kept) / (x @ x) ** normalised
            return kept + rate * change, x @ weight + offset

        return jax.lax.scan(update, state, inputs)


class Ridge(zoo.SequenceModel):
    """`stray` adds a residual of the fit, which is zero on noiseless data and has a slope."""

    numbers: jax.Array

    def __init__(self, penalty, decay=1, scale=1, stray=0):
        self.numbers = np.float32([penalty, decay, scale, stray])

    def init_state(self):
        return None

    def scan(self, state, inputs):
        penalty, decay, scale, stray = self.numbers
        xs, ys, _ = REGRESSION.demonstration(inputs)
        weighted = xs * decay ** jnp.arange(len(xs))[::-1, None]
        weight = jnp.linalg.inv(weighted.T @ xs + penalty * jnp.eye(3)) @ weighted.T @ ys
        return state, scale * inputs[:, :3] @ weight + stray * (ys - xs @ weight)[:1]


def rule_of(model, task=REGRESSION):
    with unbatched_lapack():
        return analysis.analyze(model, task, only=["algorithm"])


@pytest.mark.parametrize(
    ("name", "model", "constants"),
    [
        ("gd", descent(0.05), {"step": 0.05}),
        ("gd", Online(0.02), {"step": 0.02}),
        ("gd-steps", descent(0.05, 2), {"step": 0.05, "steps": 2}),
        ("gd-steps", descent(0.03, 5), {"step": 0.03, "steps": 5}),
        ("least-squares", Ridge(0), {}),
        ("ridge", Ridge(2), {"step": 1 / 2, "decay": 1}),
        ("ridge", Ridge(1, decay=0.8), {"step": 1, "decay": 0.8}),
        ("online-delta", Online(0.1, error=1), {"step": 0.1, "decay": 1, "normalised": 0}),
        ("online-delta", Online(0.5, 1, 1, 1), {"step": 0.5, "decay": 1, "normalised": 1}),
        ("online-delta", Online(0.2, 0.9, 1), {"step": 0.2, "decay": 0.9, "normalised": 0}),
    ],
)
def test_each_rule_is_named_with_its_constants(name, model, constants):
    found = rule_of(model)
    assert found.algorithm["name"] == name and found.algorithm["r2"][name] > 0.999
    assert found.algorithm["candidates"] == [name]
    assert found.algorithm["constants"][name] == pytest.approx(constants, abs=1e-3)
    assert found.verdict.startswith("Its learning rule is")
    assert ("with a decay" in found.verdict) == (constants.get("decay", 1) < 1)


@pytest.mark.parametrize("decay", [0.8, 0.85, 0.9, 0.95, 0.97, 1.03])
def test_a_decay_alone_is_no_learning_rule(decay):
    found = rule_of(Online(0.07, decay))
    assert found.algorithm["name"] is None and found.algorithm["candidates"] == ["decayed-sum"]
    assert f"a decay of {decay:.2f} and no error term" in found.verdict
    family = [found.algorithm["family"][key] for key in ("decay", "error", "preconditioning")]
    assert family == pytest.approx([decay, 0, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("model", "step"),
    [
        *((descent(rate), rate) for rate in (-0.05, 0, 1e-6, 1)),
        (Online(-0.05, error=-1), -0.05),
        (Ridge(2, scale=-1), -0.5),
    ],
)
def test_a_step_of_the_wrong_sign_or_size_is_no_learning_rule(model, step):
    found = rule_of(model)
    assert found.algorithm["name"] is None and "gains little or nothing" in found.verdict
    assert found.algorithm["family"]["step"] == pytest.approx(step, rel=1e-2)
    assert step > 0 or max(found.algorithm["r2"].values()) < 0.01


@pytest.mark.parametrize(
    ("model", "parameter", "value"),
    [(Online(0.2, error=0.4), "error", 0.4), (Ridge(2, scale=0.5), "preconditioning", 2)],
)
def test_what_lies_between_the_rules_gets_its_parameters_and_no_name(model, parameter, value):
    found = rule_of(model)
    assert found.algorithm["name"] is None and "mixture" in found.verdict
    assert found.algorithm["family"][parameter] == pytest.approx(value, rel=1e-2)


def test_a_near_tie_names_every_rule_in_it_and_no_winner():
    # The stray slopes leave a tenth unexplained, and ridge leads several steps by a hundredth.
    found = rule_of(Ridge(2, stray=0.15))
    assert found.algorithm["name"] is None and "cannot be told apart" in found.verdict
    assert {"ridge", "gd-steps"} <= set(found.algorithm["candidates"])
    assert "ridge regression (0." in found.verdict and "several steps" in found.verdict


def test_right_answers_alone_or_right_slopes_alone_earn_no_name():
    for model in (Ridge(0, stray=1), Online(0.07, offset=0.5)):
        found = rule_of(model)
        assert found.algorithm["name"] is None and found.algorithm["relative_loss"] < 0.6
        assert found.verdict.startswith("No learning rule fits: for the best")
    found.figures["algorithm"]().canvas.draw()


@pytest.mark.slow
def test_an_untrained_model_has_no_rule():
    found = rule_of(zoo.create_model("linear-attention", 6, 3, key=KEY))
    assert found.algorithm["name"] is None and found.verdict.startswith("No learning rule fits")


@pytest.mark.slow
def test_a_rule_is_named_with_fewer_examples_than_dimensions():
    task = zoo.create_task("icl-regression", key=KEY, pairs=4, x_size=8, y_size=1)
    found = rule_of(Whole(task.baselines()["gd-2"]), task).algorithm
    assert found["name"] == "gd-steps"
    assert found["constants"]["gd-steps"] == pytest.approx({"step": 1 / 11.8, "steps": 2}, rel=1e-3)


def test_the_map_of_a_leaky_sum_is_its_kernel():
    model = Leaky(1, 1, key=KEY, hidden_size=1)
    lags = np.subtract.outer(np.arange(7), np.arange(7))
    wanted = np.tril(abs((model.into * model.out).item()) * oracles.sigmoid(1.0) ** lags)
    np.testing.assert_allclose(analysis.attention_map(model, np.ones((7, 1))), wanted, rtol=1e-5)


@pytest.mark.slow
def test_the_map_of_ids_is_that_of_their_rows():
    model, ids = zoo.create_model("gru", 5, 5, key=KEY, hidden_size=4), np.array([3, 0, 4])
    found = analysis.attention_map(model, ids)
    np.testing.assert_allclose(found, analysis.attention_map(model, np.eye(5)[ids]), rtol=1e-5)
    with pytest.raises(zoo.ZooError, match="token id 5"):
        analysis.attention_map(model, ids + 1)


def test_a_lookup_peaks_on_its_answer_and_one_that_ignores_the_key_is_at_chance():
    task = zoo.create_task("mqar", key=KEY, vocab_size=32, length=16, pairs=4)
    lookup = Whole(lambda xs: (xs @ xs[0:8:2].T) ** 2 @ xs[1:8:2])
    first = Whole(lambda xs: jnp.broadcast_to(xs[1], xs.shape))
    found = analysis.analyze(lookup, task, untrained=first, only=["attention"])
    values = found.attention
    assert (values["hit_rate"], values["chance"]) == (1, 0.25)
    assert values["untrained_hit_rate"] == pytest.approx(0.25, abs=0.06)
    assert (values["changed_by_peak"], values["changed_by_another"]) == (1, 0)
    assert found.verdict.startswith("It looks the answer up")
    assert analysis.analyze(first, task, only=["attention"]).verdict.startswith("It does not")
    labels = found.figures["attention"]().axes[0].get_yticklabels()
    assert sum("→" in label.get_text() for label in labels) == 4


@pytest.mark.slow
def test_reading_the_right_token_and_answering_another_is_no_lookup():
    task = zoo.create_task("mqar", key=KEY, vocab_size=32, length=16, pairs=4)
    shifted = Whole(lambda xs: jnp.roll((xs @ xs[0:8:2].T) ** 2 @ xs[1:8:2], 1, axis=1))
    found = analysis.analyze(shifted, task, only=["attention"])
    assert found.verdict.startswith("It does not") and "0% of its answers are" in found.verdict
    assert [found.attention[key] for key in ("hit_rate", "changed_by_peak")] == [1, 1]


def test_probes_tell_the_layer_that_holds_the_answer_from_one_that_does_not():
    model = zoo.create_model("stack", 1, 1, key=KEY, pattern="diagonal", hidden_size=2, norm=False)
    nus = lambda m: [block.layer.recurrence.nu for block in m.blocks]  # noqa: E731
    model = eqx.tree_at(nus, model, [jnp.full(2, 10.0), jnp.full(2, -50.0)])
    found = analysis.analyze(model, RunningSum(key=KEY), only=["kept"])
    kept = found.kept
    assert "read best from layer 2 state" in found.words["kept"] and kept["tied"] == []
    assert kept["best"] == "layer 2 state (2)" and kept["scores"][kept["best"]] > 0.99
    assert kept["scores"]["layer 1 state (2)"] < 0.25 and len(kept["scores"]) == 4


def test_of_two_parts_that_hold_the_answer_neither_is_called_the_best():
    class Twice(zoo.SequenceModel):
        def init_state(self):
            return jnp.zeros(1), jnp.zeros(1)

        def scan(self, state, xs):
            sums = state[0][None] + xs.cumsum(0)
            return (sums[-1], -sums[-1]), sums

    found = analysis.analyze(Twice(), RunningSum(key=KEY), only=["kept"])
    assert "best" not in found.words["kept"] and found.kept["tied"] == ["state[1] (1)"]


@pytest.mark.parametrize("count", [1, 16, 35])
def test_a_map_in_batches_traces_once_and_keeps_the_order(count):
    xs, traces = np.arange(2.0 * count).reshape(count, 2), []
    found = map_in_batches(lambda x, y: traces.append(1) or x * y, xs, xs[:, 0])
    assert np.array_equal(found, xs * xs[:, :1]) and len(traces) == 1


def test_a_large_model_is_analysed_on_fewer_examples():
    counts = [scale_for_model(256, Descent(np.zeros(n))) for n in (0, 100_000, 400_000, 10**7)]
    assert counts == [256, 256, 64, 32]
