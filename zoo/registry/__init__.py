"""Find factories by name: from entry points, from `register_*`, or from an import path or file.

Nothing is imported until it is asked for, so a broken plugin breaks only its own name.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import zoo
from zoo.errors import Attributed, ZooError, require_positive, suggest
from zoo.forms import explain, framework_of
from zoo.registry.entry import OURS as OURS
from zoo.registry.entry import Entry, Kind
from zoo.registry.loading import import_latest, is_path, load
from zoo.registry.options import Option as Option
from zoo.registry.options import signature
from zoo.registry.pattern import canonical

if TYPE_CHECKING:
    import jax

Factory: TypeAlias = Callable[..., Any]
F = TypeVar("F")


class Registry:
    """The factories of one kind, built-in and from plugins."""

    def __init__(self, kind: Kind, plural: str) -> None:
        self.kind: Kind = kind
        self.plural = plural
        self._registered: dict[str, Entry] = {}

    @functools.cached_property
    def _installed(self) -> dict[str, list[metadata.EntryPoint]]:
        """For each name, the entry points with different targets. More than one is a conflict."""
        targets: dict[str, dict[str, metadata.EntryPoint]] = {}
        for point in metadata.entry_points(group=f"zoo.{self.plural}"):
            targets.setdefault(canonical(point.name), {}).setdefault(point.value, point)
        return {name: list(points.values()) for name, points in targets.items()}

    def names(self) -> list[str]:
        """Every name, in alphabetical order. Each layer is a model too."""
        layers = LAYERS.names() if self.kind == "model" else []
        return sorted({*self._installed, *self._registered, *layers})

    @overload
    def register(self, name: str, *, replace: bool = False) -> Callable[[F], F]: ...
    @overload
    def register(self, name: str, factory: F, *, replace: bool = False) -> F: ...
    def register(self, name: Any, factory: Any = None, *, replace: bool = False) -> Any:
        """Give a factory a name in this process, and return the factory.

        ```python
        zoo.register_layer("gated-sum", GatedSum)

        @zoo.register_task("running-sum")
        class RunningSum(zoo.Task): ...
        ```

        Args:
            name: What `zoo.train` and the other functions will know it by.
            factory: A class or function. Without it, the result is a decorator.
            replace: Take over a name that another factory has, which is otherwise an error.
        """
        if not isinstance(name, str):
            raise ZooError(f'give a name first, as in @zoo.register_{self.kind}("mine").')
        if factory is None:
            return functools.partial(self.register, name, replace=replace)
        name = canonical(name)
        if not name or ":" in name:
            raise ZooError(f"'{name}' cannot name a {self.kind}: a name is text without a colon.")
        if self.kind == "layer" and set(name) & set("+.,"):
            raise ZooError(f"'{name}' cannot name a layer: patterns give + . and , a meaning.")
        entry = Entry(self.kind, name, factory, registered=True)
        if not replace and (name in self._registered or name in self._installed):
            taken = self.get(name)
            # Running a notebook cell again redefines the factory, which is no conflict.
            redefined = _path(taken.factory) == _path(factory) and "<lambda>" not in _path(factory)
            if taken.factory is not factory and not redefined:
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
            factory, module = load(self.kind, source)
            # What a script or notebook defines is code in memory, however it is named.
            home = None if module.__name__ == "__main__" else module
            return Entry(self.kind, source, factory, registered=False, home=home)
        name = canonical(source)
        if name in self._registered:
            return self._registered[name]
        if name in self._installed:
            return self._from_entry_point(name)
        if self.kind == "model" and name in LAYERS.names():
            return _as_model(LAYERS.get(name))
        nearest = suggest(name, self.names())
        if self.kind == "layer" and name in MODELS.names():
            nearest = "That is the name of a model."
        elif "," in name:
            nearest = "Only zoo sweep takes several names with commas."
        raise Attributed(f"unknown {self.kind} '{source}'. {nearest}\nSee: zoo list {self.plural}")

    def name_of(self, entry: Entry) -> str:
        """The registered name of the entry's factory, if it has one, or else its path."""
        return entry.name if entry.registered else self._from_factory(entry.factory).name

    def _from_entry_point(self, name: str) -> Entry:
        point, *others = self._installed[name]
        packages = [x.dist.name if x.dist else x.value for x in (point, *others)]
        if others:
            raise ZooError(
                f"{self.kind} '{name}' is defined by both {' and '.join(sorted(packages))}. "
                f"Uninstall one, or name its factory, such as {point.value}."
            )
        try:
            home = import_latest(point.module)
            factory = point.load()
        except (Exception, SystemExit) as error:
            raise ZooError(
                f"{self.kind} '{name}' of package {packages[0]} failed to load: {explain(error)}"
            ) from error
        version = point.dist.version if point.dist else None
        return Entry(
            self.kind,
            name,
            factory,
            registered=True,
            package=packages[0],
            version=version,
            home=home,
        )

    def _from_factory(self, factory: Any) -> Entry:
        for entry in self._registered.values():
            if entry.factory is factory:
                return entry
        for name, (point, *others) in self._installed.items():
            module = sys.modules.get(point.module)
            if module and not others and vars(module).get(point.attr) is factory:
                return self.get(name)
        return Entry(self.kind, _path(factory), factory, registered=False)


def _as_model(layer: Entry) -> Entry:
    # Found by name, as an entry point is: the backbone imports JAX, and this package.
    backbone_around = pkgutil.resolve_name("zoo.models.stack:backbone_around")
    return replace(layer, kind="model", factory=backbone_around(layer.factory), layer=layer.factory)


def _path(factory: Any) -> str:
    if isinstance(factory, functools.partial):
        bound = ", ".join(f"{name}={value}" for name, value in factory.keywords.items())
        return f"{_path(factory.func)}({bound})"
    name = getattr(factory, "__qualname__", type(factory).__name__)
    return f"{getattr(factory, '__module__', '')}:{name}"


MODELS = Registry("model", "models")
LAYERS = Registry("layer", "layers")
TASKS = Registry("task", "tasks")
OPTIMIZERS = Registry("optimizer", "optimizers")
ANALYSES = Registry("analysis", "analyses")

register_model = MODELS.register
"""[Register][zoo.registry.Registry.register] a model, `(in_size, out_size, *, key, options...)`."""

register_layer = LAYERS.register
"""[Register][zoo.registry.Registry.register] a layer, in any form that `create_layer` takes."""

register_task = TASKS.register
"""[Register][zoo.registry.Registry.register] a task, `(*, key, options...)`."""

register_optimizer = OPTIMIZERS.register
"""[Register][zoo.registry.Registry.register] an optimiser, in any form that `zoo.train` takes."""

register_analysis = ANALYSES.register
"""[Register][zoo.registry.Registry.register] an analysis, from a `Subject` to a `Finding`."""


def find(source: str) -> Entry:
    """The model or task of that name. For a path, the factory's signature tells its kind."""
    if is_path(source):
        factory, _ = load("model", source)
        parameters = list(signature(factory).parameters) if callable(factory) else []
        if parameters and framework_of(factory, signature(factory)) != "jax":
            return LAYERS.get(source)
        sizes = parameters.index("key") if "key" in parameters else None
        if sizes == 0 or not parameters:
            return TASKS.get(source)
        return LAYERS.get(source) if sizes == 1 else MODELS.get(source)
    for registry in (MODELS, TASKS):
        if canonical(source) in registry.names():
            return registry.get(source)
    nearest = suggest(canonical(source), sorted({*MODELS.names(), *TASKS.names()}))
    raise ZooError(f"unknown model, layer or task '{source}'. {nearest}\nSee: zoo list")


def list_models() -> list[str]:
    """The names of all models, without importing any. Every layer is among them."""
    return MODELS.names()


def list_layers() -> list[str]:
    """The names of all layers, without importing any."""
    return LAYERS.names()


def list_tasks() -> list[str]:
    """The names of all tasks, without importing any."""
    return TASKS.names()


def create_model(
    name: str | Factory, in_size: int, out_size: int, *, key: "jax.Array", **options: Any
) -> "zoo.SequenceModel":
    """Build a model, as in `zoo.create_model("mamba", 16, 4, key=key, layers=3)`.

    Args:
        name: A name from `list_models`, `module:factory`, `file.py:factory`, or the factory.
        in_size: The number of input features, or the size of the vocabulary.
        out_size: The number of output features.
        key: The PRNG key for the initial weights.
        **options: The model's options, which `zoo describe NAME` lists.
    """
    entry = MODELS.get(name)
    require_positive(in_size=in_size, out_size=out_size)
    return entry.build(in_size, out_size, key=key, options=entry.resolve(options))


def create_layer(
    name: str | Factory, width: int, *, key: "jax.Array", **options: Any
) -> "zoo.SequenceModel":
    """Build one layer, as in `zoo.create_layer("gla", 64, key=key, heads=4)`.

    A plain Equinox module, a Flax NNX module or a `torch.nn.Module` comes back wrapped in a
    `SequenceModel` that does not stream. `zoo.unwrap` gives the module again.

    Args:
        name: A name from `list_layers`, `module:factory`, `file.py:factory`, or the factory.
        width: The number of features, both in and out.
        key: The PRNG key for the initial weights.
        **options: The layer's options, which `zoo describe --layer NAME` lists.
    """
    entry = LAYERS.get(name)
    require_positive(width=width)
    return entry.build(width, key=key, options=entry.resolve(options))


def create_task(name: str | Factory, *, key: "jax.Array", **options: Any) -> "zoo.Task":
    """Build a task, as in `zoo.create_task("mqar", key=key, length=64)`.

    Args:
        name: A name from `list_tasks`, `module:factory`, `file.py:factory`, or the factory.
        key: The PRNG key for what all its examples share, such as a teacher's weights.
        **options: The task's options, which `zoo describe NAME` lists.
    """
    entry = TASKS.get(name)
    return entry.build(key=key, options=entry.resolve(options))
