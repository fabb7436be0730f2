"""`zoo analyze` on a stored run: what it adds, replaces and leaves alone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import strict_json

import zoo
from zoo import analysis
from zoo.analysis import of_run
from zoo.report import style
from zoo.runs.checkpoint import Checkpoint
from zoo.runs.directory import RunDirectory


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return zoo.train(
        "gated-rnn",
        "icl-regression",
        model_options={"hidden_size": 4},
        recipe="paper",
        steps=2,
        eval_size=64,
        out=tmp_path_factory.mktemp("trained") / "run",
    )


@pytest.fixture
def run(trained, cli, monkeypatch):
    """A copy of the run in the working folder, and analyses that cost nothing."""

    def plugin(name):
        figures = {name: lambda: style.new_figure(name)[0]}
        return lambda _: analysis.Finding({"of": name}, f"It is {name}.", figures, decisive=True)

    monkeypatch.setattr(of_run, "render", lambda figure: figure.get_suptitle().encode())
    for name in ("first", "second"):
        zoo.register_analysis(name, plugin(name))
    monkeypatch.setattr(zoo.registry.ANALYSES, "names", lambda: ["first", "polynomial", "second"])
    return Path(shutil.copytree(trained.run_dir, "run"))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}


def test_analyses_one_by_one_add_up_to_the_full_one_and_do_not_replace_it(run):
    full = zoo.analyze(run)
    files = contents(run / "analysis")
    assert full["seeds"][0]["verdict"] == "It is first. It is second."
    assert full["seeds"][0]["polynomial_distance"] > 0
    assert zoo.analyze(run, only=["second"]) == full and contents(run / "analysis") == files

    shutil.rmtree(run / "analysis")
    found = [zoo.analyze(run, only=[name]) for name in ("second", "polynomial", "first")]
    assert [document["only"] for document in found] == [["second"], ["polynomial", "second"], None]
    assert found[-1] == full and contents(run / "analysis").keys() == files.keys()


def test_findings_name_their_weights_and_go_with_them(run):
    last = Checkpoint.newest(RunDirectory(run), 0)
    shutil.rmtree(run / "checkpoints")
    replace(last, metadata=last.metadata | {"step": 1}).save(RunDirectory(run))
    with pytest.warns(UserWarning, match="stands at step 1 of 2"):
        (early,) = zoo.analyze(run)["seeds"]
    last.save(RunDirectory(run))
    document = zoo.analyze(run, only=["second"])
    (late,) = document["seeds"]
    assert (early["step"], late["step"], document["only"]) == (1, 2, ["second"])
    assert late["checkpoint"] == last.digest != early["checkpoint"]
    assert late["verdict"] == "It is second." and late["polynomial_distance"] is None
    assert contents(run / "analysis").keys() == {"analysis.json", "seed-0-second.png"}


def test_findings_that_do_not_name_their_weights_are_drawn_again(run):
    full = zoo.analyze(run)
    (entry,) = full["seeds"]
    unnamed = {key: entry[key] for key in entry.keys() - {"step", "checkpoint", "sources"}}
    stored = full | {"seeds": [unnamed | {"polynomial_distance": -1}]}
    (run / "analysis/analysis.json").write_text(json.dumps(stored))
    assert zoo.analyze(run, only=["first"]) == full


def test_a_figure_that_is_no_longer_drawn_is_removed_and_other_files_stay(run):
    zoo.analyze(run, out="mine")
    Path("mine/seed-0-notes.png").write_text("mine")
    zoo.register_analysis("first", lambda _: analysis.Finding(lacks="no more."), replace=True)
    (entry,) = zoo.analyze(run, out="mine", only=["first"])["seeds"]
    assert entry["verdict"] == "It is second." and entry["figures"] == ["seed-0-second.png"]
    assert contents("mine").keys() == {"analysis.json", "seed-0-second.png", "seed-0-notes.png"}


LISTS_ANOTHER_FILE = {"run_dir": "run", "analysis_dir": "mine"}
LISTS_ANOTHER_FILE |= {"seeds": [{"seed": 0, "figures": ["../run/run.json"]}]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("analysis.json", "notes"),
        ("analysis.json", '{"seeds": []}'),
        ("analysis.json", json.dumps(LISTS_ANOTHER_FILE)),
        ("seed-0-second.png", "a drawing"),
    ],
)
def test_a_file_that_it_did_not_write_is_not_overwritten(run, cli, name, text):
    Path("mine").mkdir()
    Path("mine", name).write_text(text)
    done = cli("analyze", run, "--out", "mine")
    assert done.status == 2 and name in done.err and "--out" in done.err
    assert contents("mine") == {name: text.encode()}


def test_the_analysis_of_another_run_is_kept_and_a_damaged_one_of_its_own_is_replaced(run):
    zoo.analyze(run, out="mine")
    zoo.analyze(run)
    before, other = contents("mine"), Path(shutil.copytree(run, "other"))
    with pytest.raises(zoo.ZooError, match="holds the analysis of run"):
        zoo.analyze(other, out="mine")
    assert contents("mine") == before and zoo.analyze(other)["run_dir"] == "other"
    (run / "analysis/analysis.json").write_text("{")
    assert zoo.analyze(run, only=["first"])["only"] == ["first"]


def test_a_plugin_has_its_own_finding_words_figure_and_reason(trained, cli):
    @zoo.register_analysis("size")
    def size(subject):
        """Count the parameters."""
        count = zoo.model.parameter_count(subject.model)
        figure = lambda: style.new_figure("Size")[0]  # noqa: E731
        return analysis.Finding({"count": count}, f"It has {count}.", {"size": figure})

    @zoo.register_analysis("picky")
    def picky(subject):
        raise analysis.NotApplicable("it takes no gated RNN.")

    shutil.copytree(trained.run_dir, "run")
    count = trained.to_json()["seeds"][0]["parameters"]
    done = cli("analyze", "run", "--only", "size,picky")
    assert f"It has {count}." in done.out and "(picky): it takes no gated RNN." in done.out
    (seed,) = strict_json(Path("run/analysis/analysis.json").read_text())["seeds"]
    assert seed["plugins"] == {"size": {"count": count}, "picky": None}
    assert seed["automaton"] is None and seed["figures"] == ["seed-0-size.png"]
    assert Path("run/analysis/seed-0-size.png").read_bytes().startswith(b"\x89PNG")
    assert "Count the parameters." in cli("list", "analyses").out
    wrong = cli("analyze", "run", "--only", "automata")
    assert wrong.status == 2 and "Did you mean 'automaton'" in wrong.err
