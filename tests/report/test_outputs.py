"""Writing a report into a folder that may hold a user's own files."""

from pathlib import Path

import pytest
from made_runs import STORED
from support import tiered

from zoo.errors import ZooError
from zoo.runs import files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "name", tiered(["results.csv", "index.html", "scores.pdf"], quick=["results.csv", "index.html"])
)
def test_a_report_overwrites_no_file_of_the_users(cli, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    done = cli("report", STORED, "--out", "mine")
    assert done.status == 2 and f"mine/{name} would be overwritten" in done.err
    assert contents(Path("mine")) == {name: b"mine"}


@pytest.mark.parametrize("obstacle", ["edited", "foreign", "folder", "link"])
def test_outputs_replace_only_what_they_wrote_and_otherwise_nothing(tmp_path, obstacle):
    out = tmp_path / "out"
    for version in ({"a": "1", "b": "1"}, {"a": b"2"}, {"a": "3", "b": "3"}):
        files.write_outputs(out, version)
    assert contents(out).items() > {"a": b"3", "b": b"3"}.items()
    name = "b" if obstacle == "edited" else "c"
    if obstacle == "folder":
        (out / name).mkdir()
    elif obstacle == "link":
        (out / name).symlink_to("nowhere")
    else:
        (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(ZooError, match=f"out/{name} would be overwritten"):
        files.write_outputs(out, dict.fromkeys("abc", "4"))
    assert contents(out) == before


@pytest.mark.parametrize("writes", range(3))
def test_outputs_that_were_cut_short_can_be_written_again(tmp_path, monkeypatch, writes):
    files.write_outputs(tmp_path, dict.fromkeys("ab", "1"))
    write, allowed = files.write_atomically, iter(range(writes))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(files, "write_atomically", lambda *x: (next(allowed), write(*x)))
        files.write_outputs(tmp_path, dict.fromkeys("ab", "2"))
    files.write_outputs(tmp_path, dict.fromkeys("ab", "3"))
    assert contents(tmp_path).items() > {"a": b"3", "b": b"3"}.items()
