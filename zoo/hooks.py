"""Optional interfaces of a model's parts. A module at any depth takes part by inheriting one."""

import abc
from typing import Any, TypeVar

import jax
from jaxtyping import Array, ArrayLike, Float, Inexact, Int, PRNGKeyArray, PyTree

T = TypeVar("T")


class Spectral(abc.ABC):
    """A fixed linear recurrence, whose spectral radius is logged and analysed.

    As with `collections.abc`, a class that defines the method need not inherit.
    """

    @abc.abstractmethod
    def eigenvalues(self) -> Inexact[ArrayLike, " modes"]:
        """The eigenvalues of the transition."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return _defines(other, "eigenvalues") if cls is Spectral else NotImplemented


class Shrinkable(abc.ABC):
    """A model that can drop units, which a stage with `shrink` asks it to.

    As with `collections.abc`, a class that defines the method need not inherit.
    """

    @abc.abstractmethod
    def shrink(self, inputs: Float[ArrayLike, "batch time in"], tolerance: float) -> Any:
        """A smaller model whose outputs on these inputs are within that share of this one's."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return _defines(other, "shrink") if cls is Shrinkable else NotImplemented


class Prunable(abc.ABC):
    """A model whose units can die under weight decay. A long stage logs how many are left."""

    @abc.abstractmethod
    def live_units(
        self, inputs: Float[ArrayLike, "batch time in"], tolerance: float
    ) -> dict[str, int]:
        """By kind, the units that move the outputs on these inputs by more than that share."""


class Foldable(abc.ABC):
    """A module that begins with a linear map, into which the backbone can fold its embedding.

    A subclass that overrides `scan`, `step` or `__call__` is not folded, unless it defines `after`
    again.
    """

    @abc.abstractmethod
    def after(self, matrix: Float[Array, "in raw"]) -> Any:
        """The module that reads `x` as this one reads `matrix @ x`, or `None` if there is none."""


class Caching(abc.ABC):
    """A layer whose state is a buffer that fills as it reads, as attention's does."""

    @abc.abstractmethod
    def held(self, length: int) -> int:
        """How many values it needs to keep after a sequence of this length."""


class Gathering(abc.ABC):
    """A model whose `scan` takes token ids as they are, where any other gets one-hot rows.

    A subclass that overrides `scan`, `step` or `__call__` gets rows, unless it defines `gathers`
    again. The model needs an `in_size`, and gives NaN for a traced id that is out of range.
    """

    @abc.abstractmethod
    def gathers(self) -> bool:
        """Whether this instance takes ids."""


class Selecting(abc.ABC):
    """A model that saves work when only some positions' outputs are wanted.

    A subclass that overrides `scan`, `step` or `__call__` is scanned whole, unless it defines
    `scan_at` again.
    """

    @abc.abstractmethod
    def scan_at(
        self,
        state: Any,
        xs: Float[Array, "time in"] | Int[Array, " time"],
        positions: Int[Array, " scored"],
    ) -> Float[Array, "scored out"]:
        """The outputs of `scan(state, xs)` at these positions. The arguments come checked."""


class Layered(abc.ABC):
    """A model made of layers in a row, whose state is a tuple with an entry for each."""

    @abc.abstractmethod
    def layer_names(self) -> list[str]:
        """What analysis calls each."""

    @abc.abstractmethod
    def layer_outputs(self, xs: Float[Array, "time in"]) -> list[Float[Array, "time _"]]:
        """What each hands on, over a whole sequence of rows."""


class Stochastic(abc.ABC):
    """A module that is random in training, as dropout is, and deterministic until it has a key.

    `scan_masked` runs one position at a time, and folds each one's index into the keys that the
    module holds. What must stay the same over a sequence is therefore drawn in `with_key`.
    """

    @abc.abstractmethod
    def is_random(self) -> bool:
        """Whether a key would make any difference."""

    @abc.abstractmethod
    def with_key(self, key: PRNGKeyArray) -> Any:
        """A copy that draws from this key."""


def parts(tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost modules of that kind in a tree, which may be the tree itself."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def still_holds(part: Any, method: str) -> bool:
    """Whether a hook's method describes the part: no subclass below it changes how that runs."""
    names = {method, "scan", "step", "__call__"}
    return method in next(vars(kind) for kind in type(part).__mro__ if names & vars(kind).keys())


def fold(part: Any, matrix: Float[Array, "in raw"]) -> Any:
    """The module that reads `x` as `part` reads `matrix @ x`, or `None` if it offers none."""
    return part.after(matrix) if isinstance(part, Foldable) and still_holds(part, "after") else None


def _defines(kind: type, name: str) -> Any:
    return callable(getattr(kind, name, None)) or NotImplemented
