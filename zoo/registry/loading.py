"""Importing `file.py:factory` and `module:factory`, as the files stand now."""

import functools
import importlib
import runpy
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo.errors import ZooError, suggest, summarise
from zoo.registry.provenance import Source, sha256, source_of, sources

_forbidden, _pinned = ContextVar("forbidden", default=False), ContextVar("pinned", default=False)

# What each loaded location consists of, to tell when any of it has been edited.
_loaded: dict[str, list[Source]] = {}


def is_path(source: str) -> bool:
    """Whether this names code, and not something registered."""
    return ":" in source or source.endswith(".py")


def forbidden() -> AbstractContextManager[None]:
    """Refuse every path, while reading text that the user did not type."""
    return _while_set(_forbidden)


def pinned() -> AbstractContextManager[None]:
    """Keep to the code that is loaded, whatever becomes of its files."""
    return _while_set(_pinned)


def is_pinned() -> bool:
    return _pinned.get()


@contextmanager
def _while_set(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def load(kind: str, source: str) -> tuple[Any, ModuleType]:
    """The factory that a path names, and the module in which it was found."""
    if _forbidden.get():
        raise ZooError(f"opening a run never imports code by path, such as '{source}'.")
    location, _, attribute = source.rpartition(":")
    if not location or not attribute:
        raise ZooError(
            f"name the {kind}'s factory too, as in {source.strip(':')}:My{kind.title()}."
        )
    path = Path(location).resolve() if location.endswith(".py") else None
    if path and not path.is_file():
        raise ZooError(f"{kind} file {location} does not exist.")
    name = f"_zoo_file_{sha256(bytes(path))[:16]}" if path else location
    try:
        module = _import(name, path)
    except (Exception, SystemExit) as error:
        raise ZooError(f"{kind} '{source}' failed to load: {summarise(error)}") from error
    try:
        return functools.reduce(getattr, attribute.split("."), module), module
    except AttributeError:
        public = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
        raise ZooError(f"{location} has no '{attribute}'. {suggest(attribute, public)}") from None


def load_again(source: str, home: ModuleType) -> Any:
    """The factory that a path names, as a new process would get it from its file."""
    names = runpy.run_path(str(home.__file__), run_name=home.__name__)
    first, *rest = source.rpartition(":")[2].split(".")
    return functools.reduce(getattr, rest, names[first])


def _import(name: str, path: Path | None) -> ModuleType:
    if not _pinned.get() and any(source.is_edited for source in _loaded.get(name, ())):
        for source in _loaded.pop(name):
            _forget(source)
    known = name in _loaded and name in sys.modules
    importlib.invalidate_caches()
    module = sys.modules.get(name) or (_run(name, path) if path else importlib.import_module(name))
    if not known:
        _loaded[name] = sources([module])
    return module


def _forget(source: Source) -> None:
    if source.module and sys.modules.get(source.name) is source.module:
        del sys.modules[source.name]
        # Python trusts bytecode whose source has the same size and second of change.
        if source.is_edited and (cached := getattr(source.module.__spec__, "cached", None)):
            Path(cached).unlink(missing_ok=True)


def _run(name: str, path: Path) -> ModuleType:
    """Run a file as a module. It imports its own neighbours, not another file's of that name."""
    for source in (source for loaded in _loaded.values() for source in loaded):
        top = path.parent / source.name.partition(".")[0]
        own = [x for x in (top, top.with_suffix(".py")) if x.exists()]
        if source.is_edited or (own and not any(map(source.path.resolve().is_relative_to, own))):
            _forget(source)
    module = sys.modules[name] = ModuleType(name)
    module.__file__, text = str(path), path.read_bytes()
    source_of(module, text)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(text, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
    return module
