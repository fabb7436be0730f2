"""Normalisation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo.ops.pointwise import rms_norm


class RMSNorm(eqx.Module):
    """RMS normalisation over the last axis: `scale ⊙ x / √(mean(x²) + eps)`.

    Args:
        groups: The number of equal parts of that axis, each with a mean of its own.
    """

    scale: Float[Array, " width"]
    eps: float = eqx.field(static=True)
    groups: int = eqx.field(static=True)

    def __init__(self, width: int, *, eps: float = 1e-6, groups: int = 1) -> None:
        self.scale, self.eps, self.groups = jnp.ones(width), eps, groups

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        if self.groups == 1:
            return rms_norm(x, self.scale, self.eps)
        parts = x.reshape(*x.shape[:-1], self.groups, -1)
        normed = rms_norm(parts, jnp.ones(parts.shape[-1], x.dtype), self.eps)
        return normed.reshape(x.shape) * jnp.broadcast_to(self.scale, x.shape)


def standardise(
    x: Float[Array, "*batch size"], eps: float
) -> tuple[Float[Array, "*batch size"], Float[Array, "*batch 1"]]:
    """To mean 0 and variance 1 over the last axis, and the factor that gave that variance."""
    centred = x - x.mean(-1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)
    return centred * factor, factor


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
        ys = standardise(xs, self.eps)[0].reshape(len(xs), -1) * self.scale[None]
        return ys if self.bias is None else ys + self.bias[None]
