from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import KEY, Leaky, RunningSum, assert_close, on_jax, random_model, tiered

import zoo
from zoo import analysis
from zoo.models import GatedRNN, LinearAttention
from zoo.models.reduction import GatedWeights, merge_outputs

OTHER_TASKS = {"algorithm", "attention", "automaton"}
FORMS = ["plain", "symmetric", "low-rank", "side"]


def attention(rng, size, outputs=None, hidden=None, heads=1, rank=None, dtype=np.float64):
    def matrix(rows):
        if rank is None:
            return rng.normal(size=(heads, rows, size)) / size**0.5
        return rng.normal(size=(heads, rows, rank)) @ rng.normal(size=(heads, rank, size)) / size

    rows = (outputs or size, hidden or size, hidden or size)
    return LinearAttention.from_weights(*(matrix(n).astype(dtype) for n in rows))


def error(model, layer, xs):
    wanted = oracles.run(jax.tree.map(lambda w: np.asarray(w, float), layer), xs)
    found = eqx.filter_jit(model)(xs.astype(layer.value.dtype))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", tiered(range(5), quick=[1]))
def test_constructions_are_exact(form, seed):
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 1e-5)):
        rng = np.random.default_rng(seed)
        size, outputs, hidden = (int(n) for n in rng.integers(1, 7, 3))
        with jax.enable_x64(dtype is np.float64):
            layer = attention(rng, size, outputs, hidden, 1 + seed % 3, [None, 1][seed % 2], dtype)
            rnn = analysis.attention_to_rnn(layer, form=form)
            assert error(rnn, layer, rng.normal(size=(20, size))) < tolerance


def test_unit_counts():
    rng = np.random.default_rng(0)
    counts = [
        len(analysis.attention_to_rnn(attention(rng, 4), form).init_state()) for form in FORMS
    ]
    assert counts == [20, 14, 20, 16]
    teacher = zoo.create_task("teacher-student", key=KEY, size=12, rank=6).reference()
    assert len(analysis.attention_to_rnn(teacher, "low-rank").init_state()) == 42
    regression = zoo.create_task("icl-regression", key=KEY).reference()
    assert len(analysis.attention_to_rnn(regression, "low-rank").init_state()) == 12


@pytest.mark.parametrize(
    ("model", "layers"), [("lru-inout", 1), ("lru-out", 2), ("lstm", 1), ("mamba", 1)]
)
def test_small_weight_constructions_converge(x64, model, layers):
    rng = np.random.default_rng(0)
    layer, xs = attention(rng, 4, outputs=3, heads=2), rng.normal(size=(32, 4))
    networks = [analysis.approximate_attention(layer, model, e) for e in (1e-1, 1e-2, 1e-3, 1e-4)]
    errors = [error(network, layer, xs) for network in networks]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-3 < errors[0]
    assert len(networks[0].blocks) == layers


@pytest.mark.parametrize("name", ["gated-rnn", "gated-rnn-side", "linear-attention"])
def test_the_polynomial_is_the_first_step(x64, name):
    model, x = random_model(name), np.array([0.3, -1.2, 0.7])
    terms = analysis.polynomial_coefficients(on_jax(model))
    assert_close(
        sum(c * x[list(m)].prod() for m, c in terms.items()), oracles.run(model, [x])[0], 1e-12
    )


@pytest.fixture(scope="module")
def task():
    return zoo.create_task("teacher-student", key=KEY)


def disguise(rnn, dead=7):
    """Pad with units that have no way in or no way out, permute, and rescale."""
    w, rng = rnn.weights(), np.random.default_rng(0)
    units, gates = len(w.nu) + dead, len(w.out_gate) + dead

    def grown(matrix, rows, columns=None):
        full = rng.normal(size=(rows, columns or matrix.shape[1]))
        full[: len(matrix), : matrix.shape[1]] = matrix
        return full

    in_gate, readout = grown(w.in_gate, units), grown(w.readout, 4, gates)
    out_gate, out_value = grown(w.out_gate, gates, units), grown(w.out_value, gates, units)
    in_gate[-dead:-3] = readout[:, -dead:] = out_gate[:, -3:] = out_value[:, -3:] = 0
    scale, gain = 10 ** rng.uniform(-2, 2, units), 10 ** rng.uniform(-2, 2, gates)
    padded = replace(
        w,
        in_gate=in_gate * scale[:, None],
        in_value=grown(w.in_value, units),
        nu=np.append(w.nu, rng.normal(size=dead)),
        out_gate=out_gate / scale * gain[:, None],
        out_value=out_value / scale,
        readout=readout / gain,
    )
    return GatedRNN.from_weights(
        padded.with_hidden(rng.permutation(units)).with_outputs(rng.permutation(gates))
    )


@pytest.mark.parametrize(
    ("form", "pruned"), tiered([("symmetric", 14), ("plain", 20)], quick=[("plain", 20)])
)
def test_a_disguised_construction_is_recovered(task, form, pruned):
    found = analysis.analyze(disguise(analysis.attention_to_rnn(task.reference(), form)), task)
    assert (found.pruned_hidden_units, found.pruned_output_units) == (pruned, 16)
    assert (found.hidden_units, found.memory_units, found.forget_units) == (14, 10, 4)
    assert max(found.score_kv, found.score_q) < 1e-10 and found.polynomial_distance < 1e-5
    assert max(found.recovered[k] for k in ("error", "value_error", "key_query_error")) < 1e-5
    assert found.is_attention is True and found.verdict.startswith("Yes")
    assert found.skipped.keys() == OTHER_TASKS


@pytest.mark.slow
def test_side_gating_is_analysed_too(task):
    rnn = analysis.attention_to_rnn(task.reference(), "side")
    found = analysis.analyze(rnn, task)
    assert (found.memory_units, found.forget_units, found.score_q) == (10, 0, None)
    assert found.is_attention and found.score_kv < 1e-10
    xs = np.random.default_rng(0).normal(size=(9, 4))
    assert error(analysis.minimal_network(rnn), task.reference(), xs) < 1e-4


@pytest.mark.slow
def test_inputs_that_cancel_at_the_output_are_reduced_away(task):
    """Two forget units carry the same junk, which no subset of the units can do without."""
    w = analysis.attention_to_rnn(task.reference()).weights()
    twice = w.with_hidden(np.append(np.arange(14), 13), np.eye(14, 15))
    twice.in_value[13, 0], twice.in_value[14] = 0.5, [-0.5, 0, 0, 0, 0]
    twice.out_gate[:, 14] = twice.out_gate[:, 13]
    rnn = GatedRNN.from_weights(twice)
    assert len(analysis.prune(rnn).init_state()) == 15
    minimal = analysis.minimal_network(rnn)
    assert len(minimal.init_state()) == 14
    assert error(minimal, task.reference(), np.random.default_rng(0).normal(size=(9, 4))) < 1e-4


def test_output_units_whose_forms_sum_to_one_product_merge():
    w = on_jax(random_model("gated-rnn", gate_size=2, dtype=np.float32)).weights()
    w = replace(w, out_gate=w.out_gate[[0, 0]], readout=np.array([[1.0, 2], [3, 6]]))
    xs = np.random.default_rng(0).normal(size=(8, 9, 3))
    merged = merge_outputs(w, xs, 1e-8)
    assert len(merged.out_gate) == 1
    assert_close(merged.outputs(xs), w.outputs(xs), 1e-8)


def test_the_analysis_can_say_no(task):
    exact = analysis.attention_to_rnn(task.reference())
    other = zoo.create_task("teacher-student", key=jax.random.key(1)).reference()
    leaky = eqx.tree_at(lambda m: m.body.recurrence.nu, exact, replace_fn=lambda nu: nu.clip(-7))
    untrained = zoo.create_model("gated-rnn", 4, 4, key=KEY, hidden_size=14, gate_size=16)
    found = [
        analysis.analyze(m, task, only=["comparison", "polynomial", "scores"])
        for m in (untrained, analysis.attention_to_rnn(other), leaky)
    ]
    assert [(f.is_attention, f.verdict[:3]) for f in found] == [(False, "No,")] * 3
    # The scores cannot tell teachers apart, and the polynomial cannot see λ.
    assert found[1].score_kv < 1e-10 and found[2].polynomial_distance < 1e-5


@pytest.mark.parametrize("factor", [-1, 0.1, 3])
def test_the_recovered_matrices_count_the_sign_and_scale_of_their_product(task, factor):
    weights = analysis.attention_to_rnn(task.reference()).weights()
    scaled = GatedRNN.from_weights(replace(weights, readout=factor * weights.readout))
    found = analysis.analyze(scaled, task, only=["recovery"]).recovered
    assert found["value_error"] < 1e-5
    assert found["key_query_error"] == pytest.approx(abs(factor - 1), rel=1e-4)


def wide(units, inputs=1):
    """A gated RNN whose units all remember and all matter."""
    rng = np.random.default_rng(0)
    gates, outputs = rng.normal(size=(2, units, inputs + 1)), 1 + rng.random((2, 1, units))
    weights = GatedWeights(*gates, np.full(units, -50.0), *outputs, np.ones((1, 1)))
    return GatedRNN.from_weights(weights)


@pytest.mark.slow
def test_past_their_limits_the_costly_analyses_decline(tiny_task):
    found = analysis.analyze(wide(170), tiny_task, only=["pruning"])
    assert found.pruned_hidden_units > 160 and found.hidden_units is None
    assert "at most 160 hidden or output units" in found.skipped["pruning"]
    with pytest.raises(analysis.NotApplicable, match="at most 512 hidden or output units, not 513"):
        analysis.prune(wide(513))
    with pytest.raises(analysis.NotApplicable, match="at most 524,288 coefficients"):
        analysis.rnn_to_attention(wide(1, inputs=81))
    task = zoo.create_task("teacher-student", key=KEY, size=65)
    skipped = analysis.analyze(task.reference(), task, only=["comparison", "probes"]).skipped
    assert ["at most 64 inputs" in reason for reason in skipped.values()] == [True, True]


def test_recovery_of_rectangular_matrices():
    layer = attention(np.random.default_rng(0), 5, outputs=2, hidden=3, dtype=np.float32)
    recovery = analysis.rnn_to_attention(analysis.attention_to_rnn(layer, "plain"))
    value = np.asarray(layer.value[0], float)
    assert_close(recovery.value * np.vdot(recovery.value, value), value, 1e-5)
    assert error(recovery.attention, layer, np.random.default_rng(1).normal(size=(9, 5))) < 1e-4


@pytest.mark.slow
def test_on_regression_it_gives_terms_and_a_distance():
    task = zoo.create_task("icl-regression", key=KEY)
    found = analysis.analyze(analysis.attention_to_rnn(task.reference(), "low-rank"), task)
    terms = {term["term"]: term["coefficient"] for term in found.leading_terms}
    assert terms == pytest.approx({f"x{j}^2 y1": 1 / 14.8 for j in (1, 2, 3)})
    assert found.rest_norm < 1e-7 and found.is_attention is None and found.hidden_units == 12
    gd, least_squares = (found.baseline_agreement[name] for name in ("gd", "least-squares"))
    assert gd["prediction_error"] < 1e-5 and gd["sensitivity_cosine"] == pytest.approx(1)
    assert least_squares["prediction_error"] > 0.3 and least_squares["sensitivity_cosine"] < 0.97


def test_a_plugin_gets_the_analyses_that_need_only_the_contract():
    model = Leaky(1, 1, key=KEY, hidden_size=1)
    found = analysis.analyze(model, RunningSum(key=KEY))
    decay, gain = oracles.sigmoid(1.0), abs((model.into * model.out).item())
    np.testing.assert_allclose(found.gradient_flow, gain * decay ** np.arange(16), rtol=1e-4)
    assert found.hidden_units is None and "gated RNN" in found.skipped["pruning"]
    assert found.verdict.startswith("No verdict")
    states = analysis.hidden_states(model, np.array([[1.0], [0.0]]))
    np.testing.assert_allclose(states[:, 0], model.into.item() * np.array([1, decay]), rtol=1e-5)


@jax.custom_vjp
def without_forward_mode(ys):
    return ys


without_forward_mode.defvjp(lambda ys: (ys, None), lambda _, gradient: (gradient,))


def without_reverse_mode(ys):
    return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, -c[1]), (0, -ys))[1]


def with_a_table_of_positions(ys):
    return ys + jnp.zeros((8, 1))[: len(ys)]


class Ending(Leaky):
    finish: object = eqx.field(static=True)

    def __init__(self, finish):
        super().__init__(1, 1, key=KEY)
        self.finish = finish

    def scan(self, state, xs):
        state, ys = super().scan(state, xs)
        return state, self.finish(ys)


@pytest.fixture(scope="module")
def tiny_task():
    return zoo.create_task("teacher-student", key=KEY, size=1, length=8)


@pytest.mark.parametrize(
    ("finish", "step", "reason", "lost"),
    [
        (without_forward_mode, "baselines", "no forward-mode", "baseline_agreement"),
        (without_reverse_mode, "gradient flow", "no reverse-mode", "gradient_flow"),
        (with_a_table_of_positions, "comparison", "cannot read 80 positions", "long_output_error"),
    ],
)
@pytest.mark.slow
def test_a_plugin_that_lacks_one_ability_gets_the_rest(tiny_task, finish, step, reason, lost):
    found = analysis.analyze(Ending(finish), tiny_task)
    unsuited = {"pruning", "scores", "polynomial", "recovery", *OTHER_TASKS}
    assert set(found.skipped) - {"transitions"} == {*unsuited, step}
    assert reason in found.skipped[step] and found.is_attention is False
    keys = ("baseline_agreement", "gradient_flow", "long_output_error", "output_error", "probe_kv")
    assert [key for key in keys if getattr(found, key) is None] == [lost]


@pytest.mark.parametrize(
    ("name", "place", "fault"),
    [
        ("pruning", "pruning._reduce", np.linalg.LinAlgError),
        ("recovery", "recovery._factorise", zoo.ZooError),
        ("scores", "probes._least_squares", NotImplementedError),
        ("baselines", "comparison.map_in_batches", TypeError),
    ],
)
def test_a_bug_in_an_analysis_surfaces(tiny_task, monkeypatch, name, place, fault):
    def broken(*_, **__):
        raise fault("planted")

    monkeypatch.setattr(f"zoo.analysis.{place}", broken)
    with pytest.raises(fault, match="planted"):
        analysis.analyze(analysis.attention_to_rnn(tiny_task.reference()), tiny_task, only=[name])


def test_a_bug_in_a_baseline_is_not_taken_for_a_missing_derivative():
    class Faulty(RunningSum):
        def baselines(self):
            return {"misshapen": lambda xs: xs @ xs}

    with pytest.raises(TypeError, match="contracting dimensions"):
        analysis.analyze(Leaky(1, 1, key=KEY), Faulty(key=KEY))


@pytest.mark.slow
def test_weights_that_are_not_finite_get_a_no(tiny_task):
    rnn = jax.tree.map(lambda w: w * np.nan, analysis.attention_to_rnn(tiny_task.reference()))
    found = analysis.analyze(rnn, tiny_task)
    assert found.is_attention is False and "not finite" in found.skipped["pruning"]


def test_a_probe_on_one_sequence_is_declined_and_not_scored_as_perfect(tiny_task):
    layer = tiny_task.reference()
    with pytest.raises(analysis.NotApplicable, match="at least two sequences"):
        analysis.linear_probes(layer, layer, np.ones((1, 8, 1)))


def test_transitions_leave_out_a_cache(tiny_task):
    sizes, options = (tiny_task.in_size, tiny_task.out_size), {"hidden_size": 8, "canon": 2}
    model = zoo.create_model("stack", *sizes, key=KEY, pattern="attention+diagonal", **options)
    found = analysis.analyze(model, tiny_task, only=["transitions"]).transitions
    assert found["largest_modulus"] == pytest.approx(zoo.model.spectral_radius(model), abs=1e-5)
