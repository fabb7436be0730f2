"""The LSTM, GRU and Elman layers, with PyTorch's equations and gate order."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from zoo.errors import require_positive
from zoo.hooks import Foldable, Spectral
from zoo.model import SequenceModel
from zoo.ops.cell import Arrays, cell_scan, gate_inputs
from zoo.ops.lstm import lstm_scan


class _CellLayer(SequenceModel, Foldable):
    """Weights for a number of gates, uniform on `±1/√hidden` at first."""

    input_weight: Float[Array, "gates hidden in"]
    hidden_weight: Float[Array, "gates hidden hidden"]
    bias: Float[Array, "gates hidden"]

    def __init__(self, in_size: int, hidden_size: int, gates: int, key: PRNGKeyArray) -> None:
        require_positive(in_size=in_size, hidden_size=hidden_size)
        shape = (gates, hidden_size, in_size + hidden_size + 1)
        weights = jax.random.uniform(key, shape, minval=-1.0) * hidden_size**-0.5
        self.input_weight = weights[..., :in_size]
        self.hidden_weight = weights[..., in_size:-1]
        self.bias = weights[..., -1]

    @property
    def in_size(self) -> int:
        return self.input_weight.shape[2]

    def after(self, matrix: Float[Array, "in raw"]) -> "_CellLayer":
        """The layer that reads `x` as this one reads `matrix @ x`."""
        return eqx.tree_at(lambda layer: layer.input_weight, self, self.input_weight @ matrix)

    def _zeros(self) -> Float[Array, " hidden"]:
        return jnp.zeros(self.bias.shape[1], jnp.float32)


class LSTMLayer(_CellLayer):
    """`c_t = σ(f) ⊙ c_{t-1} + σ(i) ⊙ tanh(g)` and `h_t = σ(o) ⊙ tanh(c_t)`.

    Each of `i, f, g, o` is `W_x x_t + W_h h_{t-1} + b`. The forget bias starts 1 higher.
    """

    def __init__(self, in_size: int, hidden_size: int, *, key: PRNGKeyArray) -> None:
        super().__init__(in_size, hidden_size, 4, key)
        self.bias = self.bias.at[1].add(1.0)

    after = _CellLayer.after

    def init_state(self) -> Arrays:
        return self._zeros(), self._zeros()

    def scan(
        self, state: Arrays, xs: Float[Array, "time in"]
    ) -> tuple[Arrays, Float[Array, "time hidden"]]:
        return lstm_scan(self.input_weight, self.hidden_weight, self.bias, xs, state)


def _gru(state: Arrays, x: Arrays, h: Arrays) -> Arrays:
    r, z = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    n = jnp.tanh(x[2] + r * (h[2] + x[3]))
    return (n + z * (state[0] - n),)


class GRULayer(_CellLayer):
    """`h_t = (1 - z) ⊙ n + z ⊙ h_{t-1}` with `n = tanh(W_x x_t + b + r ⊙ (W_h h_{t-1} + b_n))`.

    Each of `r, z` is `σ(W_x x_t + W_h h_{t-1} + b)`.
    """

    candidate_bias: Float[Array, " hidden"]

    def __init__(self, in_size: int, hidden_size: int, *, key: PRNGKeyArray) -> None:
        super().__init__(in_size, hidden_size, 3, key)
        self.candidate_bias = jnp.zeros(hidden_size)

    after = _CellLayer.after

    def init_state(self) -> Arrays:
        return (self._zeros(),)

    def scan(
        self, state: Arrays, xs: Float[Array, "time in"]
    ) -> tuple[Arrays, Float[Array, "time hidden"]]:
        projected = gate_inputs(self.input_weight, self.bias, xs)
        bias = jnp.broadcast_to(self.candidate_bias, projected[0].shape)
        return cell_scan(_gru, self.hidden_weight, (*projected, bias), state)


def _elman(_state: Arrays, x: Arrays, h: Arrays) -> Arrays:
    return (jnp.tanh(x[0] + h[0]),)


class ElmanLayer(_CellLayer, Spectral):
    """`h_t = tanh(W_x x_t + W_h h_{t-1} + b)`."""

    def __init__(self, in_size: int, hidden_size: int, *, key: PRNGKeyArray) -> None:
        super().__init__(in_size, hidden_size, 1, key)

    def eigenvalues(self) -> Inexact[np.ndarray, " hidden"]:
        """The eigenvalues of `W_h`."""
        return np.linalg.eigvals(np.asarray(self.hidden_weight[0], np.float64))

    after = _CellLayer.after

    def init_state(self) -> Arrays:
        return (self._zeros(),)

    def scan(
        self, state: Arrays, xs: Float[Array, "time in"]
    ) -> tuple[Arrays, Float[Array, "time hidden"]]:
        projected = gate_inputs(self.input_weight, self.bias, xs)
        return cell_scan(_elman, self.hidden_weight, projected, state)


def lstm_layer(width: int, *, key: PRNGKeyArray) -> LSTMLayer:
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate."""
    return LSTMLayer(width, width, key=key)


def gru_layer(width: int, *, key: PRNGKeyArray) -> GRULayer:
    """Gated recurrent units (Cho et al. 2014)."""
    return GRULayer(width, width, key=key)


def elman_layer(width: int, *, key: PRNGKeyArray) -> ElmanLayer:
    """The plain tanh recurrence (Elman 1990)."""
    return ElmanLayer(width, width, key=key)
