"""A small suite of the tests' own, and training that is made up."""

import pytest
from made_skills import SKILLS, MadeUpSweeper

from zoo.ranking import leaderboard, suite
from zoo.ranking.candidate import Candidate


@pytest.fixture
def small_suite(monkeypatch, tmp_path):
    """Two short skills and no rows."""
    monkeypatch.setattr(suite, "SKILLS", SKILLS)
    monkeypatch.setattr(suite, "PARAMETERS", 2000)
    monkeypatch.setattr(suite, "SEEDS", 3)
    monkeypatch.setattr(leaderboard, "FOLDER", tmp_path / "rows")


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(Candidate, "check", lambda *_: None)


@pytest.fixture
def made_up(small_suite, unchecked, monkeypatch, tmp_path):
    """Set its `quality` to say how each run does."""
    sweeper = MadeUpSweeper(tmp_path / "made-up")
    for module in ("rank", "compare", "__main__"):
        monkeypatch.setattr(f"zoo.ranking.{module}.Sweeper", lambda *_, **__: sweeper)
    return sweeper


@pytest.fixture
def undrawn(monkeypatch):
    for module in ("card", "comparison"):
        monkeypatch.setattr(f"zoo.ranking.{module}.sections", lambda *_: [])
