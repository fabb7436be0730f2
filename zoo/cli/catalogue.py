"""Commands on models and tasks themselves: list, describe and check."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Argument, Exit

from zoo.cli import flags
from zoo.cli.display import print_json, print_table
from zoo.errors import ZooError, require_choice

Name = Annotated[str, Argument(help="A model or task: a name, module:factory or file.py:factory.")]


def list_names(
    kind: Annotated[str | None, Argument(metavar="[models|tasks]")] = None,
    as_json: flags.Json = False,
) -> None:
    """List the models and tasks, plugins included."""
    from zoo.options import summary
    from zoo.registry import MODELS, TASKS, Registry

    def row(registry: Registry, name: str) -> dict[str, Any]:
        try:
            entry = registry.get(name)
        except ZooError as error:
            return {"name": name, "package": None, "summary": None, "error": str(error)}
        first = " ".join(summary(entry.factory).split("\n\n")[0].split())
        return {"name": name, "package": entry.package, "summary": first, "error": None}

    registries = {"models": MODELS, "tasks": TASKS}
    if kind is not None:
        require_choice("kind", kind := kind.lower(), registries)
        registries = {kind: registries[kind]}
    with redirect_stdout(sys.stderr):
        listing = {k: [row(r, name) for name in r.names()] for k, r in registries.items()}
    if as_json:
        return print_json(listing)
    for title, rows in listing.items():
        cells = [(r["name"], f"BROKEN: {r['error']}" if r["error"] else r["summary"]) for r in rows]
        print_table([title, ""], cells)
        print()


def describe(name: Name, as_json: flags.Json = False) -> None:
    """Show what a model or task is, and its options."""
    from zoo.options import REQUIRED, summary
    from zoo.registry import find

    with redirect_stdout(sys.stderr):
        entry = find(name)

    def shown(default: Any) -> Any:
        if default is None or isinstance(default, bool | int | float | str):
            return default
        return "(required)" if default is REQUIRED else repr(default)

    options = [
        {"name": o.name, "type": o.type_name, "default": shown(o.default), "help": o.help}
        for o in entry.options.values()
    ]
    about = {"name": entry.name, "kind": entry.kind, "package": entry.package}
    if as_json:
        return print_json(about | {"summary": summary(entry.factory), "options": options})
    origin = f" from {entry.package} {entry.version}" if entry.package else ""
    print(f"{entry.name}: a {entry.kind}{origin}\n\n{summary(entry.factory)}\n")
    if options:
        print_table(
            [f"-{entry.kind[0]} option", "type", "default", ""], (o.values() for o in options)
        )


def check(
    name: Name,
    model_options: flags.ModelOptions = None,
    task_options: flags.TaskOptions = None,
    as_json: flags.Json = False,
) -> None:
    """Test a model or task against its contract."""
    from zoo.registry import find
    from zoo.testing import run_checks

    options = flags.parse_pairs("-m", model_options) | flags.parse_pairs("-t", task_options)
    with redirect_stdout(sys.stderr):
        entry = find(name)
        problems = run_checks(entry, options)
    passed = not any(problems.values())
    if as_json:
        checks = [{"name": k, "passed": not v, "problem": v} for k, v in problems.items()]
        print_json({"name": entry.name, "kind": entry.kind, "passed": passed, "checks": checks})
    else:
        for title, problem in problems.items():
            print(f"FAIL  {title}: {problem}" if problem else f"ok    {title}")
        print(f"\n{entry} {'keeps' if passed else 'breaks'} the contract.")
    if not passed:
        raise Exit(1)
