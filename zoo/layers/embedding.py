"""From rows or token ids to the backbone's width and, with tied weights, back."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from zoo._inputs import take_rows
from zoo.layers.gates import Linear, random_weight, with_constant
from zoo.ops import project

Inputs = Float[Array, "time in"] | Int[Array, " time"]


class TiedEmbedding(eqx.Module):
    """One vector for each token, which both stands for it and scores it as an output.

    The entries start with deviation `1/√width`, which gives the logits of a normalised state a
    deviation of 1. `Stack` keeps the input's own logit from standing out.
    """

    weight: Float[Array, "vocabulary width"]

    def __init__(self, vocabulary: int, width: int, *, key: PRNGKeyArray) -> None:
        self.weight = random_weight(key, vocabulary, width)

    def logits(self, hs: Float[Array, "time width"]) -> Float[Array, "time vocabulary"]:
        """The product of each state with each token's vector."""
        return project(hs, self.weight)


def embed(embedding: Linear | TiedEmbedding, xs: Inputs) -> Float[Array, "time width"]:
    """Multiply rows into the embedding, or look ids up in it. A `Linear` one reads `[x; 1]`."""
    weight = embedding.weight
    if isinstance(embedding, TiedEmbedding):
        return _rows(weight, xs) if xs.ndim == 1 else xs @ weight
    if xs.ndim == 1:
        return _rows(weight[:, :-1].T, xs) + weight[None, :, -1]
    return embedding(with_constant(xs))


def _rows(
    table: Float[ArrayLike, "vocabulary width"], ids: Int[Array, " time"]
) -> Float[Array, "time width"]:
    rows = take_rows(table, ids)
    return rows if rows.dtype.itemsize >= 4 else rows.astype(jnp.float32)
