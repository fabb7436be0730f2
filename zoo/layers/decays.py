"""Decays that depend on the input. Each returns `log α`, as `zoo.ops.each_head` takes it."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.errors import ZooError
from zoo.layers.linear import Linear, uniform_linear
from zoo.model import recurrent_field


def step_bias(key: PRNGKeyArray, size: int, dt_min: float, dt_max: float) -> Float[Array, " size"]:
    """A bias whose softplus, the initial step size, is log-uniform on `[dt_min, dt_max]`."""
    if not 0 < dt_min <= dt_max:
        raise ZooError(f"the step sizes need 0 < dt_min <= dt_max, got {dt_min} and {dt_max}.")
    dt = jnp.exp(jax.random.uniform(key, (size,), minval=math.log(dt_min), maxval=math.log(dt_max)))
    return dt + jnp.log(-jnp.expm1(-dt))


class HeadDecay(eqx.Module):
    """Mamba-2's decay, one for each head: `log α = -Δ A` with `Δ = softplus(W x + b)`.

    Args:
        a_min: `A` is initialised uniform on `[a_min, 16]`. It is stored as its logarithm.
        dt_min: The smallest initial step size, `softplus(b)`.
        dt_max: The largest initial step size.
    """

    to_step: Linear
    dt_bias: Float[Array, " heads"] = recurrent_field()
    a_log: Float[Array, " heads"] = recurrent_field()

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key: PRNGKeyArray,
        a_min: float = 1e-6,
        dt_min: float = 1e-3,
        dt_max: float = 1e-1,
    ) -> None:
        keys = jax.random.split(key, 3)
        self.to_step = uniform_linear(width, heads, key=keys[0])
        self.dt_bias = step_bias(keys[1], heads, dt_min, dt_max)
        self.a_log = jnp.log(jax.random.uniform(keys[2], (heads,), minval=a_min, maxval=16.0))

    def step_size(self, xs: Float[Array, "time width"]) -> Float[Array, "time heads"]:
        """`Δ`."""
        return jax.nn.softplus(self.to_step(xs) + self.dt_bias[None])

    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time heads"]:
        return -self.step_size(xs) * jnp.exp(self.a_log)[None]


class ChannelDecay(eqx.Module):
    """GLA's decay, one for each key channel: `log α = log σ(W_2 W_1 x + b) / 16`.

    Args:
        channels: The size of all heads' keys together.
        rank: The number of rows of `W_1`.
    """

    down: Linear
    up: Linear

    def __init__(self, width: int, channels: int, *, key: PRNGKeyArray, rank: int = 16) -> None:
        down_key, up_key = jax.random.split(key)
        self.down = uniform_linear(width, rank, key=down_key)
        self.up = uniform_linear(rank, channels, key=up_key, use_bias=True)

    def __call__(self, xs: Float[Array, "time width"]) -> Float[Array, "time channels"]:
        return jax.nn.log_sigmoid(self.up(self.down(xs))) / 16
