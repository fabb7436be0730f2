"""Causal softmax attention with a cache."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.errors import ZooError, require_positive
from zoo.layers.gates import Linear
from zoo.layers.matrix_state import head_size
from zoo.model import SequenceModel, State


def rotate(x: Float[Array, "time heads size"], positions: Any) -> Float[Array, "time heads size"]:
    """Rotary positions (Su et al. 2021): channel `i` turns with channel `i + size // 2`."""
    half = x.shape[-1] // 2
    frequencies = 10_000.0 ** -(jnp.arange(half, dtype=x.dtype) / max(half, 1))
    angles = jnp.asarray(positions, x.dtype)[:, None, None] * frequencies[None, None]
    first, second, odd = jnp.split(x, [half, 2 * half], axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, odd], axis=-1)


class SoftmaxAttention(SequenceModel):
    """Multi-head causal attention with rotary positions. Its state is a cache and a count.

    Going past the cache's `capacity` is an error wherever the count is known. Where it is traced,
    outputs from that position on are NaN.
    """

    to_qkv: tuple[Linear, ...]
    to_out: Linear
    heads: int = eqx.field(static=True)
    capacity: int = eqx.field(static=True)

    def __init__(self, width: int, *, key: PRNGKeyArray, heads: int, capacity: int) -> None:
        head_size(width, heads)
        require_positive(capacity=capacity)
        *keys, out_key = jax.random.split(key, 4)
        query, key_map, value = (Linear(width, width, key=key, use_bias=True) for key in keys)
        # Attention starts almost uniform. From sharp random patterns, recall may never be found.
        self.to_qkv = (*jax.tree.map(lambda weight: 0.1 * weight, (query, key_map)), value)
        self.to_out = Linear(width, width, key=out_key)
        self.heads, self.capacity = heads, capacity

    @property
    def in_size(self) -> int:
        return len(self.to_out.weight)

    def init_state(self) -> State:
        cache = jnp.zeros((self.capacity, self.heads, self.in_size // self.heads), jnp.float32)
        # A NumPy count stays known under `jit`, which lets `scan` skip the cache's empty part.
        return cache, cache, np.zeros((), np.int32)

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        (*caches, count), time = state, len(xs)
        known = not isinstance(count, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]
        if (needed := time + (int(count) if known else 0)) > self.capacity:
            raise ZooError(
                f"{needed} positions do not fit the attention cache, whose capacity is "
                f"{self.capacity}. Raise the option capacity."
            )
        positions = count + jnp.arange(time, dtype=jnp.int32)
        q, k, v = (linear(xs).reshape(time, self.heads, -1) for linear in self.to_qkv)
        q, k = rotate(q, positions), rotate(k, positions)
        # Outside a trace, each new number of visible positions would compile anew.
        if known and (needed == time or isinstance(q, jax.core.Tracer)):  # pyright: ignore[reportAttributeAccessIssue]
            k, v = (
                jnp.concatenate([c[: needed - time], x])
                for c, x in zip(caches, (k, v), strict=True)
            )
            caches = [jnp.pad(x, [(0, self.capacity - needed), (0, 0), (0, 0)]) for x in (k, v)]
        else:
            k, v = caches = [
                c.at[positions].set(x, mode="drop") for c, x in zip(caches, (k, v), strict=True)
            ]
        visible = jnp.arange(len(k), dtype=jnp.int32)[None, None] <= positions[None, :, None]
        scores = jnp.einsum("thd,shd->hts", q * q.shape[-1] ** -0.5, k)
        ys = jnp.einsum("hts,shd->thd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)
        ys = self.to_out(ys.reshape(time, -1))
        if known:
            return (*caches, np.asarray(needed, np.int32)), ys
        return (*caches, count + time), jnp.where(positions[:, None] < self.capacity, ys, jnp.nan)
