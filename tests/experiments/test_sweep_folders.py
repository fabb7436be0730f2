"""What a sweep keeps in its folder, and what its report makes of it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from made_runs import make
from support import strict_json, tiered

import zoo
from zoo.experiments import Sweep, run_sweep
from zoo.report.collect import collect

pytestmark = pytest.mark.usefixtures("without_workers")

# By path, since only code that is named by its file can be known again.
MODEL, TASK = "support:Leaky", "support:RunningSum"
TWO_SEEDS = Sweep(MODEL, TASK, seeds=2, steps=5)


@pytest.fixture(scope="module")
def two_seeds(tmp_path_factory, without_workers):
    folder = tmp_path_factory.mktemp("two")
    return folder, [run.run_dir.name for run in run_sweep(TWO_SEEDS, folder)]


DAMAGE = [
    ("", None, "1/2", "seed 1 is missing"),
    ("run.json", "", "1/2", "seed 1 has a damaged run.json"),
    ("run.json", {"footprint": {}}, "1/2", "'footprint.in_size' is missing"),
    ("metrics.jsonl", '{"seed": 1, "st', "2/2", "metrics.jsonl is damaged"),
    ("../sweep.json", "{}", "2/2", "sweep.json is damaged"),
]


@pytest.mark.parametrize(("file", "text", "seeds", "words"), tiered(DAMAGE, quick=DAMAGE[:1]))
def test_a_report_accounts_for_every_planned_run(cli, two_seeds, file, text, seeds, words):
    path = shutil.copytree(two_seeds[0], Path("sweep")) / two_seeds[1][1] / file
    if text is None:
        shutil.rmtree(path)
    else:
        path.write_text(
            text if isinstance(text, str) else json.dumps(json.loads(path.read_text()) | text)
        )
    done = cli("report", "sweep")
    assert done.status == 0 and seeds in done.out and words in done.out + done.err


def test_a_damaged_run_is_named_and_the_rest_of_the_sweep_goes_on(two_seeds, tmp_path):
    damaged = shutil.copytree(two_seeds[0], tmp_path / "sweep") / two_seeds[1][0] / "run.json"
    damaged.write_text("")
    with pytest.warns(UserWarning, match="damaged"):
        runs = run_sweep(replace(TWO_SEEDS, seeds=3), tmp_path / "sweep")
    assert [run.status for run in runs] == ["failed", "done", "done"]
    assert str(damaged) in runs[0].error and "delete its folder" in runs[0].error


@pytest.mark.slow
def test_the_learning_rate_is_chosen_at_the_training_setting_and_both_are_reported(tmp_path):
    sweep = replace(TWO_SEEDS, seeds=1, lr=[0.01, 0.02], eval_options={"length": 3})
    # The first is made the better one in training, and the second at the other length.
    for run, losses in zip(run_sweep(sweep, tmp_path), [(1, 9), (2, 8)], strict=True):
        for name, loss in zip(("run.json", "shifted.json"), losses, strict=True):
            record = json.loads((run.run_dir / name).read_text())
            (record.get("result") or record["curve"][0])["seeds"][0]["validation"]["loss"] = loss
            (run.run_dir / name).write_text(json.dumps(record))
    found = [(bool(g.scored_at), g.settings["lr"], g.chosen) for g in collect(tmp_path)]
    assert found == [
        (True, 0.01, True),
        (False, 0.01, True),
        (True, 0.02, False),
        (False, 0.02, False),
    ]


@pytest.mark.slow
def test_a_sweep_runs_only_the_analyses_that_it_names(tmp_path):
    def made(analyze):
        (run,) = run_sweep(replace(TWO_SEEDS, seeds=1, analyze=analyze), tmp_path)
        stored = run.run_dir / "analysis/analysis.json"
        (seed,) = json.loads(stored.read_text())["seeds"]
        return {*seed["words"], *seed["skipped"]}, stored.stat().st_mtime_ns

    first = made(["automaton"])
    assert first[0] == {"automaton"} and made(["Automaton"]) == first
    assert "algorithm" in made(["algorithm"])[0]
    with pytest.raises(zoo.ZooError, match="Did you mean 'automaton'"):
        made(["automatom"])


@pytest.fixture
def swept(two_seeds, tmp_path):
    """A copy of the finished sweep `TWO_SEEDS`, and its runs' folders."""
    folder = shutil.copytree(two_seeds[0], tmp_path / "swept")
    return folder, [folder / name for name in two_seeds[1]]


def edit_json(path, change):
    change(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


def losses(folder):
    """Each held-out loss that `zoo.results` gives, by learning rate, seed and scored length."""
    wanted = {"predictor": "model", "split": "eval", "metric": "loss"}
    return {
        (row["lr"], row["seed"], row.get("scored.length", 16)): row["value"]
        for row in zoo.results(folder)
        if row | wanted == row and row["value"] is not None
    }


def test_two_sweeps_into_one_folder_are_both_reported(swept):
    folder, _ = swept
    first = losses(folder)
    run_sweep(replace(TWO_SEEDS, seeds=[7], lr=0.123), folder)
    both = losses(folder)
    assert len(first) == 2 and both.items() > first.items() and len(both) == 3
    assert next(iter(both)) == (0.123, 7, 16)


def test_a_sweep_keeps_the_scores_at_every_setting_that_any_sweep_asked_for(swept):
    (folder, runs), known = swept, losses(swept[0])
    for lengths, count in (([3], 3), ([], 3), ([4], 4), ([3, 4], 4), ([4], 4)):
        options = {"length": lengths} if lengths else {}
        (run,) = run_sweep(replace(TWO_SEEDS, seeds=1, eval_options=options), folder)
        found = losses(folder)
        assert run.status == "done" and found.items() >= known.items() and len(found) == count
        known = found
    stored = json.loads((runs[0] / "shifted.json").read_text())
    assert [[p["options"]["length"] for p in stored[k]] for k in ("curve", "earlier")] == [[4], [3]]


def test_a_sweep_replaces_scores_and_findings_of_weights_that_are_not_the_final_ones(swept):
    folder, (run, _) = swept
    sweep = replace(TWO_SEEDS, seeds=1, eval_options={"length": 3}, analyze=["automaton"])
    run_sweep(sweep, folder)
    right = losses(folder)
    stale = {"step": 1, "eval": {"loss": 99.0}}
    edit_json(run / "shifted.json", lambda x: x["curve"][0]["seeds"][0].update(stale))
    edit_json(run / "analysis/analysis.json", lambda x: x["seeds"][0].update(step=1))
    assert run_sweep(sweep, folder, dry_run=True)[0].status == "unfinished"
    run_sweep(sweep, folder)
    assert losses(folder) == right and collect(folder)[1].seeds[0].analysis


@pytest.mark.parametrize("file", tiered(["run.json", "shifted.json"], quick=["run.json"]))
def test_a_sweep_with_an_invalid_run_gives_the_cause_and_fails(cli, file):
    command = ("sweep", "--model", MODEL, "--task", TASK, "--steps", 5, "--out", "mine")
    command += ("-e", "length=3") if file == "shifted.json" else ()
    (run,) = run_sweep(Sweep(MODEL, TASK, steps=5, eval_options={"length": "3"}), "mine")
    invalid = {"status": "invalid", "eval": {"loss": None}, "error": "it looks ahead."}

    def spoil(document):
        (document.get("result") or document["curve"][0])["seeds"][0].update(invalid)

    edit_json(run.run_dir / file, spoil)
    # An earlier sweep's runs are in the report, and not in this sweep's JSON.
    make(Path("mine/other"))
    done = cli(*command, "--json")
    assert done.status == 1 and f"{run.run_dir.name} is invalid: it looks ahead." in done.err
    result, page = strict_json(done.out), Path("mine/report/index.html").read_text()
    assert [(x["status"], x["error"]) for x in result["runs"]] == [("invalid", "it looks ahead.")]
    assert "seed 0 invalid: it looks ahead." in page and "stack(mamba)" in page
    assert {group["model"] for group in result["groups"]} == {MODEL}


@pytest.mark.parametrize(
    "command", [("sweep", "--model", "elman", "--task", "mqar"), ("reproduce", "figure4a")]
)
@pytest.mark.parametrize("name", ["sweep.json", "report/index.html", "report/results.csv"])
def test_a_sweep_refuses_a_users_file_before_it_trains(cli, command, name):
    Path("mine/report").mkdir(parents=True)
    Path("mine", name).write_text('{"runs": ["mine"]}')
    before = sorted(Path().rglob("*"))
    done = cli(*command, "--steps", 1, "--seeds", 1, "--out", "mine")
    assert done.status == 2 and f"mine/{name}" in done.err and "--out" in done.err
    assert sorted(Path().rglob("*")) == before
    assert Path("mine", name).read_text() == '{"runs": ["mine"]}'


def test_a_damaged_list_of_runs_is_written_anew(swept):
    (swept[0] / "sweep.json").write_text("")
    assert [run.run_dir for run in run_sweep(TWO_SEEDS, swept[0])] == swept[1]
    assert len(json.loads((swept[0] / "sweep.json").read_text())["runs"]) == 2
