import codecs
from dataclasses import replace
from pathlib import Path

import pytest
from support import strict_json

import zoo
from zoo.config import SETTINGS
from zoo.experiments import Sweep, read_sweep, run_sweep
from zoo.experiments.grid import expand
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
        ("[0.001]", '[0.001, "fast"]', "lr must be a number"),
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
    resume = zoo.resume

    def flaky(folder, **settings):
        trained.append(folder.name[-1])
        if len(trained) == 2:
            raise MemoryError("out of memory")
        return resume(folder, **settings)

    monkeypatch.setattr(zoo, "resume", flaky)
    first = run_sweep(sweep, tmp_path)
    assert [run.status for run in first] == ["done", "failed", "done"]
    assert "out of memory" in first[1].error
    assert {run.status for run in run_sweep(replace(sweep, seeds=4), tmp_path)} == {"done"}
    assert trained == list("01213")


@pytest.mark.parametrize("name", SETTINGS)
def test_every_training_setting_is_a_keyword_a_key_and_a_flag(cli, tmp_path, monkeypatch, name):
    is_switch, grids = SETTINGS[name].annotation is bool, []
    monkeypatch.setattr(
        zoo.experiments, "run_sweep", lambda grid, *_, **__: grids.append(grid) or []
    )
    file = written(tmp_path, f'models = "elman"\ntasks = "mqar"\n{name} = "a"')
    assert getattr(read_sweep(file), name) in ("a", ["a"])
    cli("sweep", file, f"--{name.replace('_', '-')}", *([] if is_switch else ["b,c"]), "--dry-run")
    assert getattr(grids[0], name) == (True if is_switch else ["b", "c"])


def test_a_varied_setting_reaches_the_config_and_is_listed(tmp_path):
    sweep = Sweep(MODEL, TASK, warmup=[0, "0.5"], scan="sequential")
    configs = [point.job.config for point in expand(sweep)]
    assert [(x.recipe.stages[0].warmup, x.scan) for x in configs] == [
        (0, "sequential"),
        (0.5, "sequential"),
    ]
    assert [run.settings["warmup"] for run in run_sweep(sweep, tmp_path, dry_run=True)] == [0, 0.5]
    with pytest.raises(zoo.ZooError, match="'kernels' takes one value"):
        expand(replace(sweep, kernels=["auto", "reference"]))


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
    deltanet, lstm, _ = (point.job.model_outline for point in points)
    assert (len(deltanet.blocks), len(lstm.blocks)) == (4, 4)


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
    Path("c++,d/mine.py").write_text("from zoo.layers import DiagonalLayer as Mine")
    for name in ("c++,d/a,b.txt", "plain.txt"):
        Path(name).write_text(name * 1000)
    Path("c++,d/grid.toml").write_text(
        'layers = "../c++,d/mine.py:Mine+elman"\ntasks = "text"\ntask_options.PATH = "a,b.txt"'
    )
    (point,) = expand(read_sweep("c++,d/grid.toml"))
    assert point.job.config.model.changed["pattern"] == "mine+elman"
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
