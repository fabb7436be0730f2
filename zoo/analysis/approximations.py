"""LRU, LSTM and Mamba networks that approach a linear attention layer as their weights shrink.

For small ε, `σ(εa) ≈ ½ + εa/4` and `tanh(εb) ≈ εb`. A twin unit with `a = 0` gives the `½` term
alone, so the difference of the two is a product, and the next linear map undoes the scale.
"""

from functools import partial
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
from zoo.models import LRU, LSTM, LinearAttention, Mamba
from zoo.registry import canonical

Arrays = dict[str, Float[np.ndarray, "..."]]


@typed
def approximate_attention(
    attention: LinearAttention, model: str = "lstm", epsilon: float = 1e-4
) -> Stack:
    """Two `lru` layers, or one of `lru-inout`, `lstm` or `mamba`, that approximate attention.

    The error falls as `epsilon` does, until rounding takes over: the twins cancel most of each
    other's digits, so small values need float64 weights and `jax.enable_x64`.
    """
    builders: dict[str, Any] = {name: partial(_lru, model=name) for name in ("lru-inout", "lru")}
    builders |= {"lstm": _lstm, "mamba": _mamba}
    require_choice("model", model := canonical(model), builders)
    require_positive(epsilon=epsilon)
    _, out_size, in_size = attention.value.shape
    arrays = builders[model](attention, epsilon)
    width = max(max(array.shape) for array in arrays.values())

    def blank() -> Stack:
        sizes: dict[str, Any] = {"key": jax.random.key(0), "hidden_size": width}
        if model == "lstm":
            return LSTM(in_size, out_size, **sizes)
        if model == "mamba":
            return Mamba(in_size, out_size, state_size=1, expand=1, conv_size=1, **sizes)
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


def _mamba(attention: LinearAttention, epsilon: float) -> Arrays:
    """The scan sums products of a value and a key, and the side gate multiplies by the query.

    As `silu(εa) ≈ εa/2 + ε²a²/4`, channels for `v + k`, `v` and `k` together give `ε² v k / 2`.
    One more channel is constant, and makes `B` and `C` 1. The step size is `softplus(0) = ln 2`.
    """
    weights = attention_weights(attention)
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
