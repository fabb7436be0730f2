"""A path means the files as they are on disk, and `code` has the digests of what was imported."""

import importlib
import sys
from pathlib import Path

import pytest

import zoo
from zoo.registry import LAYERS, MODELS, loading
from zoo.registry.provenance import IN_MEMORY, one_version, sha256

MINE = "from helper import GAIN\n\n\ndef mine(width, *, key):\n    return GAIN\n"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mine.py").write_text(MINE)
    Path("helper.py").write_text("GAIN = 1")
    yield
    for name in ("mine", "helper", "other", "lib", "lib.gains"):
        sys.modules.pop(name, None)


def gain(source):
    return LAYERS.get(source).factory(1, key=None)


@pytest.mark.parametrize("source", ["mine.py:mine", "mine:mine"])
def test_an_edit_is_imported_unless_the_code_is_pinned(source):
    before = LAYERS.get(source)
    assert LAYERS.get(source).factory is before.factory
    Path("helper.py").write_text("GAIN = 2")
    with loading.pinned():
        assert gain(source) == 1 and LAYERS.get(source).code == before.code
    assert gain(source) == 2
    assert LAYERS.get(source).code["helper.py"] == sha256("GAIN = 2") != before.code["helper.py"]


def test_a_file_does_not_get_the_stale_neighbour_that_a_notebook_imported():
    Path("other.py").touch()
    other = importlib.import_module("other")
    assert importlib.import_module("mine").GAIN == 1
    Path("helper.py").write_text("GAIN = 20")
    assert gain("mine.py:mine") == 20 and sys.modules["other"] is other


def test_two_folders_each_get_their_own_package_of_one_name():
    for folder, value in (("a", 1), ("b", 2)):
        Path(folder, "lib").mkdir(parents=True)
        Path(folder, "lib/gains.py").write_text(f"GAIN = {value}")
        Path(folder, "mine.py").write_text(MINE.replace("helper", "lib.gains"))
    assert [gain(f"{folder}/mine.py:mine") for folder in "aba"] == [1, 2, 1]
    assert LAYERS.get("a/mine.py:mine").code["lib/gains.py"] == sha256("GAIN = 1")


def test_a_module_imported_by_a_call_counts():
    Path("mine.py").write_text(
        "import importlib\nh = importlib.import_module('helper')\nmine = lambda width, key: h.GAIN"
    )
    assert list(LAYERS.get("mine.py:mine").code) == ["mine.py", "helper.py"]


def test_a_file_that_changes_during_its_import_is_refused():
    Path("mine.py").write_text(f"{MINE}\nwith open(__file__, 'a') as file:\n    file.write('#')\n")
    with pytest.raises(zoo.ZooError, match="changed while it was being imported"):
        LAYERS.get("mine.py:mine")


def test_what_a_notebook_defines_is_in_memory_even_by_its_path(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "mine", lambda width, key: 1, raising=False)
    assert LAYERS.get("__main__:mine").code != LAYERS.get("__main__:mine").code


def test_a_layer_is_a_model_with_the_layers_code():
    zoo.register_layer("mine", importlib.import_module("mine").mine)
    assert "mine" in zoo.list_models() and "layers" in MODELS.get("mine").options
    with one_version():
        assert MODELS.get("mine").code == MODELS.get("mine").code == LAYERS.get("mine").code
    assert list(MODELS.get("mine").code) == ["mine.py", "helper.py", IN_MEMORY]
    zoo.register_model("mine", zoo.models.GatedRNN)
    assert MODELS.get("mine").factory is zoo.models.GatedRNN
