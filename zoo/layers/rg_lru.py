"""Griffin's recurrent block (De et al. 2024)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.layers.conv import CausalConv
from zoo.layers.gates import Linear
from zoo.model import SequenceModel, State, recurrent_field
from zoo.ops import linear_recurrence

_POWER = 8.0


class RGLRULayer(SequenceModel):
    """`W_out(h ⊙ gelu(W_side x))`, where `u = conv(W_in x)` drives

    `h_t = a_t ⊙ h_{t-1} + √(1 - a_t²) ⊙ σ(W_i u_t + b_i) ⊙ u_t` with
    `a_t = σ(Λ)^(8 σ(W_r u_t + b_r))`. At first `σ(Λ)^8` is uniform on [0.9, 0.999]. The gates'
    matrices are dense, where the paper's are block-diagonal.
    """

    to_inner: Linear
    to_side: Linear
    conv: CausalConv
    recurrence_gate: Linear
    input_gate: Linear
    logit: Float[Array, " width"] = recurrent_field()
    to_out: Linear

    def __init__(self, width: int, *, key: PRNGKeyArray, conv_size: int = 4) -> None:
        keys = jax.random.split(key, 7)
        self.to_inner, self.to_side, self.to_out = (Linear(width, width, key=k) for k in keys[:3])
        self.conv = CausalConv(width, conv_size, key=keys[3])
        self.recurrence_gate = Linear(width, width, key=keys[4], use_bias=True)
        self.input_gate = Linear(width, width, key=keys[5], use_bias=True)
        log_base = jnp.log(jax.random.uniform(keys[6], (width,), minval=0.9, maxval=0.999)) / _POWER
        self.logit = log_base - jnp.log(-jnp.expm1(log_base))

    @property
    def in_size(self) -> int:
        return len(self.logit)

    def init_state(self) -> State:
        return self.conv.init_state(), jnp.zeros(self.in_size, jnp.float32)

    def scan(
        self, state: State, xs: Float[Array, "time width"]
    ) -> tuple[State, Float[Array, "time width"]]:
        window, u = self.conv.scan(state[0], self.to_inner(xs))
        log_base = jax.nn.log_sigmoid(self.logit)[None]
        log_a = _POWER * jax.nn.sigmoid(self.recurrence_gate(u)) * log_base
        # The floor bounds the square root's gradient as a nears 1.
        normaliser = jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), 1e-8))
        inputs = normaliser * jax.nn.sigmoid(self.input_gate(u)) * u
        h, hs = linear_recurrence(jnp.exp(log_a), inputs, state[1])
        return (window, h), self.to_out(hs * jax.nn.gelu(self.to_side(xs)))
