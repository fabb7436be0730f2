"""A model's state as one row of numbers, and the named parts of that row."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo.hooks import Layered
from zoo.model import SequenceModel, State


class Part(NamedTuple):
    """One floating-point array of a state. A complex one has its real values first."""

    layer: str
    name: str
    columns: slice

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start


def flatten(state: State) -> Float[Array, " state"]:
    leaves = [leaf.ravel() for leaf in jax.tree.leaves(state) if eqx.is_inexact_array(leaf)]
    halves = [(x.real, x.imag) if jnp.iscomplexobj(x) else (x,) for x in leaves]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *(x for pair in halves for x in pair)])


def unflatten(row: Float[Array, " state"], like: State) -> State:
    """`like`, with the row's values in its floating-point arrays."""
    taken = 0

    def take(leaf: Any) -> Any:
        nonlocal taken
        if not eqx.is_inexact_array(leaf):
            return leaf
        count = 1 + jnp.iscomplexobj(leaf)
        halves = row[taken : (taken := taken + count * leaf.size)].reshape(count, *leaf.shape)
        return (jax.lax.complex(*halves) if count == 2 else halves[0]).astype(leaf.dtype)

    return jax.tree.map(take, like)


def state_parts(model: SequenceModel) -> list[Part]:
    """In the order of `flatten`. Each is named by its layer, its place there and its shape."""
    state, parts, start = model.init_state(), [], 0
    layers = (
        zip(model.layer_names(), state, strict=True)
        if isinstance(model, Layered)
        else [("", state)]
    )
    for layer, own in layers:
        for path, leaf in jax.tree.leaves_with_path(own):
            if size := len(jax.eval_shape(flatten, leaf)) if eqx.is_inexact_array(leaf) else 0:
                shape = "×".join(map(str, leaf.shape)) or "1"
                name = f"{layer} state{jax.tree_util.keystr(path)} ({shape})".lstrip()
                parts.append(Part(layer, name, slice(start, start := start + size)))
    return parts
