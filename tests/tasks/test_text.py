"""`text`, through the task contract alone."""

from collections import Counter, defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data_files import PROSE, RNG, parts

import zoo
from zoo_tasks import _ngrams


@pytest.mark.parametrize("length", [1, 3, 4, 10])
def test_text_parts_never_overlap_and_each_held_out_byte_is_scored_once(text, length):
    # Each byte names its own place.
    training, *held_out = parts(text(range(1, 256), length=length), 4096)
    assert set(training.inputs[:, 0]) == set(range(1, 232 - length)) and training.weights.all()
    assert (training.inputs == training.inputs[:, :1] + np.arange(length)).all()
    assert (training.targets == training.inputs + 1).all()
    for batch, start in zip(held_out, (232, 244), strict=True):
        scored = batch.weights == 1
        assert batch.targets[scored].tolist() == list(range(start + 1, start + 12))
        assert (batch.inputs[scored] == batch.targets[scored] - 1).all()
        assert {*batch.inputs.flat, *batch.targets.flat} <= {0, *range(start, start + 12)}
        assert scored.any(1).all() and not batch.weights[~scored].any()


def test_a_large_text_holds_out_500_kb_twice_and_counts_neither(text):
    task = text(b"a" * 10_000_000 + b"v" * 500_000 + b"t" * 500_000, length=1000)
    training, *held_out = parts(task, 64)
    assert (training.targets == ord("a")).all()
    for batch, byte in zip(held_out, b"vt", strict=True):
        assert batch.weights.sum() == (batch.targets == byte).sum() == 499_999
    logits = task.baselines()["unigram"](jnp.eye(256)[:1])[0]
    assert logits[ord("v")] == logits[ord("t")] == logits[ord("z")] < -20
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(task)) < 12_000_000


def kneser_ney(data, order):
    """P(byte | context), from the textbook's recursion."""
    counts = {order: Counter(data[i : i + order] for i in range(len(data) - order + 1))}
    for n in range(order - 1, 0, -1):
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])
    discounts, after = {}, defaultdict(dict)
    for n, grams in counts.items():
        times = Counter(grams.values())
        discounts[n] = (times[1] + 1) / (times[1] + 2 * times[2] + 2)
        for gram, count in grams.items():
            after[gram[:-1]][gram[-1]] = count

    def probability(context, byte):
        lower = probability(context[1:], byte) if context else 1 / 256
        seen, discount = after[context], discounts[len(context) + 1]
        kept = max(seen.get(byte, 0) - discount, 0)
        return (kept + discount * len(seen) * lower) / sum(seen.values()) if seen else lower

    return probability


@pytest.mark.parametrize(
    "content", [PROSE, RNG.bytes(4000), b"\0" * 4000], ids=["code", "noise", "zeros"]
)
def test_ngrams_match_an_independent_count_of_the_training_part(text, monkeypatch, content):
    monkeypatch.setattr(_ngrams, "_CHUNK", 7)
    baselines = text(content).baselines()
    models = {order: kneser_ney(content[:3600], order) for order in (1, 2, 3)}
    window = content[3590:3620] + b"\xff\xfe" + content[:8]
    for order, name in enumerate(("unigram", "bigram", "trigram"), 1):
        found = np.exp(jax.jit(baselines[name])(np.eye(256, dtype="f4")[list(window)]))
        contexts = [window[max(0, end - order + 1) : end] for end in range(1, len(window) + 1)]
        wanted = [[models[len(c) + 1](c, byte) for byte in range(256)] for c in contexts]
        np.testing.assert_allclose(found, wanted, rtol=1e-4)
        np.testing.assert_allclose(found.sum(1), 1, rtol=1e-5)


def test_a_uniform_guess_costs_eight_bits_per_byte(text):
    metrics = text(PROSE).objective(jnp.zeros((1, 256)), jnp.array([255]))
    found = {name: float(value[0]) for name, value in metrics.items()}
    assert found == pytest.approx({"loss": np.log(256), "accuracy": 1 / 256, "bits_per_byte": 8})


@pytest.mark.parametrize(
    ("size", "length", "cause"),
    [
        (1, 1, "too short"),
        (2, 1, "too short"),
        (1319, 64, "has 1,319 bytes, and length=64 needs 1,320"),
        (4000, 0, "length must be positive"),
        (4000, 500_000, "length must be at most"),
    ],
)
def test_a_text_must_be_longer_than_its_windows(text, size, length, cause):
    with pytest.raises(zoo.ZooError, match=cause):
        text(PROSE[:size], length=length)
