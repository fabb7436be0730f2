"""What a model is called with: rows or token ids, a state, masks and positions, all checked.

An index outside its range is an error where its value is known. Where it is traced nothing can be
raised, so it gives NaN.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from zoo.errors import ShapeError, ZooError


def is_inexact(leaf: Any) -> bool:
    """Whether this is a real or complex floating-point array, or stands for one."""
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def is_ids(value: Any, ndim: int = 1) -> bool:
    """Whether this is an integer array of that many axes."""
    return eqx.is_array(value) and value.ndim == ndim and jnp.issubdtype(value.dtype, jnp.integer)


def check_input(model: Any, name: str, value: Any, *, sequence: bool) -> Any:
    """A sequence of rows or ids, or one position of it, if it has such a shape."""
    if not sequence and type(value) is int:
        value = np.asarray(value)
    width = getattr(model, "in_size", "in_size")
    rows, ids = (f"(time, {width})", "ids of shape (time,)") if sequence else (f"({width},)", "id")
    must = (
        f"{type(model).__name__}: argument '{name}' must be a floating-point array of shape "
        f"{rows} or {'' if sequence else 'one '}integer {ids}"
    )
    if not eqx.is_array(value):
        raise ShapeError(f"{must}, but is a {type(value).__name__}.")
    integer = jnp.issubdtype(value.dtype, jnp.integer)
    ndim = int(sequence) + (not integer)
    if not integer and not jnp.issubdtype(value.dtype, jnp.floating):
        hint = ""
    elif value.ndim != ndim:
        hint = " Use jax.vmap for a batch." if value.ndim > ndim else ""
    elif not integer and isinstance(width, int) and value.shape[-1] != width:
        hint = ""
    elif value.ndim and value.shape[0] == 0:
        hint = " A sequence needs at least one position."
    else:
        return value
    raise ShapeError(f"{must}, but is {value.dtype} of shape {value.shape}.{hint}")


def check_mask(name: str, mask: Any, length: int, *, default: bool) -> Bool[ArrayLike, " time"]:
    """The mask as an array, which stays known under `jit` if it is."""
    if mask is None:
        return np.full(length, default)
    mask = np.asarray(mask) if all(map(_known, jax.tree.leaves(mask))) else jnp.asarray(mask)
    if mask.shape != (length,) or mask.dtype != bool:
        raise ShapeError(
            f"argument '{name}' must be a boolean array of shape {(length,)}, "
            f"but is {mask.dtype} of shape {mask.shape}."
        )
    return mask


def check_positions(positions: Any, length: int) -> Int[Array, " scored"]:
    """Indices into a sequence of this length."""
    if not is_ids(positions) or not len(positions):
        found = f"a {type(positions).__name__}"
        if eqx.is_array(positions):
            found = f"{positions.dtype} of shape {positions.shape}"
        raise ShapeError(
            "argument 'positions' must be an integer array of shape (scored,), with at least one "
            f"entry, but is {found}."
        )
    return _indices("position", positions, length)


def check_ids(model: Any, ids: Any, size: int, valid: Any = True) -> Int[Array, " time"]:
    """Token ids below `size`. Where `valid` is false, an id may be anything."""
    return _indices(f"{type(model).__name__}: token id", ids, size, valid)


def vocabulary_size(model: Any, otherwise: int | None = None) -> int:
    """How many tokens the model tells apart: its `in_size`, if it has one."""
    size = getattr(model, "in_size", otherwise)
    if not isinstance(size, int | np.integer):
        raise ShapeError(
            f"{type(model).__name__} has no in_size, so token ids cannot be made into rows for it. "
            "Give it that attribute, or pass floating-point one-hot rows."
        )
    return int(size)


def in_range(indices: Int[Array, " count"], size: int) -> Bool[Array, " count"]:
    """Where an index is one of 0 to `size - 1`."""
    return (indices >= 0) & (indices < size)


def one_hot(ids: Int[Array, " time"], size: int) -> Float[Array, "time size"]:
    """The row that each id stands for, or NaN for an id that is out of range."""
    return nan_unless(in_range(ids, size), jax.nn.one_hot(ids, size, dtype=jnp.float32))


def nan_unless(fine: Bool[Array, " time"], rows: Array) -> Array:
    """The rows, with NaN for each that is not fine."""
    return jnp.where(fine.reshape(-1, *[1] * (rows.ndim - 1)), rows, jnp.nan)


def take_rows(rows: ArrayLike, indices: Int[Array, " count"]) -> Array:
    """`rows[indices]`, and NaN for an index that is out of range."""

    def take(rows: Array, indices: Int[Array, " count"]) -> Array:
        return rows.at[indices].get(mode="fill", wrap_negative_indices=False)

    rows = jnp.asarray(rows)
    by_index, by_row = jax.typeof(indices).sharding, jax.typeof(rows).sharding
    for mesh in (by_index.mesh, by_row.mesh):
        if mesh.explicit_axes:  # JAX does not infer how a gather, or its gradient, is split.
            placed = jax.NamedSharding(mesh, jax.P(*by_index.spec, *by_row.spec[1:]))
            placing: Any = jax.sharding.auto_axes(take, out_sharding=placed)
            return placing(rows, indices)
    return take(rows, indices)


def prepare(model: Any, state: Any, xs: Any) -> tuple[Any, Any, Any]:
    """The model, the checked state and the inputs, in the one floating-point type of the scan."""
    expected, found = (jax.tree.map(np.shape, tree) for tree in (model.init_state(), state))
    if expected != found:
        raise ShapeError(
            f"{type(model).__name__}: argument 'state' must have the shapes of init_state(), "
            f"{expected}, but has {found}."
        )
    dtypes = {leaf.dtype for leaf in jax.tree.leaves((model, state, xs)) if is_inexact(leaf)}
    wide = jax.config.jax_enable_x64 and dtypes & {np.dtype("float64"), np.dtype("complex128")}  # pyright: ignore[reportAttributeAccessIssue]

    def promote(leaf: Any) -> Any:
        if not is_inexact(leaf):
            return leaf
        if jnp.iscomplexobj(leaf):
            return jnp.asarray(leaf, jnp.complex128 if wide else jnp.complex64)
        return jnp.asarray(leaf, jnp.float64 if wide else jnp.float32)

    if narrow := [dtype for dtype in dtypes if dtype.itemsize < (8 if wide else 4)]:
        model = jax.tree.map(
            lambda x: promote(x) if is_inexact(x) and x.dtype in narrow else x, model
        )
    state, xs = jax.tree.map(promote, state), promote(xs)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, a loop's state must vary over the same devices as all that it reads.
        arrays = [x for x in jax.tree.leaves((model, state, xs)) if isinstance(x, jax.Array)]
        never = jnp.any(jnp.array([jnp.zeros_like(x, bool, shape=()) for x in arrays], bool))
        state = jax.tree.map(lambda x: jnp.where(never, x, x) if is_inexact(x) else x, state)
    return model, state, xs


def _indices(what: str, indices: Any, size: int, valid: Any = True) -> Int[Array, " count"]:
    if _known(indices) and _known(valid):
        values = np.asarray(indices)
        if len(bad := values[((values < 0) | (values >= size)) & valid]):
            raise ZooError(f"{what} {bad[0]} is outside the range 0 to {size - 1}.")
    # A narrow type such as uint8 cannot hold the size that it is compared with.
    return jnp.asarray(indices, jnp.int32 if indices.dtype.itemsize < 8 else None)


def _known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]
