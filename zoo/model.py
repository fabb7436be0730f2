"""The model contract, and what follows from it for every model."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, no_type_check

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from zoo._inputs import (
    check_ids,
    check_input,
    check_mask,
    check_positions,
    in_range,
    is_ids,
    is_inexact,
    nan_unless,
    one_hot,
    prepare,
    take_rows,
    vocabulary_size,
)
from zoo.hooks import Caching, Gathering, Selecting, Spectral, Stochastic, parts

T = TypeVar("T")

State: TypeAlias = Any
"""Any pytree of arrays whose structure and shapes stay the same from step to step."""

Inputs: TypeAlias = Float[ArrayLike, "time in"] | Int[ArrayLike, " time"]
"""A sequence: rows of features, or token ids that stand for one-hot rows."""


class SequenceModel(eqx.Module):
    """A causal, deterministic map from one unbatched sequence to another.

    A subclass writes `init_state` and `scan`. Before its `scan` runs, the arguments are checked
    (the input width too, if the model has an `in_size`). Inputs, state and weights are brought to
    one floating-point type: the widest among them, and at least float32.

    A caller may pass integer token ids of shape `(time,)` to any model that has an `in_size`, and
    `scan` then gets their one-hot rows. An id outside 0 to `in_size - 1` is an error where its
    value is known, and gives NaN where it is traced.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "scan" in vars(cls):
            cls.scan = _checked(vars(cls)["scan"])

    @abc.abstractmethod
    def init_state(self) -> State:
        """The state before the first input."""

    @abc.abstractmethod
    def scan(
        self, state: State, xs: Float[Array, "time in"]
    ) -> tuple[State, Float[Array, "time out"]]:
        """Run from `state` over `xs`; return the final state and every output."""

    @no_type_check  # Checked below, with a message that has both shapes.
    def __call__(self, xs: Inputs) -> Float[Array, "time out"]:
        """The outputs for a whole sequence, from the initial state."""
        return self.scan(self.init_state(), xs)[1]

    @no_type_check
    def step(
        self, state: State, x: Float[ArrayLike, " in"] | Int[ArrayLike, ""]
    ) -> tuple[State, Float[Array, " out"]]:
        """Advance by one input; return the new state and the output."""
        state, ys = self.scan(state, check_input(self, "x", x, sequence=False)[None])
        return state, ys[0]


if TYPE_CHECKING:
    # To a static checker these declare a field; any other call would count as a default value.
    recurrent_field = eqx.field
    frozen_field = eqx.field
else:

    def recurrent_field(**kwargs: Any) -> Any:
        """Mark a field as a recurrence parameter: no weight decay, and its own learning rate."""
        return eqx.field(metadata={**kwargs.pop("metadata", {}), "recurrent": True}, **kwargs)

    def frozen_field(**kwargs: Any) -> Any:
        """Mark a field whose arrays are saved, but never updated, decayed or counted."""
        return eqx.field(metadata={**kwargs.pop("metadata", {}), "frozen": True}, **kwargs)


def recurrent_mask(tree: PyTree) -> PyTree:
    """A tree like `tree` that is `True` at the leaves under a `recurrent_field`."""
    return jax.tree.structure(tree).unflatten(_marks(tree, "recurrent"))


def frozen_mask(tree: PyTree) -> PyTree:
    """A tree like `tree` that is `True` at the leaves under a `frozen_field`."""
    return jax.tree.structure(tree).unflatten(_marks(tree, "frozen"))


def trainable(model: PyTree) -> PyTree:
    """A filter for `eqx.partition`: `True` at the floating-point arrays that are not frozen.

    The model may be an `eval_shape` of one.
    """
    return jax.tree.map(
        lambda leaf, frozen: is_inexact(leaf) and not frozen, model, frozen_mask(model)
    )


def parameter_count(model: PyTree) -> int:
    """The number of trainable values in a model, or in its `eval_shape`."""
    leaves = zip(jax.tree.leaves(model), _marks(model, "frozen"), strict=True)
    return sum(leaf.size for leaf, frozen in leaves if is_inexact(leaf) and not frozen)


def _marks(node: Any, mark: str, inside: bool = False) -> Iterator[bool]:
    """For each leaf in order, whether a field above it has the mark."""
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    marked = {field.name for field in fields if field.metadata.get(mark)}
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        if path:
            yield from _marks(child, mark, inside or getattr(path[0], "name", None) in marked)
        else:
            yield inside


def state_size(model: SequenceModel, length: int) -> int:
    """How many values the model carries on from a sequence of this length."""

    def values(part: Any) -> int:
        state = eqx.filter_eval_shape(lambda part: part.init_state(), part)
        return sum(map(np.size, jax.tree.leaves(state)))

    return values(model) + sum(part.held(length) - values(part) for part in parts(model, Caching))


def on_device(model: T) -> T:
    """The model with any NumPy arrays in it as JAX arrays."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, model)


def spectral_radius(model: SequenceModel) -> float | None:
    """The largest eigenvalue modulus of the model's `Spectral` parts, or `None` without any."""
    radii = [np.abs(part.eigenvalues()).max() for part in on_device(parts(model, Spectral))]
    return float(max(radii)) if radii else None


def has_dropout(model: Any) -> bool:
    """Whether `with_dropout` changes the model: whether any `Stochastic` part is random."""
    return any(part.is_random() for part in parts(model, Stochastic))


def with_dropout(model: T, key: PRNGKeyArray) -> T:
    """The model as it runs on one training example: each `Stochastic` part has a key of its own.

    A model without dropout is returned as it is.
    """
    if not has_dropout(model):
        return model
    keys = iter(jax.random.split(key, len(parts(model, Stochastic))))
    return _map_stochastic(lambda part: part.with_key(next(keys)), model)


@no_type_check
def as_inputs(model: SequenceModel, inputs: Inputs, in_size: int | None = None) -> Inputs:
    """The sequence as the model's own `scan` wants it: ids only if it gathers, and else rows.

    Args:
        model: The model to run.
        inputs: Rows, which are returned as they are, or token ids.
        in_size: The number of tokens, for a model that has no `in_size`.
    """
    if not is_ids(inputs) or _gathers(model):
        return inputs
    size = vocabulary_size(model, in_size)
    return one_hot(check_ids(model, inputs, size), size)


@no_type_check
def outputs_at(
    model: SequenceModel,
    inputs: Inputs,
    positions: Int[ArrayLike, " scored"],
    in_size: int | None = None,
) -> Float[Array, "scored out"]:
    """`model(inputs)[positions]`, without the readout at other positions where the model allows.

    Args:
        model: The model to run.
        inputs: A whole sequence of rows or token ids. A traced id that is out of range makes
            every output NaN, wherever it stands.
        positions: Indices from 0 to `time - 1`, in any order. A traced one outside gives NaN.
        in_size: The number of tokens, for a model that has no `in_size`.
    """
    inputs = check_input(model, "inputs", inputs, sequence=True)
    positions = check_positions(positions, len(inputs))
    xs, readable = _read(model, inputs, in_size=in_size)
    fine = in_range(positions, len(xs)) & (readable is None or readable.all())
    outputs = None
    if isinstance(model, Selecting):
        model, state, xs = prepare(model, model.init_state(), xs)
        outputs = model.scan_at(state, xs, positions)
    if outputs is None:
        outputs = take_rows(model.scan(model.init_state(), xs)[1], positions)
    return nan_unless(fine, outputs)


@no_type_check
def scan_masked(
    model: SequenceModel,
    state: State,
    xs: Inputs,
    valid: Bool[ArrayLike, " time"] | None = None,
    reset: Bool[ArrayLike, " time"] | None = None,
) -> tuple[State, Float[Array, "time out"]]:
    """Scan any model over a sequence with padding or episode boundaries.

    Args:
        model: The model to run.
        state: The state before the first position.
        xs: Rows or token ids. Padding may hold anything, NaN or an id out of range included.
        valid: Where `False`, the input is ignored, the state kept and the output zero.
        reset: Where `True`, the state returns to `init_state()` before the input is read.
    """
    if valid is None and reset is None:
        return model.scan(state, xs)
    xs = check_input(model, "xs", xs, sequence=True)
    valid = check_mask("valid", valid, len(xs), default=True)
    reset = check_mask("reset", reset, len(xs), default=False)
    xs, readable = _read(model, xs, valid=valid)
    model, state, xs = prepare(model, state, xs)
    _, initial, _ = prepare(model, model.init_state(), xs)

    def choose(condition, first, second):  # noqa: ANN001, ANN202
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)

    def advance(state, position):  # noqa: ANN001, ANN202
        index, x, is_valid, is_reset = position
        state = choose(is_reset, initial, state)
        # Masking the result alone would let a NaN in the padding into the gradients.
        new_state, y = _at_position(model, index).step(state, jnp.where(is_valid, x, 0))
        return choose(is_valid, new_state, state), jnp.where(is_valid, y, 0)

    positions = (jnp.arange(len(xs), dtype=jnp.uint32), xs, valid, reset)
    # Choosing between equals places every leaf, counts included, on the devices of the inputs.
    state = choose(valid[0] & reset[0] & jnp.any(xs[0]), state, state)
    state, ys = jax.lax.scan(advance, state, positions)
    return state, ys if readable is None else nan_unless(readable | ~valid, ys)


def _at_position(model: T, index: UInt32[Array, ""]) -> T:
    """The model with the index folded into the keys of its `Stochastic` parts."""

    def fold_in(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            keys = leaf.reshape(-1)
        elif leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,):  # From `jax.random.PRNGKey`.
            keys = leaf.reshape(-1, 2)
        else:
            return leaf
        return jax.vmap(jax.random.fold_in, (0, None))(keys, index).reshape(leaf.shape)

    return _map_stochastic(lambda part: jax.tree.map(fold_in, part), model)


def _map_stochastic(change: Callable[[Any], Any], model: T) -> T:
    if not has_dropout(model):
        return model
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, Stochastic) else node,
        model,
        is_leaf=lambda node: isinstance(node, Stochastic),
    )


def _checked(scan: Callable[..., Any]) -> Any:
    @functools.wraps(scan)
    def checked(self: SequenceModel, state: State, xs: Any, *args: Any, **kwargs: Any) -> Any:
        xs, readable = _read(self, check_input(self, "xs", xs, sequence=True))
        result = scan(*prepare(self, state, xs), *args, **kwargs)
        if readable is None or is_ids(xs):
            return result
        # A row of NaN is not enough, since a model may lose it in a comparison or an argmax.
        return result[0], nan_unless(readable, result[1])

    return checked


def _read(
    model: SequenceModel, xs: Any, *, in_size: int | None = None, valid: Any = True
) -> tuple[Any, Bool[Array, " time"] | None]:
    """What the model's own `scan` gets and, for ids, which of them are in range."""
    if not is_ids(xs):
        return xs, None
    size = vocabulary_size(model, in_size)
    ids = check_ids(model, xs, size, valid)
    return ids if _gathers(model) else one_hot(ids, size), in_range(ids, size)


def _gathers(model: SequenceModel) -> bool:
    return isinstance(model, Gathering) and model.gathers()
