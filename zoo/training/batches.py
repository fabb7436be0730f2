"""Batches of a task's examples: fresh ones, and those held out."""

import math
from collections.abc import Iterator
from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from zoo.task import Example, Split, Task, has_ids, sampler, sequence_length, with_rows
from zoo.training.compiling import run_often

# The position of a purpose is part of what a seed means: only ever append.
Purpose = Literal["task", "model", "training", "validation", "evaluation", "analysis"]

_SEQUENCES_PER_POSITION = 64


def key_for(seed: int, purpose: Purpose) -> PRNGKeyArray:
    """The seed's key for one purpose, independent of its keys for the others."""
    root = jax.random.key(seed, impl="threefry2x32")
    return jax.random.fold_in(root, get_args(Purpose).index(purpose))


def draw_compact(task: Task, key: PRNGKeyArray, count: int) -> Example:
    """A batch of examples, with tokens as ids where the task can give them so."""
    return jax.vmap(sampler(task))(jax.random.split(key, count))


def draw(task: Task, key: PRNGKeyArray, count: int) -> Example:
    """The same batch, with rows for inputs."""
    return with_rows(task, draw_compact(task, key, count))


def held_out(
    task: Task, key: PRNGKeyArray, split: Split, positions: int, *, exact: bool = False
) -> Iterator[Example]:
    """A finite task's whole split, or else `fresh_batches`."""
    if (total := task.split_size(split)) is None:
        yield from fresh_batches(task, key, positions, exact=exact)
        return
    size = max(2, min(_batch_size(sequence_length(task)), total))
    # Strided, so that the first few batches stand for the whole split.
    for index in range(batches := math.ceil(total / size)):
        yield _of_split(task, split, index + batches * np.arange(size), np.asarray(total))


def fresh_batches(
    task: Task, key: PRNGKeyArray, positions: int, *, exact: bool = False
) -> Iterator[Example]:
    """Examples with at least so many scored positions, unless those are very rare.

    They come in blocks, each drawn from its own key, up to the block that completes the count
    or, if `exact`, up to that sequence. Surplus sequences in a batch have no weight.
    """
    example = eqx.filter_eval_shape(sampler(task), key)
    size = _batch_size(length := example.weights.shape[0])
    block = max(2, min(size, 2**22 // (length * task.in_size)))
    blocks, unit = size // block if has_ids(example) else 1, 1 if exact else block
    for first in range(
        0, math.ceil(_SEQUENCES_PER_POSITION * max(positions, 4096) / block), blocks
    ):
        batch = _fresh(task, key, first + np.arange(blocks), block)
        counts = np.count_nonzero(np.reshape(batch.weights, (-1, unit * length)), axis=1)
        wanted = np.repeat(counts.cumsum() - counts < positions, unit)
        yield Example(
            batch.inputs, batch.targets, jnp.asarray(np.asarray(batch.weights) * wanted[:, None])
        )
        if (positions := positions - counts.sum()) <= 0:
            return


def _batch_size(length: int) -> int:
    return max(2, min(256, 4096 // length))


@run_often
def _fresh(task: Task, key: PRNGKeyArray, indices: Int[ArrayLike, " blocks"], size: int) -> Example:
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index), size))(indices)
    return jax.vmap(sampler(task))(keys.ravel())


@run_often
def _of_split(
    task: Task, split: Split, indices: Int[ArrayLike, " batch"], total: Int[ArrayLike, ""]
) -> Example:
    def one(index: Int[Array, ""]) -> Example:
        example = task.split_example(split, jnp.where(index < total, index, 0))
        return Example(
            example.inputs, example.targets, jnp.where(index < total, example.weights, 0)
        )

    return jax.vmap(one)(jnp.asarray(indices))
