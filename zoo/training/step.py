"""The compiled part of training: for each batch, take the gradient and update the weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from zoo.config import Stage
from zoo.model import SequenceModel, parameter_count, recurrent_mask, trainable, with_dtype
from zoo.task import Example, Task, example_outline, sequence_length, with_one_hot
from zoo.training.batches import draw
from zoo.training.compiling import Skeleton, arrays_of, run_once, run_throughout
from zoo.training.distributed import mean_over_devices
from zoo.training.losses import Criterion, batch_loss
from zoo.training.optimizers import Optimizer
from zoo.training.second_order import INITIAL_DAMPING

Hyperparameters: TypeAlias = dict[str, Float[ArrayLike, ""]]
"""A stage's numbers by name. As arrays they can change, or differ by seed, without recompiling."""

EXPLOSION = 1e9
"""A loss this many times the first step's (or this many times 1) counts as divergence."""

product_dtype = jax.make_user_context("float32")
"""A context with the run's `dtype`. It is part of the key of `jit`'s cache."""

_SMALL_PARAMETERS, _SMALL_POSITIONS = 49_152, 1536

# One call draws the batches of at most so many steps, with at most so many values in all.
_BLOCK_STEPS, _BLOCK_VALUES = 20, 2**18

# Example `i` folds `i` into its step's key, and dropout an index that no example has.
_DROPOUT_INDEX = 2**31 - 1


class Tally(NamedTuple):
    """What the steps tell the host about their losses."""

    loss_sum: Float[ArrayLike, ""]
    """Since the last log."""
    first_loss: Float[ArrayLike, ""]
    diverged_at: Int[ArrayLike, ""]
    """The first step whose loss exploded or was not finite, or 0."""
    unscored: Int[ArrayLike, ""]
    """How many batches since the last log had no scored position."""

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
        unscored = self.unscored + jnp.where(scored, 0, 1)
        return Tally(self.loss_sum + loss, first, diverged_at, unscored)


class TrainState(NamedTuple):
    """All that changes as one seed trains."""

    model: SequenceModel
    optimizer: PyTree
    """Optax's state, or the damping of Levenberg-Marquardt."""
    tally: Tally


class Span(NamedTuple):
    """The steps from `start` up to `stop`, in a stage that began at `stage_start`."""

    stage_start: Int[ArrayLike, ""]
    start: Int[ArrayLike, ""]
    stop: Int[ArrayLike, ""]

    @classmethod
    def of(cls, stage_start: int, start: int, stop: int) -> "Span":
        return cls(*(np.asarray(step, np.int32) for step in (stage_start, start, stop)))


def fresh_state(
    model: SequenceModel, optimizer: Optimizer | None, tally: Tally | None = None
) -> TrainState:
    """The state in which a model enters a stage. `None` stands for Levenberg-Marquardt."""
    return TrainState(model, run_once(_optimizer_state)(model, optimizer), tally or _no_tally())


def state_outline(model: SequenceModel, optimizer: Optimizer | None) -> TrainState:
    """The same with shapes in place of the optimiser's arrays. The model may be an outline."""
    return TrainState(model, eqx.filter_eval_shape(_optimizer_state, model, optimizer), _no_tally())


def _optimizer_state(model: SequenceModel, optimizer: Optimizer | None) -> PyTree:
    if optimizer is None:
        return jnp.asarray(INITIAL_DAMPING, jnp.float32)
    return jax.tree.map(jnp.asarray, optimizer.init(eqx.filter(model, trainable(model))))


def _no_tally() -> Tally:
    zero, none = np.zeros((), np.float32), np.zeros((), np.int32)
    return Tally(zero, zero, none, none)


def hyperparameters(stage: Stage) -> Hyperparameters:
    values = vars(stage) | {"final_penalty": stage.penalty_at_end, "clip": stage.clip or np.inf}
    if not (stage.weight_decay or stage.is_penalised):
        del values["weight_decay"]  # Adding zero to every array takes a second to compile.
    return {k: np.asarray(v, np.float32) for k, v in values.items() if isinstance(v, int | float)}


def learning_rate(hyper: Hyperparameters, count: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """For the update after `count` updates of the stage."""
    # The number of steps is traced, so Optax's schedule has length 1 and gets the fraction done.
    done, warmup = jnp.asarray(count, jnp.float32), jnp.asarray(hyper["warmup"])
    rise = (done + 1) / jnp.maximum(warmup * hyper["steps"], 1)
    fall = jnp.maximum(done / hyper["steps"] - warmup, 0) / jnp.maximum(1 - warmup, 1e-9)
    cosine: Any = optax.cosine_decay_schedule
    return jnp.minimum(rise, 1) * cosine(hyper["lr"], 1, alpha=hyper["floor"])(fall)


def penalty(hyper: Hyperparameters, count: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """The L2 penalty after `count` updates of the stage."""
    first, last = jnp.asarray(hyper["penalty"]), jnp.asarray(hyper["final_penalty"])
    share = jnp.asarray(count, jnp.float32) / hyper["steps"]
    geometric = first * (last / jnp.maximum(first, 1e-30)) ** share
    return jnp.where(jnp.minimum(first, last) == 0, first + share * (last - first), geometric)


def apply_update(
    optimizer: Optimizer,
    hyper: Hyperparameters,
    count: Int[Array, ""],
    params: PyTree,
    grads: PyTree,
    opt_state: PyTree,
) -> tuple[PyTree, PyTree]:
    """The parameters and the optimiser's state after one update."""
    lr, decay = learning_rate(hyper, count), hyper.get("weight_decay", 0.0)
    coupled, decoupled = (decay, 0.0) if optimizer.coupled else (0.0, decay)

    def add_weights(factor: Float[ArrayLike, ""]) -> optax.GradientTransformation:
        if "weight_decay" not in hyper:
            return optax.identity()
        decayed = jax.tree.map(lambda recurrent: not recurrent, recurrent_mask(params))
        return optax.add_decayed_weights(jnp.asarray(factor), lambda _: decayed)

    # These have no state, so a checkpoint holds only that of the optimiser between them.
    before = optax.chain(
        add_weights(penalty(hyper, count) + coupled),
        _clip_by_global_norm(hyper["clip"]),
    )
    after = optax.chain(
        optax.masked(optax.scale(hyper["recurrent_lr"]), recurrent_mask),
        add_weights(-lr * decoupled),
    )
    grads, _ = before.update(grads, before.init(params), params)
    updates, opt_state = optimizer.at(lr).update(grads, opt_state, params, count=count)
    updates, _ = after.update(updates, after.init(params), params)
    return optax.apply_updates(params, updates), opt_state


def _clip_by_global_norm(limit: Float[ArrayLike, ""]) -> optax.GradientTransformation:
    """As Optax's, with one sum over all arrays, which is one kernel and not three for each."""

    def clip(grads: PyTree, _params: PyTree) -> PyTree:
        norm = jnp.linalg.norm(jnp.concatenate([g.ravel() for g in jax.tree.leaves(grads)]))
        return optax.tree.scale(jnp.minimum(1, limit / (norm + 1e-30)), grads)

    return optax.stateless(clip)


def training_loss(
    params: PyTree, fixed: PyTree, criterion: Criterion, batch: Example, key: PRNGKeyArray
) -> Float[Array, ""]:
    """The loss of the model made of these two parts. The checks and the step share its trace."""
    rest = (fixed, criterion)
    return _loss(params, arrays_of(rest), batch, key, Skeleton.of(rest))


@functools.partial(jax.jit, static_argnums=4)
def _loss(
    params: PyTree, arrays: list[Any], batch: Example, key: PRNGKeyArray, rest: Skeleton
) -> Float[Array, ""]:
    fixed, criterion = rest.fill(arrays)
    model = eqx.combine(params, fixed)
    if product_dtype.value != "float32":
        model = with_dtype(model, product_dtype.value)
    return batch_loss(model, criterion, batch, key)


def take_steps(
    state: TrainState,
    batches: Example,
    span: Span,
    criterion: Criterion,
    key: PRNGKeyArray,
    hyper: Hyperparameters,
    optimizer: Optimizer,
) -> TrainState:
    """Train one seed over a span, on a block of batches in which a step has the place `step % n`.

    This knows nothing of the task but its criterion. The loop has bounds, not a `cond` that skips
    some steps: on a GPU that copies the whole state at every step.
    """
    params, fixed = eqx.partition(state.model, trainable(state.model))

    def take_step(step: Array, carry: Any) -> Any:
        params, opt_state, tally = carry
        place = jax.lax.rem(step, len(batches.weights))
        batch = jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, place, 0, False), batches)
        dropout_key = jax.random.fold_in(jax.random.fold_in(key, step), _DROPOUT_INDEX)
        loss, grads = jax.value_and_grad(training_loss)(
            params, fixed, criterion, batch, dropout_key
        )
        (loss, grads), weight = mean_over_devices((loss, grads), batch.weights.sum(dtype=float))
        count = step - span.stage_start
        params, opt_state = apply_update(optimizer, hyper, count, params, grads, opt_state)
        return params, opt_state, tally.add(loss, step, weight != 0)

    carry = (params, state.optimizer, state.tally)
    params, opt_state, tally = jax.lax.fori_loop(span.start, span.stop, take_step, carry)
    return TrainState(eqx.combine(params, fixed), opt_state, tally)


def run_steps(
    state: TrainState,
    task: Task,
    key: PRNGKeyArray,
    span: Span,
    hyper: Hyperparameters,
    optimizer: Optimizer,
    batch_size: int,
) -> TrainState:
    """`take_steps` over a span of any length, with its batches drawn on the device.

    The data of a block of steps is drawn in one call. Blocks are aligned to step 0, so every step
    computes the same bits however training is cut into spans.
    """
    # Ids count as one-hot vectors: a large vocabulary is slow to draw from.
    example = eqx.filter_eval_shape(with_one_hot, task, example_outline(task))
    values = batch_size * sum(leaf.size for leaf in jax.tree.leaves(example))
    block = max(1, min(_BLOCK_STEPS, _BLOCK_VALUES // values))
    arrays, rest = eqx.partition(state, eqx.is_array)

    def run_block(index: Array, arrays: TrainState) -> TrainState:
        steps = index * block + jnp.arange(block, dtype=index.dtype)
        batches = jax.vmap(lambda n: draw(task, jax.random.fold_in(key, n), batch_size))(steps)
        start, stop = jnp.maximum(span.start, steps[0]), jnp.minimum(span.stop, steps[0] + block)
        state, own = eqx.combine(arrays, rest), Span(span.stage_start, start, stop)
        state = take_steps(state, batches, own, Criterion.of(task), key, hyper, optimizer)
        return eqx.filter(state, eqx.is_array)

    first, last = jnp.floor_divide(span.start, block), jnp.floor_divide(span.stop - 1, block) + 1
    return eqx.combine(jax.lax.fori_loop(first, last, run_block, arrays), rest)


def is_small(model: SequenceModel, task: Task, batch_size: int) -> bool:
    """Whether the cost of a step lies in launching its kernels, more than in their arithmetic."""
    positions = batch_size * sequence_length(task)
    return parameter_count(model) <= _SMALL_PARAMETERS and positions <= _SMALL_POSITIONS


@functools.cache
def compiled_steps(platform: str, many: bool, small: bool) -> Callable[..., TrainState]:
    """`run_steps`, jitted. With `many`, the state, key and stage have a leading axis of seeds.

    The task is then a pair: its arrays that have that axis, and the rest, which the seeds share.
    """

    def one(state: TrainState, task: tuple[Task, Task], *others: Any) -> TrainState:
        return run_steps(state, eqx.combine(*task), *others)

    in_axes = (eqx.if_array(0), (0, None), 0, None, 0, None, None)
    function = eqx.filter_vmap(one, in_axes=in_axes) if many else run_steps
    return run_throughout(function, platform, small)
