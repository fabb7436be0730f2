"""How a whole model's time and memory grow at ten times the length, batch or width."""

from collections.abc import Iterator
from dataclasses import replace

import jax

import zoo
from benchmarks.layers import KEY, ours
from benchmarks.race import Row, race

MODELS = ("gated-rnn", "lru-inout", "lstm", "mamba", "gated-deltanet")

# Batch, length and width. Arithmetic grows 10 times with the first two, and up to 100 with width.
SIZES = {
    "base": (16, 128, 64),
    "10× length": (16, 1280, 64),
    "10× batch": (160, 128, 64),
    "10× width": (16, 128, 640),
}


def scaling() -> Iterator[Row]:
    for name in MODELS:
        contenders = []
        for label, (batch, length, width) in SIZES.items():
            model = zoo.create_model(name, 8, 8, key=KEY, hidden_size=width)
            xs = jax.random.normal(KEY, (batch, length, 8))
            contenders.append(replace(ours(model, xs), name=label, results=()))
        yield from race(f"{name} {SIZES['base']}", contenders)
