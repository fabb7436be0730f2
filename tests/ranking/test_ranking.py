"""`zoo rank`: its decisions on made-up runs, and the whole command on a small suite."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_runs import STORED
from made_skills import PARITY, REGRESSION, result, row, write_layer
from support import Leaky, strict_json

import zoo
from zoo.ranking import card, suite
from zoo.ranking.candidate import Candidate, Size
from zoo.ranking.results import SeedScores
from zoo.ranking.training import Trial, drive

SOME_LAYER = Candidate("lstm", {}, Size(2, 8, 2, 0, 0, False))


def trained(sweeper, seeds=range(3), **options):
    ((_, found),) = drive(sweeper, [(None, Trial(SOME_LAYER, PARITY, seeds, **options))])
    return found


def seed_with(accuracies):
    return SeedScores(held_out={}, curve=accuracies, trivial=[0.5] * 6, best=[1] * 6)


def test_a_score_is_rescaled_over_the_scored_loads_and_a_capacity_is_where_accuracy_first_falls():
    assert list(PARITY.curve.points) == [2.5, 6.5, 10.5, 14.5, 18.5, 22.5]
    falling = seed_with([1, 1, 0.95, 0.7, 0.95, 0.6])
    assert falling.score(PARITY.curve) == pytest.approx(0.6)
    assert falling.capacity(PARITY.curve) == pytest.approx(11.3)
    solving, failing = seed_with([1] * 6), seed_with([0.4] * 6)
    assert failing.score(PARITY.curve) == 0
    for seeds, words in (
        ([solving, None, falling], "11"),
        ([solving, solving, failing], "> 22"),
        ([solving, None, failing], "< 2.5"),
    ):
        assert replace(result(1), seeds=seeds).capacity_in_words(PARITY.curve) == words


def test_a_loss_is_scored_between_two_baselines_and_its_capacity_is_the_best_ones_context():
    seed = SeedScores(held_out={}, curve=[2, 2, 1.2, 0.8], trivial=[2] * 4, best=[2, 1, 0.5, 0.3])
    assert seed.score(REGRESSION.curve) == pytest.approx(1 / 1.6)
    assert seed.capacity(REGRESSION.curve) == pytest.approx(1.4)


@pytest.mark.parametrize(
    ("quality", "tried", "best"),
    [
        (lambda lr: 0.9 - abs(math.log10(lr / 0.01)) / 9, "0.0032 0.01 0.032", 0.01),
        (lambda lr: lr if lr < 0.2 else None, "0.0032 0.01 0.032 0.1 0.32", 0.1),
        (lambda lr: lr if lr < 0.002 else None, "0.00032 0.001 0.0032 0.01 0.032", 0.001),
        (lambda lr: lr / 2, "0.0032 0.01 0.032 0.1 0.32 1", 1),
        # Only where the default solves the task is a lower loss passed over.
        (lambda lr: {0.01: 0.9995, 0.032: 0.9999}.get(lr, 0), "0.0032 0.01 0.032", 0.01),
        (lambda lr: {0.01: 0.998, 0.032: 0.9999}.get(lr, 0), "0.0032 0.01 0.032 0.1", 0.032),
    ],
)
def test_the_search_follows_unscored_seeds_under_the_training_options(
    made_up, quality, tried, best
):
    made_up.quality = lambda run: quality(run.lr) if run.seed in suite.SEARCH_SEEDS else 0.5
    made_up.shifted = lambda run: run.seed / 10
    found = trained(made_up)
    assert (" ".join(f"{lr:g}" for lr in found.search), found.lr) == (tried, best)
    assert found.at_edge(PARITY) == (best == 1)
    assert found.scores(PARITY.curve) == pytest.approx([0, 0.1, 0.2])
    searching = [run for run in made_up.runs if run.seed in suite.SEARCH_SEEDS]
    assert not any(run.grid.eval_options for run in searching)
    assert {run.lr for run in made_up.runs if run not in searching} == {best}


def test_one_lucky_seed_does_not_move_the_learning_rate_from_the_default(made_up):
    lucky, usual = {0.01: 0.5, 0.032: 0.6, 0.1: 0.7}, {0.01: 0.9, 0.032: 0.6, 0.1: 0.2}
    first = suite.SEARCH_SEEDS[0]
    made_up.quality = lambda run: (lucky if run.seed == first else usual).get(run.lr, 0)
    found = trained(made_up)
    assert found.lr == 0.01 and found.search[0.1] == pytest.approx(1 - (0.7 + 0.2 + 0.2) / 3)
    assert {run.lr for run in made_up.runs if run.seed == suite.SEARCH_SEEDS[2]} == set(usual)


def test_only_divergence_in_training_lowers_a_quick_cards_learning_rate(made_up):
    made_up.quality = lambda run: 0.5 if run.lr < 0.002 else None
    made_up.shifted = lambda run: None
    found = trained(made_up, [0], rule="lower if it diverges")
    assert [run.lr for run in made_up.runs] == [0.01, 0.0032, 0.001]
    assert (found.lr, found.diverged, found.scores(PARITY.curve)) == (0.001, 1, [0])


@pytest.mark.parametrize(
    ("quality", "explain", "analyses"),
    [
        (0.9, True, ["transitions", "automaton"]),
        (0.9, False, ["transitions"]),
        (0.3, True, ["transitions"]),
    ],
)
def test_the_best_seed_is_analysed_and_explained_if_it_has_learned(
    made_up, quality, explain, analyses
):
    made_up.quality = lambda run: quality if run.seed == 1 else 0.1
    found = trained(made_up, explain=explain)
    assert found.findings == {name: f"{name.capitalize()} of seed 1." for name in analyses}


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "analysed"), [("attention", False), ("elman+attention", True)])
def test_a_cache_alone_has_no_transitions_to_analyse(made_up, layer, analysed):
    ((_, found),) = drive(made_up, [(None, Trial(Candidate.matched(layer, {}), PARITY, [0]))])
    assert any(run.grid.analyze for run in made_up.runs) == bool(found.eigenvalues) == analysed
    assert ("no recurrent state" in found.findings["transitions"]) != analysed


def test_trials_that_share_runs_each_get_them_and_no_more_than_asked_are_under_way(made_up):
    started = []

    def trials():
        for key in range(4):
            started.append(key)
            yield key, Trial(SOME_LAYER, PARITY, range(2))

    ended = [(key, len(started), len(x.seeds)) for key, x in drive(made_up, trials(), at_once=2)]
    assert ended == [(0, 2, 2), (1, 3, 2), (2, 4, 2), (3, 4, 2)]


BASELINES = {
    "far ahead": result(0.99, 1, 1, 1, 0.99, state=900),
    "noisy": result(1, 1, 1, 0, None, state=800),
    "level": result(0.5, 0.56, 0.52, 0.53, 0.54, state=100),
    "behind": result(0.2, 0.22, 0.21, 0.25, 0.2, state=10),
}


def test_the_rank_is_by_mean_and_ties_are_what_the_test_does_not_tell_apart():
    found = card.skill_to_json(PARITY, result(0.52, 0.55, 0.57, 0.53, 0.55, state=500), BASELINES)
    assert (found["rank"], found["of"], found["frontier"]["label"]) == (3, 5, "level")
    standing = [found[key] for key in ("above", "ties", "below")]
    assert standing == [["far ahead"], ["noisy", "level"], ["behind"]]


def test_one_seed_is_only_placed_among_the_baselines_seeds():
    found = card.skill_to_json(PARITY, result(0.6, state=5), BASELINES)
    standing = [found[key] for key in ("above", "ties", "below", "interval", "frontier")]
    assert standing == [["far ahead"], ["noisy"], ["level", "behind"], None, None]


@pytest.mark.parametrize("name", ["diagonal", "mamba+attention+lstm"])
def test_sizes_are_matched_without_the_embedding_and_readout(name):
    candidate = Candidate.matched(name, {})
    model = candidate.job().model_outline
    counted = zoo.model.parameter_count((model.blocks, model.norm))
    assert counted == candidate.size.parameters == pytest.approx(suite.PARAMETERS, rel=0.15)
    assert candidate.size.layers == max(2, name.count("+") + 1)
    assert candidate.size.state_grows == ("attention" in name)


def test_the_suite_leaves_a_layers_options_of_the_backbones_names_alone():
    def shares_names(width, *, key, dropout: float = 0.5, norm: bool = False, skip: int = 7):
        return Leaky(width, width, key=key, hidden_size=skip + norm + round(10 * dropout))

    zoo.register_layer("mine", shares_names)
    options = replace(SOME_LAYER, layer="mine", options={"mine.skip": 2}).job().model_options
    assert [options[f"mine.{name}"] for name in ("dropout", "norm", "skip")] == [0.5, False, 2]
    assert [options[name] for name in ("dropout", "norm", "skip")] == [0, True, True]


FORGETS = "ys * (1 + (len(xs) == 24))"
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        pytest.param("ys[::-1]", ["--quick"], "so it is not trained:\n- causality", marks=SLOW),
        pytest.param(FORGETS, [], "not trained:\n- split scans: one scan of 24", marks=SLOW),
        pytest.param("ys", ["-m", "ballast=50000"], "cannot be matched in size", marks=SLOW),
        pytest.param("ys", ["-m", "balast=1"], "Did you mean", marks=SLOW),
        pytest.param("ys", ["-m", "hidden_size=8"], "the suite sets hidden_size", marks=SLOW),
        ("ys", ["-m", "layers=8"], "the suite sets layers"),
        ("ys", ["--skill", "party"], "unknown skill 'party'. Did you mean 'parity'?"),
        ("ys", ["--seed", "-1"], "seed must be"),
        ("ys", ["--seed", min(suite.SEARCH_SEEDS) - 1], "chooses the learning rate"),
    ],
)
def test_what_cannot_be_ranked_is_refused_before_anything_is_made(
    cli, small_suite, output, flags, cause
):
    done = cli("rank", write_layer(output), *flags)
    assert done.status == 2 and cause in done.err and not Path("runs").exists()


def test_a_card_prints_each_skill_as_it_ends_and_needs_no_rows(cli, made_up, undrawn):
    done = cli("rank", "elman", "--quick", "--seed", 3)
    assert done.status == 0 and "parity: 0.50, tracks < 2.5 tokens\n" in done.err
    assert "first look and no test" in " ".join(done.out.split()) and "±" not in done.out
    assert "for 10 steps of 4" in " ".join(done.out.split())
    assert "After training on parity, transitions of seed 3" in done.out
    assert {(run.seed, run.lr) for run in made_up.runs} == {(3, 0.01)}
    tex = Path("runs/rank-elman/card.tex").read_text()
    assert r"\\ % zoo rank elman --quick --seed 3 --skill regression" in tex


def test_a_layer_that_always_diverges_gets_a_card_that_says_so(cli, made_up, undrawn):
    made_up.quality = lambda run: None if run.task == PARITY.task else 0.5
    done = cli("rank", "elman", "--json")
    parity, regression = strict_json(done.out)["skills"].values()
    assert done.status == 1 and "diverged at every learning rate on parity." in done.err
    assert parity["score"] is parity["rank"] is None and "0.0001" in parity["validation_losses"]
    assert regression["score"] == pytest.approx(0.5)


@pytest.mark.slow
def test_the_files_of_a_card_keep_text_as_text_and_replace_only_their_own(cli, made_up):
    made_up.quality = lambda run: None if run.task == REGRESSION.task else 0.5
    row("<b>$_ours", 0.5, 0.5, 0.5, state=50).write()
    row("partial", 1, 1, None, state=500, skills=[PARITY]).write()
    replace(row("older", 1, 1, 1), suite=suite.VERSION - 1).write()
    arguments = ["rank", write_layer(), "-m", "note=<i>50% & $5", "--out", "out"]
    assert "2 of 3, tied with 2" in cli(*arguments).out
    page, tex = Path("out/card.html").read_text(), Path("out/card.tex").read_text()
    assert "Tied: partial, &lt;b&gt;$_ours." in page and page.count("<img") == 5
    assert "older" not in page and not re.search(r'<[bi]>|(src|href)="(?!data:)', page)
    assert r"\textless{}b\textgreater{}\$\_ours" in tex
    assert b"/MediaBox [ 0 0 234 " in Path("out/card-parity-state.pdf").read_bytes()  # 3.25 inches.
    cli(*arguments, "--skill", "parity")
    assert not list(Path("out").glob("*regression*.pdf"))
    Path("out/card-seeds.pdf").write_text("mine")
    made_up.runs.clear()
    assert "would be overwritten" in cli(*arguments).err and not made_up.runs


@pytest.mark.slow
def test_a_whole_card_builds_on_the_quick_one_in_the_folder_of_an_earlier_suites(
    cli, small_suite, monkeypatch
):
    monkeypatch.setattr("zoo.ranking.training.next_lrs", lambda _, costs: [0.01][len(costs) :])
    monkeypatch.setattr("zoo.ranking.training._LEARNED", 0)
    shutil.copytree(STORED, "out/earlier-seed0")
    Path("out/card.json").write_text(json.dumps({"suite": 2, "skills": {}, "page": "card.html"}))
    Path("out/card.html").write_text("suite 2")
    layer = write_layer()
    quick = zoo.rank(layer, quick=True, skills=["parity"], out="out")
    assert quick["eigenvalues"]["largest_modulus"] == pytest.approx(0.5, abs=1e-3)
    made = {run: run.stat().st_mtime_ns for run in Path("out").glob("*/run.json")}
    whole = strict_json(cli("rank", layer, "--out", "out", "--json").out)
    assert all(run.stat().st_mtime_ns == time for run, time in made.items())
    assert whole == json.loads(Path("out/card.json").read_text())
    parity, regression = whole["skills"].values()
    assert parity["seeds"][:1] == quick["skills"]["parity"]["seeds"] and parity["algorithm"]
    assert cli("report", "out").status == 0 and zoo.load("out/earlier-seed0")

    # The curves, from the stored models.
    (run,) = Path("out").glob("*word-problem*-seed1")
    scored = zoo.evaluate(run, layer=layer, task_options={"length": 24}).curve[0]
    accuracies = np.reshape(scored["by_position"]["1"]["accuracy"], (6, 4)).mean(1)
    assert parity["curves"][1] == pytest.approx(accuracies, abs=1e-4)
    assert parity["seeds"][1] == pytest.approx(max(0, 2 * accuracies[2:].mean() - 1), abs=1e-4)
    (run,) = Path("out").glob("*icl-functions*-seed1")
    losses = zoo.evaluate(run, layer=layer).curve[0]["by_position"]["1"]["model"]
    assert regression["curves"][1] == pytest.approx(losses, abs=1e-4)


@pytest.mark.slow
def test_an_edit_during_a_card_does_not_reach_it(cli, small_suite, unchecked, undrawn):
    def edit(*_):
        write_layer("ys * jnp.nan")

    found = zoo.rank(write_layer(), skills=["regression"], out="out", workers=1, progress=edit)
    records = [json.loads(run.read_text()) for run in Path("out").glob("*/run.json")]
    assert len({str(record["model"]) for record in records}) == 1
    assert not found["skills"]["regression"]["diverged"]


@pytest.mark.slow
def test_outputs_that_are_not_finite_on_long_inputs_score_0(cli, small_suite, unchecked, undrawn):
    layer = write_layer("ys * (jnp.nan if len(xs) == 24 else 1)")
    parity = zoo.rank(layer, quick=True, skills=["parity"], workers=1)["skills"]["parity"]
    assert (parity["score"], parity["lr"], parity["diverged"]) == (0, 0.01, 1)


@pytest.mark.slow
def test_a_look_ahead_that_the_check_missed_leaves_no_card(cli, small_suite, unchecked):
    layer = write_layer("ys + jnp.roll(xs, -1, 0)")
    with pytest.raises(zoo.errors.RunError, match=r"there is no result.*not causal"):
        zoo.rank(layer, quick=True, skills=["parity"], out="out", workers=1)
    assert not Path("out/card.json").exists()
