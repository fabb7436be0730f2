"""The recurrence behind every layer whose state is a matrix."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._typing import typed
from zoo.errors import ZooError
from zoo.ops.dispatch import run_op
from zoo.ops.method import ScanMethod
from zoo.ops.triangle import lower_times, solve_unit_lower

# A decay per channel costs a chunk-by-chunk array for every channel, so its chunks are shorter.
_CHUNK, _CHANNEL_CHUNK = 32, 8

# Below this a decay is zero in any precision. The floor keeps sums of logarithms finite.
_LOG_FLOOR = -100.0


@typed
def matrix_recurrence(
    query: Float[Array, "time keys"],
    key: Float[Array, "time keys"],
    value: Float[Array, "time values"],
    state: Float[Array, "keys values"],
    *,
    log_decay: Float[Array, " time #keys"] | None = None,
    beta: Float[Array, " time"] | None = None,
    erase: tuple[Float[Array, "time keys"], Float[Array, "time keys"]] | None = None,
    method: ScanMethod = "auto",
) -> tuple[Float[Array, "keys values"], Float[Array, "time values"]]:
    """One head of `S_t = P_t + k_t u_tᵀ` and `y_t = S_tᵀ q_t`, where `P_t = diag(α_t) S_{t-1}`.

    What is written is `u_t = v_t`, or under the delta rule `u_t = β_t (v_t - P_tᵀ k_t)`.

    Args:
        query: What each position reads with.
        key: Where each position writes.
        value: What each position writes.
        state: The matrix before the first step.
        log_decay: `log α ≤ 0`, one per position or one per position and key channel.
        beta: The delta rule's write strength.
        erase: Instead of `beta`, a pair `(a, b)` for any other transition of rank one:
            `S_t = (I - b_t a_tᵀ) P_t + k_t v_tᵀ`.
        method: `"sequential"` steps through positions. Any other works on chunks with matrix
            products, and keeps one state per chunk for the backward pass.

    Returns:
        The final state and all outputs.
    """
    q, k, v, *extras = jax.tree.map(
        lambda x: x[:, None], (query, key, value, log_decay, beta, erase)
    )
    states, ys = each_head(
        q, k, v, state[None], log_decay=extras[0], beta=extras[1], erase=extras[2], method=method
    )
    return states[0], ys[:, 0]


@typed
def each_head(
    query: Float[Array, "time heads keys"],
    key: Float[Array, "time heads keys"],
    value: Float[Array, "time heads values"],
    state: Float[Array, "heads keys values"],
    *,
    log_decay: Float[Array, "time heads #keys"] | None = None,
    beta: Float[Array, "time heads"] | None = None,
    erase: tuple[Float[Array, "time heads keys"], Float[Array, "time heads keys"]] | None = None,
    method: ScanMethod = "auto",
) -> tuple[Float[Array, "heads keys values"], Float[Array, "time heads values"]]:
    """`matrix_recurrence` in every head."""
    if beta is not None and erase is not None:
        raise ZooError("beta and erase each set the transition, so give only one of the two.")
    inputs = (query, key, value, state, log_decay, beta, *(erase or (None, None)))
    state, ys = run_op("matrix_recurrence", _reference, (), inputs, method)
    return state, ys


def _reference(*arrays: Any, method: ScanMethod = "auto") -> tuple[Array, Array]:
    query, key, value, state, log_decay, beta, *erase = arrays
    if log_decay is not None:
        log_decay = jnp.maximum(log_decay, _LOG_FLOOR)
    sequences = (query, key, value, log_decay, beta, None if erase[0] is None else tuple(erase))
    return jax.vmap(partial(_one_head, method=method), (0, 1), (0, 1))(state, sequences)


Sequences = tuple[Array, Array, Array, Array | None, Array | None, tuple[Array, Array] | None]


def _one_head(state: Array, sequences: Sequences, method: ScanMethod) -> tuple[Array, Array]:
    length, log_decay = len(sequences[0]), sequences[3]
    if method == "sequential" or length <= 1:
        return jax.lax.scan(_step, state, sequences)
    per_channel = log_decay is not None and log_decay.shape[1] > 1
    count = -(-length // (_CHANNEL_CHUNK if per_channel else _CHUNK))
    if count == 1:
        return _chunk(state, sequences)
    size = -(-length // count)

    def split(x: Array) -> Array:
        # A padded position has zero keys and no decay, which leaves the state as it is.
        padded = jnp.pad(x, [(0, count * size - length)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(count, size, *x.shape[1:])

    chunk = jax.checkpoint(_chunk, prevent_cse=False) if per_channel else _chunk  # pyright: ignore[reportPrivateImportUsage]
    state, ys = jax.lax.scan(chunk, state, jax.tree.map(split, sequences))
    return state, ys.reshape(count * size, -1)[:length]


def _step(state: Array, position: Sequences) -> tuple[Array, Array]:
    query, key, value, log_decay, beta, erase = position
    if log_decay is not None:
        state = jnp.exp(log_decay)[:, None] * state
    if beta is not None:
        value = beta * (value - (key[:, None] * state).sum(0))
    if erase is not None:
        state = state - erase[1][:, None] * (erase[0][:, None] * state).sum(0)[None]
    state = state + key[:, None] * value[None]
    return state, (query[:, None] * state).sum(0)


def _chunk(state: Array, chunk: Sequences) -> tuple[Array, Array]:
    query, key, value, log_decay, beta, erase = chunk
    causal = jnp.tri(len(query), dtype=bool)
    if log_decay is None:
        total, since_start, until_end = None, 1.0, 1.0
    else:
        total = lower_times(causal.astype(log_decay.dtype), log_decay)
        since_start, until_end = jnp.exp(total), jnp.exp(total[-1:] - total)
    scores = partial(_decayed_scores, key=key, total=total, causal=causal)
    if beta is not None:
        # Each write depends on the earlier ones in the chunk: a unit lower-triangular system.
        value = solve_unit_lower(
            beta[:, None] * jnp.tril(scores(key), -1),
            beta[:, None] * (value - (key * since_start) @ state),
        )
    outputs = (query * since_start) @ state + lower_times(scores(query), value)
    kept = state if total is None else jnp.exp(total[-1])[:, None] * state
    following = kept + (key * until_end).T @ value
    if erase is None:
        return following, outputs
    # Erasing is a second write, under the key `b`, of minus what `a` reads. That depends on the
    # earlier erasures just as the delta rule's writes do.
    a, b = erase
    unerased = (a * since_start) @ state + lower_times(jnp.tril(scores(a), -1), value)
    read = solve_unit_lower(jnp.tril(scores(a, key=b), -1), unerased)
    return following - (b * until_end).T @ read, outputs - lower_times(scores(query, key=b), read)


def _decayed_scores(reader: Array, key: Array, total: Array | None, causal: Array) -> Array:
    """`reader_t · (decay from s to t ⊙ key_s)` for `s ≤ t`. No exponent here is positive."""
    if total is None:
        return jnp.where(causal, reader @ key.T, 0)
    decay = jnp.exp(jnp.where(causal[..., None], total[:, None] - total[None], -jnp.inf))
    if total.shape[1] == 1:
        return jnp.where(causal, reader @ key.T * decay[..., 0], 0)
    return jnp.where(causal, (reader[:, None] * key[None] * decay).sum(-1), 0)
