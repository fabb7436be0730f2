"""The results that ship with `zoo rank`: their suite, their page, and what is established."""

from pathlib import Path
from statistics import median

import pytest

from zoo.experiments import run_sweep
from zoo.experiments.grid import expand
from zoo.ranking import leaderboard, references, suite
from zoo.ranking.entrant import Entrant, _inner_parameters
from zoo.ranking.search import Wanted
from zoo.ranking.training import _sweep
from zoo.ranking.trials import Trial
from zoo.training.identity import digest, identity

ROWS = {row.label: row for row in references.shipped()}
AS_TRAINED = {"mlstm": {"multiple_of": 1}}


def typical(label, skill, grade):
    return median(ROWS[label].whole[skill].grades[grade])


def test_the_suite_changes_only_with_its_version():
    """A run's identity covers the recipe too. After a change, raise VERSION and make the rows."""
    entrant = Entrant.of("lstm", {})
    lessons = [lesson for skill in suite.SKILLS for lesson in skill.lessons]
    points = [expand(_sweep(entrant, Wanted(lesson, 0.01, 0), []))[0] for lesson in lessons]
    settings = [suite.RATES, suite.SEEDS, suite.SEARCHING_SEEDS, suite.NOISE, suite.DOUBT]
    settings += [suite.PARAMETERS, repr(lessons)]
    frozen = digest([settings, [digest(identity(x.record | {"library": None})) for x in points]])
    assert (suite.VERSION, frozen[:12]) == (2, "835824a58946")


def test_every_built_in_layer_has_a_row_and_so_do_two_hybrids():
    assert ROWS.keys() == references.layers().keys()
    assert sum("+" in label for label in ROWS) >= 2


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row_is_whole_and_of_the_size_that_its_layer_has_today(row):
    for results, quick, seeds in ((row.whole, False, suite.SEEDS), (row.quick, True, 1)):
        for skill in suite.SKILLS:
            counts = {label: len(scores) for label, scores in results[skill.name].grades.items()}
            assert counts == {grade.label: seeds for grade in skill.grades(quick)}
    name, options = references.layers()[row.label]
    entrant = Entrant(name, name, options | AS_TRAINED.get(row.label, {}), row.size)
    assert _inner_parameters(entrant.job().outline()[0]) == row.size.parameters


def test_the_page_is_drawn_from_the_data():
    page = (Path(__file__).parents[2] / "docs/leaderboard.md").read_text(encoding="utf-8")
    assert leaderboard.redrawn(page, list(ROWS.values())) == page


@pytest.mark.parametrize("label", ["attention", "deltanet", "mamba", "mamba2"])
def test_these_solve_small_recall(label):
    assert typical(label, "recall", "3 pairs") >= suite.SOLVED


@pytest.mark.parametrize("skill", ["parity", "group"])
@pytest.mark.parametrize("label", ["elman", "gru", "lstm"])
def test_these_track_a_state_at_eight_times_the_training_length(label, skill):
    assert typical(label, skill, "length 128") >= suite.SOLVED


@pytest.mark.parametrize("skill", ["parity", "group"])
def test_attention_and_positive_eigenvalues_do_not(skill):
    vectors = ["diagonal", "rg-lru", "mamba"]
    matrices = ["linear-attention", "gla", "deltanet", "gated-deltanet", "kda", "mamba2", "mlstm"]
    for label in ("attention", "mesa", *vectors, *matrices, *(x for x in ROWS if "+" in x)):
        assert max(ROWS[label].whole[skill].grades["length 256"]) < 0.1


@pytest.mark.parametrize("name", ["deltanet", "mamba"])
def test_negative_eigenvalues_mend_parity(name):
    mended = ROWS[references.label(name, {"negative": True})].whole["parity"]
    assert ROWS[name].whole["parity"].spread[1] < mended.spread[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "skill", "solves"),
    [
        ("gru", "parity", True),
        ("deltanet -m negative=true", "parity", True),
        ("deltanet", "parity", False),
        ("deltanet", "recall", True),
    ],
)
def test_todays_code_gives_what_the_rows_say(label, skill, solves, tmp_path):
    """The tests above read what is stored. This trains a row's first seed again, at its rate."""
    row, (lesson, *_) = ROWS[label], next(x.lessons for x in suite.SKILLS if x.name == skill)
    name, options = references.layers()[label]
    wanted = Wanted(lesson, row.whole[skill].lr, 0)
    (run,) = run_sweep(_sweep(Entrant(name, name, options, row.size), wanted, []), tmp_path)
    grade = lesson.grades[0].label
    for score in (Trial.read(run.run_dir, lesson).grades[grade], typical(label, skill, grade)):
        assert score > 0.8 if solves else score < 0.2
