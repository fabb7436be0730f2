"""How `arrays` splits sequences that repeat or overlap."""

import itertools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from data_files import parts
from numpy.lib.stride_tricks import sliding_window_view

import zoo


def test_the_split_is_a_fixed_shuffle_that_keeps_repeats_together(arrays):
    values = np.repeat(np.arange(100.0), 3)
    # The copies of a sequence differ in their targets, and in the sign of a zero.
    inputs, rows = np.stack([values, np.tile([0.0, -0.0, 0.0], 100)], 1), np.arange(300.0)
    options = {"inputs": "features", "targets": "values"}
    batches = parts(arrays(inputs=inputs, targets=rows, options=options), 8192)
    training, validation, test = (batch.targets[:, -1, 0].astype(int) for batch in batches)
    assert sorted([*set(training), *validation, *test]) == list(range(300))
    groups = [set(part // 3) for part in (training, validation, test)]
    assert list(map(len, groups)) == [80, 10, 10]
    assert sorted(groups[2]) == [9, 11, 24, 47, 63, 66, 78, 79, 84, 98]
    turned = {"inputs": inputs[::-1], "targets": rows[::-1], "options": options}
    again = parts(arrays(seed=7, **turned), 8192)
    assert set(again[2].targets[:, -1, 0]) == set(test)


def windows(series, starts, length=16):
    """Windows of a series. Each one's target is its start, so that a part tells which it holds."""
    inputs = np.moveaxis(sliding_window_view(series, length, axis=0), -1, 1)[starts]
    return {"inputs": inputs, "targets": starts + 0.5}


def starts_of(task):
    own = (task.training, task.validation, task.test)
    return [np.asarray(part.targets).ravel().astype(int) for part in own]


def closest(starts):
    """The least distance between two windows in different parts."""
    return min(np.abs(a[:, None] - b).min() for a, b in itertools.combinations(starts, 2))


NOISE = np.random.default_rng(2).normal(size=(8000, 2))
SERIES = {
    "noise": NOISE[:, 0],
    "two features": NOISE,
    "tokens": np.random.default_rng(3).integers(0, 200, 8000),
    "flat stretches": NOISE[:, 0] * (np.arange(8000) % 40 > 9),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    ("name", "stride"),
    [*itertools.product(SERIES, (1, 3)), ("noise", 8), ("noise", 15), ("tokens", 13)],
)
def test_overlapping_windows_never_straddle_a_split(arrays, name, stride, shuffled):
    starts = stride * (np.random.default_rng(0).permutation if shuffled else np.arange)(500)
    found = starts_of(arrays(**windows(SERIES[name], starts)))
    # With the one position that a forecast reaches further, and no more left out than that needs.
    assert closest(found) > 16 and sum(map(len, found)) >= 500 - 2 * 16
    assert [len(part) for part in found[1:]] == [50, 50]


def test_windows_at_random_starts_of_several_series_never_straddle_a_split(arrays):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 400, 600) + 1000 * rng.integers(0, 7, 600)
    found = starts_of(arrays(**windows(NOISE, starts)))
    assert closest(found) >= 16 and sum(map(len, found)) > 570


@pytest.mark.parametrize(
    "series", [NOISE[:, 0], NOISE[:, 0].cumsum().round()], ids=["raw", "round"]
)
def test_windows_that_were_each_normalised_never_straddle_a_split(arrays, series):
    saved = windows(series, np.random.default_rng(0).permutation(500), 32)
    centred = saved["inputs"] - saved["inputs"].mean(1, keepdims=True)
    saved["inputs"] = centred / centred.std(1, keepdims=True)
    assert closest(starts_of(arrays(**saved))) >= 32


def test_a_periodic_series_is_held_out_by_its_phase(arrays):
    found = starts_of(arrays(**windows(np.tile(NOISE[:300, 0], 3), np.arange(700))))
    assert closest([np.concatenate([x % 300, x % 300 + 300]) for x in found]) >= 16


def test_a_forecast_longer_than_its_window_shares_no_value_with_another_part(arrays):
    both = sliding_window_view(NOISE[:600, 0], 4 + 30)
    task = arrays(inputs=both[:, :4], targets=both[:, 4:])
    own = (task.training, task.validation, task.test)
    values = [{*np.ravel(part.inputs).tolist(), *np.ravel(part.targets).tolist()} for part in own]
    assert not any(a & b for a, b in itertools.combinations(values, 2))


def test_windows_too_few_to_separate_are_refused_and_ignoring_overlap_is_told(arrays):
    with pytest.raises(zoo.ZooError, match=r"too few .* overlap another split"):
        arrays(**windows(NOISE, np.arange(30)))
    with pytest.warns(UserWarning, match="not held out.* 50 of the 50 test sequences"):
        task = arrays(**windows(NOISE, np.arange(500)), options={"overlap": "ignore"})
    assert closest(starts_of(task)) == 1


INDEPENDENT = {
    "bits": np.random.default_rng(0).integers(0, 2, (1000, 16)),
    "every string of bits": (np.arange(1024)[:, None] >> np.arange(10)) % 2,
    "blank at both ends": np.pad(NOISE[:4000].reshape(1000, 8), [(0, 0), (6, 6)]),
    "windows end to end": NOISE.reshape(1000, 16),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inputs", INDEPENDENT.values(), ids=INDEPENDENT)
def test_sequences_that_match_only_by_chance_are_shuffled_and_all_kept(arrays, inputs):
    saved = {"inputs": inputs, "targets": np.arange(len(inputs)) + 0.5}
    task, plain = arrays(**saved), arrays(**saved, options={"overlap": "ignore"})
    assert eqx.tree_equal(task, plain) and sum(map(len, starts_of(task))) == len(inputs)


def test_a_files_own_parts_are_kept_and_training_gives_way_to_them(arrays):
    def part(name, starts):
        return {f"{name}_{key}": array for key, array in windows(NOISE, starts).items()}

    training, test = windows(NOISE, np.arange(300)), part("test", np.arange(1000, 1020))
    task = arrays(**training, **part("validation", np.arange(300, 340)), **test)
    wanted = [range(284), range(300, 340), range(1000, 1020)]
    assert [sorted(found) for found in starts_of(task)] == [list(x) for x in wanted]
    assert task.baselines()["mean"](jnp.zeros((1, 2))).item() == 142
    assert task.summary() == (
        "Sequences of length 16: 284 for training, 40 for validation and 20 for the test. "
        "16 that repeat or overlap another split are left out.\n"
        "Inputs are features of size 2. Each sequence has a regression target of size 1."
    )
    wanted = [range(254), range(270, 300), range(1000, 1020)]
    assert [sorted(found) for found in starts_of(arrays(**training, **test))] == [
        *map(list, wanted)
    ]
