"""The backbone's embedding of feature vectors or token ids."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from zoo._inputs import take_rows
from zoo.layers.linear import Linear, random_weight, with_constant
from zoo.ops import project

Inputs = Float[Array, "time in"] | Int[Array, " time"]


class TiedEmbedding(eqx.Module):
    """One vector for each token, used both as its embedding and as its readout weights.

    The entries are initialised with variance `1 / width`, which gives the logits of a normalised
    state a variance of 1.
    """

    weight: Float[Array, "vocabulary width"]

    def __init__(self, vocabulary: int, width: int, *, key: PRNGKeyArray) -> None:
        self.weight = random_weight(key, vocabulary, width)

    def logits(self, hs: Float[Array, "time width"]) -> Float[Array, "time vocabulary"]:
        """The product of each state with each token's vector."""
        return project(hs, self.weight)


def embed(embedding: Linear | TiedEmbedding, xs: Inputs) -> Float[Array, "time width"]:
    """Embed vectors by a product, and ids by a lookup. A `Linear` embedding reads `[x; 1]`."""
    weight = embedding.weight
    if isinstance(embedding, TiedEmbedding):
        return _look_up(weight, xs) if xs.ndim == 1 else xs @ weight
    if xs.ndim == 1:
        return _look_up(weight[:, :-1].T, xs) + weight[None, :, -1]
    return embedding(with_constant(xs))


def _look_up(
    table: Float[ArrayLike, "vocabulary width"], ids: Int[Array, " time"]
) -> Float[Array, "time width"]:
    rows = take_rows(table, ids)
    return rows if rows.dtype.itemsize >= 4 else rows.astype(jnp.float32)
