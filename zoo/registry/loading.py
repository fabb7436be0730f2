"""Import the user's code as it is on disk now, also after an edit in a running notebook."""

import functools
import importlib
import runpy
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo.errors import ZooError, suggest
from zoo.forms import explain
from zoo.registry.provenance import is_local, is_ours, sha256, sources, top

_forbidden = ContextVar("forbidden", default=False)
_pinned = ContextVar("pinned", default=False)

_imported: set[ModuleType] = set()


def is_path(source: str) -> bool:
    """Whether this is `file.py:factory` or `module:factory`, and not a registered name."""
    return ":" in source or source.endswith(".py")


def forbidden() -> AbstractContextManager[None]:
    """Within the block, refuse to import by path. For names that come from a stored run."""
    return _enabled(_forbidden)


def pinned() -> AbstractContextManager[None]:
    """Within the block, keep the code that is already imported, even if its files are edited."""
    return _enabled(_pinned)


def is_pinned() -> bool:
    return _pinned.get()


@contextmanager
def _enabled(flag: ContextVar[bool]) -> Iterator[None]:
    previous = flag.set(True)
    try:
        yield
    finally:
        flag.reset(previous)


def load(kind: str, source: str) -> tuple[Any, ModuleType]:
    """The factory that a path names, and the module that has it."""
    if _forbidden.get():
        raise ZooError(f"opening a run never imports code by path, such as '{source}'.")
    location, _, attribute = source.rpartition(":")
    if not location or not attribute:
        example = f"{source.strip(':')}:My{kind.title()}"
        raise ZooError(f"name the {kind}'s factory too, as in {example}.")
    if location.endswith(".py") and not Path(location).is_file():
        raise ZooError(f"{kind} file {location} does not exist.")
    try:
        module = import_latest(location)
    except (Exception, SystemExit) as error:
        raise ZooError(f"{kind} '{source}' failed to load: {explain(error)}") from error
    try:
        return functools.reduce(getattr, attribute.split("."), module), module
    except AttributeError:
        public = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
        raise ZooError(f"{location} has no '{attribute}'. {suggest(attribute, public)}") from None


def load_again(source: str, home: ModuleType) -> Any:
    """The factory that a path names, from a second execution of its file."""
    names = runpy.run_path(str(home.__file__), run_name=home.__name__)
    first, *rest = source.rpartition(":")[2].split(".")
    return functools.reduce(getattr, rest, names[first])


def import_latest(location: str) -> ModuleType:
    """Import a module or a `.py` file: anew, if it or a file that it imports has been edited."""
    is_file = location.endswith(".py")
    if not is_file and is_ours(location):
        return importlib.import_module(location)
    if not _pinned.get():
        _forget_edited()
    importlib.invalidate_caches()
    module = (
        _import_file(Path(location).resolve()) if is_file else importlib.import_module(location)
    )
    sources(module)  # Read the files now, while they are what was imported.
    _imported.add(module)
    return module


def _forget_edited() -> None:
    for module in list(_imported):
        edited = [source for source in sources(module) if source.is_edited]
        for source in edited:
            # Python would trust the bytecode after an edit of the same size in the same second.
            Path(cache_from_source(str(source.path))).unlink(missing_ok=True)
        if edited:
            _imported.remove(module)
            for source in sources(module):
                sys.modules.pop(source.module, None)


def _import_file(path: Path) -> ModuleType:
    name = f"_zoo_file_{sha256(bytes(path))[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__, text = str(path), path.read_bytes()
    try:
        with _imports_from(path.parent):
            exec(compile(text, path, "exec"), vars(module))
            if sources(module)[0].text != text:
                raise ZooError("the file changed while it was being imported.")
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _imports_from(folder: Path) -> Iterator[None]:
    """Within the block, the modules in `folder` are imported afresh, as a new process would.

    Those of the same names that Python holds may be out of date, or come from another folder.
    """
    shadowed = {
        name
        for name, module in list(sys.modules.items())
        if name.isidentifier() and _is_users(name, module)
        if (folder / name).is_dir() or (folder / f"{name}.py").is_file()
    }
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if top(name) in shadowed}
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        unused = shadowed - sys.modules.keys()
        sys.modules.update({name: old for name, old in hidden.items() if top(name) in unused})


def _is_users(name: str, module: Any) -> bool:
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return not is_ours(name) and all(path and is_local(Path(path)) for path in paths)
