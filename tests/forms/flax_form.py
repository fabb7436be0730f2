"""The recurrence of `jax_forms.py` in Flax."""

import jax
import jax.numpy as jnp
from flax import nnx


class Flax(nnx.Module):
    def __init__(self, width, *, rngs, gain: float = 1.0):
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (width, width)) / width**0.5)
        self.nu = nnx.Param(jnp.linspace(-1, 3, width))
        self.gain = gain

    def __call__(self, x):
        a = jax.nn.sigmoid(self.nu[...])[None]

        def advance(h, u):
            h = a * h + (1 - a) * u
            return h, self.gain * h

        us = jnp.tanh(x @ self.weight[...][None]).swapaxes(0, 1)
        return jax.lax.scan(advance, jnp.zeros_like(us[0]), us)[1].swapaxes(0, 1)
