"""A training setting is declared once."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import zoo
from zoo.config import SETTINGS
from zoo.runs.directory import RunDirectory, record_from_json, record_to_json
from zoo.runs.schema import FORMAT_VERSION
from zoo.training import Stage
from zoo.training.planning import plan

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_every_setting_is_a_flag(cli, command):
    flags = re.findall(r"^  --([\w-]+)", cli(command, "--help").out, re.MULTILINE)
    assert {name.replace("_", "-") for name in SETTINGS} <= set(flags)


def test_a_record_is_its_dump():
    record = RunDirectory(ROOT / "tests/stored/format-3/finished").read()
    dumped = json.loads(json.dumps(record_to_json(record)))
    assert record_from_json(dumped, FORMAT_VERSION) == record
    assert set(SETTINGS) <= {*dumped, *dumped["recipe"]["stages"][0]}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Stage("adam", 0), "steps must be greater than 0, got 0"),
        (lambda: Stage("adam", True), "steps must be an integer"),
        (lambda: Stage("adam", 5, lr="fast"), "lr must be a number, got 'fast'"),
        (lambda: Stage("adam", 5, momentum=0.9), "'momentum' is unknown"),
        (lambda: plan("lstm", "mqar", batchsize=8), "Did you mean 'batch_size'?"),
        (lambda: plan("gru", "mqar", shrink=0.1), "needs a model that can drop units"),
        (lambda: plan("gru", "mqar", recipe=5), "must be a string, got 5"),
        (lambda: plan("lstm", "mqar", stop_at="loss=low"), "must be a number, got 'low'"),
        (lambda: plan("lstm", "mqar", recipe=zoo.training.Recipe("own", ())), "has no stages"),
    ],
)
def test_a_bad_setting_is_named(make, words):
    with pytest.raises(zoo.ZooError, match=re.escape(words)):
        make()


@pytest.mark.slow
def test_the_contributing_guides_new_setting_works_everywhere(tmp_path):
    """Its diff is applied to a copy of the package."""
    shutil.copytree(ROOT / "zoo", tmp_path / "zoo", ignore=shutil.ignore_patterns("__pycache__"))
    guide = (ROOT / "docs/contributing.md").read_text()
    for name, lines in re.findall(r"```diff\n# (\S+)\n(.*?)```", guide, re.DOTALL):
        before = "".join(x[1:] for x in lines.splitlines(keepends=True) if x[0] != "+")
        after = "".join(x[1:] for x in lines.splitlines(keepends=True))
        source = (tmp_path / name).read_text()
        assert source.count(before) == 1
        (tmp_path / name).write_text(source.replace(before, after))

    def run(*arguments):
        command = [sys.executable, "-m", "zoo.cli", *arguments, "--json"]
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        return json.loads(
            subprocess.check_output(command, cwd=tmp_path, env=variables, timeout=600)
        )

    job = ["--model", "elman", "--task", "icl-regression", "--steps", "3", "--optimizer", "sgd"]
    trained = run("train", *job, "--clip-value", "1e-6", "--out", "run")
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert stored["recipe"]["stages"][0]["clip_value"] == 1e-6
    (tmp_path / "grid.toml").write_text(
        'models = "elman"\ntasks = "icl-regression"\nclip_value = [1e-6, 1]'
    )
    small, large = run("sweep", "grid.toml", *job[4:])["groups"]
    losses = [group["seeds"][0]["eval"]["loss"] for group in (small, large)]
    assert losses[0] == pytest.approx(trained["seeds"][0]["eval"]["loss"], rel=1e-4)
    assert losses[1] != pytest.approx(losses[0], rel=1e-3)
