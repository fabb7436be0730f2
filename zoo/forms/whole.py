"""What the layers that read only whole sequences share."""

import abc
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from zoo.errors import ZooError, summarise
from zoo.forms import place_of
from zoo.hooks import Stochastic, WholeSequence, parts
from zoo.model import SequenceModel

# The usual keywords for a call's mode, with their values in training.
_TRAINING_FLAGS = {"train": True, "training": True, "inference": False, "deterministic": False}


class AbstractWrapper(SequenceModel, WholeSequence, Stochastic):
    """A user's module as a `SequenceModel`. Its state is its inputs, and it never resumes from one.

    It is in training mode while it has a key, and in evaluation mode otherwise.
    """

    in_size: int = eqx.field(static=True)
    key: PRNGKeyArray | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def run(self, xs: Float[Array, "time width"]) -> Float[Array, "time width"]:
        """The module's outputs."""

    @abc.abstractmethod
    def unwrap(self) -> Any:
        """The module as its own framework has it, with this layer's weights."""

    def init_state(self) -> Float[Array, "0 width"]:
        return jnp.zeros((0, self.in_size), jnp.float32)

    def scan(
        self, state: Float[Array, "0 width"], xs: Float[Array, "time width"]
    ) -> tuple[Float[Array, "time width"], Float[Array, "time width"]]:
        try:
            return xs, self.run(xs)
        except ZooError:
            raise
        except Exception as error:
            raise ZooError(self._failure(error, *xs.shape)) from error

    def _failure(self, error: Exception, length: int, width: int) -> str:
        """The module's error, with the shape of its inputs and any shorter length that works."""
        failure = (
            f"a layer failed on inputs of shape (time={length}, width={width})"
            f"{place_of(error)}: {summarise(error).rstrip('.')}."
        )
        for power in reversed(range(2, (length - 1).bit_length())):
            with suppress(Exception):
                shorter = jax.ShapeDtypeStruct((2**power, width), jnp.float32)
                jax.eval_shape(lambda xs: self.run(xs), shorter)
                return (
                    f"{failure} It runs on {2**power} positions, so if it has a maximum length, "
                    f"raise that to at least {length}."
                )
        return failure

    def held(self, length: int) -> int:
        return length * self.in_size

    def is_random(self) -> bool:
        return True  # Only the module knows what it does differently in training.

    def with_key(self, key: PRNGKeyArray) -> Any:
        return eqx.tree_at(lambda layer: layer.key, self, key, is_leaf=lambda x: x is None)


class Pass(NamedTuple):
    """A forward and a backward pass: the outputs, and the gradients of the inputs and weights."""

    outputs: Float[ArrayLike, "batch time width"]
    inputs: Float[ArrayLike, "batch time width"]
    weights: dict[str, Any]


class AbstractForeign(AbstractWrapper):
    """A module of another framework, whose arrays keep the names that they have there."""

    @abc.abstractmethod
    def weights(self) -> dict[str, Any]:
        """The trainable arrays."""

    @abc.abstractmethod
    def native_pass(
        self,
        xs: Float[ArrayLike, "batch time width"],
        cotangents: Float[ArrayLike, "batch time width"],
    ) -> Pass:
        """What the framework alone computes, in evaluation mode, for `zoo check` to compare."""


def unwrap(model: PyTree) -> list[Any]:
    """The PyTorch, Flax and whole-sequence Equinox layers of a model, as their own modules.

    ```python
    first, second = zoo.unwrap(zoo.load("run", layer="mine.py:Mine"))
    torch.save(first.state_dict(), "first.pt")
    ```

    Args:
        model: A model, or one layer.

    Returns:
        A module for each such layer, in order, with its weights and in evaluation mode.
    """
    return [layer.unwrap() for layer in parts(model, AbstractWrapper)]


def sequence_in(result: Any, shape: tuple[int, ...]) -> Any:
    """The outputs among what a module returned, which of a tuple are the first item."""
    outputs: Any = result[0] if isinstance(result, tuple | list) and result else result
    found = tuple(getattr(outputs, "shape", ()))
    if found != shape:
        what = f"the shape {found}" if found else f"a {type(outputs).__name__}"
        raise ZooError(
            f"a layer must return the shape of its inputs, or a tuple that starts with that, but "
            f"this maps {shape} to {what}."
        )
    return outputs


def mode_arguments(call: Callable[..., Any], training: bool, **randomness: Any) -> dict[str, Any]:
    """The keywords that tell `call` its mode, if it takes any.

    The sources of `randomness` go to it in training, and otherwise only where it requires them.
    """
    parameters = inspect.signature(call).parameters
    flags = [name for name in _TRAINING_FLAGS if name in parameters]
    arguments = {name: training == _TRAINING_FLAGS[name] for name in flags[:1]}
    for name in randomness.keys() & parameters.keys():
        if training or parameters[name].default is inspect.Parameter.empty:
            arguments[name] = randomness[name]
    return arguments


def updated_in_training(name: str) -> ZooError:
    """The refusal of a module that changes one of its own arrays."""
    return ZooError(
        f"it changes '{name}' as it runs, as batch normalisation does, and only gradients change a "
        "layer here. Use a layer norm or an RMS norm, which also cannot see later positions."
    )
