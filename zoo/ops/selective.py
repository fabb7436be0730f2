"""Mamba's selective scan, which never holds the expanded state for all positions."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._typing import typed
from zoo.ops.dispatch import run_op
from zoo.ops.linear import linear_recurrence
from zoo.ops.method import ScanMethod, choose_method


@typed
def selective_scan(
    inputs: Float[Array, "time inner"],
    delta: Float[Array, "time inner"],
    a: Float[Array, "modes inner"],
    b: Float[Array, "time modes"],
    c: Float[Array, "time modes"],
    state: Float[Array, "modes inner"],
    *,
    negative: bool = False,
    method: ScanMethod = "auto",
) -> tuple[Float[Array, "modes inner"], Float[Array, "time inner"]]:
    """Scan Mamba's selective state space model.

        h_t = exp(Δ_t ⊙ A) ⊙ h_{t-1} + b_t (Δ_t ⊙ x_t)ᵀ,    y_t = h_tᵀ c_t

    Except with `"associative"`, the backward pass recomputes states from one stored per chunk.

    Args:
        inputs: `x`, `(time, inner)`.
        delta: The step sizes `Δ`, `(time, inner)`.
        a: The diagonal transition `A ≤ 0`, `(modes, inner)`.
        b: The input vectors, `(time, modes)`.
        c: The output vectors, `(time, modes)`.
        state: The initial state `h_0`, `(modes, inner)`.
        negative: Use the decay `2 exp(Δ_t ⊙ A) - 1`, which ranges from -1 to 1.
        method: The algorithm. `"auto"` follows `scan_method`, or chooses by platform and length.

    Returns:
        The final state, and the outputs as `(time, inner)`.
    """
    sequences = (inputs, delta, b, c, state)
    state, ys = run_op("selective_scan", _pure_jax, (a,), sequences, method, negative=negative)
    return state, ys


def _pure_jax(
    a: Array,
    inputs: Array,
    delta: Array,
    b: Array,
    c: Array,
    state: Array,
    *,
    negative: bool,
    method: ScanMethod = "auto",
) -> tuple[Array, Array]:
    method = choose_method(method, len(inputs))

    def decay(exponent: Array) -> Array:
        return 2 * jnp.exp(exponent) - 1 if negative else jnp.exp(exponent)

    def step(h: Array, position: tuple[Array, ...]) -> tuple[Array, Array]:
        u, delta, b, c = position
        h = decay(delta[None] * a) * h + b[:, None] * u[None]
        return h, (c[:, None] * h).sum(0)

    def run(h: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        if method == "sequential":
            return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), h, chunk)  # pyright: ignore[reportPrivateImportUsage]
        u, delta, b, c = chunk
        decays = decay(delta[:, None] * a[None])
        h, hs = linear_recurrence(decays, b[:, :, None] * u[:, None], h, method="associative")
        return h, (c[:, :, None] * hs).sum(1)

    length = len(inputs)
    sequences = (delta * inputs, delta, b, c)
    if length == 0:
        return state, inputs
    if method == "associative" or (method == "sequential" and length <= 64):
        return run(state, sequences)
    # A padded position has Δ = 0, which leaves the state as it is.
    size = 2 ** math.ceil(math.log2(length) / 2)
    chunks = tuple(
        jnp.pad(x, [(0, -length % size), (0, 0)]).reshape(-1, size, x.shape[1]) for x in sequences
    )
    state, ys = jax.lax.scan(jax.checkpoint(run, prevent_cse=False), state, chunks)  # pyright: ignore[reportPrivateImportUsage]
    return state, ys.reshape(-1, ys.shape[-1])[:length]
