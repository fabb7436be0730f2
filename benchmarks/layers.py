"""Layers: the forward pass, and the gradient of weights and inputs."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from benchmarks import jax_peers
from benchmarks.race import Contender, Row, jitted, race, with_and_without_kernels
from zoo.layers import GatedDeltaNetLayer, GRULayer, LRULayer, LSTMLayer, Mamba2Layer, MambaLayer
from zoo.registry import LAYERS, OURS

SHAPES = ((64, 32, 64), (8, 1024, 128))
KEY = jax.random.key(0)


def built_in() -> list[str]:
    return [name for name in LAYERS.names() if LAYERS.get(name).package == OURS]


@cache
def installed(peer: str) -> bool:
    """Whether another library is usable here. If not, say so once."""
    if not find_spec(peer):
        print(f"Skipping {peer}: it is not installed.", file=sys.stderr)
        return False
    if peer == "torch" and jax.default_backend() != "cpu":
        usable = import_module(peer).cuda.is_available()
        if not usable:
            print("Skipping torch: it cannot use this GPU.", file=sys.stderr)
        return usable
    return True


def differentiated(name: str, apply: Callable[..., Array], weights: Any, xs: Any) -> Contender:
    """The mean square of the outputs. Contenders must agree on it and on the inputs' gradient."""

    def loss(pair: tuple[Any, Any]) -> Float[Array, ""]:
        return jnp.square(jax.vmap(partial(apply, pair[0]))(pair[1])).mean()

    gradient = eqx.filter_value_and_grad(loss)
    return jitted(name, gradient, (weights, xs), keep=lambda result: (result[0], result[1][1]))


def product_flops(weights: Any, positions: int) -> float:
    """Each entry of a matrix takes part in three products, at two operations per position."""
    return 6.0 * positions * sum(w.size for w in jax.tree.leaves(weights) if w.ndim > 1)


def _races(name: str, build: Callable[[int], Any], peers: Callable[..., Any]) -> Iterator[Row]:
    for shape in SHAPES:
        layer, xs = build(shape[2]), jax.random.normal(KEY, shape)
        flops = product_flops(layer, shape[0] * shape[1])
        ours = partial(differentiated, apply=lambda layer, xs: layer(xs), weights=layer, xs=xs)
        contenders = [*with_and_without_kernels(ours), *peers(layer, xs)]
        yield from race(f"{name} {shape}", contenders, flops, rounds=7)


def lru() -> Iterator[Row]:
    def peers(layer: LRULayer, xs: Array) -> Iterator[Contender]:
        if installed("discretax"):
            yield differentiated("discretax", *jax_peers.discretax_lru(layer), xs)

    return _races("LRU", lambda width: LRULayer(width, key=KEY, state_size=width, glu=False), peers)


def _cell_peers(layer: LSTMLayer | GRULayer, xs: Array) -> Iterator[Contender]:
    if installed("torch"):
        yield import_module("benchmarks.torch_peers").cell(layer, xs)
    yield differentiated("Equinox's cell in a scan", *jax_peers.equinox_cell(layer), xs)


def lstm() -> Iterator[Row]:
    return _races("LSTM", lambda width: LSTMLayer(width, key=KEY), _cell_peers)


def gru() -> Iterator[Row]:
    return _races("GRU", lambda width: GRULayer(width, key=KEY), _cell_peers)


def _transformers(layer: Any, xs: Array) -> Iterator[Contender]:
    if installed("torch") and installed("transformers"):
        yield import_module("benchmarks.transformers_peers").mixer(layer, xs)


def mamba() -> Iterator[Row]:
    def peers(layer: MambaLayer, xs: Array) -> Iterator[Contender]:
        if xs.shape == SHAPES[0]:  # At the other shape its backward pass needs more than 23 GB.
            yield from _transformers(layer, xs)
        yield differentiated("associative scan", *jax_peers.associative_mamba(layer), xs)

    return _races("Mamba", lambda width: MambaLayer(width, key=KEY), peers)


def mamba2() -> Iterator[Row]:
    return _races("Mamba-2", lambda width: Mamba2Layer(width, key=KEY), _transformers)


def delta() -> Iterator[Row]:
    return _races("Gated DeltaNet", lambda width: GatedDeltaNetLayer(width, key=KEY), _transformers)
