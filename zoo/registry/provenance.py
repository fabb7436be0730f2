"""Digests of the code behind a factory, so that a result belongs to the code that made it.

The user's code is the factory's own package, and whatever that imports from outside Python's
library and its installed packages. This project's code has one digest for all of it.
"""

import ast
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from uuid import uuid4

from zoo.errors import ZooError

IN_MEMORY = "the code in memory"
"""What stands for a factory that was given as a Python object, and not by a name or path."""

_OURS = ("zoo", "zoo_tasks")
_AFTER_TRAINING = ("analysis", "cli", "experiments", "ranking", "report", "testing")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))

# By `id`, each object that the present `one_version` block has met, and its stand-in for a digest.
_met = ContextVar[dict[int, tuple[Any, str]] | None]("met", default=None)


def sha256(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


@dataclass(frozen=True)
class Source:
    """A module's file as it was when first seen. `module` is `None` until it is imported."""

    name: str
    path: Path
    text: bytes
    module: ModuleType | None = None
    # The modules that its imports gave it. Another file may later load its own under those names.
    bound: dict[str, ModuleType] = field(default_factory=dict, compare=False)

    @property
    def is_edited(self) -> bool:
        return not self.path.is_file() or self.path.read_bytes() != self.text

    @functools.cached_property
    def digest(self) -> str:
        return sha256(self.text)

    @functools.cached_property
    def imports(self) -> list[str]:
        """Every module that it may import, inside functions too, with the packages above each."""
        package = self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]
        names = []
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # A relative import from outside any package.
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
        return [name.rsplit(".", up)[0] for name in names for up in range(name.count("."), -1, -1)]

    @property
    def _members(self) -> list[Any]:
        return list(vars(self.module).values()) if self.module else []

    @functools.cached_property
    def _tree(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except (SyntaxError, ValueError):  # A file in mid-edit, or a compiled extension.
            return ast.Module([], [])


_seen: dict[ModuleType, tuple[Any, Source]] = {}


def source_of(module: ModuleType, text: bytes | None = None) -> Source | None:
    """The module's file, read once for each time that it is loaded."""
    file = vars(module).get("__file__")
    if module.__name__ == "__main__" or not file or not Path(file).is_file():
        return None
    if module not in _seen or _seen[module][0] is not module.__spec__:
        text = Path(file).read_bytes() if text is None else text
        _seen[module] = module.__spec__, Source(module.__name__, Path(file), text, module)
    return _seen[module][1]


def sources(roots: Iterable[ModuleType]) -> list[Source]:
    """The user's files that these modules are, or reach by imports."""
    found = {s.path: s for root in roots if not _is_ours(root.__name__) and (s := source_of(root))}
    packages = {source.name.partition(".")[0] for source in found.values()}
    queue = list(found.values())
    for source in queue:
        held = [value.__name__ for value in source._members if isinstance(value, ModuleType)]
        held = [name for name in held if not name.startswith(f"{source.name}.")]
        for name in dict.fromkeys([*source.imports, *held]):
            if module := source.bound.get(name) or sys.modules.get(name):
                source.bound[name] = module
            path = None if _is_ours(name) else _locate(name, module, source.path.parent)
            if not path or path in found:
                continue
            if name.partition(".")[0] in packages or _is_local(path):
                loaded = source_of(module) if module else None
                found[path] = loaded or Source(name, path, path.read_bytes())
                queue.append(found[path])
    return queue


def code_of(factory: Any, home: ModuleType | None = None) -> dict[str, str]:
    """A digest for each of the user's files behind a factory that was found in `home`.

    A factory that has no home is a Python object, which may depend on anything that its process
    holds. It counts as the same code only within one `one_version` block.
    """
    inner = factory
    while isinstance(inner, functools.partial):
        inner = inner.func
    own = sys.modules.get(inner.__module__) if isinstance(inner, type | FunctionType) else None
    code = {}
    for source in sources(module for module in (home, own) if module):
        depth = source.name.count(".") + 1 + (source.path.stem == "__init__")
        code["/".join(source.path.parts[-depth:])] = source.digest
    if not home:
        met = {} if (met := _met.get()) is None else met
        code[IN_MEMORY] = met.setdefault(id(factory), (factory, uuid4().hex))[1]
    return code


@contextmanager
def one_version() -> Iterator[None]:
    """During the block, code in memory does not change, so runs made from it can be compared."""
    token = _met.set({} if (met := _met.get()) is None else met)
    try:
        yield
    finally:
        _met.reset(token)


def library_digest() -> str:
    """Of this project's own files that decide a result, as they are on disk now."""
    folders = [Path(spec.origin).parent for spec in map(find_spec, _OURS) if spec and spec.origin]
    files = {file.relative_to(top.parent): file for top in folders for file in top.rglob("*.py")}
    deciding = sorted(name for name in files if name.parts[1] not in _AFTER_TRAINING)
    return sha256(b"\0".join(files[name].read_bytes() for name in deciding))[:12]


def require_fresh_library() -> None:
    """Refuse to go on in a process that loaded this project's files before they were edited."""
    if library_digest() != LIBRARY:
        raise ZooError("zoo's own files changed after they were imported. Restart Python.")


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in _OURS


def _is_local(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return not installed and not path.is_relative_to(_STANDARD_LIBRARY)


def _locate(name: str, module: Any, beside: Path) -> Path | None:
    """A module's file, without importing it."""
    if module:
        file = getattr(module, "__file__", None)
        return Path(file) if file and Path(file).is_file() else None
    folders, spec = [str(beside), *sys.path], None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        folders = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.origin else None


LIBRARY = library_digest()
"""The digest of the files that this process runs."""
