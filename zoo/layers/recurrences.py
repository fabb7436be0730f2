"""The real linear recurrences of the gated RNN."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from zoo.errors import require_positive
from zoo.hooks import Spectral
from zoo.model import SequenceModel, recurrent_field
from zoo.ops import cell_scan, linear_recurrence


def decay_from(nu: Float[Array, " hidden"]) -> Float[Array, " hidden"]:
    """`exp(-exp(ν))`. The cap keeps the gradient finite where it is 0."""
    return jnp.exp(-jnp.exp(jnp.minimum(nu, 20.0)))


def _random_decay(key: PRNGKeyArray, size: int) -> Float[Array, " hidden"]:
    require_positive(hidden_size=size)
    return jax.random.uniform(key, (size,), minval=0.01, maxval=0.99)


class DiagonalRecurrence(SequenceModel, Spectral):
    """A leaky sum with one real decay for each unit (Zucchet et al. 2023).

    `h_t = λ ⊙ h_{t-1} + x_t` with `λ = exp(-exp(ν))`, at first uniform on [0.01, 0.99].
    """

    nu: Float[Array, " hidden"] = recurrent_field()

    def __init__(self, hidden_size: int, *, key: PRNGKeyArray) -> None:
        self.nu = jnp.log(-jnp.log(_random_decay(key, hidden_size)))

    @property
    def in_size(self) -> int:
        return len(self.nu)

    def eigenvalues(self) -> Float[np.ndarray, " hidden"]:
        """λ, computed in float64."""
        return np.exp(-np.exp(np.minimum(np.asarray(self.nu, np.float64), 20.0)))

    def init_state(self) -> Float[Array, " hidden"]:
        return jnp.zeros(self.in_size, jnp.float32)

    def scan(
        self, state: Float[Array, " hidden"], xs: Float[Array, "time hidden"]
    ) -> tuple[Float[Array, " hidden"], Float[Array, "time hidden"]]:
        return linear_recurrence(decay_from(self.nu), xs, state)


def _add(_state: tuple[Array, ...], x: tuple[Array, ...], h: tuple[Array, ...]) -> tuple[Array]:
    return (h[0] + x[0],)


class DenseRecurrence(SequenceModel, Spectral):
    """A linear recurrence with a full matrix (Zucchet et al. 2023).

    `h_t = A h_{t-1} + x_t`. `A` starts as the diagonal recurrence does.

    The parameter is `A` times the number of units. Adam moves all entries by about its rate, which
    on `A` itself would push an eigenvalue far past 1 in a single step.
    """

    scaled_matrix: Float[Array, "hidden hidden"] = recurrent_field()

    def __init__(self, hidden_size: int, *, key: PRNGKeyArray) -> None:
        self.scaled_matrix = hidden_size * jnp.diag(_random_decay(key, hidden_size))

    @property
    def in_size(self) -> int:
        return len(self.scaled_matrix)

    @property
    def matrix(self) -> Float[Array, "hidden hidden"]:
        return self.scaled_matrix / self.in_size

    def eigenvalues(self) -> Inexact[np.ndarray, " hidden"]:
        """The eigenvalues of `A`."""
        return np.linalg.eigvals(np.asarray(self.scaled_matrix, np.float64) / self.in_size)

    def init_state(self) -> Float[Array, " hidden"]:
        return jnp.zeros(self.in_size, jnp.float32)

    def scan(
        self, state: Float[Array, " hidden"], xs: Float[Array, "time hidden"]
    ) -> tuple[Float[Array, " hidden"], Float[Array, "time hidden"]]:
        (state,), hs = cell_scan(_add, self.matrix[None], (xs,), (state,))
        return state, hs
