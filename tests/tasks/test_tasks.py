import hashlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import BUILT_IN_TASKS, KEY, assert_close, tiered

import zoo
from zoo.task import with_one_hot
from zoo.training.losses import position_metrics
from zoo.training.scoring import measure, measure_baselines
from zoo_tasks._least_squares import least_squares


def sample(name, count=64, **options):
    task = zoo.create_task(name, key=KEY, **options)
    return task, jax.device_get(with_one_hot(task, draw(task, count)))


@eqx.filter_jit
def draw(task, count):
    return jax.vmap(lambda key: task.sample(key))(jax.random.split(jax.random.key(1), count))


@pytest.fixture
def required(name, tmp_path):
    """The options without which the task of this name cannot be built."""
    if name not in ("text", "arrays"):
        return {}
    inputs, targets = np.random.default_rng(0).normal(size=(2, 40, 6, 3))
    # Any bytes are text, so one file serves both.
    np.savez(tmp_path / "data.npz", inputs=inputs, targets=targets, weights=inputs[..., 0] > -1)
    return {"path": tmp_path / "data.npz"}


@pytest.mark.parametrize("name", tiered(BUILT_IN_TASKS, quick=["arrays", "mqar"]))
def test_keeps_the_contract(name, required):
    zoo.testing.check_task(name, **required)


@pytest.mark.parametrize(
    ("name", "digest"),
    tiered(
        [
            ("mqar", "c5e0c53c1cff"),
            ("selective-copy", "6a9bd231f9cc"),
            ("noisy-recall", "4be7d4556fbe"),
            ("fuzzy-recall", "b6be23f3c943"),
        ],
        quick=[("mqar", "c5e0c53c1cff")],
    ),
)
def test_token_tasks_keep_their_released_data_and_draw_it_as_ids(name, digest):
    task, batch = sample(name, 4)
    content = b"".join(array.tobytes() for array in jax.tree.leaves(batch))
    assert hashlib.sha256(content).hexdigest()[:12] == digest
    keys = jax.random.split(jax.random.key(1), 4)
    ids = jax.jit(jax.vmap(lambda key: task.sample(key)))(keys).inputs
    assert ids.dtype == np.int32 and np.array_equal(ids, batch.inputs.argmax(-1))


@pytest.mark.parametrize("scale", tiered([1, 2], quick=[1]))
def test_gradient_descent_matches_its_closed_form(scale):
    task = zoo.create_task("icl-regression", key=KEY, weight_scale=scale)
    layer = measure(task.reference(), task, KEY).scores
    baselines = {name: x.scores for name, x in measure_baselines(task, KEY).items()}
    assert task.learning_rate == pytest.approx(1 / 14.8)
    for name, wanted in (("gd", 0.5 * (1 - 12 / 14.8)), ("zero", 0.5)):
        assert abs(baselines[name]["loss"] - scale * wanted) < 3 * baselines[name]["loss_stderr"]
        assert baselines[name]["loss_stderr"] < 0.012 * scale * wanted
    assert baselines["least-squares"]["loss"] < 1e-9
    assert layer["loss"] == pytest.approx(baselines["gd"]["loss"], rel=1e-5)


def test_several_gradient_steps_and_an_empty_answer_slot():
    task, batch = sample("icl-regression", gd_steps=3)
    assert not batch.inputs[:, -1, 3:].any() and (batch.weights == np.eye(13)[-1]).all()
    xs, ys, weight = batch.inputs[0, :, :3], batch.targets[0], np.zeros((3, 3))
    for _ in range(3):
        weight -= sum(np.outer(weight @ x - y, x) for x, y in zip(xs[:12], ys, strict=False)) / 14.8
    assert_close(jax.jit(task.baselines()["gd-3"])(batch.inputs[0])[-1], weight @ xs[12], 1e-5)


def test_teachers():
    task, batch = sample("teacher-student", 2, size=5, rank=2)
    layer = jax.device_get(task.attention)
    assert [np.linalg.matrix_rank(w[0], 1e-5) for w in jax.tree.leaves(layer)] == [2, 2, 2]
    assert_close(batch.targets[0], oracles.run(layer, batch.inputs[0]), 1e-5)
    task, batch = sample("teacher-student", 2, teacher="softmax")
    v, k, q = (batch.inputs[0] @ np.asarray(w[0]).T for w in jax.tree.leaves(task.attention))
    weights = np.tril(np.exp(q @ k.T / 2))
    assert_close(batch.targets[0], weights @ v / weights.sum(1, keepdims=True), 1e-5)
    assert task.reference() is None and not np.allclose(batch.targets, batch.inputs)


def test_associative_recall_hides_its_answer():
    _, batch = sample("associative-recall")
    for inputs, targets in zip(batch.inputs, batch.targets, strict=True):
        keys, values = inputs[:, :8].argmax(1), inputs[:8, 8:].argmax(1)
        assert sorted(keys[:8]) == sorted(values) == list(range(8)) and not inputs[8, 8:].any()
        assert targets[8] == dict(zip(keys, values, strict=False))[keys[8]]


def recall_pairs(seen):
    return dict(zip(seen[:12:2], seen[1:12:2], strict=True))[seen[-1]]


def copy_in_order(seen):
    marker = seen.index(15)
    return [token for token in seen[:marker] if token != 14][len(seen) - marker - 2]


def follow_the_first_occurrence(seen):
    return seen[seen.index(seen[-1]) + 1]


def follow_the_motif(seen):
    start = max(i for i, token in enumerate(seen) if token < 7) - 1
    motif = seen[start:]
    return next(seen[i + len(motif)] for i in range(start) if seen[i : i + len(motif)] == motif)


@pytest.mark.parametrize(
    ("name", "options", "oracle"),
    [
        ("mqar", {}, recall_pairs),
        ("mqar", {"filler": "random"}, recall_pairs),
        ("selective-copy", {}, copy_in_order),
        ("noisy-recall", {}, follow_the_first_occurrence),
        ("fuzzy-recall", {}, follow_the_motif),
    ],
)
def test_an_oracle_is_perfect_and_no_fixed_offset_gives_the_answer(name, options, oracle):
    task, batch = sample(name, 256, **options)
    tokens, (rows, places) = batch.inputs.argmax(-1), np.nonzero(batch.weights)
    answers = batch.targets[rows, places]
    assert batch.weights.any(1).all() and set(answers) == set(task.answers)
    assert [oracle(tokens[r, : p + 1].tolist()) for r, p in zip(rows, places, strict=True)] == list(
        answers
    )
    assert not (tokens[rows, places] == answers).any()
    for lag in range(1, tokens.shape[1]):
        assert ((tokens[rows, places - lag] == answers) & (places >= lag)).mean() < 0.3
    chance = jax.vmap(task.baselines()["chance"])(batch.inputs)[rows, places]
    np.testing.assert_allclose(
        task.objective(chance, answers)["accuracy"], 1 / len(task.answers), 1e-6
    )


def test_mqar_layout_and_gaps():
    task, batch = sample("mqar", 256)
    assert set(batch.weights.sum(1)) == {task.max_scored}
    for tokens, weights in zip(batch.inputs.argmax(-1), batch.weights, strict=True):
        keys, values, places = tokens[:12:2], tokens[1:12:2], np.flatnonzero(weights)
        assert len({*keys, *values}) == 12 and 0 < keys.min() <= keys.max() < 64 <= values.min()
        assert sorted(tokens[places]) == sorted(keys) and not (places % 2).any()
        assert np.count_nonzero(tokens[12:]) == 6
    _, batch = sample("mqar", 8192, pairs=1, length=12, vocab_size=8)
    weights = np.arange(1, 6) ** -0.99
    np.testing.assert_allclose(batch.weights.mean(0)[2::2], weights / weights.sum(), atol=0.02)


@pytest.mark.slow
def test_least_squares_error_is_the_number_of_missing_examples():
    task, batch = sample("icl-functions", 4096, points=8)
    errors = np.square(
        jax.jit(jax.vmap(task.baselines()["least-squares"]))(batch.inputs) - batch.targets
    )
    np.testing.assert_allclose(
        errors.mean(0)[::2, 0], [5, 4, 3, 2, 1, 0, 0, 0], rtol=0.12, atol=1e-3
    )


@pytest.mark.parametrize(
    ("function", "variance"), [("linear", 5), ("noisy", 6), ("sparse", 3), ("relu", 5), ("tree", 1)]
)
@pytest.mark.slow
def test_function_classes(function, variance):
    _, batch = sample("icl-functions", 2048, function=function, points=8)
    ys = batch.targets[:, ::2, 0]
    assert ys.var() == pytest.approx(variance, rel=0.1)
    assert (batch.weights[:, ::2] == 1).all() and not batch.weights[:, 1::2].any()
    assert (batch.inputs[:, 1::2, 0] == ys[:, :-1]).all() and not batch.inputs[:, 1::2, 1:].any()
    assert (
        max(
            abs(np.corrcoef(ys.ravel(), x.ravel())[0, 1])
            for x in np.moveaxis(batch.inputs[:, ::2], 2, 0)
        )
        < 0.1
    )


def test_in_context_baselines_match_numpy_and_see_only_the_past():
    task, batch = sample("icl-functions", 1, function="noisy")
    xs, ys = batch.inputs[0, ::2].astype(float), batch.targets[0, ::2, 0]
    found = {name: jax.jit(f)(batch.inputs[0])[::2, 0] for name, f in task.baselines().items()}
    for k in (1, 2, 9):
        x, y, query = xs[:k], ys[:k], xs[k]
        wanted = {
            "least-squares": query @ np.linalg.lstsq(x, y)[0],
            "ridge": query @ np.linalg.solve(x.T @ x + np.eye(5), x.T @ y),
            "3-nearest": y[np.linalg.norm(x - query, axis=1).argsort()[:3]].mean(),
            "averaging": query @ x.T @ y / k,
            "zero": 0,
        }
        assert {name: float(f[k]) for name, f in found.items()} == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "points", "ridge"), [(5, 16, 1e-4), (20, 41, 0.5)])
def test_linear_baselines_match_numpy_after_every_number_of_examples(size, points, ridge):
    options = {"function": "noisy", "size": size, "points": points, "ridge": ridge}
    task, batch = sample("icl-functions", 8, **options)
    fits = {
        "least-squares": lambda x, y: np.linalg.lstsq(x, y)[0],
        "ridge": lambda x, y: np.linalg.solve(x.T @ x + ridge * np.eye(size), x.T @ y),
    }
    examples = list(zip(batch.inputs[:, ::2].astype(float), batch.targets[:, ::2, 0], strict=True))
    for name, fit in fits.items():
        found = jax.jit(jax.vmap(task.baselines()[name]))(batch.inputs)[:, ::2, 0]
        wanted = [[x[k] @ fit(x[:k], y[:k]) for k in range(points)] for x, y in examples]
        np.testing.assert_allclose(found, wanted, rtol=3e-4, atol=3e-4)


@pytest.mark.parametrize("points", tiered([2, 9], quick=[9]))
def test_least_squares_and_both_its_derivatives_match_the_pseudoinverse(points):
    rng = np.random.default_rng(0)
    xs, ys, dx, dy = rng.normal(size=(4, points, 4))

    def along(solve, t):
        return solve(xs + t * dx, ys + t * dy)

    def exact(t):
        return along(lambda x, y: np.linalg.pinv(x) @ y, t)

    def padded(x, y):
        return least_squares(*(jnp.pad(a, [(1, 2), (0, 0)]) for a in (x, y)))

    assert_close(along(padded, 0.0), exact(0), 1e-5)
    for derivative in (jax.jacfwd, jax.jacrev):
        found = jax.jit(derivative(lambda t: along(padded, t)))(0.0)
        assert_close(found, (exact(1e-6) - exact(-1e-6)) / 2e-6, 1e-4)


@pytest.mark.parametrize("name", tiered(BUILT_IN_TASKS, quick=["icl-functions", "icl-regression"]))
def test_no_batch_calls_lapack_which_can_deadlock(name, required):
    def calls_lapack(function, argument):
        traced = jax.jit(jax.vmap(function)).trace(argument)
        return "lapack" in traced.lower(lowering_platforms=("cpu",)).as_text()

    task, keys = zoo.create_task(name, key=KEY, **required), jax.random.split(KEY, 4)
    inputs = jax.eval_shape(jax.vmap(lambda key: with_one_hot(task, task.sample(key)).inputs), keys)
    assert calls_lapack(jnp.linalg.pinv, inputs)
    assert not calls_lapack(lambda key: task.sample(key), keys)
    assert not [
        name for name, f in task.baselines().items() if calls_lapack(lambda x, f=f: f(x), inputs)
    ]


@pytest.mark.parametrize("name", tiered(BUILT_IN_TASKS, quick=["arrays", "mqar"]))
def test_unscored_positions_do_not_count(name, required):
    task, batch = sample(name, 256, **required)
    example = jax.tree.map(lambda x: jnp.asarray(x[0]), batch)
    if example.targets.ndim == 1:
        oracle, junk = 100 * jax.nn.one_hot(example.targets, task.out_size), 1
    else:
        oracle, junk = example.targets, np.nan
    scored = (example.weights > 0).reshape(-1, *[1] * (example.targets.ndim - 1))
    changed = zoo.Example(example.inputs, jnp.where(scored, example.targets, junk), example.weights)
    metrics = eqx.filter_jit(position_metrics)
    assert metrics(task, oracle, changed)[0]["loss"].sum() == pytest.approx(0, abs=1e-6)
    losses = [metrics(task, 0 * oracle, e)[0]["loss"].sum() for e in (example, changed)]
    assert losses[0] == losses[1] > 0


@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        ("mqar", {"length": 31}, "length must be even"),
        ("mqar", {"pairs": 9}, "4 × pairs must be at most length"),
        ("mqar", {"vocab_size": 12}, "less than half of vocab_size"),
        ("selective-copy", {"tokens": 16}, "more than 2 × tokens"),
        ("noisy-recall", {"noise": 1}, "below 1"),
        ("noisy-recall", {"noise_tokens": 30}, "exceed noise_tokens"),
        ("fuzzy-recall", {"length": 7}, "two pairs"),
        ("fuzzy-recall", {"key_length": 8}, "vocab_size"),
        ("icl-functions", {"function": "sparse", "sparsity": 6}, "at most size"),
        ("teacher-student", {"rank": 5}, "at most size"),
        ("icl-regression", {"pairs": 0}, "pairs must be positive"),
    ],
)
def test_impossible_settings_are_refused_with_their_rule(name, options, rule):
    with pytest.raises(zoo.ZooError, match=rule):
        zoo.create_task(name, key=KEY, **options)
