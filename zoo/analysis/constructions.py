"""Recurrent networks whose weights are set by hand to compute a linear attention layer.

In a gated RNN this is exact. Memory units, with decay λ = 1, sum products of inputs. Forget units,
with λ = 0, hold the query. The output gate multiplies the two, and the readout sums.

Sigmoid gates give a product only in a limit. For small ε, `σ(εa) ≈ ½ + εa/4` and `tanh(εb) ≈ εb`.
A twin unit with `a = 0` cancels the `½` term, and the next linear layer undoes the scale.
"""

from functools import partial
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag

from zoo._typing import typed
from zoo.analysis.weights import AttentionWeights, attention_weights
from zoo.errors import require_choice, require_positive
from zoo.layers import AbstractStack
from zoo.models import GatedRNN, LinearAttention
from zoo.models.reduction import GatedWeights
from zoo.registry import canonical, create_model

Matrix: TypeAlias = Float[np.ndarray, "_ _"]
Arrays: TypeAlias = dict[str, Float[np.ndarray, "..."]]

KEEP, FORGET = -50.0, 10.0
"""Values of ν for which λ = exp(-exp(ν)) is exactly 1 and exactly 0, in float64 too."""


@typed
def attention_to_rnn(attention: LinearAttention, form: str = "symmetric") -> GatedRNN:
    """Construct a gated RNN that computes exactly what a linear attention layer does.

    For one head of `d × d` matrices, the forms have this many hidden units:

    - `plain`: `d² + d`, which store `Σ v kᵀ` and `q`;
    - `symmetric`: `d(d+1)/2 + d`, which store the triangle of `Σ x xᵀ` for all heads at once;
    - `low-rank`: `r_V r_KQ + r_KQ`, for the ranks of `W_V` and `W_Kᵀ W_Q`;
    - `side`: `d²`, since a side gate supplies the query.

    Args:
        attention: The layer. The RNN has its dtype.
        form: One of the forms above.
    """
    require_choice("form", form, ("plain", "symmetric", "low-rank", "side"))
    weights, dtype = attention_weights(attention), attention.value.dtype
    if form == "symmetric":
        return GatedRNN.from_weights(_symmetric(weights), dtype)
    if form == "low-rank":
        precision = float(np.finfo(np.promote_types(dtype, np.float32)).eps)
        matrices = zip(weights.value, weights.key_query, strict=True)
        heads = [_low_rank_head(value, key_query, precision) for value, key_query in matrices]
    else:
        identity = np.eye(weights.value.shape[1])
        matrices = zip(weights.value, weights.key, weights.query, strict=True)
        heads = [_head(identity, v, k, q, side=form == "side") for v, k, q in matrices]
    return GatedRNN.from_weights(_sum_of(heads), dtype)


def _affine(linear: Matrix, constant: float = 0.0) -> Matrix:
    return np.pad(linear, [(0, 0), (0, 1)], constant_values=constant)


def _hidden_units(left: Matrix, right: Matrix, query: Matrix) -> dict[str, Any]:
    """Memory units for `(left x) ⊙ (right x)`, then forget units for `query x`."""
    return {
        "in_gate": np.concatenate([_affine(left), _affine(query)]),
        "in_value": np.concatenate([_affine(right), _affine(np.zeros_like(query), 1.0)]),
        "nu": np.repeat([KEEP, FORGET], [len(left), len(query)]),
    }


def _head(out: Matrix, value: Matrix, key: Matrix, query: Matrix, side: bool) -> GatedWeights:
    """`y = out (Σ v kᵀ) q`, with one memory unit and one output unit per entry of `v kᵀ`."""
    rows, columns = np.indices((len(value), len(key))).reshape(2, -1)
    hidden = _hidden_units(value[rows], key[columns], query[:0] if side else query)
    units = np.eye(len(hidden["nu"]))
    gate = _affine(query[columns]) if side else units[len(rows) + columns]
    return GatedWeights(
        **hidden, out_gate=gate, out_value=units[: len(rows)], readout=out[:, rows], side=side
    )


def _low_rank_head(value: Matrix, key_query: Matrix, precision: float) -> GatedWeights:
    def factorise(matrix: Matrix) -> tuple[Matrix, Matrix]:
        u, s, vt = np.linalg.svd(matrix, full_matrices=False)
        rank = max(1, int((s > 4 * precision * s[0]).sum()))
        return u[:, :rank], s[:rank, None] * vt[:rank]

    out, value = factorise(value)
    key, query = factorise(key_query)
    return _head(out, value, key.T, query, side=False)


def _symmetric(weights: AttentionWeights) -> GatedWeights:
    """`y_o = Σ_k (Σ_ij W_V[o, i] S_ij (W_Kᵀ W_Q)[j, k]) x_k`, where `S = Σ x xᵀ`."""
    _, outputs, size = weights.value.shape
    identity = np.eye(size)
    rows, columns = np.triu_indices(size)
    full = np.einsum("hoi,hjk->okij", weights.value, weights.key_query).reshape(-1, size, size)
    triangle = full[:, rows, columns] + full[:, columns, rows] * (rows != columns)
    return GatedWeights(
        **_hidden_units(identity[rows], identity[columns], identity),
        out_gate=np.pad(np.tile(identity, (outputs, 1)), [(0, 0), (len(rows), 0)]),
        out_value=np.pad(triangle, [(0, 0), (0, size)]),
        readout=np.repeat(np.eye(outputs), size, axis=1),
    )


def _sum_of(heads: list[GatedWeights]) -> GatedWeights:
    """The network whose output is the sum of these networks' outputs."""
    gates, side = [head.out_gate for head in heads], heads[0].side
    return GatedWeights(
        in_gate=np.concatenate([head.in_gate for head in heads]),
        in_value=np.concatenate([head.in_value for head in heads]),
        nu=np.concatenate([head.nu for head in heads]),
        out_gate=np.concatenate(gates) if side else np.asarray(block_diag(*gates)),
        out_value=np.asarray(block_diag(*(head.out_value for head in heads))),
        readout=np.concatenate([head.readout for head in heads], axis=1),
        side=side,
    )


@typed
def approximate_attention(
    attention: LinearAttention, model: str = "lstm", epsilon: float = 1e-4
) -> AbstractStack:
    """Construct an LRU, LSTM or Mamba network that approximates a linear attention layer.

    Args:
        attention: The layer. The network has its dtype.
        model: `lru-out` for two layers, or `lru-inout`, `lstm` or `mamba` for one.
        epsilon: The scale of the gates' weights. The error falls with it until rounding takes
            over, so a small value needs float64 weights and `jax.enable_x64`.
    """
    model = canonical(model)
    require_choice("model", model, _APPROXIMATIONS)
    require_positive(epsilon=epsilon)
    construct, options = _APPROXIMATIONS[model]
    arrays = construct(attention_weights(attention), epsilon)
    _, out_size, in_size = attention.value.shape
    width = max(max(array.shape) for array in arrays.values())
    options = {"hidden_size": width, "layers": 1, "norm": False, "skip": False} | options
    key = jax.random.key(0)
    shapes = eqx.filter_eval_shape(create_model, model, in_size, out_size, key=key, **options)

    def fill(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        padded = np.zeros(leaf.shape)
        if name.endswith("theta"):
            padded[:] = KEEP  # The phase is exp(theta), so the eigenvalues are real.
        elif name in arrays:
            padded[tuple(slice(size) for size in arrays[name].shape)] = arrays[name]
        return jnp.asarray(padded.astype(attention.value.dtype))

    return jax.tree.map_with_path(fill, shapes)


def _glu_product(
    name: str, gate: np.ndarray, value: np.ndarray, epsilon: float
) -> tuple[Arrays, np.ndarray]:
    """A GLU, and the matrix that turns its output into `(gate x) ⊙ (value x)`."""
    glu = {
        f"{name}.gate": np.concatenate([epsilon * gate, 0 * gate]),
        f"{name}.value": np.concatenate([value, value]),
    }
    return glu, np.kron([1, -1], np.eye(len(gate))) * 4 / epsilon


def _lru(weights: AttentionWeights, epsilon: float, layers: int = 1) -> Arrays:
    rnn = _symmetric(weights)
    extended = np.eye(rnn.in_gate.shape[1])
    arrays: Arrays = {"embedding.weight": extended}
    if layers == 2:
        # The first recurrence forgets at once, so that its output gate serves as the input gate.
        first, main = "blocks.0.layer", "blocks.1.layer"
        arrays |= {f"{first}.recurrence.{name}": extended for name in ("b_real", "c_real")}
        arrays[f"{first}.recurrence.nu"] = np.full(len(extended), FORGET)
        input_gate = f"{first}.output_gate"
    else:
        main = "blocks.0.layer"
        input_gate = f"{main}.input_gate"
    before, to_state = _glu_product(input_gate, rnn.in_gate, rnn.in_value, epsilon)
    after, to_gated = _glu_product(f"{main}.output_gate", rnn.out_gate, rnn.out_value, epsilon)
    return {
        **arrays,
        **before,
        **after,
        f"{main}.recurrence.nu": rnn.nu,
        f"{main}.recurrence.b_real": to_state,
        f"{main}.recurrence.c_real": np.eye(len(rnn.nu)),
        "readout.weight": rnn.readout @ to_gated,
    }


def _lstm(weights: AttentionWeights, epsilon: float) -> Arrays:
    """The input gate reads a key, the candidate a value, and the output gate a query.

    Each product needs four units: with and without the key, and with and without the query.
    """
    _, outputs, size = weights.value.shape
    shape = (*weights.value.shape[:2], weights.key.shape[1], 2, 2)
    head, row, column, has_key, has_query = np.indices(shape).reshape(5, -1)
    value = weights.value[head, row]
    key = weights.key[head, column] * has_key[:, None]
    query = weights.query[head, column] * has_query[:, None]
    sign = np.where(has_key == has_query, 1.0, -1.0)
    layer = "blocks.0.layer.recurrence"
    return {
        "embedding.weight": np.eye(size + 1),
        f"{layer}.input_weight": epsilon * np.stack([key, 0 * key, value, query]),
        f"{layer}.bias": np.outer([0, 50.0, 0, 0], np.ones(len(key))),  # σ(50) = 1: never forget
        "readout.weight": np.eye(outputs)[:, row] * sign * 16 / epsilon**3,
    }


def _mamba(weights: AttentionWeights, epsilon: float) -> Arrays:
    """The scan sums products of a value and a key, and the side gate multiplies by the query.

    As `silu(εa) ≈ εa/2 + ε²a²/4`, channels for `v + k`, `v` and `k` together give `ε² v k / 2`.
    One more channel is constant, and makes `B` and `C` 1. The step size is `softplus(0) = ln 2`.
    """
    _, outputs, size = weights.value.shape
    shape = (*weights.value.shape[:2], weights.key.shape[1], 3)
    head, row, column, term = np.indices(shape).reshape(4, -1)
    value = weights.value[head, row] * (term != 2)[:, None]
    key = weights.key[head, column] * (term != 1)[:, None]
    sign, channels = np.where(term == 0, 1.0, -1.0), len(term) + 1
    to_one = np.eye(1, channels, channels - 1) * (1 + np.exp(-1))  # 1 / silu(1)
    inner = np.pad(epsilon * (value + key), (0, 1))
    inner[-1, -1] = 1
    layer = "blocks.0.layer.recurrence"
    return {
        "embedding.weight": np.eye(size + 1),
        f"{layer}.to_inner.weight": inner,
        f"{layer}.to_side.weight": epsilon * weights.query[head, column],
        f"{layer}.conv.kernel": np.ones((1, channels)),
        f"{layer}.to_b.weight": to_one,
        f"{layer}.to_c.weight": to_one,
        f"{layer}.a_log": np.full((1, channels), KEEP),
        f"{layer}.to_out.weight": np.eye(outputs)[:, row] * sign * 4 / (np.log(2) * epsilon**3),
        "readout.weight": np.eye(outputs),
    }


# For each model, the function that gives its nonzero weights by path, and its options.
_APPROXIMATIONS = {
    "lru-inout": (_lru, {}),
    "lru-out": (partial(_lru, layers=2), {"layers": 2}),
    "lstm": (_lstm, {}),
    "mamba": (_mamba, {"state_size": 1, "expand": 1, "conv_size": 1}),
}
