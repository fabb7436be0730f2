"""What the tests of `text` and `arrays` share."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from support import KEY

import zoo

SPLITS = ("validation", "test")
N, T = 40, 6
RNG = np.random.default_rng(0)
ROWS, VECTORS = RNG.normal(size=(N, T, 3)), RNG.normal(size=(N, T, 2))
IDS, LABELS = RNG.integers(0, 9, (N, T)), RNG.integers(0, 4, (N, T))
BITS = (np.arange(N)[:, None] >> np.arange(T)) % 2 == 1
MASK = RNG.random((N, T)) < 0.7
ONES, LAST = np.ones((N, T)), np.tile(np.arange(T) == T - 1, (N, 1))
WALK = np.arange(N)[:, None] * 9 + IDS.cumsum(1)
WORDS = np.random.default_rng(1).integers(0, 30, (N, T + 1)) * 97
PROSE = Path(zoo.__file__).with_name("task.py").read_bytes()[:4000]


@eqx.filter_jit
def _parts(task, count):
    held_out = [
        jax.vmap(lambda i, s=s: task.split_example(s, i))(jnp.arange(task.split_size(s)))
        for s in SPLITS
    ]
    return jax.vmap(lambda key: task.sample(key))(jax.random.split(KEY, count)), *held_out


def parts(task, count=1024):
    """Many training examples, then the whole of each split."""
    return jax.device_get(_parts(task, count))


def changed(array, value, place=(3, 2)):
    array = array.copy()
    array[place] = value
    return array
