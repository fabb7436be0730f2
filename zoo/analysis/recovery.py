"""Reading an attention layer back out of a gated RNN."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from zoo._typing import typed
from zoo.analysis.applicability import NotApplicable
from zoo.analysis.minimal import unit_kinds
from zoo.analysis.weights import AttentionWeights, gated_weights, gaussian_inputs
from zoo.errors import require_positive
from zoo.models import GatedRNN, LinearAttention
from zoo.models.reduction import GatedWeights, relative_error

MAX_COEFFICIENTS = 2**19


@dataclass(frozen=True)
class Recovery:
    """The one-head attention layer nearest to a network.

    A factor can move between the two matrices, so `value` has norm 1 and a positive largest entry.

    Attributes:
        value: `W_V`.
        key_query: `W_Kᵀ W_Q`.
        error: How far the layer's outputs are from the network's on long Gaussian sequences,
            relative to the network's. A large value means that the network is not attention.
    """

    value: Float[np.ndarray, "out in"]
    key_query: Float[np.ndarray, "in in"]
    error: float

    @property
    def attention(self) -> LinearAttention:
        """The layer itself."""
        return LinearAttention.from_weights(self.value, np.eye(len(self.key_query)), self.key_query)


@typed
def rnn_to_attention(model: GatedRNN, *, length: int = 320) -> Recovery:
    """Recover `W_V` and `W_Kᵀ W_Q` from the weights, and test them on sequences of `length`."""
    require_positive(length=length)
    rnn = gated_weights(model)
    if (count := len(rnn.readout) * model.in_size**3) > MAX_COEFFICIENTS:
        raise NotApplicable(
            f"recovery takes at most {MAX_COEFFICIENTS:,} coefficients (outputs × inputs³), and "
            f"this network has {count:,}."
        )
    value, key_query = _factorise(_memory_times_input(rnn))
    layer = AttentionWeights(value[None], np.eye(len(key_query))[None], key_query[None])
    inputs = gaussian_inputs(model.in_size, 16, length, seed=1)
    return Recovery(value, key_query, relative_error(layer.outputs(inputs), rnn.outputs(inputs)))


def _memory_times_input(rnn: GatedWeights) -> Float[np.ndarray, "out in in in"]:
    """The coefficient of `x_s[i] x_s[j] x_t[k]` in each output, for `s` just before `t`.

    For attention that is `W_V[o, i] (W_Kᵀ W_Q)[j, k]`, made symmetric in `i` and `j`.
    """
    if not unit_kinds(rnn)[0].any():
        raise NotApplicable(
            "this network has no memory unit (λ near 1), so it holds no attention layer."
        )
    forms = rnn.input_forms()
    past, present = forms[:, :-1, :-1] * rnn.decay[:, None, None], 2 * forms[:, :-1, -1]

    def through(remembering: np.ndarray, reading: np.ndarray) -> np.ndarray:
        return np.einsum(
            "og,gij,gk->oijk", rnn.readout, np.tensordot(remembering, past, 1), reading
        )

    if rnn.side:
        return through(rnn.out_value, rnn.out_gate[:, :-1])
    gate, value = rnn.out_gate, rnn.out_value
    return through(value, gate @ present) + through(gate, value @ present)


def _factorise(tensor: Float[np.ndarray, "out in in in"]) -> tuple[np.ndarray, np.ndarray]:
    """Alternating least squares for the two matrices, from several starts."""

    def other(tensor: np.ndarray, known: np.ndarray) -> np.ndarray:
        # The rows u that bring (u_i w_j + u_j w_i) / 2 nearest to the tensor, for known rows w.
        normal = (np.square(known).sum() * np.eye(known.shape[1]) + known.T @ known) / 2
        return np.einsum("aijb,bj->ai", tensor, known) @ np.linalg.pinv(normal)

    def misfit(factors: tuple[np.ndarray, np.ndarray]) -> float:
        product = np.einsum("oi,jk->oijk", *factors)
        return relative_error((product + product.transpose(0, 2, 1, 3)) / 2, tensor)

    fits = []
    for start in np.random.default_rng(0).normal(size=(8, *tensor.shape[:2])):
        value = rows = start
        for _ in range(200):
            rows = other(tensor.transpose(3, 1, 2, 0), value)
            value = other(tensor, rows)
        scale = np.linalg.norm(value) * np.sign(value.flat[abs(value).argmax()]) or 1.0
        fits.append((value / scale, rows.T * scale))
    return min(fits, key=misfit)


def matrix_errors(found: Recovery, layer: AttentionWeights) -> dict[str, float]:
    """The relative errors of both matrices against those of a layer with one head.

    The factor that best matches `W_V` is taken from `W_Kᵀ W_Q`, so their product's sign and scale
    count.
    """
    factor = float(np.vdot(found.value, layer.value[0])) or 1.0  # `found.value` has norm 1.
    return {
        "value_error": relative_error(found.value * factor, layer.value[0]),
        "key_query_error": relative_error(found.key_query / factor, layer.key_query[0]),
    }
