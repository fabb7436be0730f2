"""`zoo compare`: on made-up runs, and for real on a user's task."""

import json
import shlex
from pathlib import Path

import pytest
from made_skills import row, write_layer
from support import strict_json, tiered

import zoo
from zoo.ranking import suite
from zoo.ranking.compare import _read_arm

ARMS = ("diagonal", "diagonal input_gate=glu", "elman")
ON_TASK = ("--task", "word-problem", "-t", "group=Z2", "-t", "length=8", "--steps", 6)


def by_arm(run):
    """The second arm is worse, at a learning rate of its own. The third is noisy."""
    if run.layer == "elman":
        return 0.55 + 0.3 * (run.seed % 2) - abs(run.lr - 0.01)
    if "input_gate" in run.options:
        return 0.3 + run.seed % 3 / 100 - abs(run.lr - 0.032)
    return 0.8 + run.seed % 3 / 100 - abs(run.lr - 0.01)


@pytest.mark.parametrize(
    ("arm", "read"),
    [
        ("gla", ("gla", {})),
        ("a b/x=1.py:Mine  heads=4 note='x y'", ("a b/x=1.py:Mine", {"heads": "4", "note": "x y"})),
        ("mamba+gla -m gla.heads=2 -m a=b=c", ("mamba+gla", {"gla.heads": "2", "a": "b=c"})),
        ((print, {"heads": 4}), (print, {"heads": 4})),
        (["gla", "mamba"], (["gla", "mamba"], {})),
    ],
)
def test_an_arm_is_a_layer_and_its_options(arm, read):
    assert _read_arm(arm) == read


def test_each_later_arm_is_set_against_the_first_at_its_own_learning_rate(cli, made_up, undrawn):
    made_up.quality = by_arm
    done = cli("compare", *ARMS, "--skill", "parity", "--seeds", 4, "--seed", 6, "--budget", 2)
    found = json.loads(Path("runs/rank-diagonal/comparison.json").read_text())
    assert [arm["label"] for arm in found["arms"]] == list(ARMS)
    assert [arm["parameters"] for arm in found["arms"]] == pytest.approx([2000] * 3, rel=0.15)
    parity = found["skills"]["parity"]
    assert parity["seeds"][0] == pytest.approx([0.8, 0.81, 0.82, 0.8])
    assert parity["lr"] == [0.01, 0.032, 0.01] and {run.steps for run in made_up.runs} == {20}
    worse, unclear = parity["differences"]
    assert (worse["mean"], worse["verdict"]) == (pytest.approx(-0.5), "worse")
    assert done.status == 0 and f"unclear: needs about {unclear['seeds_needed']} seeds" in done.out
    assert "parity, elman: 0.70 ± 0.28" in done.err
    assert strict_json(cli(*shlex.split(found["command"])[1:], "--json").out) == found


@pytest.mark.slow
def test_a_task_is_compared_by_its_loss_or_by_another_metric(cli, made_up, undrawn):
    made_up.quality = by_arm
    for flags, mean in (((), 0.522), (("--metric", "accuracy"), -0.261)):
        done = cli("compare", *ARMS[:2], *ON_TASK, "--lr", 0.01, *flags, "--json")
        (difference,) = strict_json(done.out)["skills"]["word-problem"]["differences"]
        assert (difference["mean"], difference["verdict"]) == (pytest.approx(mean), "worse")
    assert {run.seed for run in made_up.runs}.isdisjoint(suite.SEARCH_SEEDS)


@pytest.mark.slow
def test_a_seed_that_diverges_on_a_task_leaves_no_verdict(cli, made_up):
    made_up.quality = lambda run: None if (run.layer, run.seed) == ("elman", 1) else by_arm(run)
    done = cli("compare", "diagonal", "elman", *ON_TASK)
    assert done.status == 1 and "unclear: seeds diverged" in done.out


@pytest.mark.slow
def test_matching_the_state_keeps_the_parameters_matched(made_up, undrawn, tmp_path):
    arms = ("gla heads=1", "gla heads=4")
    plain, matched = (
        zoo.compare(*arms, skills=["parity"], parameters=16000, match=match, out=tmp_path)["arms"]
        for match in ("parameters", "state")
    )
    assert plain[0]["state_size"] > 1.5 * plain[1]["state_size"] and matched[1] == plain[1]
    trained = {(run.options["hidden_size"], run.options["mlp_ratio"]) for run in made_up.runs}
    assert (matched[0]["width"], matched[0]["mlp_ratio"]) in trained
    for key in ("state_size", "parameters"):
        assert matched[0][key] == pytest.approx(matched[1][key], rel=0.15)


REFUSALS = [
    (("gla",), "two or more arms"),
    (("gla", "gla heads=2 4"), "KEY=VALUE options"),
    (("gla", "gla note='x"), "not closed"),
    (("gla", "lstm", "-t", "length=8"), "need --task"),
    (("gla", "lstm", "--task", "mqar", "--skill", "parity"), "not both"),
    (("gla", "lstm", "--match", "stat"), "Did you mean 'state'?"),
    (("gla", "lstm", "--seeds", 1), "seeds must be greater than or equal to 2"),
    (("gla", "lstm", "--budget", 0), "budget must be greater than 0"),
    (("elman", "elman heds=2"), "no option 'heds'"),
    (("elman", "attention", "--match", "state"), "grows with the input"),
    (("elman", "elman", "--task", "mqar", "--metric", "acuracy"), "Did you mean 'accuracy'?"),
]


@pytest.mark.parametrize(("arguments", "cause"), tiered(REFUSALS, quick=REFUSALS[:8]))
def test_what_cannot_be_compared_is_refused_before_anything_is_made(cli, made_up, arguments, cause):
    done = cli("compare", *arguments)
    assert done.status == 2 and cause in done.err and not Path("runs").exists()


@pytest.mark.slow
def test_the_figures_show_the_baselines_only_under_the_suites_own_budget(cli, made_up, monkeypatch):
    row("stored", 0.5, 0.5, 0.5).write()
    shown = []
    monkeypatch.setattr("zoo.ranking.comparison.sections", lambda *a: shown.append(a[-1]) or [])
    for flags in ((), ("--budget", 2), ("--optimizer", "adamw")):
        cli("compare", "elman", "diagonal", "--skill", "parity", *flags)
    assert list(map(len, shown)) == [1, 0, 0]


@pytest.mark.slow
def test_a_real_comparison_reuses_its_runs_and_gives_equal_arms_the_same_data(
    cli, small_suite, unchecked
):
    layer = write_layer()
    arguments = ["compare", layer, f"{layer} note=same", *ON_TASK, "--lr", 0.01, "--out", "out"]
    assert "unclear" in cli(*arguments, "--seeds", 2).out
    made = {run: run.stat().st_mtime_ns for run in Path("out").glob("*/run.json")}
    found = strict_json(cli(*arguments, "--seeds", 3, "--json").out)["skills"]["word-problem"]
    assert all(run.stat().st_mtime_ns == time for run, time in made.items()) and len(made) == 4
    assert found["seeds"][0] == found["seeds"][1] and len(set(found["seeds"][0])) == 3
    stored = [zoo.evaluate(run, layer=layer).seeds[0] for run in Path("out").glob("*-seed2")]
    assert [seed.eval["loss"] for seed in stored] == pytest.approx([found["seeds"][0][2]] * 2)
    assert Path("out/comparison-seeds.pdf").exists()
