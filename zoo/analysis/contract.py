"""An analysis is a function from a `Subject` to a `Finding`. This is what all of them share."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from zoo.errors import ZooError, summarise
from zoo.model import SequenceModel, parameter_count
from zoo.models.reduction import Inputs, relative_error
from zoo.task import Example, Predictor, SquaredError, Task, sequence_length, with_one_hot
from zoo.training.batches import draw
from zoo.training.compiling import run_once

LARGE_MODEL = 100_000
"""Past this many parameters, a model is analysed on proportionally fewer examples."""


class NotApplicable(ZooError):
    """An analysis does not apply to this model or task. The message gives the reason.

    `analyze` records the reason and goes on. Any other exception counts as a bug, and propagates.
    """


@dataclass(frozen=True)
class Finding:
    """The result of one analysis.

    Attributes:
        values: Results for `analysis.json`. A plugin's are stored under `plugins.NAME`.
        words: The conclusion, in a sentence or a few.
        figures: For each figure's name, a function that draws it with a title.
        decisive: Whether `words` says which algorithm the model runs, and so joins the verdict.
        lacks: If a part of the analysis did not apply, the reason.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    words: str = ""
    figures: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)
    decisive: bool = False
    lacks: str | None = None


@dataclass(frozen=True, eq=False)
class Subject:
    """What an analysis is given: a model, its task, and fresh examples.

    Attributes:
        model: The trained model.
        task: The task that it was trained on.
        key: The random key for the examples.
        untrained: The same model at initialisation, if that is known.
    """

    model: SequenceModel
    task: Task
    key: PRNGKeyArray
    untrained: SequenceModel | None = None

    def examples(self, count: int) -> Example:
        """A batch of `count` examples. The inputs of a token task are ids."""
        return run_once(draw)(self.task, self.key, count)

    @cached_property
    def length(self) -> int:
        """The task's sequence length."""
        return sequence_length(self.task)

    @cached_property
    def batch(self) -> Example:
        """A batch of about 8,000 positions, with one-hot vectors in place of token ids."""
        return with_one_hot(self.task, self.examples(max(20, min(1024, 8192 // self.length))))

    @cached_property
    def inputs(self) -> Inputs:
        """The inputs of `batch`, in float64."""
        return np.asarray(self.batch.inputs, np.float64)

    @cached_property
    def scored(self) -> Bool[np.ndarray, "batch time"]:
        """Which positions of `batch` count towards the loss."""
        return np.asarray(self.batch.weights) != 0

    @cached_property
    def outputs(self) -> Float[np.ndarray, "batch time out"]:
        """The model's outputs on `batch`, in float64."""
        return self.run(self.inputs)

    def run(self, inputs: Inputs) -> Float[np.ndarray, "batch time out"]:
        """The model's outputs on other inputs. It computes in the task's dtype."""
        return np.asarray(_run(self.model, inputs.astype(self.batch.inputs.dtype)), np.float64)

    def target_error(self, outputs: Float[np.ndarray, "batch time out"]) -> float:
        """The relative error of outputs on `batch`. It is infinite for a classification task."""
        if not isinstance(self.task.objective, SquaredError):
            return np.inf
        return relative_error(outputs[self.scored], np.asarray(self.batch.targets)[self.scored])


@eqx.filter_jit
def _run(model: SequenceModel, inputs: Float[Any, "batch time in"]) -> Array:
    return jax.vmap(model)(inputs)


@contextmanager
def capability_test(predictor: Predictor, xs: Float[ArrayLike, "time in"], lack: str) -> Iterator:
    """Raise `NotApplicable`, with `lack` as the reason, if the block cannot trace the predictor.

    The plain call is traced first and unguarded, so that a bug in it is not reported as a lack.
    """
    jax.eval_shape(lambda xs: predictor(xs), xs)
    try:
        yield
    except (TypeError, ValueError, IndexError, AssertionError, NotImplementedError) as error:
        raise NotApplicable(f"{lack}: {summarise(error)}") from error


def require_reverse_mode(model: SequenceModel, xs: Float[ArrayLike, "time in"]) -> None:
    """Decline a model that `jax.grad` refuses, such as one with a `jax.lax.while_loop`."""
    with capability_test(model, xs, "the model has no reverse-mode derivative"):
        jax.eval_shape(jax.grad(lambda xs: model(xs).sum()), xs)


def require_length(model: SequenceModel, xs: Float[ArrayLike, "time in"], length: int) -> None:
    """Decline a model whose cache or position embedding is too short for this length."""
    with capability_test(model, xs, f"the model cannot read {length} positions"):
        jax.eval_shape(lambda xs: model(jnp.resize(xs, (length, xs.shape[1]))), xs)


def scale_for_model(count: int, model: SequenceModel) -> int:
    """`count` examples, or for a large model fewer, down to an eighth."""
    return math.ceil(count * np.clip(LARGE_MODEL / max(parameter_count(model), 1), 1 / 8, 1))


def map_in_batches(function: Callable[..., PyTree], *arguments: PyTree, size: int = 16) -> PyTree:
    """`jax.lax.map` with the last batch padded, since a shorter one is compiled separately."""
    count = len(jax.tree.leaves(arguments)[0])
    size = min(size, count or 1)
    padded = jax.tree.map(lambda x: x[np.arange(count + -count % size) % count], arguments)
    results = jax.lax.map(lambda example: function(*example), padded, batch_size=size)
    return jax.tree.map(lambda y: y[:count], results)
