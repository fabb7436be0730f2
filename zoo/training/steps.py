"""The compiled part of training: any number of steps, with data drawn on the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from zoo.model import SequenceModel, parameter_count, trainable
from zoo.task import Example, Task, sampler, sequence_length, with_rows
from zoo.training.batches import draw_compact
from zoo.training.compiling import run_throughout
from zoo.training.losses import batch_loss
from zoo.training.optimizers import Optimizer
from zoo.training.update import Schedule, apply_update

EXPLOSION = 1e9
"""A loss this many times the first step's (or this many times 1) counts as divergence."""


class Tally(NamedTuple):
    """The losses since the last log, the loss of step 1, and the step of divergence or 0.

    `unscored` counts the steps since the last log whose batch had no scored position.
    """

    loss_sum: Float[ArrayLike, ""]
    first_loss: Float[ArrayLike, ""]
    diverged_at: Int[ArrayLike, ""]
    unscored: Int[ArrayLike, ""]

    def add(
        self,
        loss: Float[ArrayLike, ""],
        step: Int[ArrayLike, ""],
        scored: Bool[ArrayLike, ""] = True,
    ) -> "Tally":
        """Count the loss met by the update after `step`."""
        first = jnp.where(step == 0, loss, self.first_loss)
        sound = jnp.isfinite(loss) & (EXPLOSION * jnp.maximum(first, 1) >= loss)
        diverged_at = jnp.where(~sound & (self.diverged_at == 0), step + 1, self.diverged_at)
        return Tally(
            self.loss_sum + loss, first, diverged_at, self.unscored + jnp.where(scored, 0, 1)
        )


class TrainState(NamedTuple):
    """All that changes as one seed trains."""

    model: SequenceModel
    optimizer: PyTree
    tally: Tally


class Span(NamedTuple):
    """The steps `[start, stop)` of a stage that began at `origin`."""

    origin: Int[ArrayLike, ""]
    start: Int[ArrayLike, ""]
    stop: Int[ArrayLike, ""]


def training_loss(
    params: PyTree, fixed: PyTree, task: Task, batch: Example, key: PRNGKeyArray
) -> Float[Array, ""]:
    """The loss of the model made of these two parts. Checking and training share its one trace."""
    arrays, rest = eqx.partition((fixed, task), eqx.is_array)
    leaves, tree = jax.tree.flatten(rest)
    return _loss(params, arrays, batch, key, tuple(leaves), tree)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _loss(
    params: PyTree, arrays: PyTree, batch: Example, key: PRNGKeyArray, leaves: Any, tree: Any
) -> Float[Array, ""]:
    fixed, task = eqx.combine(arrays, tree.unflatten(leaves))
    return batch_loss(eqx.combine(params, fixed), task, batch, key)


def run_steps(
    state: TrainState,
    task: Task,
    key: PRNGKeyArray,
    span: Span,
    schedule: Schedule,
    optimizer: Optimizer,
    batch_size: int,
) -> TrainState:
    """Train one seed over a span whose length need not be known when this is traced.

    The data of a block of steps is drawn in one call. Blocks are aligned to step 0, so every step
    computes the same bits however training is cut into spans. The loop over a block's steps has
    bounds, not a `cond` that skips some: on a GPU that copies the whole state at every step.
    """
    params, fixed = eqx.partition(state.model, trainable(state.model))
    # Ids count as rows: a large vocabulary is slow to draw from, and spans cut blocks short.
    example = eqx.filter_eval_shape(lambda key: with_rows(task, sampler(task)(key)), key)
    values = batch_size * sum(leaf.size for leaf in jax.tree.leaves(example))
    block = max(1, min(20, 2**18 // values))

    def update(carry: Any, step: Array, batch: Example) -> Any:
        params, moments, tally = carry
        # Past the indices that the step's examples take from its key.
        dropout_key = jax.random.fold_in(jax.random.fold_in(key, step), 2**31 - 1)
        loss, grads = jax.value_and_grad(training_loss)(params, fixed, task, batch, dropout_key)
        count = step - span.origin
        params, moments = apply_update(optimizer, schedule, count, params, grads, moments)
        return params, moments, tally.add(loss, step, batch.weights.any())

    def run_block(index: Array, carry: Any) -> Any:
        steps = index * block + jnp.arange(block, dtype=index.dtype)
        batches = jax.vmap(lambda n: draw_compact(task, jax.random.fold_in(key, n), batch_size))(
            steps
        )

        def take_step(step: Array, carry: Any) -> Any:
            return update(carry, step, jax.tree.map(lambda x: x[step - steps[0]], batches))

        bounds = jnp.maximum(span.start, steps[0]), jnp.minimum(span.stop, steps[0] + block)
        return jax.lax.fori_loop(*bounds, take_step, carry)

    first, last = jnp.floor_divide(span.start, block), jnp.floor_divide(span.stop - 1, block) + 1
    carry = jax.lax.fori_loop(first, last, run_block, (params, state.optimizer, state.tally))
    return TrainState(eqx.combine(carry[0], fixed), *carry[1:])


_SMALL_PARAMETERS, _SMALL_POSITIONS = 32_768, 1024


def is_small(model: SequenceModel, task: Task, batch_size: int) -> bool:
    """Whether the cost of a step lies in launching its kernels, more than in their arithmetic."""
    positions = batch_size * sequence_length(task)
    return parameter_count(model) <= _SMALL_PARAMETERS and positions <= _SMALL_POSITIONS


@functools.cache
def compiled_steps(platform: str, many: bool, small: bool) -> Callable[..., TrainState]:
    """`run_steps`, jitted. With `many`, the state, key and schedule have an axis over seeds.

    The task is then a pair: its arrays that have that axis, and the rest, which the seeds share.
    """

    def one(state: TrainState, task: tuple[Task, Task], *others: Any) -> TrainState:
        return run_steps(state, eqx.combine(*task), *others)

    in_axes = (eqx.if_array(0), (0, None), 0, None, 0, None, None)
    function = eqx.filter_vmap(one, in_axes=in_axes) if many else run_steps
    return run_throughout(function, platform, small)
