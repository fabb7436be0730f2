"""A result belongs to the settings and the code that made it."""

import shutil
import sys
from contextlib import closing
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import TINY, Leaky, strict_json

import zoo
import zoo_tasks
from zoo.experiments import Sweep, run_sweep
from zoo.experiments.sweeping import Sweeper
from zoo.registry import MODELS, loading, provenance
from zoo.report.collect import collect
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory
from zoo.training.planning import plan

STORED = Path(__file__).parents[1] / "stored" / "format-1-sweep"
BRIEF = ("--task", "icl-regression", "--steps", 2, "--optimizer", "sgd")


@pytest.fixture
def files(cli, tmp_path, monkeypatch):
    """`mine.py`, which imports `helper.py`, and a sweep that an earlier release made of it."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for run in tmp_path.glob("sweep/*-seed*"):
        (run / "learning-curve.png").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("mine", "helper", "late"):
        sys.modules.pop(name, None)


@pytest.fixture
def in_this_process(monkeypatch):
    """Work goes to no worker. Returns those that were given out."""
    given = []

    def add(pool, groups, _first):
        for order in (order for group in groups.values() for order in group):
            given.append(order)
            order.execute()
            pool.ended.append(order)

    monkeypatch.setattr("zoo.experiments.pool.Pool.add", add)
    return given


def edit(name, old="1.0", new="2.0"):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def identity(model, task="icl-regression", **settings):
    return plan(model, task, **settings).config.identity


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "change"),
    [("mine.py:Mine", ("helper.py",)), ("mine:Mine", ("mine.py", "GAIN *", "GAIN * 2 *"))],
)
def test_an_edit_to_a_file_or_to_what_it_imports_trains_anew(
    cli, files, in_this_process, model, change
):
    def loss():
        (group,) = strict_json(cli("sweep", "--model", model, *BRIEF, "--json").out)["groups"]
        return group["seeds"][0]["eval"]["loss"]

    before = loss()
    assert loss() == before and len(in_this_process) == 1
    edit(*change)
    assert loss() > 1.5 * before and len(in_this_process) == 2


def test_where_the_code_is_and_how_it_is_spelled_make_no_difference(files):
    Path("copy").mkdir()
    for name in ("mine.py", "helper.py"):
        shutil.copy(name, "copy")
    spellings = ("mine:Mine", "mine.py:Mine", "copy/mine.py:Mine")
    assert len({identity(model) for model in spellings}) == 1
    edit("copy/helper.py", new="3.25")
    assert identity("copy/mine.py:Mine") != identity("mine.py:Mine")
    assert MODELS.get("copy/mine.py:Mine").home.GAIN == 3.25 != MODELS.get("mine.py:Mine").home.GAIN


def test_an_import_inside_a_function_counts(files):
    Path("late.py").write_text("X = 1.0")
    edit("mine.py", "        return state,", "        import late\n        return state,")
    before = identity("mine.py:Mine")
    edit("late.py")
    assert identity("mine.py:Mine") != before


def test_code_in_memory_is_never_reused_but_is_one_version_within_a_sweep(tmp_path):
    class Mine(Leaky):
        settings = {"gain": 1.0}  # noqa: RUF012

        def scan(self, state, xs):
            return Leaky.scan(self, state, self.settings["gain"] * xs)

    sweep = Sweep(Mine, "icl-regression", steps=2, optimizer="sgd", lr=[1e-3, 1e-4], eval_size=64)
    first = run_sweep(sweep, tmp_path)
    assert len({group.settings["code_digest"] for group in collect(tmp_path)}) == 1
    Mine.settings["gain"] = 2.0
    again = run_sweep(sweep, tmp_path, dry_run=True)
    assert [run.status for run in first + again] == ["done", "done", "new", "new"]
    twins = [lambda *sizes, key: Leaky(*sizes, key=key) for _ in range(2)]
    assert len(run_sweep(replace(sweep, models=twins, lr=1e-3), tmp_path, dry_run=True)) == 2
    zoo.register_model("named", Leaky)
    assert identity("named") != identity("named")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy of this project's source, which its digest then reads."""
    copies = {
        package.__name__: shutil.copytree(
            Path(package.__file__).parent, tmp_path / package.__name__
        )
        for package in (zoo, zoo_tasks)
    }
    monkeypatch.setattr(
        provenance, "find_spec", lambda name: SimpleNamespace(origin=copies[name] / "__init__.py")
    )
    return tmp_path


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("zoo/layers/gla.py", True),
        ("zoo/training/soap.py", True),
        ("zoo_tasks/mqar.py", True),
        ("zoo/cli/runs.py", False),
    ],
)
def test_an_edit_to_built_in_code_changes_every_identity(library, monkeypatch, file, counts):
    before = identity("gla", "mqar")
    assert provenance.library_digest() == provenance.LIBRARY
    edit(library / file, "import", "import ")
    if counts:
        with pytest.raises(zoo.ZooError, match="Restart Python"):
            run_sweep(Sweep("gla", "mqar"), library / "sweep", dry_run=True)
    monkeypatch.setattr("zoo.training.planning.LIBRARY", provenance.library_digest())
    assert (identity("gla", "mqar") != before) is counts


@pytest.mark.slow
def test_a_run_that_two_versions_of_the_library_trained_is_neithers(cli, monkeypatch):
    assert cli("train", *TINY, "--steps", 2, "--out", "run").status == 0
    max(Path("run/checkpoints/seed-0").iterdir()).unlink()
    before = RunDirectory("run").read()
    monkeypatch.setattr("zoo.training.recorder.LIBRARY", "newer")
    with loading.pinned():
        assert "files changed during this sweep" in cli("resume", "run").err
    assert cli("resume", "run").status == 0
    after = RunDirectory("run").read()
    assert after.library not in (before.library, "newer") and after.identity != before.identity


@pytest.mark.slow
def test_a_sweep_scores_with_the_code_that_it_trained(files, in_this_process, monkeypatch):
    resume = zoo.resume
    monkeypatch.setattr(zoo, "resume", lambda *a, **k: (resume(*a, **k), edit("helper.py")))
    sweep = Sweep(
        "mine.py:Mine", "icl-regression", steps=2, optimizer="sgd", eval_options={"pairs": 12}
    )
    run_sweep(sweep, "out")
    scored, trained = collect(Path("out"))
    assert scored.values("loss") == trained.values("loss")


def test_another_model_cannot_take_a_run_over(cli, files):
    (run,) = Path("sweep").glob("elman*seed0")
    before = (run / "run.json").read_bytes()
    done = cli("resume", run, "--steps", 9, "--model", "gru")
    assert (
        done.status == 2
        and "elman, now gru" in done.err
        and (run / "run.json").read_bytes() == before
    )


def test_format_1_runs_of_two_files_with_one_class_name_stay_apart(files):
    file = next(Path("sweep").glob("Mine*seed1/run.json"))
    edit(file, "mine.py:", "other.py:")
    assert [len(group.seeds) for group in collect(Path("sweep"))] == [2, 1, 1]


def test_two_layers_of_one_file_have_the_digest_that_stored_runs_hold(files):
    Path("two.py").write_text("from zoo.layers import GRULayer as A, LSTMLayer as B")
    once = sha256(Path("two.py").read_bytes()).hexdigest()
    code = plan(None, "mqar", layer="two.py:A+two.py:B").config.model.code
    assert code == {"two.py": sha256(2 * once.encode()).hexdigest()}


def test_a_plugin_counts_by_its_version(monkeypatch):
    before = identity("mingru")
    monkeypatch.setattr("importlib.metadata.Distribution.version", "9.9")
    assert identity("mingru") != before
    assert plan("lstm", "mqar").config.model.code == {}


def test_an_identity_has_what_decides_the_result_and_nothing_else():
    usual = identity("lstm")
    assert identity("lstm", model_options={"tie": "false"}, steps="4e3", lr=0.01) == usual
    assert identity("lstm", seed=3, seeds=2, kernels="reference", tensorboard=True) == usual
    others = [{"model_options": {"layers": 3}}, {"task_options": {"pairs": 5}}, {"clip": 2}]
    others += [{"scan": "chunked"}, {"stop_at": "loss=0.1"}, {"eval_size": 9}, {"lr": 0.1}]
    assert len({usual, *(identity("lstm", **settings) for settings in others)}) == 8


@pytest.mark.slow
def test_after_an_edit_resume_refuses_and_reports_keep_the_two_apart(cli, files):
    code = ("--model", "mine.py:Mine")
    assert cli("train", *code, *BRIEF, "--out", "runs/a").status == 0
    edit("helper.py")
    assert cli("train", *code, *BRIEF, "--seed", 1, "--out", "runs/b").status == 0
    assert len({group.label() for group in collect(Path("runs"))}) == 2
    max(Path("runs/a/checkpoints/seed-0").iterdir()).unlink()
    edit("helper.py", "2.0", "1.00")
    done = cli("resume", "runs/a", *code)
    assert done.status == 2 and "cannot go on" in done.err


@pytest.mark.slow
def test_an_edit_while_a_sweep_runs_is_refused_by_a_new_worker_alone(files):
    sweep = Sweep("mine.py:Mine", "icl-regression", seeds=2, steps=2, optimizer="sgd")
    with loading.pinned(), closing(Sweeper("out", workers=1)) as sweeper:
        sweeper.progress = lambda *_: edit("helper.py")
        runs = sweeper.run([replace(sweep, seeds=[0])]) + sweeper.run([replace(sweep, seeds=[1])])
        sweeper.pool.close()
        runs += sweeper.run([replace(sweep, seeds=[2])])
    assert [run.status for run in runs] == ["done", "done", "failed"]
    assert "helper.py changed" in runs[2].error


def test_a_sweep_of_an_earlier_release_trains_anew_and_its_runs_stay(cli, files):
    done = cli("sweep", "grid.toml", "--out", "sweep", "--dry-run", "--json")
    assert [run["status"] for run in strict_json(done.out)["runs"]] == ["new"] * 4
    assert len(collect(Path("sweep"))) == 2


def forget_outputs(folder):
    checkpoint = Checkpoint.newest(RunDirectory(folder), 0)
    del checkpoint.metadata["fingerprint"]
    checkpoint.save(RunDirectory(folder))
    RunDirectory(folder).write(replace(RunDirectory(folder).read(), library=None))


def test_a_run_that_stored_no_outputs_opens_only_with_its_own_files(cli, files):
    code = ("--model", "mine.py:Mine")
    assert cli("train", *code, *BRIEF, "--out", "run").status == 0
    forget_outputs("run")
    assert cli("eval", "run", *code).status == 0
    edit("helper.py", "1.0", "1.00")
    done = cli("eval", "run", *code)
    assert done.status == 2 and "helper.py changed" in done.err and "no outputs" in done.err


@pytest.mark.slow
def test_a_run_that_stored_no_outputs_tests_code_in_memory_by_its_score(tmp_path):
    def cell(gain):
        class Mine(Leaky):
            def scan(self, state, xs):
                return Leaky.scan(self, state, gain * xs)

        return Mine

    zoo.train(cell(1), "icl-regression", steps=2, optimizer="sgd", eval_size=64, out=tmp_path)
    forget_outputs(tmp_path)
    assert zoo.evaluate(tmp_path, model=cell(1)).seeds[0].status == "done"
    with pytest.raises(zoo.ZooError, match="its code is not what trained it"):
        zoo.evaluate(tmp_path, model=cell(3))


def test_a_run_with_its_own_data_moves_with_its_project(cli, monkeypatch, tmp_path):
    Path("project/data").mkdir(parents=True)
    monkeypatch.chdir("project")
    inputs, targets = np.random.default_rng(0).normal(size=(2, 60, 4, 2))
    np.savez("data/mine.npz", inputs=inputs, targets=targets)
    job = ("--model", "support:Leaky", "--task", "arrays", "-t", "path=data/mine.npz", *BRIEF[2:])
    (trained,) = strict_json(cli("train", *job, "--out", "runs/a", "--json").out)["seeds"]
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    opening = ("moved/runs/a", "--model", "support:Leaky")
    done = cli("eval", *opening, "--json")
    assert strict_json(done.out)["seeds"][0]["eval"] == trained["eval"] and "chang" not in done.err
    assert cli("resume", *opening, "--steps", 4).status == 0
    np.savez("moved/data/mine.npz", inputs=inputs, targets=-targets)
    assert "mine.npz, is missing" in cli("eval", *opening).err
    Path("moved").rename("project")
    done = cli("eval", "project/runs/a", *opening[1:])
    assert done.status == 2 and "mine.npz changed" in done.err


@pytest.mark.slow
def test_a_format_1_sweep_accounts_for_a_deleted_run(cli, files):
    shutil.rmtree(next(Path("sweep").glob("elman*seed1")))
    assert "seed1 is gone" in cli("report", "sweep").err
