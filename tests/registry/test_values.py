"""What a user may type for an option, and how it is stored."""

import enum
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest

import zoo
from zoo.registry import MODELS, TASKS
from zoo.registry.options import option_grid, summary
from zoo.registry.values import convert, storable


class Mode(enum.Enum):
    SLOW = "s"
    FAST = "f"


@pytest.mark.parametrize(
    ("kind", "given", "wanted"),
    [
        (int, " 1e3 ", 1000),
        (int, 4.0, 4),
        (int, np.int64(4), 4),
        (Annotated[int, "a note"], "4", 4),
        (float, 2, 2.0),
        (float, np.float32(0.5), 0.5),
        (bool, " Off", False),
        (bool, np.True_, True),
        (str, " As Typed", " As Typed"),
        (int | None, "NULL", None),
        (Path | None, "none", None),
        (Path | None, "here", Path("here")),
        (str | int, "3", 3),
        (int | float, "1.5", 1.5),
        (int | Literal["auto"], "Auto", "auto"),
        (Literal[1, 2], "2", 2),
        (Mode, "fast", Mode.FAST),
        (Mode, "S", Mode.SLOW),
        (Mode, Mode.FAST, Mode.FAST),
        (tuple[int, ...], "(1e1, 2)", (10, 2)),
        (tuple[int, ...], "()", ()),
        (tuple[int, ...], range(2), (0, 1)),
        (tuple[str, float], "1,2", ("1", 2.0)),
        (tuple[Mode, ...] | None, "fast,s", (Mode.FAST, Mode.SLOW)),
        (tuple, "1,a", (1, "a")),
        (Sequence[int], [1, "2"], (1, 2)),
        (list[tuple[int, int]], "[(1,2),(3,4)]", [(1, 2), (3, 4)]),
        (Mapping[str, int], '{"a": 1}', {"a": 1}),
        (Any, "[1]", [1]),
        (Any, "word", "word"),
        (Any, {1: (2, "3")}, {1: (2, "3")}),
        (zoo.DataFile | None, Path("/data.txt"), zoo.DataFile("/data.txt")),
    ],
)
def test_a_value_is_read_and_survives_json(kind, given, wanted):
    found = convert("x", given, kind)
    again = convert("x", json.loads(json.dumps(storable(found, kind))), kind)
    assert repr(found) == repr(again) == repr(wanted) and type(found) is type(wanted)


@pytest.mark.parametrize(
    ("kind", "given", "words"),
    [
        (int, "1.5", "must be an integer"),
        (int, True, "must be an integer"),
        (int, "inf", "must be a finite number"),
        (int | None, "1e10", "less than or equal to 2147483647"),
        (float, "nan", "must be a finite number"),
        (float, [1.0], "must be a number"),
        (bool, "maybe", "must be a boolean"),
        (str, 3, "must be a string"),
        (zoo.DataFile, 3, "must be DataFile"),
        (Mode | None, "quick", "must be SLOW | FAST | none"),
        (tuple[int, int], "1,2,3", "must be tuple"),
        (dict, "3", "must be dict"),
        (Callable[[int], int], "abs", "must be Callable"),
    ],
)
def test_a_bad_value_is_refused(kind, given, words):
    with pytest.raises(zoo.ZooError) as refused:
        convert("x", given, kind)
    assert words in str(refused.value)


def test_several_values_of_an_option_under_two_spellings_are_refused():
    options = TASKS.get("icl-regression").options
    assert option_grid(options, {"Pairs": "4,8"}) == [{"pairs": 4}, {"pairs": 8}]
    with pytest.raises(zoo.ZooError, match="'pairs' and 'Pairs' are one option"):
        option_grid(options, {"pairs": 4, "Pairs": 8})


def test_a_literal_that_an_earlier_run_stored_is_read():
    assert convert("x", {"python literal": "{1: (2, '3')}"}, Any) == {1: (2, "3")}


@pytest.mark.parametrize(
    ("section", "help"),
    [
        ("Args:\n    gain (float): How much\n        louder.", "How much louder."),
        ("Parameters\n----------\ngain : float\n    How much louder.", "How much louder."),
        ("Args:\n    gain is how much louder", ""),
    ],
)
def test_help_is_read_from_any_docstring_without_failing(section, help):
    def factory(in_size, out_size, *, key, gain=1.0): ...

    factory.__doc__ = f"An amplifier.\n\nOf sorts.\n\n{section}\n"
    assert MODELS.get(factory).options["gain"].help == help
    assert summary(factory).startswith("An amplifier.\n\nOf sorts.")
