"""The command that ranks a layer."""

import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import zoo
from zoo.cli import flags
from zoo.cli.display import note, print_json, print_table
from zoo.cli.execution import with_execution


@with_execution
def rank(
    layer: Annotated[str, Argument(help="A name or file.py:factory, or several joined by +.")],
    model_options: flags.ModelOptions = None,
    quick: Annotated[bool, Option("--quick", help="One seed, at the easiest difficulty.")] = False,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    out: Annotated[Path | None, Option(help="The folder [default: runs/rank-LAYER].")] = None,
    *,
    execution: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Find what a layer can and cannot do, and rank it among the baseline layers."""
    options = flags.parse_pairs("-m", model_options)
    note("Checking the layer, then searching for each skill's learning rate and training at it.")
    with redirect_stdout(sys.stderr):
        card = zoo.rank(layer, model_options=options, quick=quick, seed=seed, out=out, **execution)
    if as_json:
        print_json(card)
    else:
        _print_card(card)
    diverged = [name for name, skill in card["skills"].items() if skill["score"] is None]
    if diverged:
        note(f"Error: the layer diverged at every learning rate on {', '.join(diverged)}.")
        raise Exit(1)


def _print_card(card: dict[str, Any]) -> None:
    from zoo.ranking.card import heading, summary

    print(f"{card['label']}\n{textwrap.fill(heading(card), 100)}\n")
    table = summary(card)
    print_table(table.columns, table.rows)
    print()
    for name, skill in card["skills"].items():
        words = f"{name}: {skill['words']} {skill['algorithm'] or ''}"
        print(textwrap.fill(words, 100, subsequent_indent="    "))
    print(f"\nThe card, with figures: {card['page']}")
