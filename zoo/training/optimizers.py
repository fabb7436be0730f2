"""Optimisers: what the trainer takes for one, and the built-in ones."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from zoo.errors import ZooError
from zoo.training.soap import scale_by_soap


@dataclass(frozen=True)
class Optimizer:
    """An Optax factory, with its default learning rate and its kind of weight decay.

    Example:
        ```python
        zoo.register_optimizer("lion", Optimizer(optax.lion, lr=1e-4))
        ```
    """

    source: Any
    """A function from the learning rate to an Optax transformation, as `optax.lion` is. The
    recipe's schedule, clipping and weight decay then apply. A transformation itself, or a function
    of nothing that returns one, has its own learning rate and is applied as it is."""
    lr: float = 3e-3
    """Its learning rate under the recipe `general`."""
    coupled: bool = False
    """Whether weight decay is added to the gradient, as in Adam, or decoupled, as in AdamW."""
    summary: str = ""
    """Its line in `zoo list`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.summary or inspect.getdoc(self.source))

    @classmethod
    def of(cls, source: Any) -> "Optimizer":
        """An `Optimizer` as it is, or a bare `source` with the defaults."""
        if not (callable(source) or isinstance(source, cls | optax.GradientTransformation)):
            raise ZooError(
                "an optimiser is an Optax transformation, or a function from the learning "
                f"rate to one, not {source!r}."
            )
        return source if isinstance(source, cls) else cls(source)

    @property
    def takes_lr(self) -> bool:
        """Whether the recipe sets its learning rate."""
        return callable(self.source) and bool(inspect.signature(self.source).parameters)

    def init(self, params: PyTree) -> PyTree:
        """The state before any update, which does not depend on the learning rate."""
        return self.at(jnp.ones((), jnp.float32)).init(params)

    def at(self, lr: Float[Array, ""]) -> optax.GradientTransformationExtraArgs:
        """The transformation at this learning rate."""
        made = self.source
        if self.takes_lr:
            made = made(lr, weight_decay=0.0) if _leaves_decay_open(made) else made(lr)
        elif callable(made):
            made = made()
        if not isinstance(made, optax.GradientTransformation):
            raise ZooError(f"it must return an Optax transformation, not {type(made).__name__}.")
        return optax.with_extra_args_support(made)


def _leaves_decay_open(function: Callable[..., Any]) -> bool:
    """Whether it takes a `weight_decay` that the user has not chosen: none, or Optax's default.

    Decay is then the recipe's, which spares recurrence parameters.
    """
    if isinstance(function, partial):
        return "weight_decay" not in function.keywords and _leaves_decay_open(function.func)
    decay = inspect.signature(function).parameters.get("weight_decay")
    is_optax = getattr(function, "__module__", "").partition(".")[0] == "optax"
    return decay is not None and (is_optax or decay.default is decay.empty)


def _soap(lr: Float[Array, ""]) -> optax.GradientTransformation:
    return optax.chain(scale_by_soap(), optax.scale_by_learning_rate(lr))


def _muon(lr: Float[Array, ""]) -> optax.GradientTransformation:
    def axes(params: PyTree) -> PyTree:
        # The last two axes, so that a stack of gates counts as so many matrices.
        matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
        return jax.tree.map(lambda w: matrix if getattr(w, "ndim", 0) > 1 else None, params)

    muon = optax.contrib.muon(lr, muon_weight_dimension_numbers=axes, consistent_rms=0.2)

    # On plain lists, since Optax takes a tree that can be called, as a model can, for a function.
    def update(grads: PyTree, state: Any, params: PyTree = None) -> Any:
        updates, state = muon.update(jax.tree.leaves(grads), state, jax.tree.leaves(params))
        return jax.tree.structure(grads).unflatten(updates), state  # pyright: ignore[reportArgumentType]

    return optax.GradientTransformation(lambda params: muon.init(jax.tree.leaves(params)), update)  # pyright: ignore[reportArgumentType]


soap = Optimizer(
    _soap, lr=1e-2, summary="Adam in the eigenbases of each matrix's gradient covariances."
)
adamw = Optimizer(optax.adam, summary="Adam with decoupled weight decay.")
adam = Optimizer(optax.adam, coupled=True, summary="Adam with weight decay in the gradient.")
sgd = Optimizer(
    partial(optax.sgd, momentum=0.9),
    lr=0.1,
    coupled=True,
    summary="Gradient descent with momentum 0.9.",
)
muon = Optimizer(
    _muon, lr=1e-2, summary="Orthogonalised momentum for matrices, and Adam for the rest."
)
