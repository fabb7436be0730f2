"""LRU and LSTM networks that approach a linear attention layer as their weights shrink.

For small ε, `σ(εa) ≈ ½ + εa/4` and `tanh(εb) ≈ εb`. A twin unit with `a = 0` gives the `½` term
alone, so the difference of the two is a product, and the next linear map undoes the scale.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from zoo._typing import typed
from zoo.analysis.constructions import attention_to_rnn
from zoo.analysis.weights import FORGET, KEEP, attention_weights, gated_weights
from zoo.errors import require_choice, require_positive
from zoo.layers import Stack
from zoo.models import LRU, LSTM, LinearAttention
from zoo.registry import canonical

Arrays = dict[str, Float[np.ndarray, "..."]]


@typed
def approximate_attention(
    attention: LinearAttention, model: str = "lstm", epsilon: float = 1e-4
) -> Stack:
    """One `lru-inout` layer, two `lru` layers or one `lstm` layer that approximate attention.

    The error falls as `epsilon` does, until rounding takes over: the twins cancel most of each
    other's digits, so small values need float64 weights and `jax.enable_x64`.
    """
    require_choice("model", model := canonical(model), ("lru-inout", "lru", "lstm"))
    require_positive(epsilon=epsilon)
    _, out_size, in_size = attention.value.shape
    arrays = _lstm(attention, epsilon) if model == "lstm" else _lru(attention, epsilon, model)
    width = max(max(array.shape) for array in arrays.values())

    def blank() -> Stack:
        sizes: dict[str, Any] = {"key": jax.random.key(0), "hidden_size": width}
        if model == "lstm":
            return LSTM(in_size, out_size, **sizes)
        if model == "lru":
            return LRU(in_size, out_size, layers=2, **sizes)
        return LRU(in_size, out_size, input_gate="glu", **sizes)

    def fill(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        full = np.zeros(leaf.shape)
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name.endswith("theta"):
            full[:] = KEEP  # a phase of exp(-50)
        elif (given := arrays.get(name)) is not None:
            full[tuple(slice(size) for size in given.shape)] = given
        return jnp.asarray(full.astype(attention.value.dtype))

    return jax.tree.map_with_path(fill, eqx.filter_eval_shape(blank))


def _product(
    name: str, gate: np.ndarray, value: np.ndarray, epsilon: float
) -> tuple[Arrays, np.ndarray]:
    """A GLU, and the matrix that turns its output into `(gate x) ⊙ (value x)`."""
    glu = {
        f"{name}.gate": np.concatenate([epsilon * gate, 0 * gate]),
        f"{name}.value": np.concatenate([value, value]),
    }
    return glu, np.kron([1, -1], np.eye(len(gate))) * 4 / epsilon


def _lru(attention: LinearAttention, epsilon: float, model: str) -> Arrays:
    rnn = gated_weights(attention_to_rnn(attention, "symmetric"))
    extended = np.eye(rnn.in_gate.shape[1])
    arrays: Arrays = {"embedding.weight": extended}
    if model == "lru":
        # The first recurrence forgets at once, so that its output gate is the input gate we need.
        first, main = "blocks.0.layer", "blocks.1.layer"
        arrays |= {f"{first}.recurrence.{name}": extended for name in ("b_real", "c_real")}
        arrays[f"{first}.recurrence.nu"] = np.full(len(extended), FORGET)
        input_gate = f"{first}.output_gate"
    else:
        main = "blocks.0.layer"
        input_gate = f"{main}.input_gate"
    before, to_state = _product(input_gate, rnn.in_gate, rnn.in_value, epsilon)
    after, to_gated = _product(f"{main}.output_gate", rnn.out_gate, rnn.out_value, epsilon)
    return {
        **arrays,
        **before,
        **after,
        f"{main}.recurrence.nu": rnn.nu,
        f"{main}.recurrence.b_real": to_state,
        f"{main}.recurrence.c_real": np.eye(len(rnn.nu)),
        "readout.weight": rnn.readout @ to_gated,
    }


def _lstm(attention: LinearAttention, epsilon: float) -> Arrays:
    """The input gate reads a key, the candidate a value, and the output gate a query.

    Each product needs four units: with and without the key, and with and without the query.
    """
    weights = attention_weights(attention)
    _, outputs, size = weights.value.shape
    head, row, column, has_key, has_query = np.indices(
        (*weights.value.shape[:2], weights.key.shape[1], 2, 2)
    ).reshape(5, -1)
    key = weights.key[head, column] * has_key[:, None]
    query = weights.query[head, column] * has_query[:, None]
    sign = np.where(has_key == has_query, 1.0, -1.0)
    layer = "blocks.0.layer.recurrence"
    return {
        "embedding.weight": np.eye(size + 1),
        f"{layer}.input_weight": epsilon
        * np.stack([key, 0 * key, weights.value[head, row], query]),
        f"{layer}.bias": np.outer([0, 50.0, 0, 0], np.ones(len(key))),  # σ(50) = 1: never forget
        "readout.weight": np.eye(outputs)[:, row] * sign * 16 / epsilon**3,
    }
