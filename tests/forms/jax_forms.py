"""`h ← a h + (1 - a) tanh(W x)` with `a = sigmoid(nu)`, in the three forms that take a key."""

import equinox as eqx
import jax
import jax.numpy as jnp

import zoo


def initial(width, key):
    return jax.random.normal(key, (width, width)) / width**0.5, jnp.linspace(-1, 3, width)


class Scan(zoo.SequenceModel):
    weight: jax.Array
    nu: jax.Array
    gain: float = eqx.field(static=True)

    def __init__(self, width, *, key, gain: float = 1.0):
        (self.weight, self.nu), self.gain = initial(width, key), gain

    def init_state(self):
        return jnp.zeros(len(self.nu))

    def scan(self, state, xs):
        a = jax.nn.sigmoid(self.nu)
        state, hs = zoo.ops.linear_recurrence(a, (1 - a[None]) * jnp.tanh(xs @ self.weight), state)
        return state, self.gain * hs


class Step(zoo.SequenceModel):
    weight: jax.Array
    nu: jax.Array
    gain: float = eqx.field(static=True)

    def __init__(self, width, *, key, gain: float = 1.0):
        (self.weight, self.nu), self.gain = initial(width, key), gain

    def init_state(self):
        return jnp.zeros(len(self.nu))

    def step(self, state, x):
        a = jax.nn.sigmoid(self.nu)
        state = a * state + (1 - a) * jnp.tanh(x @ self.weight)
        return state, self.gain * state


class Whole(eqx.Module):
    weight: jax.Array
    nu: jax.Array
    gain: float

    def __init__(self, width, *, key, gain: float = 1.0):
        (self.weight, self.nu), self.gain = initial(width, key), gain

    def __call__(self, xs):
        a = jax.nn.sigmoid(self.nu)

        def advance(h, u):
            h = a * h + (1 - a) * u
            return h, self.gain * h

        return jax.lax.scan(advance, jnp.zeros_like(a), jnp.tanh(xs @ self.weight))[1]
