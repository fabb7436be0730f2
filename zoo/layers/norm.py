"""Normalisation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class RMSNorm(eqx.Module):
    """RMS normalisation over the last axis: `scale ⊙ x / √(mean(x²) + eps)`."""

    scale: Float[Array, " width"]
    eps: float = eqx.field(static=True)

    def __init__(self, width: int, *, eps: float = 1e-6) -> None:
        self.scale, self.eps = jnp.ones(width), eps

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        inverse_rms = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps)
        return x * inverse_rms * jnp.broadcast_to(self.scale, x.shape)


class HeadNorm(eqx.Module):
    """Group normalisation with one group for each head. It also concatenates the heads.

    Args:
        inner: The size of all heads together.
        eps: What is added to the variance.
        scale: The initial value of each channel's learned scale.
        use_bias: Whether each channel has a learned bias.
    """

    scale: Float[Array, " inner"]
    bias: Float[Array, " inner"] | None
    eps: float = eqx.field(static=True)

    def __init__(
        self, inner: int, *, eps: float = 1e-5, scale: float = 1.0, use_bias: bool = False
    ) -> None:
        self.scale, self.eps = scale * jnp.ones(inner), eps
        self.bias = jnp.zeros(inner) if use_bias else None

    def __call__(self, xs: Float[Array, "time heads size"]) -> Float[Array, "time inner"]:
        centred = xs - xs.mean(-1, keepdims=True)
        normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.eps)
        ys = normed.reshape(len(xs), -1) * self.scale[None]
        return ys if self.bias is None else ys + self.bias[None]
