"""What a researcher would write or install in JAX, holding our weights."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo.layers import GRULayer, LRULayer, LSTMLayer, MambaLayer

Sequence = Float[Array, "time width"]
Peer = tuple[Callable[[Any, Sequence], Sequence], Any]
"""A function of weights and one sequence, and those weights."""


def associative(decay: Float[Array, " time *h"], inputs: Float[Array, " time *h"]) -> Array:
    def compose(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] * b[0], b[0] * a[1] + b[1]

    return jax.lax.associative_scan(compose, (decay, inputs))[1]


def discretax_lru(ours: LRULayer) -> Peer:
    mixer = import_module("discretax.sequence_mixers.lru").LRUSequenceMixer
    key = jax.random.key(0)
    fields = {"nu_log": ours.nu, "theta_log": ours.theta, "gamma_log": ours.log_gamma, "D": ours.d}
    fields |= {"B_re": ours.b_real, "B_im": ours.b_imag, "C_re": ours.c_real, "C_im": ours.c_imag}
    theirs = eqx.tree_at(
        lambda layer: [getattr(layer, name) for name in fields],
        mixer(ours.in_size, key, state_dim=len(ours.nu)),
        list(fields.values()),
    )
    return lambda layer, xs: layer(xs, key), theirs


def equinox_cell(ours: LSTMLayer | GRULayer) -> Peer:
    size, is_gru = ours.in_size, isinstance(ours, GRULayer)
    fields = {
        "weight_ih": ours.input_weight.reshape(-1, size),
        "weight_hh": ours.hidden_weight.reshape(-1, size),
        "bias": ours.bias.ravel(),
    }
    if isinstance(ours, GRULayer):
        fields["bias_n"] = ours.candidate_bias
    cell = eqx.tree_at(
        lambda cell: [getattr(cell, name) for name in fields],
        (eqx.nn.GRUCell if is_gru else eqx.nn.LSTMCell)(size, size, key=jax.random.key(0)),
        list(fields.values()),
    )

    def run(cell: Any, xs: Sequence) -> Sequence:
        def step(state: Any, x: Array) -> tuple[Any, Array]:
            state = cell(x, state)
            return state, state if is_gru else state[0]

        zeros = jnp.zeros(size)
        return jax.lax.scan(step, zeros if is_gru else (zeros, zeros), xs)[1]

    return run, cell


def associative_mamba(ours: MambaLayer) -> Peer:
    def run(p: MambaLayer, xs: Sequence) -> Sequence:
        u = jax.nn.silu(p.conv(xs @ p.to_inner.weight.T))
        delta = jax.nn.softplus(u @ p.dt_down.weight.T @ p.dt_up.weight.T + p.dt_bias)
        b, c = u @ p.to_b.weight.T, u @ p.to_c.weight.T
        decay = jnp.exp(delta[:, None] * -jnp.exp(p.a_log))
        hs = associative(decay, b[:, :, None] * (delta * u)[:, None])
        ys = jnp.einsum("tmi,tm->ti", hs, c) + p.d * u
        return (ys * jax.nn.silu(xs @ p.to_side.weight.T)) @ p.to_out.weight.T

    return run, ours
