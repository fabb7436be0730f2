"""The commands that rank a layer and compare several."""

import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import zoo
from zoo.cli import flags
from zoo.cli.display import note, print_json, print_table
from zoo.cli.execution import with_execution

if TYPE_CHECKING:
    from zoo.ranking.document import Summary

Skills = Annotated[
    list[str] | None, Option("--skill", metavar="NAME", help="Only this skill. May be repeated.")
]
FirstSeed = Annotated[int, Option(help="The first seed.")]


@with_execution
def rank(
    layer: Annotated[str, Argument(help="A name or file.py:factory, or several joined by +.")],
    model_options: flags.ModelOptions = None,
    quick: Annotated[
        bool, Option("--quick", help="One seed, and no search for the learning rate.")
    ] = False,
    skills: Skills = None,
    seed: FirstSeed = 0,
    out: Annotated[Path | None, Option(help="The folder [default: runs/rank-LAYER].")] = None,
    *,
    execution: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Measure how much a layer can hold and track, and rank it among the baseline layers."""
    options = flags.parse_pairs("-m", model_options)
    if quick:
        del execution["progress"]  # A skill is a single run then, and has a line of its own.
    note("Checking the layer, then training it on each skill.")
    with redirect_stdout(sys.stderr):
        card = zoo.rank(
            layer,
            model_options=options,
            quick=quick,
            skills=skills,
            seed=seed,
            out=out,
            on_skill=note,
            **execution,
        )
    from zoo.ranking.card import summary

    _print(card, summary(card), as_json)
    if diverged := [name for name, skill in card["skills"].items() if skill["score"] is None]:
        note(f"Error: the layer diverged at every learning rate on {', '.join(diverged)}.")
        raise Exit(1)


@with_execution
@flags.with_settings(str)
def compare(
    arms: Annotated[
        list[str],
        Argument(metavar="ARM", help='Two or more layers, with any options: "gla heads=4".'),
    ],
    *,
    skills: Skills = None,
    task: Annotated[str | None, Option(help="Train on this task in place of the skills.")] = None,
    task_options: flags.TaskOptions = None,
    metric: Annotated[str | None, Option(help="What to compare on it [default: loss].")] = None,
    match: Annotated[
        str, Option(metavar="parameters|state", help="With state, match both.")
    ] = "parameters",
    parameters: Annotated[
        int | None, Option(help="The size of the first arm [default: the suite's].")
    ] = None,
    seeds: Annotated[int | None, Option(help="How many seeds of each arm [default: 5].")] = None,
    seed: FirstSeed = 0,
    budget: Annotated[float, Option(help="A factor on the number of steps.")] = 1,
    settings: dict[str, Any],
    out: Annotated[Path | None, Option(help="The folder [default: runs/rank-FIRST_ARM].")] = None,
    execution: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Say whether each layer is better or worse than the first, at one size and on the same data.

    Each arm gets its own learning rate, unless --lr gives one for all.
    """
    options = flags.parse_pairs("-t", task_options)
    note("Checking the arms, then training each.")
    with redirect_stdout(sys.stderr):
        found = zoo.compare(
            *arms,
            skills=skills,
            task=task,
            task_options=options,
            metric=metric,
            match=match.lower(),
            parameters=parameters,
            seeds=seeds,
            seed=seed,
            budget=budget,
            out=out,
            on_skill=note,
            **settings,
            **execution,
        )
    from zoo.ranking.comparison import summary

    _print(found, summary(found), as_json)
    for name, skill in found["skills"].items():
        if None in skill["lr"] or any(x["mean"] is None for x in skill["differences"]):
            note(f"Error: an arm diverged on {name}.")
            raise Exit(1)


def _print(content: dict[str, Any], summary: "Summary", as_json: bool) -> None:
    if as_json:
        return print_json(content)
    print(f"{summary.title}\n{textwrap.fill(summary.heading, 100)}\n")
    for table in summary.tables:
        print_table(table.columns, table.rows)
        print(f"\n{textwrap.fill(table.title, 100)}\n")
    for text in summary.notes:
        print(textwrap.fill(text, 100, subsequent_indent="    "), end="\n\n")
    print(f"The page, with figures: {content['page']}")
