"""The docs' `python` and `sh` blocks run, in order. Blocks that take minutes have no language."""

import re
import shlex
from pathlib import Path

import pytest

import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?:Save\sthis\sas\s`(\S+)`[^\n]*\n\n)?```(python|sh|toml)\n(.*?)```", re.DOTALL
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_runs(cli, monkeypatch, tmp_path, page):
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for file, language, code in BLOCK.findall(page.read_text()):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            for line in code.splitlines():
                done = cli(*shlex.split(line, comments=True)[1:])
                assert line.startswith("zoo ") and done.status == 0, (line, done.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_model_layer_and_task_is_described():
    for page, names in (
        ("models", zoo.list_models() + zoo.list_layers()),
        ("tasks", zoo.list_tasks()),
    ):
        text = (ROOT / "docs" / f"{page}.md").read_text()
        named = {*re.findall(r"`([\w-]+)`", text), *re.findall(r"^#+ (\S+)$", text, re.MULTILINE)}
        assert set(names) - named == set()


def test_the_reference_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text()
    named = set(re.findall(r"`(?:zoo\.)?(\w+)", text))
    packages = (zoo, zoo.analysis, zoo.experiments, zoo.layers, zoo.models, zoo.ops, zoo.testing)
    assert {name for package in packages for name in package.__all__} - named == set()
