"""Intervals and verdicts, against SciPy and by simulation."""

import numpy as np
import pytest
from scipy import stats

from zoo.ranking.significance import MAX_SEEDS, differences, interval_of_mean


def verdicts(pairs, **options):
    return [difference.verdict for difference in differences(pairs, **options)]


def test_intervals_are_students_and_welchs():
    own, other = [0.61, 0.72, 0.55, 0.8, 0.66], [0.3, 0.35, 0.33]
    assert interval_of_mean(own) == pytest.approx(stats.ttest_1samp(own, 0).confidence_interval())
    assert interval_of_mean([0.5]) is None
    (found,) = differences([(own, other)])
    welch = stats.ttest_ind(own, other, equal_var=False)
    assert (found.interval, found.verdict) == (pytest.approx(welch.confidence_interval()), "better")
    assert verdicts([(own, other)], maximised=False) == verdicts([(other, own)]) == ["worse"]


def test_verdicts_are_holms_and_agree_with_their_intervals():
    random, rejected = np.random.default_rng(0), []
    for _ in range(60):
        seeds = random.normal(random.normal(0, 2, (6, 2, 1)), 1, (6, 2, 5))
        p = stats.ttest_ind(seeds[:, 0], seeds[:, 1], axis=1, equal_var=False).pvalue
        order = np.argsort(p)
        adjusted = np.maximum.accumulate(p[order] * np.arange(6, 0, -1))[np.argsort(order)]
        found = differences([tuple(pair) for pair in seeds.tolist()], resolution=0)
        for difference, is_significant in zip(found, adjusted < 0.05, strict=True):
            low, high = difference.interval
            assert (difference.verdict != "unclear") == is_significant == (low * high > 0)
            rejected.append(is_significant)
    assert 0.2 < np.mean(rejected) < 0.8


SEEDS_OF = {
    "steady": lambda random, shape: random.normal(0.6, 0.05, shape),
    "solves or fails": lambda random, shape: random.binomial(1, 0.5, shape).astype(float),
    "sometimes on a plateau": lambda random, shape: np.where(
        random.random(shape) < 0.2, 0.3, random.normal(0.9, 0.03, shape)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "family"), [*((kind, 1) for kind in SEEDS_OF), ("steady", 4)])
def test_a_layer_against_itself_is_unclear_throughout_19_times_in_20(kind, family, monkeypatch):
    monkeypatch.setattr("zoo.ranking.significance._Welch._seeds_needed", lambda *_: 6)
    seeds = SEEDS_OF[kind](np.random.default_rng(0), (1000, family, 2, 5)).tolist()
    wrong = np.mean([set(verdicts(list(map(tuple, pairs)))) != {"unclear"} for pairs in seeds])
    assert wrong < 0.06
    if kind == "steady":
        assert wrong > 0.025


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0.03, 0.06])
def test_the_seeds_needed_decide_4_times_in_5_if_the_difference_is_as_seen(gap):
    pattern = 0.05 * stats.zscore([-2, -1, 0, 1, 2], ddof=1)
    (found,) = differences([((0.5 + gap + pattern).tolist(), (0.5 + pattern).tolist())])
    shape = (600, 2, found.seeds_needed)
    seeds = np.random.default_rng(0).normal([[0.5 + gap], [0.5]], 0.05, shape).tolist()
    decided = np.mean([verdicts([tuple(pair)]) == ["better"] for pair in seeds])
    assert found.verdict == "unclear" and decided == pytest.approx(0.81, abs=0.06)


def test_a_tiny_difference_is_negligible_however_steady_and_a_large_one_counts_without_variance():
    tiny, same, large = differences([([1.0] * 5, [x] * 5) for x in (0.998, 1.0, 0.0)])
    assert (tiny.verdict, tiny.negligible, tiny.seeds_needed) == ("unclear", True, None)
    assert tiny.interval[0] < 0 < tiny.interval[1] and same.negligible
    assert (large.verdict, large.negligible) == ("better", False)


def test_equal_means_of_noisy_seeds_are_not_negligible():
    (found,) = differences([([1, 1, 0, 0, 0], [0, 0, 0, 1, 1])])
    assert (found.verdict, found.negligible, found.seeds_needed) == ("unclear", False, MAX_SEEDS)
