"""The linear recurrent unit (Orvieto et al. 2023)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, PRNGKeyArray

from zoo.errors import ZooError, require_positive
from zoo.hooks import Spectral
from zoo.layers.gates import Linear, random_weight
from zoo.layers.recurrences import decay_from
from zoo.model import SequenceModel, recurrent_field
from zoo.ops import complex_recurrence, project


def log_normaliser(nu: Float[Array, " hidden"]) -> Float[Array, " hidden"]:
    """`log √(1 - |λ|²)`, accurate even where `|λ|` rounds to 1."""
    return 0.5 * jnp.log(-jnp.expm1(-2 * jnp.exp(nu)))


class LRULayer(SequenceModel, Spectral):
    """`h_t = λ ⊙ h_{t-1} + γ ⊙ B x_t` and `y_t = Re(C h_t) + D ⊙ x_t`.

    `λ = exp(-exp(ν) + i exp(θ))`. At first `|λ|²` is uniform on `[r_min², r_max²]`, the phase is
    uniform on `[0, max_phase]`, and `γ = √(1 - |λ|²)`. Complex matrices are kept as two real ones.
    """

    nu: Float[Array, " hidden"] = recurrent_field()
    theta: Float[Array, " hidden"] = recurrent_field()
    log_gamma: Float[Array, " hidden"] = recurrent_field()
    b_real: Float[Array, "hidden width"]
    b_imag: Float[Array, "hidden width"]
    c_real: Float[Array, "width hidden"]
    c_imag: Float[Array, "width hidden"]
    d: Float[Array, " width"]

    def __init__(
        self,
        width: int,
        hidden_size: int,
        *,
        key: PRNGKeyArray,
        r_min: float = 0.0,
        r_max: float = 1.0,
        max_phase: float = 0.1,
    ) -> None:
        require_positive(width=width, hidden_size=hidden_size, max_phase=max_phase)
        if not 0 <= r_min <= r_max <= 1:
            raise ZooError(f"the LRU needs 0 <= r_min <= r_max <= 1, got {r_min} and {r_max}.")
        ring_key, b_key, c_key, d_key = jax.random.split(key, 4)
        radial, angular = jax.random.uniform(ring_key, (2, hidden_size), minval=1e-6)
        squared_radius = jnp.clip(r_min**2 + radial * (r_max**2 - r_min**2), 1e-12, 1 - 1e-7)
        self.nu = jnp.log(-0.5 * jnp.log(squared_radius))
        self.theta = jnp.log(max_phase * angular)
        self.log_gamma = log_normaliser(self.nu)
        self.b_real, self.b_imag = random_weight(b_key, 2, hidden_size, width) * 0.5**0.5
        self.c_real, self.c_imag = random_weight(c_key, 2, width, hidden_size)
        self.d = jax.random.normal(d_key, (width,))

    @property
    def in_size(self) -> int:
        return len(self.d)

    def eigenvalues(self) -> Complex[np.ndarray, " hidden"]:
        """λ, computed in float64."""
        rate, phase = np.exp(np.minimum(np.asarray([self.nu, self.theta], np.float64), 20.0))
        return np.exp(-rate + 1j * phase)

    def init_state(self) -> Float[Array, "2 hidden"]:
        return jnp.zeros((2, len(self.nu)), jnp.float32)

    def scan(
        self, state: Float[Array, "2 hidden"], xs: Float[Array, "time width"]
    ) -> tuple[Float[Array, "2 hidden"], Float[Array, "time width"]]:
        radius, phase = decay_from(self.nu), jnp.exp(self.theta)
        decay = (radius * jnp.cos(phase), radius * jnp.sin(phase))
        gamma = jnp.exp(self.log_gamma)[:, None]
        inputs = (project(xs, gamma * self.b_real), project(xs, gamma * self.b_imag))
        h, (real, imag) = complex_recurrence(decay, inputs, (state[0], state[1]))
        ys = project(real, self.c_real) - project(imag, self.c_imag) + self.d[None] * xs
        return jnp.stack(h), ys


class LRUBlock(SequenceModel):
    """`(W_x g + b_x) ⊙ σ(W_m g + b_m)` with `g = gelu(recurrence(x))`."""

    recurrence: LRULayer
    to_value: Linear
    to_gate: Linear

    @property
    def in_size(self) -> int:
        return self.recurrence.in_size

    def init_state(self) -> Float[Array, "2 hidden"]:
        return self.recurrence.init_state()

    def scan(
        self, state: Float[Array, "2 hidden"], xs: Float[Array, "time width"]
    ) -> tuple[Float[Array, "2 hidden"], Float[Array, "time width"]]:
        state, ys = self.recurrence.scan(state, xs)
        gs = jax.nn.gelu(ys)
        return state, self.to_value(gs) * jax.nn.sigmoid(self.to_gate(gs))


def lru_layer(
    width: int,
    *,
    key: PRNGKeyArray,
    state_size: int | None = None,
    r_min: float = 0.0,
    r_max: float = 1.0,
    max_phase: float = 0.1,
) -> LRUBlock:
    """The linear recurrent unit, followed by a GELU and a GLU (Orvieto et al. 2023).

    Args:
        state_size: The number of complex modes; the width by default.
        r_min: The smallest initial modulus of λ.
        r_max: The largest initial modulus of λ.
        max_phase: The largest initial phase of λ. With 2π, in-context regression stalls.
    """
    require_positive(state_size=state_size)
    key, *gate_keys = jax.random.split(key, 3)
    recurrence = LRULayer(
        width, state_size or width, key=key, r_min=r_min, r_max=r_max, max_phase=max_phase
    )
    return LRUBlock(recurrence, *(Linear(width, width, key=k, use_bias=True) for k in gate_keys))
