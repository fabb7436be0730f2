"""The diagonal linear recurrence `h_t = a_t ⊙ h_{t-1} + u_t`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Inexact

from zoo._typing import typed
from zoo.errors import ShapeError
from zoo.ops.dispatch import run_op
from zoo.ops.method import ScanMethod, choose_method, requested_method
from zoo.segments import Segments

CHUNK = 256

# A real array as `(x,)`, a complex one as `(re, im)`: XLA vectorises real arithmetic far better.
Parts = tuple[Array, ...]


@typed
def linear_recurrence(
    decay: Inexact[ArrayLike, "..."],
    inputs: Inexact[ArrayLike, " time *hidden"],
    state: Inexact[ArrayLike, "*hidden"] | None = None,
    *,
    segments: Segments | None = None,
    method: ScanMethod = "auto",
) -> tuple[Inexact[Array, "*hidden"], Inexact[Array, " time *hidden"]]:
    """Scan a diagonal linear recurrence, real or complex, in at least float32.

        h_t = a_t ⊙ h_{t-1} + u_t

    Nothing is divided by a decay, so 0, 1 and negative values are all safe. With a constant decay
    and up to 256 positions, the final state is a weighted sum, and on its own needs no scan.

    Args:
        decay: `a`, either constant, `(*hidden)`, or varying over time, `(time, *hidden)`.
        inputs: `u`, `(time, *hidden)`.
        state: The initial state `h_0`, `(*hidden)`; zero by default.
        segments: The resets and padding, if any.
        method: The algorithm. `"auto"` follows `scan_method`, or chooses by platform and length.

    Returns:
        The final state, and every `h_t` as `(time, *hidden)`.
    """
    decay, inputs = jnp.asarray(decay), jnp.asarray(inputs)
    state = jnp.zeros(inputs.shape[1:], inputs.dtype) if state is None else jnp.asarray(state)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(decay, inputs, state, jnp.float32)
    a, u, h = (_split(x.astype(dtype)) for x in (decay, inputs, state))
    final, states = _run(a, u, h, method, segments)
    return _join(final), _join(states)


@typed
def complex_recurrence(
    decay: tuple[Float[Array, "*decay"], Float[Array, "*decay"]],
    inputs: tuple[Float[Array, " time *hidden"], Float[Array, " time *hidden"]],
    state: tuple[Float[Array, "*hidden"], Float[Array, "*hidden"]],
    *,
    segments: Segments | None = None,
    method: ScanMethod = "auto",
) -> tuple[Parts, Parts]:
    """Scan `h_t = a_t ⊙ h_{t-1} + u_t` on complex numbers held as `(real, imaginary)` pairs.

    This is faster than `linear_recurrence` on complex arrays.

    Args:
        decay: `a`, a pair of `(*hidden)` arrays if constant, or else of `(time, *hidden)` arrays.
        inputs: `u`, a pair of `(time, *hidden)` arrays.
        state: The initial state `h_0`, a pair of `(*hidden)` arrays.
        segments: The resets and padding, if any.
        method: The algorithm. `"auto"` follows `scan_method`, or chooses by platform and length.

    Returns:
        The final state and every `h_t`, each as a pair.
    """
    return _run(decay, inputs, state, method, segments)


def _run(
    a: Parts, u: Parts, h: Parts, method: ScanMethod, segments: Segments | None
) -> tuple[Parts, Parts]:
    if a[0].shape not in (u[0].shape, h[0].shape):
        raise ShapeError(
            f"argument 'decay' must have shape {h[0].shape} or {u[0].shape}, but has {a[0].shape}."
        )
    if segments is not None:
        if a[0].shape == h[0].shape and choose_method(method, len(u[0])) == "sequential":
            return _constant_with_resets(a, u, h, segments)
        one = (1.0, 0.0)[: len(a)]
        a = tuple(segments.at_resets(0, x) for x in map(segments.at_padding, one, _per_step(a, u)))
        u = tuple(segments.at_padding(0, x) for x in u)
    method, constant = requested_method(method), a[0].shape == h[0].shape
    if len(u[0]) == 0:
        return h, u
    if len(u[0]) == 1:
        h = _advance(a if constant else _take(a, 0), _take(u, 0), h)
        return h, _take(h, None)
    fixed, varying = (a, ()) if constant else ((), a)
    inputs = (*_pair(varying), *_pair(u), *_pair(h))
    states = tuple(run_op("linear_recurrence", _pure_jax, _pair(fixed), inputs, method))
    # The rounding error of a power grows with its exponent, faster than that of the scan.
    if constant and len(u[0]) <= CHUNK:
        return _weighted_sum(a, u, h), states
    return _take(states, -1), states


def _pair(x: Parts) -> tuple[Array | None, ...]:
    """Pad with `None` to `(real, imaginary)`, since a kernel has a fixed number of arguments."""
    return (*x, None, None)[:2]


def _pure_jax(*pairs: Array | None, method: ScanMethod = "auto") -> Parts:
    # The pairs are the constant decay, the varying decay, the inputs and the state.
    spans = (pairs[:4], pairs[4:6], pairs[6:])
    a, u, h = (tuple(x for x in span if x is not None) for span in spans)
    return _SCANS[choose_method(method, len(u[0]))](a, u, h)


def _split(x: Array) -> Parts:
    return (x.real, x.imag) if jnp.iscomplexobj(x) else (x,)


def _join(x: Parts) -> Array:
    return jax.lax.complex(*x) if len(x) == 2 else x[0]


def _times(a: Parts, b: Parts) -> Parts:
    if len(a) == 1:
        return (a[0] * b[0],)
    return (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])


def _advance(a: Parts, u: Parts, h: Parts) -> Parts:
    return tuple(x + y for x, y in zip(_times(a, h), u, strict=True))


def _take(x: Parts, index: Any) -> Parts:
    return tuple(part[index] for part in x)


def _per_step(a: Parts, u: Parts) -> Parts:
    return tuple(jnp.broadcast_to(part, u[0].shape) for part in a)


def _weighted_sum(a: Parts, u: Parts, h: Parts) -> Parts:
    """The final state under constant decay: `a^T h + Σ a^(T-t) u_t`."""
    length = len(u[0])
    exponents = jnp.arange(length, -1, -1).reshape(-1, *[1] * h[0].ndim)
    one = (1.0, 0.0)[: len(a)]
    # Powers by repeated squaring, which unlike exp(k log a) is differentiable at a = 0.
    square, powers = _take(a, None), None
    for bit in range(length.bit_length()):
        used = (exponents >> bit) & 1 == 1
        factor = tuple(jnp.where(used, x, y) for x, y in zip(square, one, strict=True))
        powers = factor if powers is None else _times(powers, factor)
        square = _times(square, square)
    assert powers is not None
    total = tuple(_sum_over_time(part) for part in _times(_take(powers, slice(1, None)), u))
    return _advance(_take(powers, 0), total, h)


@jax.custom_jvp
def _sum_over_time(x: Float[Array, " time *hidden"]) -> Float[Array, "*hidden"]:
    """Adding a few slices fuses into one kernel, where a CPU's batched reduction is far slower."""
    return functools.reduce(jnp.add, x) if len(x) <= 32 else x.sum(0)


_sum_over_time.defjvps(lambda tangent, _total, _x: tangent.sum(0))


def _sequential(a: Parts, u: Parts, h: Parts) -> Parts:
    varying = a[0].ndim == u[0].ndim

    def step(h: Parts, position: tuple[Parts | None, Parts]) -> tuple[Parts, Parts]:
        h = _advance(position[0] or a, position[1], h)
        return h, h

    return jax.lax.scan(step, h, (a if varying else None, u))[1]


def _constant_with_resets(a: Parts, u: Parts, h: Parts, segments: Segments) -> tuple[Parts, Parts]:
    """The final state and every state. Masking inside the loop stores no decay per position.

    The parts are stacked because XLA's loop on a CPU pays for each array at every position.
    """

    def step(h: Array, position: tuple[Array, Segments]) -> tuple[Array, Array]:
        u, here = position
        new = jnp.stack(_times(a, tuple(jnp.where(here.reset, 0, h)))) + u
        h = new if here.valid is None else jnp.where(here.valid, new, h)
        return h, h

    final, states = jax.lax.scan(step, jnp.stack(h), (jnp.stack(u, 1), segments))
    return tuple(final), tuple(states.swapaxes(0, 1))


def _associative(a: Parts, u: Parts, h: Parts) -> Parts:
    def compose(first: tuple[Parts, Parts], second: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
        return _times(second[0], first[0]), _advance(*second, first[1])

    decays, sums = jax.lax.associative_scan(compose, (_per_step(a, u), u))
    return _advance(decays, sums, _take(h, None))


def _chunked(a: Parts, u: Parts, h: Parts) -> Parts:
    """Associative within chunks and sequential across them. Padding is computed and dropped."""
    length, shape = len(u[0]), h[0].shape
    size = min(CHUNK, -(-length // 2))
    padding = [(0, -length % size)] + [(0, 0)] * len(shape)
    chunks = jax.tree.map(
        lambda x: jnp.pad(x, padding).reshape(-1, size, *shape), (_per_step(a, u), u)
    )

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def step(h: Parts, chunk: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
        states = _associative(*chunk, h)
        return _take(states, -1), states

    return tuple(x.reshape(-1, *shape)[:length] for x in jax.lax.scan(step, h, chunks)[1])


_SCANS = {"sequential": _sequential, "associative": _associative, "chunked": _chunked}
