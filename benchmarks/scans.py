"""Each op's algorithms against the one that `method="auto"` takes, which sets its thresholds."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.layers import KEY, differentiated
from benchmarks.race import Row, race
from zoo.ops import linear_recurrence, matrix_recurrence, selective_scan
from zoo.ops.method import choose_method

METHODS = ("sequential", "associative", "chunked")
BATCH, WIDTH, MODES = 8, 64, 16


def scans() -> Iterator[Row]:
    """The lengths stand on both sides of each threshold. A ratio below 1 says to move one."""
    for length in (4, 16, 256, 2048, 8192):
        noise, xs = jax.random.normal(KEY, (2, BATCH, length, WIDTH))
        arrays = {"decay": jax.nn.sigmoid(noise + 3), "inputs": xs}
        yield from _race(linear_recurrence, arrays, choose_method("auto", length), METHODS)
    for length in (256, 4096):
        noise, xs = jax.random.normal(KEY, (2, BATCH, length, WIDTH))
        arrays = {"inputs": xs, "delta": jax.nn.softplus(noise - 3)}
        arrays |= {"b": noise[..., :MODES], "c": xs[..., :MODES]}
        fixed = {"a": -jnp.ones((MODES, WIDTH)), "state": jnp.zeros((MODES, WIDTH))}
        yield from _race(selective_scan, arrays, choose_method("auto", length), METHODS, **fixed)
    query, key, value, noise = jax.random.normal(KEY, (4, BATCH, 1024, WIDTH))
    arrays = {"query": query, "key": key / WIDTH**0.5, "value": value}
    arrays |= {"log_decay": jax.nn.log_sigmoid(noise[..., :1] + 3)}
    arrays |= {"beta": jax.nn.sigmoid(noise[..., 1])}
    state = jnp.zeros((WIDTH, WIDTH))
    yield from _race(matrix_recurrence, arrays, "chunked", ["sequential"], state=state)


def _race(
    op: Callable[..., Any], arrays: dict[str, Any], chosen: str, others: Sequence[str], **fixed: Any
) -> list[Row]:
    def apply(method: str, _: None, one: dict[str, Any]) -> Any:
        return op(**one, **fixed, method=method)[1]

    methods = dict.fromkeys((chosen, *others))
    contenders = [differentiated(name, partial(apply, name), None, arrays) for name in methods]
    return race(f"{op.__name__} {next(iter(arrays.values())).shape}", contenders, rounds=3)
