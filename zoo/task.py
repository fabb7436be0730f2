"""The task contract: examples, objectives, and what a task may add to them."""

import abc
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real

from zoo.errors import ShapeError, ZooError
from zoo.model import SequenceModel

Predictor: TypeAlias = Callable[[Float[Array, "time in"]], Float[Array, "time out"]]
"""A function from one sequence of inputs to predictions: a model, or a baseline."""

Split: TypeAlias = Literal["validation", "test"]


class Example(eqx.Module):
    """One sequence. `weights` is 0 where a position is unscored.

    `inputs` is `(time, in_size)` rows, or `(time,)` token ids, which stand for one-hot rows.
    `targets` is `(time, out_size)` for `SquaredError`. For `CrossEntropy` it is `(time,)` class
    indices, or `(time, out_size)` probabilities.
    """

    inputs: Real[Array, "..."]
    targets: Real[Array, "..."]
    weights: Real[Array, "*batch time"]


class Objective(eqx.Module):
    """How predictions are scored."""

    maximised: ClassVar[tuple[str, ...]] = ("accuracy",)
    """The metrics of which more is better."""

    @abc.abstractmethod
    def __call__(
        self, predictions: Float[ArrayLike, "*position out"], targets: Real[ArrayLike, "..."]
    ) -> dict[str, Float[Array, "*position"]]:
        """Each metric at each position. Training minimises the one named `loss`."""

    def throughout(self) -> Mapping[str, str]:
        """Metrics of whole sequences: each is the share in which the one it names is always 1."""
        return {}


class SquaredError(Objective):
    """Half the squared error, averaged over outputs."""

    def __call__(
        self,
        predictions: Float[ArrayLike, "*position out"],
        targets: Real[ArrayLike, "*position out"],
    ) -> dict[str, Float[Array, "*position"]]:
        return {"loss": 0.5 * jnp.square(jnp.subtract(predictions, targets)).mean(-1)}


class CrossEntropy(Objective):
    """Cross-entropy in nats, and accuracy, of predictions that are logits.

    A tie for the largest logit earns its share, so a uniform prediction scores exactly chance.
    A target that names no class has the loss NaN, so that it cannot pass for a right answer.
    """

    def __call__(
        self, predictions: Float[ArrayLike, "*position out"], targets: Real[ArrayLike, "..."]
    ) -> dict[str, Float[Array, "*position"]]:
        predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
        # From the largest logit, so that a loss near zero keeps its digits.
        logits = predictions - jax.lax.stop_gradient(predictions.max(-1, keepdims=True))
        log_total, best = jnp.log(jnp.exp(logits).sum(-1)), (logits == 0).astype(logits.dtype)
        if targets.ndim < predictions.ndim:
            sound = (targets >= 0) & (targets.astype(jnp.int32) < predictions.shape[-1])
            labels = jnp.where(sound, targets, 0).astype(jnp.int32)[..., None]
            chosen = jnp.take_along_axis(logits, labels, -1)[..., 0]
            loss, hits = log_total - chosen, (chosen == 0).astype(logits.dtype)
        else:
            sound = (targets > 0).any(-1) & (targets >= 0).all(-1)
            loss = (targets * jnp.where(targets > 0, log_total[..., None] - logits, 0)).sum(-1)
            hits = (targets * best).sum(-1)
        return {"loss": jnp.where(sound, loss, jnp.nan), "accuracy": hits / best.sum(-1)}


@dataclass(frozen=True, eq=False)
class Automaton:
    """A deterministic machine that starts in state 0, and answers by the state that it is in.

    Attributes:
        transitions: The state after each state and token, or -1 where that token cannot come.
        outputs: Each state's answer, or -1 where none is asked for.
    """

    transitions: Int[np.ndarray, "states tokens"]
    outputs: Int[np.ndarray, " states"]

    def run(self, tokens: Iterable[int]) -> list[int]:
        """The answer after each token."""
        state, answers = 0, []
        for token in tokens:
            known = 0 <= token < self.transitions.shape[1]
            if not known or (state := self.transitions[state, token]) < 0:
                raise ZooError(f"the token {token} cannot come at position {len(answers)}.")
            answers.append(int(self.outputs[state]))
        return answers


class _Absent:
    """`None` on a task that leaves the member out. A subclass's field takes no default from it."""

    def __get__(self, task: Any, _owner: Any = None) -> Any:
        if task is None:
            raise AttributeError
        return None


class Task(eqx.Module):
    """A distribution over examples.

    A subclass gives `in_size`, `out_size` and `objective` (as fields, class attributes or
    properties) and writes `sample`. The other members are optional.
    """

    in_size: eqx.AbstractVar[int]
    out_size: eqx.AbstractVar[int]
    objective: eqx.AbstractVar[Objective]

    scored_suffix = cast(Any, _Absent())
    """Only this many trailing positions count, so the rest are never computed."""

    max_scored = cast(Any, _Absent())
    """At most this many positions count, wherever they fall. Only those get a readout."""

    held_out_size = cast(Any, _Absent())
    """The number of scored positions in a held-out set, unless a run asks for another."""

    position_label = cast(Any, _Absent())
    """Plot the loss at each position, with this label on the axis."""

    input_names = cast(Any, _Absent())
    """What analysis calls each input in a polynomial."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> Example:
        """Draw one example. This is traced: it runs on the device, under `jit` and `vmap`."""

    def sample_ids(self, key: PRNGKeyArray) -> Example:
        """The example of `sample` with ids for inputs, where `sample` returns one-hot rows."""
        return self.sample(key)

    def split_size(self, split: Split) -> int | None:
        """How many examples a finite task holds out in this split. Others return `None`.

        `sample` then draws from the training part alone, which must not overlap either split.
        """
        return None

    def split_example(self, split: Split, index: Int[Array, ""]) -> Example:
        """One of the examples of a split. This is traced, as `sample` is."""
        raise NotImplementedError("a task with split_size must also write split_example.")

    def for_scoring(self, changed: Mapping[str, Any]) -> "Task | None":
        """The task that scores a model trained on this finite task, when these options change.

        Given another file, it has all of that file as its test split, and keeps this task's
        baselines and validation split. `None` asks for a task built anew from the options.
        """
        return None

    def summary(self) -> str | None:
        """What the task has read from a user's data, which is printed before training."""
        return None

    def baselines(self) -> Mapping[str, Predictor]:
        """Functions from inputs to predictions, by name, which are scored beside the model."""
        return {}

    def reference(self) -> SequenceModel | None:
        """The attention layer that solves the task, which analysis compares with."""
        return None

    def automaton(self) -> Automaton | None:
        """The finite machine that gives the answers from the token ids, if there is one."""
        return None

    def offers(self, inputs: Float[Array, "time in"]) -> Int[Array, " time"] | None:
        """In a task of recall, the answer that each position offers, or -1 where it offers none."""
        return None

    def demonstration(self, inputs: Float[Array, "time in"]) -> tuple[Array, Array, Array] | None:
        """In a task of regression, the `xs` and `ys` shown and the query at the last position.

        They have shapes `(pairs, size)`, `(pairs, out_size)` and `(size,)`, and are slices of the
        inputs, so that the same function also picks out their gradients.
        """
        return None

    def training_defaults(self) -> Mapping[str, Mapping[str, Any]]:
        """For the recipes `general` and `paper`, the fields of `Stage` that this task changes.

        They hold for every model, so comparisons stay fair. An entry `caching` changes `general`
        further for a model whose whole state is a cache, as that of softmax attention is.
        """
        return {}


def validate_example(task: Task, example: Example) -> None:
    """Refuse an example, or its `eval_shape`, that does not fit the task's sizes and objective."""
    if not isinstance(example, Example):
        raise ShapeError(f"sample must return a zoo.Example, not {type(example).__name__}.")
    if not isinstance(task.objective, Objective):
        raise ShapeError("objective must be an instance, such as zoo.SquaredError().")
    time = example.inputs.shape[0] if example.inputs.shape else 0
    classes = isinstance(task.objective, CrossEntropy) and example.targets.ndim == 1
    ids = has_ids(example)
    expected = {"inputs": (time,) if ids else (time, task.in_size), "weights": (time,)}
    if isinstance(task.objective, SquaredError | CrossEntropy):
        expected["targets"] = (time,) if classes else (time, task.out_size)
    for name, shape in expected.items():
        if (found := getattr(example, name).shape) != shape:
            raise ShapeError(f"an example's {name} must have shape {shape}, not {found}.")
    if not time or not (ids or jnp.issubdtype(example.inputs.dtype, jnp.floating)):
        raise ShapeError("an example's inputs must be floating-point rows, or integer token ids.")
    for name, count in (("scored_suffix", scored_suffix(task)), ("max_scored", task.max_scored)):
        if count is not None and not (isinstance(count, int) and 1 <= count <= time):
            raise ShapeError(f"{name} must be a count from 1 to {time}, not {count}.")
    if classes and not jnp.issubdtype(example.targets.dtype, jnp.integer):
        raise ShapeError(f"class indices must be integers, not {example.targets.dtype}.")


def has_ids(example: Example) -> bool:
    """Whether the inputs of an example, or of a batch, are token ids."""
    integer = jnp.issubdtype(example.inputs.dtype, jnp.integer)
    return bool(integer) and example.inputs.ndim == example.weights.ndim


def with_rows(task: Task, example: Example) -> Example:
    """The example, or batch, with one-hot rows in place of any ids."""
    if not has_ids(example):
        return example
    rows = jax.nn.one_hot(example.inputs.astype(jnp.int32), task.in_size)
    return eqx.tree_at(lambda example: example.inputs, example, rows)


def sampler(task: Task) -> Callable[[PRNGKeyArray], Example]:
    """`sample_ids`, unless a subclass has since changed what `sample` draws."""
    return task.sample_ids if _speaks_for(task, "sample_ids") else task.sample


def max_scored(task: Task) -> int | None:
    """The task's `max_scored`, unless a subclass has since changed what `sample` draws."""
    return task.max_scored if _speaks_for(task, "max_scored") else None


def _speaks_for(task: Task, member: str) -> bool:
    """Whether a member is declared in the class that writes `sample`, or in one below it."""
    for kind in type(task).__mro__:
        if member in vars(kind) or member in inspect.get_annotations(kind):
            return True
        if vars(kind).keys() & {"sample", "sample_ids"}:
            break
    return False


def is_finite(task: Task) -> bool:
    """Whether the task has splits of its own."""
    return task.split_size("test") is not None


def scored_suffix(task: Task) -> int | None:
    """How many trailing positions count, or `None` if any may."""
    suffix = task.scored_suffix
    return suffix() if callable(suffix) else suffix  # pyright: ignore[reportReturnType]


def sequence_length(task: Task) -> int:
    """The number of positions in an example."""
    return eqx.filter_eval_shape(lambda: sampler(task)(jax.random.key(0))).inputs.shape[0]


def baselines(task: Task) -> dict[str, Predictor]:
    """The task's baselines, if it has any."""
    return dict(task.baselines())


def reference(task: Task) -> SequenceModel | None:
    """The attention layer that solves the task, if it names one."""
    return task.reference()
