import codecs
from dataclasses import replace
from pathlib import Path

import pytest
from support import Leaky, strict_json, tiered

import zoo
from zoo.experiments import Sweep, read_sweep, reproduce, run_sweep
from zoo.experiments.catalogue import EXPERIMENTS
from zoo.experiments.grid import expand
from zoo.experiments.reproducing import experiment_sweeps
from zoo.registry.values import split_pattern, split_values

pytestmark = pytest.mark.usefixtures("without_workers")

CLEAN = """\
models = ["lru", "lstm"]
tasks = ["icl-regression"]
seeds = 2
lr = [0.001]

[model_options]
hidden_size = [4, 8]
r_max = 0.9
"""

# By path, since only code that is named by its file can be known again.
MODEL, TASK = "support:Leaky", "support:RunningSum"
TWO_SEEDS = Sweep(MODEL, TASK, seeds=2, steps=5)


def names(sweep):
    return [name for point in expand(sweep) for name in point.runs]


def written(tmp_path, data):
    (path := tmp_path / "grid.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        CLEAN.replace("[0.001]", '"1e-3"').replace(
            'tasks = ["icl-regression"]', 'task = "ICL_regression"'
        ),
        CLEAN.replace("seeds = 2", "seeds = [1, 0, 1]").replace("hidden_size", "hidden-size"),
    ],
)
def test_a_file_as_people_save_it_works_like_a_clean_one(tmp_path, data):
    wanted = names(read_sweep(written(tmp_path, CLEAN)))
    assert len(set(wanted)) == 8 and names(read_sweep(written(tmp_path, data))) == wanted


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("seeds", "seedz", "line 3: unknown key 'seedz'. Did you mean 'seeds'?"),
        ("seeds = 2", "seeds = = 2", "line 3"),
        ("seeds = 2", "seeds = 1000000000", "past the limit of 10,000"),
        ("[0.001]", "[]", "'lr' is an empty list"),
        ("[0.001]", '[0.001, "fast"]', "lr must be a finite number"),
        ("[4, 8]", "[4, 0]", "must be positive"),
        ("[4, 8]", "[4, 3000000]", "limit of"),
        ("r_max = 0.9", "[eval_options]\nx_size = 4", "but the model has (6, 3)"),
        ("r_max", "rmax", "Did you mean 'r_max'?"),
        ('"lstm"', '"lstn"', "Did you mean 'lstm'?"),
        ('tasks = ["icl-regression"]', "", "has no 'tasks'"),
        ("r_max = 0.9", "hidden-size = 16", "'hidden_size' and 'hidden-size' are one option"),
        ("r_max = 0.9", "[task_options]\npairs = 4\nPAIRS = 8", "'pairs' and 'PAIRS' are one"),
        ("r_max = 0.9", "[eval_options]\npairs = 4\nPairs = 8", "'pairs' and 'Pairs' are one"),
        ("r_max = 0.9", 'lru.r_max = 0.9\n"lru.r_max" = 0.8', "'lru.r_max' is given twice"),
        ("seeds = 2", "seeds = 2\nSeeds = 3", "'seeds' is given twice"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(cli, tmp_path, old, new, words):
    done = cli("sweep", written(tmp_path, CLEAN.replace(old, new)))
    assert done.status == 2 and words in done.err and not Path("runs").exists()


@pytest.mark.slow
def test_bad_options_for_scoring_are_refused_for_trained_runs_too(tmp_path):
    run_sweep(sweep := Sweep(MODEL, "icl-regression", steps=2, optimizer="sgd"), tmp_path)
    with pytest.raises(zoo.ZooError, match="but the model has"):
        run_sweep(replace(sweep, eval_options={"x_size": 4}), tmp_path)


@pytest.mark.slow
def test_a_dry_run_at_a_matched_parameter_count(cli):
    grid = ("--model", "lstm,gated-rnn,mamba", "--task", "icl-regression", "--parameters", 20_000)
    runs = strict_json(cli("sweep", *grid, "--recipe", "fast", "--dry-run", "--json").out)["runs"]
    assert [run["parameters"] for run in runs] == pytest.approx([20_000] * 3, rel=0.03)
    assert {(r["settings"]["optimizer"], r["settings"]["steps"]) for r in runs} == {("soap", 4000)}
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_sweep_carries_on_past_a_failure_and_then_redoes_only_that(tmp_path, monkeypatch):
    sweep, trained = replace(TWO_SEEDS, seeds=3), []
    resume = zoo.api.resume

    def flaky(folder, **settings):
        trained.append(folder.name[-1])
        if len(trained) == 2:
            raise MemoryError("out of memory")
        return resume(folder, **settings)

    monkeypatch.setattr(zoo.api, "resume", flaky)
    first = run_sweep(sweep, tmp_path)
    assert [run.status for run in first] == ["done", "failed", "done"]
    assert "out of memory" in first[1].error
    assert {run.status for run in run_sweep(replace(sweep, seeds=4), tmp_path)} == {"done"}
    assert trained == list("01213")


@pytest.mark.parametrize(
    "name", tiered([name for name in EXPERIMENTS if name != "leaderboard"], quick=["table1"])
)
def test_each_experiment_is_a_valid_grid_under_both_recipes(name):
    for recipe in ("fast", "paper"):
        jobs = [point.job for sweep in experiment_sweeps(name, recipe) for point in expand(sweep)]
        if recipe == "paper" and not EXPERIMENTS[name].published:
            assert {job.recipe.steps for job in jobs} <= {300_000, 781_250}
        if len({job.model.name for job in jobs}) > 1:
            assert not any(job.recipe.guided for job in jobs)


@pytest.mark.slow
def test_reproduce_adds_a_model_without_rerunning_the_others(cli, monkeypatch):
    listed = strict_json(cli("reproduce", "--json").out)["experiments"]
    assert [row["name"] for row in listed] == list(EXPERIMENTS)
    assert set(experiment_sweeps("leaderboard")[0].models) == set(zoo.list_models()) - {"stack"}
    zoo.register_model(
        "mine", lambda *sizes, key, hidden_size=1: Leaky(*sizes, key=key, hidden_size=hidden_size)
    )
    monkeypatch.setattr("zoo.experiments.reproducing._loadable_models", lambda: [MODEL])
    monkeypatch.setattr("zoo.report.writing.standard_figures", lambda _: {})
    board = EXPERIMENTS["leaderboard"]
    sweeps = (board.sweeps[0] | {"parameters": 30},)
    monkeypatch.setitem(EXPERIMENTS, "leaderboard", replace(board, sweeps=sweeps))
    command = ("reproduce", "leaderboard", "--steps", 5, "--seeds", 1)
    assert cli(*command).status == 0
    done = cli(*command, "--model", "mine")
    assert "[1/1] done: mine-" in done.err and "mean rank" in done.out and MODEL in done.out
    assert Path("runs/leaderboard/report/leaderboard.pdf").read_bytes().startswith(b"%PDF")
    # At another budget, the experiment's table is of that budget, and the report of both.
    board, scores = reproduce("leaderboard", steps=6, seeds=1)[1].tables
    assert board.title.endswith(", 6 steps") and len(board.rows) == 1
    assert "5 or 6 steps" in scores.title and any("mine" in row[0] for row in scores.rows)


def test_other_seeds_between_the_same_ends_are_another_run():
    first, second = (
        names(Sweep("lru", "mqar", seeds=s, seeds_per_run=3)) for s in ([0, 1, 5], [0, 3, 5])
    )
    assert first != second and names(Sweep("lru", "mqar", seeds=3, seeds_per_run=3))[0].endswith(
        "seed0+2"
    )


def test_an_option_reaches_every_model_that_has_it_and_those_it_misses_are_named():
    options = {"mlp_ratio": 2}
    with pytest.warns(UserWarning, match="'mlp_ratio' is ignored by: linear-attention.$"):
        points = expand(Sweep(["deltanet", "lstm", "linear-attention"], "mqar", options))
    deltanet, lstm, _ = (point.job.outline()[0] for point in points)
    assert (len(deltanet.blocks), len(lstm.blocks)) == (4, 2)


@pytest.mark.parametrize(
    "flags",
    [
        "-m hidden_size=4 -m hidden_size=8",
        "-m hidden_size=4 -m hidden-size=8",
        "-t pairs=2 -t pairs=4",
        "-e pairs=2 -e pairs=4",
        "--lr 0.1 --lr 0.01",
        "--steps 1 --steps 2",
        "--parameters 100 --parameters 200",
        "--seeds 1 --seeds 2",
        "--cluster slurm --sbatch job-name=a --sbatch job_name=b",
    ],
)
def test_a_doubled_flag_is_refused(cli, flags):
    done = cli("sweep", "--model", "elman", "--task", "mqar", *flags.split(), "--dry-run")
    assert done.status == 2 and ("given twice" in done.err or "one option" in done.err)


def test_a_flag_replaces_the_files_value_however_either_is_spelled(cli, tmp_path):
    file = written(tmp_path, 'models = "elman"\ntasks = "mqar"\nmodel_options.hidden_size = [2, 3]')
    runs = strict_json(cli("sweep", file, "-m", "Hidden-Size=5", "--dry-run", "--json").out)["runs"]
    assert [run["settings"]["hidden_size"] for run in runs] == [5]


@pytest.mark.parametrize("folder", ["c++", "a+b", "a,b", "a, b", "a(b", "lstm+"])
def test_no_path_is_split(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    Path(folder).mkdir()
    for top in (Path(folder), tmp_path / folder):
        (top / "mine.py").touch()
        data, layer = f"{top}/mine.py", f"{top}/mine.py:Mine"
        assert split_values(f"{data},4, (1,2),{data}") == [data, "4", "(1,2)", data]
        assert split_values(f"gru+{layer},{layer}+gru") == [f"gru+{layer}", f"{layer}+gru"]
        assert split_pattern(f"{layer}+gru + {layer}+{layer}") == [layer, "gru", layer, layer]


@pytest.mark.slow
def test_a_sweep_takes_code_and_data_with_separators_in_their_paths(cli):
    Path("c++,d").mkdir()
    Path("c++,d/mine.py").write_text("from zoo.layers import DiagonalRecurrence as Mine")
    for name in ("c++,d/a,b.txt", "plain.txt"):
        Path(name).write_text(name * 1000)
    Path("c++,d/grid.toml").write_text(
        'layers = "../c++,d/mine.py:Mine+elman"\ntasks = "text"\ntask_options.PATH = "a,b.txt"'
    )
    (point,) = expand(read_sweep("c++,d/grid.toml"))
    assert point.record["model"]["changed"]["pattern"] == "mine+elman"
    assert point.job.task_options["path"] == str(Path.cwd() / "c++,d/a,b.txt")
    grid = ("--layer", "c++,d/mine.py:Mine,elman", "--task", "text", "--weight-decay", 0)
    grid += ("-m", "layers=1")
    grid += ("-t", "path=c++,d/a,b.txt,plain.txt", "-e", "path=c++,d/a,b.txt")
    runs = strict_json(cli("sweep", *grid, "--dry-run", "--json").out)["runs"]
    assert [(x["settings"]["pattern"], Path(x["settings"]["path"]).name) for x in runs] == [
        (layer, name)
        for name in ("a,b.txt", "plain.txt")
        for layer in ("c++,d/mine.py:Mine", "elman")
    ]
