"""Mapping over many examples within bounded memory and time."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PyTree

from zoo.model import SequenceModel, parameter_count

LARGE = 100_000
"""Past this many parameters, a model is analysed on proportionally fewer examples."""


def affordable(model: SequenceModel, count: int) -> int:
    """`count`, or for a large model fewer, down to an eighth."""
    return math.ceil(count * np.clip(LARGE / max(parameter_count(model), 1), 1 / 8, 1))


def in_batches(function: Callable[[PyTree], PyTree], examples: PyTree, size: int = 16) -> PyTree:
    """`jax.lax.map` in batches. The last is filled up, since a shorter one is compiled apart."""
    count = len(jax.tree.leaves(examples)[0])
    size = min(size, count or 1)
    filled = jax.tree.map(lambda x: x[np.arange(count + -count % size) % count], examples)
    return jax.tree.map(lambda y: y[:count], jax.lax.map(function, filled, batch_size=size))
