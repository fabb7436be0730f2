"""The results that ship with `zoo rank`: their suite, their page, and what is established."""

from pathlib import Path
from statistics import median

import pytest

from zoo.config import digest
from zoo.experiments import run_sweep
from zoo.experiments.grid import expand
from zoo.ranking import leaderboard, suite
from zoo.ranking.__main__ import redraw
from zoo.ranking.candidate import Candidate, _inner_parameters
from zoo.ranking.training import Run, read_scores

ROWS = {row.label: row for row in leaderboard.read_rows()}
AS_TRAINED = {"gla": {"conv_size": 0}, "linear-mha": {"conv_size": 0}, "mlstm": {"multiple_of": 1}}


def typical(label, skill, difficulty):
    return median(ROWS[label].whole[skill].scores[difficulty])


def test_the_suite_changes_only_with_its_version():
    """Defaults of the tasks and the recipe count. After a change, raise VERSION and remake rows."""
    candidate = Candidate.matched("lstm", {})
    tasks = [task for skill in suite.SKILLS for task in skill.tasks]
    frozen = [suite.LEARNING_RATES, suite.SEEDS, suite.SEARCH_SEEDS, suite.SCORE_TOLERANCE]
    frozen += [suite.OUTLIER_MARGIN, suite.PARAMETERS, candidate.model_options, repr(tasks)]
    for task in tasks:
        (point,) = expand(Run(task, 0.01, 0).sweep(candidate))
        config = point.job.config
        (stage,) = config.recipe.stages
        frozen += [config.task.options, config.eval_size, config.precision, stage.optimizer]
        frozen += [stage.warmup, stage.floor, stage.recurrent_lr, stage.weight_decay, stage.clip]
    assert (suite.VERSION, digest(frozen)[:12]) == (2, "5438fd825ed1")


def test_every_built_in_layer_has_a_row_and_so_do_two_hybrids():
    assert ROWS.keys() == leaderboard.baseline_layers().keys()
    assert sum("+" in label for label in ROWS) >= 2


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_a_row_is_whole_and_of_the_size_that_its_layer_has_today(row):
    for results, quick, seeds in ((row.whole, False, suite.SEEDS), (row.quick, True, 1)):
        for skill in suite.SKILLS:
            counts = {label: len(scores) for label, scores in results[skill.name].scores.items()}
            assert counts == dict.fromkeys(skill.difficulties(quick), seeds)
    name, options = leaderboard.baseline_layers()[row.label]
    candidate = Candidate(name, name, options | AS_TRAINED.get(row.label, {}), row.size)
    assert _inner_parameters(candidate.job().model_outline) == row.size.parameters


def test_the_page_is_drawn_from_the_data():
    page = (Path(__file__).parents[2] / "docs/leaderboard.md").read_text(encoding="utf-8")
    assert redraw(page, list(ROWS.values())) == page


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
    matrices = ["linear-mha", "gla", "deltanet", "gated-deltanet", "kda", "mamba2", "mlstm"]
    for label in ("attention", "mesa", *vectors, *matrices, *(x for x in ROWS if "+" in x)):
        assert max(ROWS[label].whole[skill].scores["length 256"]) < 0.1


@pytest.mark.parametrize("name", ["deltanet", "mamba"])
def test_negative_eigenvalues_solve_parity(name):
    negative = ROWS[leaderboard.label_of(name, {"negative": True})].whole["parity"]
    assert ROWS[name].whole["parity"].spread[1] < negative.spread[0]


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
    """The tests above read what is stored. This trains a row's first seed again."""
    row, (task, *_) = ROWS[label], next(x.tasks for x in suite.SKILLS if x.name == skill)
    name, options = leaderboard.baseline_layers()[label]
    sweep = Run(task, row.whole[skill].lr, 0).sweep(Candidate(name, name, options, row.size))
    (run,) = run_sweep(sweep, tmp_path)
    easiest = task.difficulties[0].label
    for score in (read_scores(run.run_dir, task).held_out[easiest], typical(label, skill, easiest)):
        assert score > 0.8 if solves else score < 0.2
