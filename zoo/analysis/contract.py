"""What an analysis is: a function from a `Subject` to a `Finding`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Real
from matplotlib.figure import Figure

from zoo.analysis.applicability import NotApplicable
from zoo.model import SequenceModel
from zoo.models import LinearAttention
from zoo.models.reduction import relative_error
from zoo.task import Example, SquaredError, Task, reference, sequence_length, with_rows
from zoo.training.batches import draw_compact
from zoo.training.compiling import run_once

T = TypeVar("T")

MAX_ATTENTION_INPUTS = 64
"""Comparing with a layer takes the square of this many values at each position."""


@dataclass(frozen=True)
class Finding:
    """What one analysis found.

    Attributes:
        values: Keys of the seed's JSON. A plugin's all go under its own name.
        words: What it shows, in a sentence or a few.
        figures: By name, a function that draws a titled figure.
        decisive: Whether the words say which algorithm this is, and so belong in the verdict.
        lacks: Why some of it does not apply.
    """

    values: Mapping[str, Any] = field(default_factory=dict)
    words: str = ""
    figures: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)
    decisive: bool = False
    lacks: str | None = None


@dataclass(frozen=True, eq=False)
class Subject:
    """A model on a task, and fresh examples of that.

    Attributes:
        untrained: The same model as it was built, for comparison, if that is known.
    """

    model: SequenceModel
    task: Task
    key: PRNGKeyArray
    untrained: SequenceModel | None = None
    _known: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def examples(self, count: int) -> Example:
        """A batch, with token ids if the task has those."""
        return run_once(draw_compact)(self.task, self.key, count)

    def once(self, work: Callable[["Subject"], T]) -> T:
        """`work(self)`, computed once for all the analyses that need it."""
        if work not in self._known:
            self._known[work] = work(self)
        return self._known[work]

    def if_applicable(self, work: Callable[["Subject"], T]) -> T | None:
        """The same, or `None` where that does not apply."""
        try:
            return self.once(work)
        except NotApplicable:
            return None

    @functools.cached_property
    def length(self) -> int:
        return sequence_length(self.task)

    @functools.cached_property
    def batch(self) -> Example:
        """About 8,000 positions, as rows."""
        return with_rows(self.task, self.examples(max(20, min(1024, 8192 // self.length))))

    @functools.cached_property
    def inputs(self) -> Float[np.ndarray, "batch time in"]:
        return np.asarray(self.batch.inputs, np.float64)

    @functools.cached_property
    def scored(self) -> Bool[np.ndarray, "batch time"]:
        return np.asarray(self.batch.weights) != 0

    @functools.cached_property
    def outputs(self) -> Float[np.ndarray, "batch time out"]:
        return self.run(self.inputs)

    def run(
        self, inputs: Float[np.ndarray, "batch time in"]
    ) -> Float[np.ndarray, "batch time out"]:
        return np.asarray(_run(self.model, inputs.astype(self.batch.inputs.dtype)), np.float64)

    def miss(self, outputs: Float[np.ndarray, "batch time out"]) -> float:
        """How far outputs are from the targets, relative to those; infinite for classification."""
        if not isinstance(self.task.objective, SquaredError):
            return np.inf
        return relative_error(outputs[self.scored], np.asarray(self.batch.targets)[self.scored])

    def attention(self) -> LinearAttention:
        """The task's own attention layer."""
        if not isinstance(layer := reference(self.task), LinearAttention):
            raise NotApplicable("the task names no linear attention layer to compare with.")
        if layer.in_size > MAX_ATTENTION_INPUTS:
            raise NotApplicable(
                f"this takes an attention layer of at most {MAX_ATTENTION_INPUTS} inputs, and the "
                f"task's has {layer.in_size}."
            )
        return layer


@eqx.filter_jit
def _run(
    model: SequenceModel, inputs: Real[Any, "batch time in"]
) -> Float[Array, "batch time out"]:
    return jax.vmap(model)(inputs)
