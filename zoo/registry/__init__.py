"""Names to factories: from entry points, from `register_*`, or from an import path or file.

Nothing is imported until it is asked for, so a broken plugin harms only its own name.
"""

import functools
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

import zoo
from zoo.errors import Attributed, ZooError, require_positive, suggest, summarise
from zoo.registry.loading import is_path, load
from zoo.registry.options import (
    Composite,
    Option,
    all_options,
    composite_values,
    read_options,
    resolve_options,
    signature,
)
from zoo.registry.provenance import code_of

if TYPE_CHECKING:
    import jax

Factory: TypeAlias = Callable[..., Any]
Kind: TypeAlias = Literal["model", "layer", "task", "optimizer", "analysis"]
F = TypeVar("F", bound=Factory)

OURS = "gated-rnn-zoo"

# The sizes that a factory of each kind takes before `key`.
_SIZES = {"model": ("in_size", "out_size"), "layer": ("width",), "task": ()}


@dataclass(frozen=True)
class Entry:
    """A factory and where it came from. Only a `registered` one is ever found by name alone."""

    kind: Kind
    name: str
    factory: Any
    registered: bool
    package: str | None = None
    version: str | None = None
    home: ModuleType | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (sizes := _SIZES.get(self.kind)) is None:
            return  # Optimisers and analyses are not built from sizes and a key.
        try:
            signature(self.factory).bind_partial(*sizes, key=None)
        except (TypeError, ValueError) as error:
            form = ", ".join((*sizes, "*", "key", "options..."))
            raise ZooError(f"{self} must be a class or function of ({form}): {error}.") from None

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"

    @property
    def short_name(self) -> str:
        """The name without any path."""
        return self.name.rpartition(":")[2].rpartition("<locals>.")[2]

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        return read_options(self.factory, len(_SIZES[self.kind]))

    @property
    def release(self) -> str:
        """The name under which `code` has a plugin's version."""
        return f"the version of {self.package}"

    @property
    def code(self) -> dict[str, str]:
        """Digests of the user's code behind the factory, and a plugin's version, by name."""
        if self.package == OURS:
            return {}
        version = {self.release: self.version} if self.version else {}
        return code_of(self.factory, self.home) | version

    def all_options(self, given: Mapping[str, Any]) -> dict[str, Option]:
        """Its own options, and those that the given values bring, as a pattern does."""
        return all_options(self.options, given)

    def resolve(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value, defaults included."""
        try:
            return resolve_options(str(self), self.options, given)
        except Attributed:
            raise
        except ZooError as error:
            raise ZooError(f"{error}\nSee: {self._describe_command(given)}") from None

    def _describe_command(self, given: Mapping[str, Any]) -> str:
        """The command that lists every option that these values leave to set."""
        words = ["--layer", self.name] if self.kind == "layer" else [self.name]
        for layers in composite_values(self.options, given).values():
            words += ["--layer", str(layers)]
        return shlex.join(["zoo", "describe", *words])

    def build(self, *sizes: int, key: "jax.Array", options: Mapping[str, Any]) -> Any:
        """Call the factory with resolved options, and check what it returns."""
        brought = {name: value for name, value in options.items() if name not in self.options}
        own = {
            name: value.configured(brought) if isinstance(value, Composite) else value
            for name, value in options.items()
            if name in self.options
        }
        try:
            built = self.factory(*sizes, key=key, **own)
        except Attributed:
            raise
        except ZooError as error:
            raise Attributed(f"{self}: {error}") from None
        base = zoo.Task if self.kind == "task" else zoo.SequenceModel
        if not isinstance(built, base):
            raise Attributed(
                f"{self} must return a zoo.{base.__name__}, not {type(built).__name__}."
            )
        return built


def canonical(name: str) -> str:
    """`LRU_InOut` as `lru-inout`."""
    return name.strip().lower().replace("_", "-")


class Registry:
    """The plugins of one kind."""

    def __init__(self, kind: Kind, plural: str | None = None) -> None:
        self.kind: Kind = kind
        self.plural = plural or f"{kind}s"
        self._registered: dict[str, Entry] = {}

    @functools.cached_property
    def _installed(self) -> dict[str, list[metadata.EntryPoint]]:
        targets: dict[str, dict[str, metadata.EntryPoint]] = {}
        for point in metadata.entry_points(group=f"zoo.{self.plural}"):
            targets.setdefault(canonical(point.name), {}).setdefault(point.value, point)
        return {name: list(points.values()) for name, points in targets.items()}

    def names(self) -> list[str]:
        return sorted({*self._installed, *self._registered})

    def register(self, name: str, factory: Any, replace: bool = False) -> Any:
        name = canonical(name)
        if not name or ":" in name:
            raise ZooError(f"'{name}' cannot name a {self.kind}: a name is text without a colon.")
        if self.kind == "layer" and set(name) & set("+.,"):
            raise ZooError(f"'{name}' cannot name a layer: patterns give + . and , a meaning.")
        entry = Entry(self.kind, name, factory, registered=True)
        # Running a notebook cell again redefines the same factory, which is no conflict.
        if not replace and name in self.names():
            taken = self.get(name)
            same = _path(taken.factory) == _path(factory) and "<lambda>" not in _path(factory)
            if taken.factory is not factory and not same:
                raise ZooError(
                    f"{taken} is already registered by {taken.package or _path(taken.factory)}. "
                    "Choose another name, or pass replace=True."
                )
        self._registered[name] = entry
        return factory

    def get(self, source: Any) -> Entry:
        """Look up a name, `package.module:factory`, `file.py:factory`, or a factory itself."""
        if not isinstance(source, str):
            return self._from_factory(source)
        if is_path(source):
            factory, home = load(self.kind, source)
            return Entry(self.kind, source, factory, registered=False, home=home)
        name = canonical(source)
        if name in self._registered:
            return self._registered[name]
        if name not in self._installed:
            raise Attributed(
                f"unknown {self.kind} '{source}'. {suggest(name, self.names())}\n"
                f"See: zoo list {self.plural}"
            )
        points = self._installed[name]
        packages = [point.dist.name if point.dist else point.value for point in points]
        if len(points) > 1:
            raise ZooError(
                f"{self.kind} '{name}' is defined by both {' and '.join(sorted(packages))}. "
                f"Uninstall one, or name its factory, such as {points[0].value}."
            )
        try:
            factory = points[0].load()
        except (Exception, SystemExit) as error:
            raise ZooError(
                f"{self.kind} '{name}' of package {packages[0]} failed to load: {summarise(error)}"
            ) from error
        version = points[0].dist.version if points[0].dist else None
        return Entry(
            self.kind, name, factory, True, packages[0], version, sys.modules.get(points[0].module)
        )

    def name_of(self, entry: Entry) -> str:
        """The entry's registered name if its factory has one, however it was spelled."""
        return entry.name if entry.registered else self._from_factory(entry.factory).name

    def _from_factory(self, factory: Any) -> Entry:
        for entry in self._registered.values():
            if entry.factory is factory:
                return entry
        for name, (point, *others) in self._installed.items():
            if not others and vars(sys.modules.get(point.module, sys)).get(point.attr) is factory:
                return self.get(name)
        return Entry(self.kind, _path(factory), factory, registered=False)


def _path(factory: Any) -> str:
    if isinstance(factory, functools.partial):
        return (
            f"{_path(factory.func)}({', '.join(f'{k}={v}' for k, v in factory.keywords.items())})"
        )
    name = getattr(factory, "__qualname__", type(factory).__name__)
    return f"{getattr(factory, '__module__', '')}:{name}"


MODELS = Registry("model")
LAYERS = Registry("layer")
TASKS = Registry("task")
OPTIMIZERS = Registry("optimizer")
ANALYSES = Registry("analysis", "analyses")


def find(source: str) -> Entry:
    """The model, task or else layer of that name. A path's kind shows in its signature."""
    if is_path(source):
        factory, _ = load("model", source)
        parameters = list(signature(factory).parameters) if callable(factory) else []
        sizes = parameters.index("key") if "key" in parameters else 2 * bool(parameters)
        return (TASKS, LAYERS, MODELS)[min(sizes, 2)].get(source)
    for registry in (MODELS, TASKS, LAYERS):
        if canonical(source) in registry.names():
            return registry.get(source)
    nearest = suggest(canonical(source), sorted({*MODELS.names(), *TASKS.names(), *LAYERS.names()}))
    raise ZooError(f"unknown model, layer or task '{source}'. {nearest}\nSee: zoo list")


def list_models() -> list[str]:
    """The names of all models, without importing any."""
    return MODELS.names()


def list_layers() -> list[str]:
    """The names of all layers, without importing any."""
    return LAYERS.names()


def list_tasks() -> list[str]:
    """The names of all tasks, without importing any."""
    return TASKS.names()


def create_model(
    name: str | Factory,
    in_size: int,
    out_size: int,
    *,
    key: "jax.Array",
    **options: Any,
) -> "zoo.SequenceModel":
    """Build a model by name. `zoo describe NAME` lists its options."""
    entry = MODELS.get(name)
    require_positive(in_size=in_size, out_size=out_size)
    return entry.build(in_size, out_size, key=key, options=entry.resolve(options))


def create_layer(
    name: str | Factory, width: int, *, key: "jax.Array", **options: Any
) -> "zoo.SequenceModel":
    """Build a layer from `width` features to as many. `zoo describe --layer NAME` lists options."""
    entry = LAYERS.get(name)
    require_positive(width=width)
    return entry.build(width, key=key, options=entry.resolve(options))


def create_task(name: str | Factory, *, key: "jax.Array", **options: Any) -> "zoo.Task":
    """Build a task by name. The key fixes its identity, such as a teacher's weights."""
    entry = TASKS.get(name)
    return entry.build(key=key, options=entry.resolve(options))


@overload
def register_model(name: str, factory: F, *, replace: bool = False) -> F: ...
@overload
def register_model(name: str, *, replace: bool = False) -> Callable[[F], F]: ...
def register_model(name: str, factory: Any = None, *, replace: bool = False) -> Any:
    """Name a model factory for this process. Without `factory`, return a decorator."""
    return _register(MODELS, name, factory, replace)


@overload
def register_layer(name: str, factory: F, *, replace: bool = False) -> F: ...
@overload
def register_layer(name: str, *, replace: bool = False) -> Callable[[F], F]: ...
def register_layer(name: str, factory: Any = None, *, replace: bool = False) -> Any:
    """Name a layer factory for this process. Without `factory`, return a decorator."""
    return _register(LAYERS, name, factory, replace)


@overload
def register_task(name: str, factory: F, *, replace: bool = False) -> F: ...
@overload
def register_task(name: str, *, replace: bool = False) -> Callable[[F], F]: ...
def register_task(name: str, factory: Any = None, *, replace: bool = False) -> Any:
    """Name a task factory for this process. Without `factory`, return a decorator."""
    return _register(TASKS, name, factory, replace)


def register_optimizer(name: str, optimizer: Any = None, *, replace: bool = False) -> Any:
    """Name an optimiser for this process. Without `optimizer`, return a decorator."""
    return _register(OPTIMIZERS, name, optimizer, replace)


def register_analysis(name: str, analysis: Any = None, *, replace: bool = False) -> Any:
    """Name an analysis for this process. Without `analysis`, return a decorator."""
    return _register(ANALYSES, name, analysis, replace)


def _register(registry: Registry, name: Any, factory: Any, replace: bool) -> Any:
    if not isinstance(name, str):
        raise ZooError(f'give a name first, as in @zoo.register_{registry.kind}("mine").')
    decorator = functools.partial(registry.register, name, replace=replace)
    return decorator if factory is None else decorator(factory)
