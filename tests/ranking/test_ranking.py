"""`zoo rank`: its decisions on made-up scores, and the whole command on a tiny suite."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import Leaky, strict_json

import zoo
from zoo._validation import dump, parse
from zoo.ranking import leaderboard, suite
from zoo.ranking.__main__ import make_row
from zoo.ranking.candidate import Candidate, Size
from zoo.ranking.results import SkillResult, describe
from zoo.ranking.training import RunScores, SkillRuns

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
    made_up = SkillResult(
        lr=0.01,
        validation={0.01: 0.5},
        validation_by_seed={0.01: [0.5]},
        scores={"3 pairs": seeds, "12 pairs": seeds},
        in_distribution=seeds,
        improving=[],
        diverged=0,
    )
    return replace(made_up, **changes)


def completed(skill, scores_of, quick=False):
    scores = {}
    runs = SkillRuns(skill, quick, 0, scores)
    for requested in runs.rounds():
        scores |= {run: scores_of(run) for run in requested if run not in scores}
    return runs.result(), scores


def finished(score_at, quick=False):
    """Recall, with one validation score for each learning rate, or `None` where it diverges."""

    def scores_of(run):
        score, held_out = score_at(run.lr), {run.task.difficulties[0].label: run.seed / 10}
        return RunScores(held_out, validation=score or 0, diverged=score is None)

    return completed(RECALL, scores_of, quick)


def all_or_nothing(solves):
    """Parity, where a run either solves it or fails."""

    def scores_of(run):
        score = float(solves(run))
        return RunScores({x.label: score for x in run.task.difficulties}, score, score)

    return completed(PARITY, scores_of)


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
def test_the_lr_is_chosen_on_validation_and_the_search_widens(score_at, tried, best, at_edge):
    found, runs = finished(score_at)
    assert (" ".join(map(str, found.validation)), found.lr, found.at_edge) == (tried, best, at_edge)
    assert found.seeds == pytest.approx(np.arange(suite.SEEDS) / 10)
    assert {run.lr for run in runs if run.seed >= suite.SEARCH_SEEDS} == {best}


@pytest.mark.parametrize(
    ("solving", "best", "searchers"),
    [
        ({0.01: [0, 2, 4], 0.03: [1, 2, 3, 4], 0.1: range(5)}, 0.1, 5),
        ({0.01: [0, 1], 0.003: [0, 2, 3, 4]}, 0.003, 5),
        ({0.01: range(5), 0.03: [1]}, 0.01, 2),
    ],
)
def test_every_seed_searches_again_where_one_stands_out(solving, best, searchers):
    found, runs = all_or_nothing(lambda run: run.seed in solving.get(run.lr, ()))
    assert (found.lr, found.score) == (best, len(solving[best]) / 5)
    assert len(runs) == searchers * (len(found.validation) - 1) + 5
    assert found.validation_by_seed[0.01] == [seed in solving[0.01] for seed in range(searchers)]


def test_the_search_by_all_keeps_the_lr_that_a_few_chose():
    scores = {0.01: [0.1, 0.1, 0.5, 0.5, 0.5], 0.03: [0.4, 0.4, 0, 0, 0], 0.1: [1, 1, 1, 1, 0.2]}
    found, _ = all_or_nothing(lambda run: scores.get(run.lr, [0] * 5)[run.seed])
    assert (found.lr, found.score) == (0.1, pytest.approx(0.84))


def test_quick_is_one_seed_at_the_easiest_difficulty_among_the_runs_of_the_whole():
    (quick, few), (_, many) = (finished(lambda lr: 0.5, quick) for quick in (True, False))
    assert quick.scores == {"3 pairs": [0]} and few.keys() < many.keys()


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
def test_the_spread_reaches_down_to_a_learning_rate_that_other_seeds_might_choose(lr, other, low):
    search = {"lr": lr, "validation_by_seed": {lr: [0.8, 0.8], 0.03: other}}
    assert result(0.7, 0.7, **search).spread == pytest.approx((low, 0.71))
    assert result(0.7, **search).spread is None


@pytest.mark.slow
def test_a_fresh_search_lands_within_the_spread_where_seeds_either_solve_or_fail():
    """The chances are near those of `lstm` on parity."""
    solving = dict(zip(suite.LEARNING_RATES, (0, 0, 0.6, 0.8, 1), strict=True))
    random = np.random.default_rng(0)

    def coverage(results):
        return np.mean([a.spread[0] <= b.score <= a.spread[1] for a, b in pairwise(results)])

    results = [all_or_nothing(lambda x: random.random() < solving[x.lr])[0] for _ in range(300)]
    unextended = [replace(x, validation_by_seed={x.lr: [0]}) for x in results]
    assert coverage(results) > 0.85 > coverage(unextended)


def test_ranks_follow_the_scores_so_that_noise_gains_nothing():
    rows = {"steady": result(*[0.9] * 5), "noisy": result(1, 1, 0, 0, 0), "same": result(0.401)}
    ours = result(0.4, 0.4)
    assert (ours.rank(rows), ours.ties(rows)) == (2, ["noisy", "same"])
    assert (rows["steady"].rank(rows), rows["noisy"].rank(rows)) == (1, 2)


def test_only_a_settled_run_at_an_inner_learning_rate_is_called_a_break():
    partly = result(1, 1, 1, scores={"3 pairs": [1, 0.96, 0.5], "12 pairs": [0.2, 0.3, 0.4]})
    assert describe(RECALL, partly).startswith("Solves 3 pairs on 2 of 3 seeds. Breaks at 12 pairs")
    for changes, words in (
        ({"improving": ["12 pairs"]}, "still improving"),
        ({"lr": suite.LEARNING_RATES[-1]}, "end of the grid"),
        ({"diverged": 2}, "2 of its runs diverged"),
    ):
        said = describe(RECALL, replace(partly, **changes))
        assert words in said and "may not be its limit" in said and "Breaks" not in said
    assert describe(RECALL, result(0.9, 0.9)).startswith("Falls short at 3 pairs (0.90), at")
    assert describe(RECALL, result(0.3)).startswith("Breaks at 3 pairs (0.30) on this one seed")
    short = replace(partly, scores={"length 64": [0, 0, 0]}, in_distribution=[1, 1, 0.5])
    assert describe(PARITY, short).startswith("Solves the training length")


@pytest.mark.parametrize("easy", [[1, 1, 1], [0, 0, 0]])
@pytest.mark.parametrize("hard", [[0.5, 0.5, 0.5], [1, 0.5, 0.5], [1, 1, 0.5]])
def test_a_run_that_was_still_improving_is_flagged_once(easy, hard):
    settled = result(1, 1, 1, scores={"3 pairs": easy, "12 pairs": hard})
    assert "improving" not in describe(RECALL, settled)
    assert describe(RECALL, replace(settled, improving=["12 pairs"])).count("still improving") == 1


@pytest.mark.parametrize("name", ["diagonal", "gla", "mamba+attention+lstm"])
def test_sizes_are_matched_without_the_embedding_and_readout(name):
    candidate = Candidate.matched(name, {})
    model = candidate.job().model_outline
    counted = zoo.model.parameter_count((model.blocks, model.norm))
    assert counted == candidate.size.parameters == pytest.approx(suite.PARAMETERS, rel=0.15)
    assert candidate.size.layers == max(2, name.count("+") + 1)


def test_the_suite_leaves_a_layers_options_of_the_backbones_names_alone():
    def shares_names(width, *, key, dropout: float = 0.5, norm: bool = False, skip: int = 7):
        return Leaky(width, width, key=key, hidden_size=skip + norm + round(10 * dropout))

    zoo.register_layer("mine", shares_names)
    options = Candidate("mine", "mine", {"mine.skip": 2}, Size(2, 8, 0, 0)).job().model_options
    assert [options[f"mine.{name}"] for name in ("dropout", "norm", "skip")] == [0.5, False, 2]
    assert [options[name] for name in ("dropout", "norm", "skip")] == [0, True, True]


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
    task = replace(PARITY.tasks[0], steps=10, batch_size=4)
    monkeypatch.setattr(suite, "SKILLS", (replace(PARITY, tasks=(task,)),))
    monkeypatch.setattr(suite, "PARAMETERS", 900)
    monkeypatch.setattr(suite, "SEEDS", 2)
    monkeypatch.setattr(suite, "SEARCH_SEEDS", 1)
    monkeypatch.setattr(leaderboard, "FOLDER", tmp_path)
    for label, version in (("<b>ours", suite.VERSION), ("stale", suite.VERSION + 1)):
        whole, quick = ({"parity": result(*seeds)} for seeds in ((1, 1), (0,)))
        row = leaderboard.Row(
            label=label,
            size=Size(2, 8, 900, 1),
            speed=1,
            whole=whole,
            quick=quick,
            suite=version,
            made={},
        )
        (tmp_path / f"{version}.json").write_text(json.dumps(dump(row)))


@pytest.mark.slow
def test_a_card_that_builds_on_the_quick_one(cli, tiny_suite, monkeypatch):
    layer = write_layer()
    quick = strict_json(cli("rank", layer, "--quick", "--out", "out", "--json").out)["skills"]
    row = json.loads((file := Path(f"{suite.VERSION}.json")).read_text())
    row["quick"]["parity"]["scores"] = quick["parity"]["grades"]
    file.write_text(json.dumps(row))
    done = cli("rank", layer, "--quick", "--out", "out")
    assert done.status == 0 and "1 of 2, tied with 1" in done.out, done.err
    assert quick["parity"]["spread"] is None and "spread" not in done.out
    assert "Tied with\n&lt;b&gt;ours." in Path("out/card.html").read_text()
    Path("mine").mkdir()
    Path("mine/card.html").write_text("mine")
    assert "would be overwritten" in cli("rank", layer, "--quick", "--out", "mine").err
    Path("out/.zoo-files").unlink()  # Cards of earlier releases have none, and are replaced too.
    made = {run: run.stat().st_mtime_ns for run in Path("out").glob("*/run.json")}
    monkeypatch.setattr("zoo.ranking.training._MIN_SCORE_TO_ANALYZE", 0)
    card = strict_json(cli("rank", layer, "--out", "out", "--json").out)
    assert all(run.stat().st_mtime_ns == time for run, time in made.items())
    assert card == json.loads(Path("out/card.json").read_text()) and card["speed"] > 0
    parity = card["skills"]["parity"]
    assert (parity["rank"], parity["of"], len(parity["seeds"])) == (2, 2, 2)
    assert parity["score"] < 0.1 and "machine" in parity["algorithm"]

    # The score at one difficulty, from the stored model and the task's own answers.
    (run,) = Path("out").glob("*-seed1")
    scored = zoo.evaluate(run, layer=layer, task_options={"length": 256}).curve[0]
    accuracy = np.mean(scored["by_position"]["1"]["accuracy"][32:64])
    assert parity["grades"]["length 64"][1] == pytest.approx(max(0, 2 * accuracy - 1), abs=1e-4)

    page = Path(card["page"]).read_text()
    assert "stale" not in page and not re.search(r'<b>|(src|href)="(?!data:)', page)
    assert page.count("<img") >= 3 and parity["words"] in page


@pytest.mark.slow
def test_a_row_holds_what_the_cards_of_its_layer_say(cli, tiny_suite):
    row = make_row("diagonal", Path("out"), workers=1)
    for results, quick in ((row.quick, True), (row.whole, False)):
        card = zoo.rank("diagonal", quick=quick, out="out", workers=1)
        assert results["parity"].scores == card["skills"]["parity"]["grades"]
    assert parse(leaderboard.Row, json.loads(json.dumps(dump(row)))) == row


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
def test_a_layer_that_diverges_at_every_learning_rate_gets_a_card_that_says_so(
    cli, tiny_suite, monkeypatch, length
):
    monkeypatch.setattr(Candidate, "check", lambda _: None)
    done = cli(
        "rank", write_layer(f"ys * (jnp.nan if len(xs) == {length} else 1)"), "--quick", "--json"
    )
    parity = strict_json(done.out)["skills"]["parity"]
    assert done.status == 1 and "diverged at every learning rate" in done.err + parity["words"]
    assert parity["score"] is parity["rank"] is None and "0.001" in parity["rates"]


@pytest.mark.slow
def test_a_look_ahead_that_the_check_missed_leaves_no_card(cli, tiny_suite, monkeypatch):
    monkeypatch.setattr(Candidate, "check", lambda _: None)
    with pytest.raises(zoo.errors.RunError, match=r"there is no card.*not causal"):
        zoo.rank(write_layer("ys + jnp.roll(xs, -1, 0)"), quick=True, out="out", workers=1)
    assert not Path("out/card.json").exists()
