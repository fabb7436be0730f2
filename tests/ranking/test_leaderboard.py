"""The rows that ship with `zoo rank`, how they are made, and their page."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from made_skills import PARITY, REGRESSION, row, write_layer
from support import KEY, tiered

import zoo
from zoo.config import digest
from zoo.experiments.grid import expand
from zoo.ranking import leaderboard, page, prediction, published, suite
from zoo.ranking.__main__ import make_rows, redraw
from zoo.ranking.candidate import Candidate, Size
from zoo.ranking.training import Trial

DOCS = Path(__file__).parents[2] / "docs"
ROWS = {row.label: row for row in leaderboard.read_rows()}
REMAKE = "Train it again with: python -m zoo.ranking"


def test_the_defaults_that_the_suite_relies_on_change_only_with_its_version():
    """Those of its tasks and of the recipe. If a score could move, raise VERSION."""
    candidate, frozen = Candidate("lstm", {}, Size(2, 8, 2, 0, 0, False)), []
    for skill in suite.SKILLS:
        (point,) = expand(Trial(candidate, skill, [0]).sweep(skill.lr, [0]))
        config = point.job.config
        (stage,) = config.recipe.stages
        frozen += [config.task.options, config.eval_size, config.precision, stage.optimizer]
        frozen += [stage.warmup, stage.floor, stage.recurrent_lr, stage.weight_decay, stage.clip]
    assert (suite.VERSION, digest(frozen)[:12]) == (3, "bd14bee66b44")


@pytest.mark.slow
@pytest.mark.parametrize("skill", suite.SKILLS, ids=lambda skill: skill.name)
def test_a_curve_covers_positions_that_its_task_scores(skill):
    curve, options = skill.curve, {**skill.options, **skill.eval_options}
    task = zoo.create_task(skill.task, key=KEY, **options)
    weights = jax.jit(jax.vmap(lambda key: task.sample(key).weights))(jax.random.split(KEY, 64))
    assert task.position_label and {curve.trivial, curve.best} - {None} <= task.baselines().keys()
    assert max(span.stop for span in curve.points.values()) <= weights.any(0).sum()
    loads = list(curve.points)
    assert loads == sorted(loads) and loads[0] <= curve.trained
    assert any(curve.scored[0] <= load <= curve.scored[1] for load in loads)


def test_the_published_orderings_name_skills_and_baselines_and_one_skill_gives_eigenvalues():
    layers = {label for x in published.ORDERINGS for label in (x.better, x.worse) if label}
    assert layers <= leaderboard.baseline_layers().keys()
    assert {x.skill for x in published.ORDERINGS} <= {skill.name for skill in suite.SKILLS}
    assert sum(skill.eigenvalues for skill in suite.SKILLS) == 1


def test_every_baseline_has_every_skill_of_todays_suite_and_nothing_else_is_stored():
    whole = {label: {x.name for x in suite.SKILLS} for label in leaderboard.baseline_layers()}
    assert {label: set(row.skills) for label, row in ROWS.items()} == whole, REMAKE
    stored = [json.loads(file.read_bytes()) for file in leaderboard.FOLDER.glob("*.json")]
    assert {row["label"]: set(row["skills"]) for row in stored} == whole


@pytest.mark.slow
@pytest.mark.parametrize("label", ROWS)
def test_a_row_is_of_its_layer_as_that_is_today(label):
    name, options = leaderboard.baseline_layers()[label]
    assert ROWS[label].is_of(Candidate(name, options, ROWS[label].size)), REMAKE


def test_the_pages_are_drawn_from_the_data():
    for name, tables in page.drawn_pages(list(ROWS.values())).items():
        text = (DOCS / name).read_text(encoding="utf-8")
        assert page.with_drawn(text, tables) == text, "Run: python -m zoo.ranking --draw"


def fingerprinted(candidate):
    made = row("mine", 0.5, 0.5)
    return replace(made, size=candidate.size, fingerprint=leaderboard.fingerprint_of(candidate))


@pytest.mark.slow
def test_a_fingerprint_shows_an_equation_that_a_weight_of_zero_would_hide(cli, small_suite):
    stored = fingerprinted(
        Candidate.matched(write_layer("ys + self.ballast[0] * xs"), {"ballast": 1})
    )
    for output, same in (("self.ballast[0] * xs + ys", True), ("ys - self.ballast[0] * xs", False)):
        assert stored.is_of(Candidate(write_layer(output), {"ballast": 1}, stored.size)) == same


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"), [("lru", {"max_phase": 0.2}), ("mamba", {"negative": True})]
)
def test_a_fingerprint_shows_another_initialisation_transition_or_size(name, change):
    candidate = Candidate.matched(name, {})
    stored = fingerprinted(candidate)
    assert not stored.is_of(replace(candidate, options=change))
    assert not replace(stored, size=replace(stored.size, state_size=1)).is_of(candidate)


@pytest.mark.slow
def test_a_fingerprint_holds_under_another_algorithm(monkeypatch):
    candidate = Candidate.matched("gated-deltanet", {})
    stored, outputs = fingerprinted(candidate), leaderboard.verify

    def without_kernels(model, fingerprint):
        with zoo.ops.kernels("reference"), zoo.ops.scan_method("sequential"):
            outputs(model, fingerprint)

    monkeypatch.setattr(leaderboard, "verify", without_kernels)
    assert stored.is_of(candidate)


@pytest.mark.slow
def test_making_rows_trains_only_what_is_missing_or_stale(made_up, monkeypatch, tmp_path):
    def tasks_trained():
        made_up.runs.clear()
        make_rows(["elman"], tmp_path)
        return {run.task for run in made_up.runs}

    made_up.quality = lambda run: 0.3 + run.seed % 3 / 10
    assert tasks_trained() == {PARITY.task, REGRESSION.task} and not tasks_trained()
    (made,) = leaderboard.read_rows()
    assert made.skills["parity"].scores(PARITY.curve) == pytest.approx([0.3, 0.4, 0.5])
    monkeypatch.setattr(suite, "SKILLS", (PARITY, replace(REGRESSION, steps=11)))
    assert tasks_trained() == {REGRESSION.task}
    (made,) = leaderboard.read_rows()
    replace(made, fingerprint=leaderboard.fingerprint_of(Candidate.matched("gru", {}))).write()
    assert tasks_trained() == {PARITY.task, REGRESSION.task}


def cells(markdown, first):
    """The cells of each row that starts with this one."""
    lines = [line.strip("| ").split(" | ") for line in markdown.splitlines()]
    return [line[1:] for line in lines if line[0] == first]


def some_rows():
    return [
        row("attention", 1, 1, 1, state=900, grows=True),
        row("gla", 0.99, 1, 0.99),
        row("mamba", 0.8, 0.82, 0.81, state=300),
        row("deltanet", 0.5, 0.51, 0.52, state=10, skills=[PARITY]),
    ]


def test_the_page_has_misses_too_and_names_the_layers_without_a_row(small_suite, monkeypatch):
    orderings = [ordering._replace(skill="parity") for ordering in published.ORDERINGS]
    monkeypatch.setattr(prediction, "ORDERINGS", orderings)
    text = page.leaderboard_markdown(some_rows())
    missing = text.splitlines()[0]
    assert "no row yet" in missing and "`lstm`" in missing and "`gla`" not in missing
    assert cells(text, "deltanet")[0] == ["0.51 ± 0.02", "–"]
    assert cells(text, "parity") == [["83% (5 of 6)"] * 2 + ["33% (1 of 3)"] * 2]
    outcomes = {
        "attention above every recurrent layer": "agrees for 2 of 3; unclear for gla",
        "deltanet above mamba": "disagrees",
        "mamba3 above mamba2": "no rows yet",
    }
    assert {name: cells(text, name)[0][-1] for name in outcomes} == outcomes


def test_the_frontier_is_the_best_at_each_size_of_state():
    results = leaderboard.results_in(some_rows(), PARITY)
    assert list(leaderboard.frontier(results, PARITY.curve)) == ["deltanet", "gla", "attention"]


@pytest.mark.parametrize("count", tiered([0, 1, 4], quick=[0]))
def test_any_number_of_rows_is_drawn_for_the_manual_and_for_a_paper(small_suite, tmp_path, count):
    for name in page.drawn_pages([]):
        shutil.copy(DOCS / name, tmp_path)
    for made in some_rows()[:count]:
        made.write()
    redraw(tmp_path, tmp_path / "paper")
    figures = {file.stem for file in tmp_path.glob("figures/*.png")}
    text = (tmp_path / "leaderboard.md").read_text()
    assert len(figures) == text.count("](figures/") == (5 if count else 0)
    assert figures == {file.stem for file in tmp_path.glob("paper/*.pdf")}
    assert (tmp_path / "paper/leaderboard.tex").read_text().count("% make ") == 3 * count
