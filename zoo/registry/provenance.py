"""Digests of the files behind a factory, so that a result is tied to the code that produced it.

The user's code is the factory's own package and every local module that it imports: one that is
neither in the standard library nor installed. All of zoo's own code has a single digest.
"""

import ast
import functools
import hashlib
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from uuid import uuid4

from zoo.errors import ZooError

IN_MEMORY = "the code in memory"
"""Listed among the files of a factory that was passed as an object, not by a name or a path."""

_OURS = ("zoo", "zoo_tasks")
_NOT_USED_IN_TRAINING = ("analysis", "cli", "experiments", "ranking", "report", "testing")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))

# Within `one_version`, each object and its token by `id`. Holding the object keeps its id taken.
_tokens = ContextVar[dict[int, tuple[Any, str]]]("tokens")


def sha256(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


@dataclass(frozen=True)
class Source:
    """The file of a module, and what it contained when it was read."""

    module: str
    path: Path
    text: bytes

    @property
    def label(self) -> str:
        """The path from the top-level package down, which is the same wherever that is stored."""
        depth = self.module.count(".") + (2 if self.path.stem == "__init__" else 1)
        return "/".join(self.path.parts[-depth:])

    @property
    def is_edited(self) -> bool:
        return not self.path.is_file() or self.path.read_bytes() != self.text

    def imports(self) -> Iterator[str]:
        """Every module that it may import, inside functions too, and their parent packages."""
        package = self.module if self.path.stem == "__init__" else self.module.rpartition(".")[0]
        names = []
        with suppress(SyntaxError, ValueError):  # A half-edited file, or a compiled extension.
            for node in ast.walk(ast.parse(self.text)):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    with suppress(ImportError):  # A relative import outside any package.
                        base = resolve_name("." * node.level + (node.module or ""), package)
                        names += [f"{base}.{alias.name}" for alias in node.names]
        # A module that came from `importlib.import_module` shows only among the globals.
        members = getattr(sys.modules.get(self.module), "__dict__", {}).values()
        held = [member.__name__ for member in members if isinstance(member, ModuleType)]
        names += [name for name in held if not name.startswith(f"{self.module}.")]
        for name in names:
            yield from itertools.accumulate(name.split("."), "{}.{}".format)


@functools.cache
def sources(code: ModuleType | type | FunctionType) -> list[Source]:
    """The user's files behind a module, class or function, as they were at the first call."""
    module = inspect.getmodule(code)
    root = _file_of(module)
    if module is None or root is None or is_ours(module.__name__):
        return []
    found, seen = [Source(module.__name__, root, root.read_bytes())], {module.__name__}
    for source in found:
        for name in source.imports():
            if name in seen or is_ours(name):
                continue
            seen.add(name)
            path = _locate(name, source.path.parent)
            if path and (is_local(path) or top(name) == top(module.__name__)):
                found.append(Source(name, path, path.read_bytes()))
    return found


def code_of(factory: Any, home: ModuleType | None) -> dict[str, str]:
    """The digest of each of the user's files behind a factory that was imported from `home`.

    A factory without a home was passed as an object, and may depend on anything in this process.
    It also gets a random token, so that its results are never reused. See `one_version`.
    """
    if home:
        return {source.label: sha256(source.text) for source in sources(home)}
    _, token = _tokens.get({}).setdefault(id(factory), (factory, uuid4().hex))
    while isinstance(factory, functools.partial):
        factory = factory.func
    files = sources(factory) if isinstance(factory, type | FunctionType) else []
    return {source.label: sha256(source.text) for source in files} | {IN_MEMORY: token}


@contextmanager
def one_version() -> Iterator[None]:
    """Within the block each object keeps its token, so that the runs of one call can be pooled."""
    previous = _tokens.set(_tokens.get({}))
    try:
        yield
    finally:
        _tokens.reset(previous)


def library_digest() -> str:
    """The digest of zoo's own files that affect training, as they are on disk now."""
    folders = [Path(spec.origin).parent for spec in map(find_spec, _OURS) if spec and spec.origin]
    files = {file.relative_to(x.parent): file for x in folders for file in x.rglob("*.py")}
    used = sorted(name for name in files if name.parts[1] not in _NOT_USED_IN_TRAINING)
    return sha256(b"\0".join(files[name].read_bytes() for name in used))[:12]


def require_fresh_library() -> None:
    """Raise if zoo's own files were edited after this process imported them."""
    if library_digest() != LIBRARY:
        raise ZooError("zoo's own files changed after they were imported. Restart Python.")


def is_ours(module: str) -> bool:
    return top(module) in _OURS


def is_local(path: Path) -> bool:
    """Whether the path is outside the standard library and the installed packages."""
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not installed and not path.is_relative_to(_STANDARD_LIBRARY)


def top(module: str) -> str:
    """The top-level package of a module."""
    return module.partition(".")[0]


def _file_of(module: Any) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if file and module.__name__ != "__main__" and Path(file).is_file() else None


def _locate(name: str, folder: Path) -> Path | None:
    """The file of a module that a file in `folder` imports, found without importing it."""
    if name in sys.modules:
        return _file_of(sys.modules[name])
    folders, origin = [str(folder), *sys.path], None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin) if origin else None


LIBRARY = library_digest()
"""The digest of zoo's own files, as this process imported them."""
