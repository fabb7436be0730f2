"""Gated RNNs that equal a linear attention layer exactly.

Units with λ = 1 add up products of inputs, units with λ = 0 hold the query (one branch of their
gate reads the constant 1), the output gate multiplies the two, and the readout sums.
"""

from typing import Literal, TypeAlias, get_args

import numpy as np
import scipy.linalg
from jaxtyping import Float

from zoo._typing import typed
from zoo.analysis.weights import FORGET, KEEP, AttentionWeights, attention_weights
from zoo.errors import require_choice
from zoo.models import GatedRNN, LinearAttention
from zoo.models.reduction import GatedWeights

Form: TypeAlias = Literal["plain", "symmetric", "low-rank", "side"]
Matrix: TypeAlias = Float[np.ndarray, "_ _"]


@typed
def attention_to_rnn(attention: LinearAttention, form: str = "symmetric") -> GatedRNN:
    """The gated RNN that computes what this attention layer does, in its dtype.

    For one head of `d × d` matrices, the forms have this many hidden units:

    - `plain`: `d² + d`, storing `Σ v kᵀ` and `q`;
    - `symmetric`: `d(d+1)/2 + d`, storing the triangle of `Σ x xᵀ`, which all heads share;
    - `low-rank`: `r_V r_KQ + r_KQ`, in the singular bases of `W_V` and `W_Kᵀ W_Q`;
    - `side`: `d²`, with a side gate supplying the query.
    """
    require_choice("form", form, get_args(Form))
    weights, dtype = attention_weights(attention), attention.value.dtype
    if form == "symmetric":
        return GatedRNN.from_weights(_symmetric(weights), dtype)
    if form == "low-rank":
        precision = float(np.finfo(np.promote_types(dtype, np.float32)).eps)
        pairs = zip(weights.value, weights.key_query, strict=True)
        heads = [_low_rank(value, key_query, precision) for value, key_query in pairs]
    else:
        identity = np.eye(weights.value.shape[1])
        triples = zip(weights.value, weights.key, weights.query, strict=True)
        heads = [_head(identity, *triple, side=form == "side") for triple in triples]
    return GatedRNN.from_weights(_side_by_side(heads), dtype)


def _affine(linear: Matrix, constant: float = 0.0) -> Matrix:
    return np.pad(linear, [(0, 0), (0, 1)], constant_values=constant)


def _hidden_units(
    left: Matrix, right: Matrix, query: Matrix
) -> tuple[Matrix, Matrix, Float[np.ndarray, " hidden"]]:
    """Memory units for `(left x) ⊙ (right x)`, then forget units for `query x`."""
    return (
        np.concatenate([_affine(left), _affine(query)]),
        np.concatenate([_affine(right), _affine(np.zeros_like(query), 1.0)]),
        np.repeat([KEEP, FORGET], [len(left), len(query)]),
    )


def _head(out: Matrix, value: Matrix, key: Matrix, query: Matrix, side: bool) -> GatedWeights:
    """`y = out (Σ v kᵀ) q`, with one memory unit and one output unit per entry of `v kᵀ`."""
    rows, columns = np.indices((len(value), len(key))).reshape(2, -1)
    hidden = _hidden_units(value[rows], key[columns], query[:0] if side else query)
    units = np.eye(len(hidden[2]))
    gate = _affine(query[columns]) if side else units[len(rows) + columns]
    return GatedWeights(*hidden, gate, units[: len(rows)], out[:, rows], side=side)


def _low_rank(value: Matrix, key_query: Matrix, precision: float) -> GatedWeights:
    def factor(matrix: Matrix) -> tuple[Matrix, Matrix]:
        u, s, vt = np.linalg.svd(matrix, full_matrices=False)
        rank = max(1, int((s > 4 * precision * s[0]).sum()))
        return u[:, :rank], s[:rank, None] * vt[:rank]

    key, query = factor(key_query)
    return _head(*factor(value), key.T, query, side=False)


def _symmetric(weights: AttentionWeights) -> GatedWeights:
    """`y_o = Σ_k (Σ_ij W_V[o, i] S_ij (W_Kᵀ W_Q)[j, k]) x_k`, which needs no matrix inverse."""
    _, outputs, size = weights.value.shape
    identity, (rows, columns) = np.eye(size), np.triu_indices(size)
    full = np.einsum("hoi,hjk->okij", weights.value, weights.key_query).reshape(-1, size, size)
    triangle = full[:, rows, columns] + full[:, columns, rows] * (rows != columns)
    return GatedWeights(
        *_hidden_units(identity[rows], identity[columns], identity),
        np.pad(np.tile(identity, (outputs, 1)), [(0, 0), (len(rows), 0)]),
        np.pad(triangle, [(0, 0), (0, size)]),
        np.repeat(np.eye(outputs), size, axis=1),
    )


def _side_by_side(heads: list[GatedWeights]) -> GatedWeights:
    """The network whose output is the sum of these networks' outputs."""

    def each(name: str) -> list[np.ndarray]:
        return [getattr(head, name) for head in heads]

    def diagonal(name: str) -> np.ndarray:
        return np.asarray(scipy.linalg.block_diag(*each(name)))

    side = heads[0].side
    return GatedWeights(
        np.concatenate(each("in_gate")),
        np.concatenate(each("in_value")),
        np.concatenate(each("nu")),
        np.concatenate(each("out_gate")) if side else diagonal("out_gate"),
        diagonal("out_value"),
        np.concatenate(each("readout"), axis=1),
        side=side,
    )
