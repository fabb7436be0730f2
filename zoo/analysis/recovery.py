"""Recover the matrices of a linear attention layer from a gated RNN's weights."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from zoo._typing import typed
from zoo.analysis.comparison import LENGTH_FACTOR
from zoo.analysis.contract import Finding, NotApplicable, Subject
from zoo.analysis.weights import (
    AttentionWeights,
    attention_weights,
    gated_weights,
    memory_and_forget_units,
    task_attention,
)
from zoo.errors import require_positive
from zoo.models import GatedRNN, LinearAttention
from zoo.models.reduction import GatedWeights, relative_error

MAX_COEFFICIENTS = 2**19


@dataclass(frozen=True)
class Recovery:
    """The one-head linear attention layer that is nearest to a gated RNN.

    Only the product of the two matrices' scales matters, so `value` is scaled to norm 1, with its
    largest entry positive.

    Attributes:
        value: `W_V`.
        key_query: `W_Kᵀ W_Q`.
        error: The relative error of the layer's outputs against the network's, on Gaussian
            sequences. If it is large, the network does not compute attention.
    """

    value: Float[np.ndarray, "out in"]
    key_query: Float[np.ndarray, "in in"]
    error: float

    @property
    def attention(self) -> LinearAttention:
        """The layer with these matrices."""
        return LinearAttention.from_weights(self.value, np.eye(len(self.key_query)), self.key_query)


@typed
def rnn_to_attention(model: GatedRNN, *, length: int = 320) -> Recovery:
    """Recover `W_V` and `W_Kᵀ W_Q` from a gated RNN. This is the inverse of `attention_to_rnn`.

    Args:
        model: A one-layer, diagonal gated RNN with bilinear or side gates.
        length: The length of the sequences on which the result is compared with the model.
    """
    require_positive(length=length)
    return _recover(gated_weights(model), length)


def recovery(subject: Subject) -> Finding:
    """Recover an attention layer's matrices from a gated RNN, and compare them with the task's."""
    found = _recover(gated_weights(subject.model), LENGTH_FACTOR * subject.length)
    values = {
        "value": found.value.tolist(),
        "key_query": found.key_query.tolist(),
        "error": found.error,
        "value_error": None,
        "key_query_error": None,
    }
    with suppress(NotApplicable):
        layer = attention_weights(task_attention(subject.task))
        if len(layer.value) == 1:
            # What scales `W_V` to fit is taken from `W_Kᵀ W_Q`, so their product's scale counts.
            scale = float(np.vdot(found.value, layer.value[0])) or 1.0
            values["value_error"] = relative_error(found.value * scale, layer.value[0])
            values["key_query_error"] = relative_error(found.key_query / scale, layer.key_query[0])
    return Finding({"recovered": values})


def _recover(rnn: GatedWeights, length: int) -> Recovery:
    in_size = rnn.in_gate.shape[1] - 1
    count = len(rnn.readout) * in_size**3
    if count > MAX_COEFFICIENTS:
        raise NotApplicable(
            f"recovery takes at most {MAX_COEFFICIENTS:,} coefficients (outputs × inputs³), and "
            f"this network has {count:,}."
        )
    if not memory_and_forget_units(rnn)[0].any():
        raise NotApplicable(
            "this network has no memory unit (λ near 1), so it holds no attention layer."
        )
    value, key_query = _factorise(_cubic_coefficients(rnn))
    layer = AttentionWeights(value[None], np.eye(in_size)[None], key_query[None])
    inputs = np.random.default_rng(1).normal(size=(16, length, in_size))
    return Recovery(value, key_query, relative_error(layer.outputs(inputs), rnn.outputs(inputs)))


def _cubic_coefficients(rnn: GatedWeights) -> Float[np.ndarray, "out in in in"]:
    """The coefficient of `x_s[i] x_s[j] x_t[k]` in each output at time `t`, for `s = t - 1`.

    For attention that is `W_V[o, i] (W_Kᵀ W_Q)[j, k]`, symmetrised in `i` and `j`.
    """
    forms = rnn.input_forms()
    past = forms[:, :-1, :-1] * rnn.decay[:, None, None]
    present = 2 * forms[:, :-1, -1]

    def product(reads_past: np.ndarray, reads_input: np.ndarray) -> np.ndarray:
        quadratic = np.tensordot(reads_past, past, 1)
        return np.einsum("og,gij,gk->oijk", rnn.readout, quadratic, reads_input)

    gate, value = rnn.out_gate, rnn.out_value
    if rnn.side:
        return product(value, gate[:, :-1])
    return product(value, gate @ present) + product(gate, value @ present)


def _factorise(tensor: Float[np.ndarray, "out in in in"]) -> tuple[np.ndarray, np.ndarray]:
    """`W_V` and `W_Kᵀ W_Q`, by alternating least squares from several initialisations."""

    def solve(tensor: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        """The rows `u` that bring `(u_i w_j + u_j w_i) / 2` nearest to it, for fixed rows `w`."""
        normal = (np.square(fixed).sum() * np.eye(fixed.shape[1]) + fixed.T @ fixed) / 2
        return np.einsum("aijb,bj->ai", tensor, fixed) @ np.linalg.pinv(normal)

    def error(factors: tuple[np.ndarray, np.ndarray]) -> float:
        product = np.einsum("oi,jk->oijk", *factors)
        return relative_error((product + product.swapaxes(1, 2)) / 2, tensor)

    fits = []
    for initial in np.random.default_rng(0).normal(size=(8, *tensor.shape[:2])):
        value = query_key = initial
        for _ in range(200):
            query_key = solve(tensor.swapaxes(0, 3), value)
            value = solve(tensor, query_key)
        scale = np.linalg.norm(value) * np.sign(value.flat[abs(value).argmax()]) or 1.0
        fits.append((value / scale, query_key.T * scale))
    return min(fits, key=error)
