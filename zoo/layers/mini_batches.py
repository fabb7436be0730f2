"""The parts of a layer whose state is a model that learns, in mini-batches, as it reads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from zoo._inputs import is_concrete, take_rows
from zoo.layers.norm import standardise

EPS = 1e-6


def slope(
    z: Float[Array, "time size"],
    scale: Float[Array, " size"],
    target: Float[Array, "time size"],
) -> Float[Array, "time size"]:
    """The gradient of `½ ‖scale ⊙ norm(z) - target‖²` with respect to `z`."""
    normed, factor = standardise(z, EPS)
    error = scale[None] * (scale[None] * normed - target)
    error -= error.mean(-1, keepdims=True) + normed * (error * normed).mean(-1, keepdims=True)
    return factor * error


def count_after(done: Int[ArrayLike, ""], time: int, batch: int) -> Int[ArrayLike, ""]:
    """How far into a mini-batch a scan ends. A NumPy count stays concrete, even under `jit`."""
    arrays: Any = jnp if isinstance(done, jax.Array) else np
    return arrays.asarray((arrays.asarray(done) + time) % batch, np.int32)


class Chunks(NamedTuple):
    """Positions laid out in chunks, each of which lies within one mini-batch.

    Attributes:
        sources: The position that each entry holds.
        is_real: `False` for the entries that only fill a chunk.
        places: Each entry's place in its mini-batch.
        ends: Whether a chunk completes its mini-batch.
        entries: The entry that holds each position.
        aligned: Whether the first position is known to be the first entry, as in training.
    """

    sources: Int[Array, "chunks length"]
    is_real: Bool[Array, "chunks length"]
    places: Int[Array, "chunks length"]
    ends: Bool[Array, " chunks"]
    entries: Int[Array, " time"]
    aligned: bool

    @classmethod
    def of(cls, time: int, batch: int, done: Int[ArrayLike, ""]) -> "Chunks":
        """For `time` positions, after `done` of a mini-batch of `batch`."""
        length, moved = (1, 0) if time == 1 else (batch, done)
        aligned = time == 1 or (is_concrete(done) and bool(done == 0))
        chunks = -(-(time if aligned else time + length - 1) // length)
        sources = jnp.arange(chunks * length, dtype=jnp.int32).reshape(chunks, length) - moved
        is_real, places = (sources >= 0) & (sources < time), (sources + done) % batch
        ends = is_real[:, -1] & (places[:, -1] == batch - 1)
        entries = jnp.arange(time, dtype=jnp.int32) + moved
        return cls(sources.clip(0, time - 1), is_real, places, ends, entries, aligned)

    def split(
        self, xs: Float[Array, "time heads size"]
    ) -> Float[Array, "chunks length heads size"]:
        """With zeros as the filling."""
        if self.aligned:
            padded = jnp.pad(xs, [(0, self.sources.size - len(xs)), (0, 0), (0, 0)])
            return padded.reshape(*self.sources.shape, *xs.shape[1:])
        rows = take_rows(xs, self.sources.reshape(-1)).reshape(*self.sources.shape, *xs.shape[1:])
        return jnp.where(self.is_real[..., None, None], rows, 0)

    def join(self, ys: Float[Array, "chunks length heads size"]) -> Float[Array, "time heads size"]:
        rows = jax.lax.collapse(ys, 0, 2)
        return rows[: len(self.entries)] if self.aligned else take_rows(rows, self.entries)
