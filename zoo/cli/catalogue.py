"""The commands `list`, `describe` and `check`."""

import sys
from contextlib import redirect_stdout
from enum import Enum
from typing import Annotated, Any

from typer import Argument, Exit, Option

from zoo.cli import flags
from zoo.cli.display import print_json, print_table
from zoo.cli.progress import working
from zoo.errors import ZooError, require_choice
from zoo.registry import ANALYSES, LAYERS, MODELS, OPTIMIZERS, TASKS, Entry, Registry, find
from zoo.registry.options import REQUIRED, summary
from zoo.registry.values import split_pattern, type_name

Name = Annotated[
    str | None, Argument(help="A model or task: a name, module:factory or file.py:factory.")
]
Layer = Annotated[str | None, Option(help="A layer, or several joined by +, instead.")]
Kind = Annotated[str | None, Argument(metavar="[models|layers|tasks|optimizers|analyses]")]


def list_names(kind: Kind = None, as_json: flags.Json = False) -> None:
    """List the models, layers, tasks, optimisers and analyses, plugins included."""
    registries = {each.plural: each for each in (MODELS, LAYERS, TASKS, OPTIMIZERS, ANALYSES)}
    if kind is not None:
        require_choice("kind", kind.lower(), registries)
        registries = {kind.lower(): registries[kind.lower()]}
    with redirect_stdout(sys.stderr):  # A plugin may print when it is imported.
        listing = {k: [_row(r, name) for name in r.names()] for k, r in registries.items()}
    if as_json:
        return print_json(listing)
    for title, rows in listing.items():
        cells = [(r["name"], f"BROKEN: {r['error']}" if r["error"] else r["summary"]) for r in rows]
        print_table([title, ""], cells)
        print()


def _row(registry: Registry, name: str) -> dict[str, Any]:
    try:
        entry = registry.get(name)
    except ZooError as error:
        return {"name": name, "package": None, "summary": None, "error": str(error)}
    first_paragraph = " ".join(summary(entry.factory).split("\n\n")[0].split())
    return {"name": name, "package": entry.package, "summary": first_paragraph, "error": None}


def _subject(
    name: str | None, layer: str | None, options: dict[str, Any]
) -> tuple[Entry, dict[str, Any]]:
    """The entry to describe or check, and its options. Several layers mean the backbone."""
    from zoo.training.planning import with_layer

    if name is None and layer is None:
        raise ZooError("name a model or a task, or a layer with --layer. See: zoo list")
    if name is None and layer and len(split_pattern(layer)) == 1:
        return LAYERS.get(layer), options
    source, options = with_layer(name, layer, options)
    return find(str(source)), options


def describe(name: Name = None, layer: Layer = None, as_json: flags.Json = False) -> None:
    """Show what a model, layer or task is, and its options."""
    with redirect_stdout(sys.stderr):
        entry, given = _subject(name, layer, {})
        known = entry.all_options(given)
    options = [
        {
            "name": option.name,
            "type": type_name(option.type),
            "default": _shown(given.get(option.name, option.default)),
            "help": option.help,
        }
        for option in known.values()
    ]
    about = {"name": entry.name, "kind": entry.kind, "package": entry.package}
    if as_json:
        return print_json(about | {"summary": summary(entry.factory), "options": options})
    origin = f" from {entry.package} {entry.version}" if entry.package else ""
    print(f"{entry.name}: a {entry.kind}{origin}\n\n{summary(entry.factory)}\n")
    if options:
        flag = "-t" if entry.kind == "task" else "-m"
        print_table([f"{flag} option", "type", "default", ""], (o.values() for o in options))


def _shown(default: Any) -> Any:
    if isinstance(default, Enum):
        return default.name
    if default is None or isinstance(default, bool | int | float | str):
        return default
    return "(required)" if default is REQUIRED else repr(default)


def check(
    name: Name = None,
    layer: Layer = None,
    model_options: flags.ModelOptions = None,
    task_options: flags.TaskOptions = None,
    lengths: Annotated[
        list[int] | None,
        Option("--length", min=2, max=16384, help="Instead of 13, 64, 131 and 256; repeatable."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Test a model, layer or task against its contract."""
    from zoo.testing import LENGTHS, run_checks

    options = flags.parse_pairs("-m", model_options) | flags.parse_pairs("-t", task_options)
    notes: list[str] = []
    with working("checking"):
        entry, options = _subject(name, layer, options)
        problems = run_checks(entry, options, lengths=lengths or LENGTHS, advise=notes.append)
    passed = not any(problems.values())
    if as_json:
        checks = [{"name": k, "passed": not v, "problem": v} for k, v in problems.items()]
        about = {"name": entry.name, "kind": entry.kind}
        print_json(about | {"passed": passed, "checks": checks, "notes": notes})
    else:
        for title, problem in problems.items():
            print(f"FAIL  {title}: {problem}" if problem else f"ok    {title}")
        print(f"\n{entry} {'keeps' if passed else 'breaks'} the contract.", *notes, sep="\n")
    if not passed:
        raise Exit(1)
