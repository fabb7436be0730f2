"""Batches of a task's examples: fresh ones, and those held out."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from zoo.config import Recipe
from zoo.task import Example, Split, Task, has_ids, sequence_length
from zoo.training.compiling import run_often

# The position of a purpose is part of what a seed means: only ever append.
Purpose = Literal["task", "model", "training", "validation", "evaluation", "analysis"]

_SEQUENCES_PER_POSITION = 64


def key_for(seed: int, purpose: Purpose) -> PRNGKeyArray:
    """The seed's key for one purpose, independent of its keys for the others."""
    root = jax.random.key(seed, impl="threefry2x32")
    return jax.random.fold_in(root, get_args(Purpose).index(purpose))


def draw(task: Task, key: PRNGKeyArray, count: int) -> Example:
    """A batch of examples."""
    return jax.vmap(task.sample)(jax.random.split(key, count))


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
    length, (blocks, block) = sequence_length(task), _blocks(task)
    unit = 1 if exact else block
    for first in range(
        0, math.ceil(_SEQUENCES_PER_POSITION * max(positions, 4096) / block), blocks
    ):
        indices = np.repeat(first + np.arange(blocks), block)
        batch = _drawn(task, key, indices, np.tile(np.arange(block), blocks))
        counts = np.count_nonzero(np.reshape(batch.weights, (-1, unit * length)), axis=1)
        wanted = np.repeat(counts.cumsum() - counts < positions, unit)
        yield Example(
            batch.inputs, batch.targets, jnp.asarray(np.asarray(batch.weights) * wanted[:, None])
        )
        if (positions := positions - counts.sum()) <= 0:
            return


def training_examples(
    task: Task, seed: int, recipe: Recipe, steps: int
) -> Iterator[tuple[Example, float]]:
    """What a seed's first steps drew, in batches, each with the share of it that is then done."""
    key, size = key_for(seed, "training"), math.prod(_blocks(task))
    origins = accumulate((stage.steps for stage in recipe.stages), initial=0)
    spans = [
        (origin, stage.batch_size, stage.batch_size * min(stage.steps, steps - origin))
        for origin, stage in zip(origins, recipe.stages, strict=False)
        if origin < steps
    ]
    done, total = 0, sum(count for *_, count in spans)
    for origin, batch_size, count in spans:
        for first in range(0, count, size):
            # The last example fills up the last batch.
            step, place = np.divmod(np.minimum(first + np.arange(size), count - 1), batch_size)
            done += min(size, count - first)
            yield _drawn(task, key, origin + step, place), done / total


def _blocks(task: Task) -> tuple[int, int]:
    """How many blocks make a batch of fresh examples, and how many sequences a block."""
    example = eqx.filter_eval_shape(task.sample, jax.random.key(0))
    size = _batch_size(length := example.weights.shape[0])
    block = max(2, min(size, 2**22 // (length * task.in_size)))
    return size // block if has_ids(example) else 1, block


def _batch_size(length: int) -> int:
    return max(2, min(256, 4096 // length))


@run_often
def _drawn(
    task: Task, key: PRNGKeyArray, draws: Int[ArrayLike, " batch"], places: Int[ArrayLike, " batch"]
) -> Example:
    """For each pair, the example at that place in `draw(task, fold_in(key, draw), ...)`."""

    def one(draw: Int[Array, ""], place: Int[Array, ""]) -> Example:
        # With partitionable keys, which every job uses, this is what `split` gives at that place.
        return task.sample(jax.random.fold_in(jax.random.fold_in(key, draw), place))

    return jax.vmap(one)(jnp.asarray(draws), jnp.asarray(places))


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
