"""How a whole model's time and memory grow at ten times the length, batch or width."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import zoo
from benchmarks.layers import KEY
from benchmarks.race import Row, jitted, race

MODELS = ("gated-rnn", "lru-inout", "lstm", "mamba")
ONE_LAYER = {"layers": 1, "norm": False, "skip": False}

# Batch, length and width. Arithmetic grows 10 times with the first two, and up to 100 with width.
SIZES = {
    "base": (16, 128, 64),
    "10× length": (16, 1280, 64),
    "10× batch": (160, 128, 64),
    "10× width": (16, 128, 640),
}

STEPS = 8


def _descend(model: zoo.SequenceModel, xs: Float[Array, "batch time in"]) -> zoo.SequenceModel:
    """Several steps in one call, as in the trainer: fresh memory is faulted in once for all."""
    gradient = jax.grad(lambda model: jnp.square(jax.vmap(model)(xs)).mean())

    def step(_: Array, model: zoo.SequenceModel) -> zoo.SequenceModel:
        return jax.tree.map(lambda w, g: w - 1e-9 * g, model, gradient(model))

    return jax.lax.fori_loop(0, STEPS, step, model)


def scaling() -> Iterator[Row]:
    for name in MODELS:
        contenders = []
        for label, (batch, length, width) in SIZES.items():
            model = zoo.create_model(name, 8, 8, key=KEY, hidden_size=width, **ONE_LAYER)
            xs = jax.random.normal(KEY, (batch, length, 8))
            with zoo.ops.kernels("auto"):
                contender = jitted(label, _descend, model, xs)
            contenders.append(replace(contender, results=(), repeats=STEPS))
        yield from race(f"{name} {SIZES['base']}", contenders, rounds=3)
