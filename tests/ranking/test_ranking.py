"""`zoo rank`: its decisions on made-up trials, and the whole command on a tiny suite."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import strict_json

import zoo
from zoo.ranking import references, suite
from zoo.ranking.entrant import Entrant, Size
from zoo.ranking.scores import SkillResult
from zoo.ranking.training import Course
from zoo.ranking.trials import Trial
from zoo.ranking.words import describe

RECALL, *_, PARITY, _ = suite.SKILLS

LAYER = """
import jax, jax.numpy as jnp, zoo
from zoo.layers import Linear

class Mine(zoo.SequenceModel):
    project: Linear
    ballast: jax.Array

    def __init__(self, width, *, key, ballast: int = 0):
        self.project, self.ballast = Linear(width, width, key=key), jnp.zeros(ballast)

    def init_state(self):
        return jnp.zeros(len(self.project.weight))

    def scan(self, state, xs):
        state, ys = zoo.ops.linear_recurrence(jnp.full_like(state, 0.5), self.project(xs), state)
        return state, OUTPUT
"""


FORGETS = "ys * (1 + (len(xs) == 48))"


def write_layer(output="ys"):
    Path("mine.py").write_text(LAYER.replace("OUTPUT", output))
    return "mine.py:Mine"


def result(*seeds, **changes):
    grades = {"3 pairs": seeds, "12 pairs": seeds}
    return replace(
        SkillResult(0.01, {"0.01": 0.5}, {"0.01": [0.5]}, grades, seeds, [], 0), **changes
    )


def completed(skill, trial_of, quick=False):
    course = Course(skill, quick, 0, trials := {})
    while new := [run for run in course.wanted() if run not in trials]:
        trials |= {run: trial_of(run) for run in new}
    return course.result(), trials


def finished(score_at, quick=False):
    """A course in which each rate has the same validation score on all seeds, `None` if lost."""

    def trial_of(run):
        score, held_out = score_at(run.lr), {run.lesson.grades[0].label: run.seed / 10}
        return Trial(Path(), held_out, 0, score or 0, diverged=score is None)

    return completed(RECALL, trial_of, quick)


def all_or_nothing(solves):
    """A course of parity in which a run either solves it or fails."""

    def trial_of(run):
        score = float(solves(run))
        return Trial(Path(), {grade.label: score for grade in run.lesson.grades}, score, score)

    return completed(PARITY, trial_of)


@pytest.mark.parametrize(
    ("score_at", "tried", "best", "at_edge"),
    [
        (lambda lr: 1 - abs(np.log10(lr / 0.01)), "0.003 0.01 0.03", 0.01, False),
        (lambda lr: 0.3 + lr / 10, "0.003 0.01 0.03", 0.01, False),
        (lambda lr: 9 * lr if lr < 0.1 else None, "0.003 0.01 0.03 0.1", 0.03, False),
        (lambda lr: 9 * lr, "0.003 0.01 0.03 0.1", 0.1, True),
        (lambda lr: 0.5 if lr < 0.002 else None, "0.001 0.003 0.01 0.03", 0.001, True),
    ],
)
def test_the_rate_is_chosen_on_validation_and_the_search_widens(score_at, tried, best, at_edge):
    found, trials = finished(score_at)
    assert (" ".join(found.rates), found.lr, found.at_edge) == (tried, best, at_edge)
    assert found.seeds == pytest.approx(np.arange(suite.SEEDS) / 10)
    assert {run.lr for run in trials if run.seed >= suite.SEARCHING_SEEDS} == {best}


@pytest.mark.parametrize(
    ("solving", "best", "searchers"),
    [
        ({0.01: [0, 2, 4], 0.03: [1, 2, 3, 4], 0.1: range(5)}, 0.1, 5),
        ({0.01: [0, 1], 0.003: [0, 2, 3, 4]}, 0.003, 5),
        ({0.01: range(5), 0.03: [1]}, 0.01, 2),
    ],
)
def test_every_seed_searches_where_a_few_leave_the_rate_in_doubt(solving, best, searchers):
    found, trials = all_or_nothing(lambda run: run.seed in solving.get(run.lr, ()))
    assert (found.lr, found.score) == (best, len(solving[best]) / 5)
    assert len(trials) == searchers * (len(found.rates) - 1) + 5
    assert found.searched["0.01"] == [seed in solving[0.01] for seed in range(searchers)]


def test_the_search_by_all_keeps_the_rate_that_a_few_chose():
    scores = {0.01: [0.1, 0.1, 0.5, 0.5, 0.5], 0.03: [0.4, 0.4, 0, 0, 0], 0.1: [1, 1, 1, 1, 0.2]}
    found, _ = all_or_nothing(lambda run: scores.get(run.lr, [0] * 5)[run.seed])
    assert (found.lr, found.score) == (0.1, pytest.approx(0.84))


def test_quick_is_one_seed_of_the_easy_grades_among_the_runs_of_the_whole():
    (quick, few), (_, many) = (finished(lambda lr: 0.5, quick) for quick in (True, False))
    assert quick.grades == {"3 pairs": [0]} and few.keys() < many.keys()


def test_fresh_seeds_land_within_the_spread_19_times_in_20():
    pairs = np.random.default_rng(0).normal(0.5, 0.05, (1500, 2, suite.SEEDS)).tolist()
    spreads = [(result(*first).spread, np.mean(second)) for first, second in pairs]
    assert np.mean([low <= x <= high for (low, high), x in spreads]) == pytest.approx(
        0.95, abs=0.02
    )


@pytest.mark.parametrize(
    ("lr", "other", "low"),
    [
        (0.01, [0.3, 0.5], 0.69),
        (0.01, [0.79, 0.71], 0.64),
        (0.01, [0.79, 0.21], 0.59),
        (0.1, [0.79, 0.21], 0.39),
    ],
)
def test_the_spread_reaches_down_to_a_rate_that_other_seeds_might_choose(lr, other, low):
    search = {"lr": lr, "searched": {f"{lr:g}": [0.8, 0.8], "0.03": other}}
    assert result(0.7, 0.7, **search).spread == pytest.approx((low, 0.71))
    assert result(0.7, **search).spread is None


@pytest.mark.slow
def test_a_fresh_search_lands_within_the_spread_where_seeds_either_solve_or_fail():
    """The chances are near those of `lstm` on parity."""
    solving, random = (
        dict(zip(suite.RATES, (0, 0, 0.6, 0.8, 1), strict=True)),
        np.random.default_rng(0),
    )

    def coverage(results):
        return np.mean([a.spread[0] <= b.score <= a.spread[1] for a, b in pairwise(results)])

    results = [all_or_nothing(lambda x: random.random() < solving[x.lr])[0] for _ in range(300)]
    unrivalled = [replace(x, searched={f"{x.lr:g}": [0]}) for x in results]
    assert coverage(results) > 0.85 > coverage(unrivalled)


def test_places_follow_the_scores_so_that_noise_gains_nothing():
    rows = {"steady": result(*[0.9] * 5), "noisy": result(1, 1, 0, 0, 0), "same": result(0.401)}
    ours = result(0.4, 0.4)
    assert (ours.rank(rows), ours.ties(rows)) == (2, ["noisy", "same"])
    assert (rows["steady"].rank(rows), rows["noisy"].rank(rows)) == (1, 2)


def test_only_a_settled_run_at_an_inner_rate_is_called_a_break():
    partly = result(1, 1, 1, grades={"3 pairs": [1, 0.96, 0.5], "12 pairs": [0.2, 0.3, 0.4]})
    assert describe(RECALL, partly).startswith("Solves 3 pairs on 2 of 3 seeds. Breaks at 12 pairs")
    for changes, words in (
        ({"improving": ["12 pairs"]}, "still improving"),
        ({"lr": suite.RATES[-1]}, "ends the range"),
        ({"diverged": 2}, "2 of its runs diverged"),
    ):
        said = describe(RECALL, replace(partly, **changes))
        assert words in said and "may not be its limit" in said and "Breaks" not in said
    assert describe(RECALL, result(0.9, 0.9)).startswith("Falls short at 3 pairs (0.90), at")
    assert describe(RECALL, result(0.3)).startswith("Breaks at 3 pairs (0.30) on this one seed")
    short = replace(partly, grades={"length 64": [0, 0, 0]}, trained=[1, 1, 0.5])
    assert describe(PARITY, short).startswith("Solves the training length")


@pytest.mark.parametrize("easy", [[1, 1, 1], [0, 0, 0]])
@pytest.mark.parametrize("hard", [[0.5, 0.5, 0.5], [1, 0.5, 0.5], [1, 1, 0.5]])
def test_a_run_that_was_still_improving_is_flagged_once(easy, hard):
    settled = result(1, 1, 1, grades={"3 pairs": easy, "12 pairs": hard})
    assert "improving" not in describe(RECALL, settled)
    assert describe(RECALL, replace(settled, improving=["12 pairs"])).count("still improving") == 1


@pytest.mark.parametrize("name", ["diagonal", "gla", "mamba+attention+lstm"])
def test_sizes_are_matched_without_the_embedding_and_readout(name):
    entrant = Entrant.of(name, {})
    model = entrant.job().outline()[0]
    counted = zoo.model.parameter_count((model.blocks, model.norm))
    assert counted == entrant.size.parameters == pytest.approx(suite.PARAMETERS, rel=0.15)
    assert entrant.size.layers == max(2, name.count("+") + 1)


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("ys[::-1]", (), "fails zoo check, so it is not ranked:\n- causality"),
        (FORGETS, (), "fails zoo check, so it is not ranked:\n- split scans: one scan of 48"),
        ("ys", ("-m", "ballast=50000"), "cannot be matched in size"),
        ("ys", ("-m", "hidden_size=8"), "the suite sets hidden_size"),
        ("ys", ("-m", "balast=1"), "Did you mean"),
        ("ys", ("--seed", "-1"), "seed must be"),
    ],
)
def test_what_cannot_be_ranked_is_refused_before_anything_is_made(cli, output, flags, cause):
    done = cli("rank", write_layer(output), *flags)
    assert done.status == 2 and cause in done.err and not Path("runs").exists()


@pytest.fixture
def tiny_suite(monkeypatch, tmp_path):
    """Parity alone for some steps, among one row of this version and one of another."""
    lesson = replace(PARITY.lessons[0], steps=10, batch_size=4)
    monkeypatch.setattr(suite, "SKILLS", (replace(PARITY, lessons=(lesson,)),))
    monkeypatch.setattr(suite, "PARAMETERS", 900)
    monkeypatch.setattr(suite, "SEEDS", 2)
    monkeypatch.setattr(suite, "SEARCHING_SEEDS", 1)
    monkeypatch.setattr(references, "FOLDER", tmp_path)
    for label, version in (("<b>ours", suite.VERSION), ("stale", suite.VERSION + 1)):
        whole, quick = ({"parity": result(*seeds)} for seeds in ((1, 1), (0,)))
        row = references.Row(label, Size(2, 8, 900, 1), 1, whole, quick, version, {})
        (tmp_path / f"{version}.json").write_text(json.dumps(row.to_json()))


@pytest.mark.slow
def test_a_card_that_builds_on_the_quick_one(cli, tiny_suite, monkeypatch):
    layer = write_layer()
    quick = strict_json(cli("rank", layer, "--quick", "--out", "out", "--json").out)["skills"]
    row = json.loads((file := Path(f"{suite.VERSION}.json")).read_text())
    row["quick"]["parity"]["grades"] = quick["parity"]["grades"]
    file.write_text(json.dumps(row))
    done = cli("rank", layer, "--quick", "--out", "out")
    assert done.status == 0 and "1 of 2, tied with 1" in done.out, done.err
    assert quick["parity"]["spread"] is None and "spread" not in done.out
    assert "Tied with\n&lt;b&gt;ours." in Path("out/card.html").read_text()
    Path("mine").mkdir()
    Path("mine/card.html").write_text("mine")
    assert "would be overwritten" in cli("rank", layer, "--quick", "--out", "mine").err
    made = {run: run.stat().st_mtime_ns for run in Path("out").glob("*/run.json")}
    monkeypatch.setattr("zoo.ranking.training._WORTH_READING", 0)
    card = strict_json(cli("rank", layer, "--out", "out", "--json").out)
    assert all(run.stat().st_mtime_ns == time for run, time in made.items())
    assert card == json.loads(Path("out/card.json").read_text()) and card["speed"] > 0
    parity = card["skills"]["parity"]
    assert (parity["rank"], parity["of"], len(parity["seeds"])) == (2, 2, 2)
    assert parity["score"] < 0.1 and "machine" in parity["algorithm"]

    # The score of a grade, from the stored model and the task's own answers.
    (run,) = Path("out").glob("*-seed1")
    scored = zoo.evaluate(run, layer=layer, task_options={"length": 256}).curve[0]
    accuracy = np.mean(scored["by_position"]["1"]["accuracy"][32:64])
    assert parity["grades"]["length 64"][1] == pytest.approx(max(0, 2 * accuracy - 1), abs=1e-4)

    page = Path(card["page"]).read_text()
    assert "stale" not in page and not re.search(r'<b>|(src|href)="(?!data:)', page)
    assert page.count("<img") >= 3 and parity["words"] in page


@pytest.mark.slow
def test_an_edit_between_rounds_does_not_reach_the_card(cli, tiny_suite):
    def edit(*_):
        write_layer("ys * jnp.nan")

    card = zoo.rank(write_layer(), out="out", workers=1, progress=edit)
    records = [json.loads(run.read_text()) for run in Path("out").glob("*/run.json")]
    assert {seed for record in records for seed in record["seeds"]} == {0, 1}
    assert len({str(record["model"]) for record in records}) == 1
    assert not card["skills"]["parity"]["diverged"]


@pytest.mark.slow
@pytest.mark.parametrize("length", [16, 256], ids=["in training", "on long inputs"])
def test_a_layer_that_diverges_at_every_rate_gets_a_card_that_says_so(
    cli, tiny_suite, monkeypatch, length
):
    monkeypatch.setattr(Entrant, "check", lambda _: None)
    done = cli(
        "rank", write_layer(f"ys * (jnp.nan if len(xs) == {length} else 1)"), "--quick", "--json"
    )
    parity = strict_json(done.out)["skills"]["parity"]
    assert done.status == 1 and "diverged at every rate" in done.err + parity["words"]
    assert parity["score"] is parity["rank"] is None and "0.001" in parity["rates"]


@pytest.mark.slow
def test_a_look_ahead_that_the_check_missed_leaves_no_card(cli, tiny_suite, monkeypatch):
    monkeypatch.setattr(Entrant, "check", lambda _: None)
    with pytest.raises(zoo.errors.RunError, match=r"there is no card.*not causal"):
        zoo.rank(write_layer("ys + jnp.roll(xs, -1, 0)"), quick=True, out="out", workers=1)
    assert not Path("out/card.json").exists()
