"""minGRU and minLSTM (Feng et al. 2024). Their gates ignore the state, so they scan linearly."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import zoo
from zoo.layers import Linear, Stack
from zoo.ops import linear_recurrence


class MinimalLayer(zoo.SequenceModel):
    """`h_t = (1 - z_t) ⊙ h_{t-1} + z_t ⊙ (W x_t + b)`.

    With one gate, `z = σ(W_z x)`: minGRU. With two, `z = i / (f + i)`: minLSTM.
    """

    candidate: Linear
    gates: tuple[Linear, ...]

    def __init__(self, width: int, gates: int, *, key: PRNGKeyArray) -> None:
        maps = [
            Linear(width, width, key=k, use_bias=True) for k in jax.random.split(key, 1 + gates)
        ]
        self.candidate, self.gates = maps[0], tuple(maps[1:])

    def init_state(self) -> Float[Array, " width"]:
        return jnp.zeros(len(self.candidate.weight))

    def scan(
        self, state: Float[Array, " width"], xs: Float[Array, "time width"]
    ) -> tuple[Float[Array, " width"], Float[Array, "time width"]]:
        logit = self.gates[0](xs)
        if len(self.gates) == 2:
            # i / (f + i) through logarithms, since both gates may underflow.
            logit = jax.nn.log_sigmoid(logit) - jax.nn.log_sigmoid(self.gates[1](xs))
        write = jax.nn.sigmoid(logit)
        return linear_recurrence(1 - write, write * self.candidate(xs), state)


def _stack(
    gates: int,
    in_size: int,
    out_size: int,
    *,
    key: PRNGKeyArray,
    hidden_size: int = 64,
    layers: int = 2,
    norm: bool = True,
    skip: bool = True,
) -> Stack:
    """Minimal layers, each followed by a GLU.

    Args:
        hidden_size: The width of every layer.
        layers: How many layers are stacked.
        norm: RMS-normalise the input of each layer and of the readout.
        skip: Add each layer's input to its output.
    """
    return Stack(
        in_size,
        out_size,
        lambda key: MinimalLayer(hidden_size, gates, key=key),
        key=key,
        hidden_size=hidden_size,
        layers=layers,
        output_gate="glu",
        norm=norm,
        skip=skip,
    )


mingru = partial(_stack, 1)
mingru.__doc__ = "A GRU whose one gate reads only the input (Feng et al. 2024)."

minlstm = partial(_stack, 2)
minlstm.__doc__ = "An LSTM whose two gates read only the input and sum to 1 (Feng et al. 2024)."
