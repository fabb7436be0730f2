"""One first-order update: schedule, penalty, clipping, direction and decay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from zoo.model import recurrent_mask
from zoo.recipe import Stage
from zoo.training.optimizers import Optimizer


class Schedule(NamedTuple):
    """A stage's numbers as arrays, so that changing one compiles nothing."""

    steps: ArrayLike
    lr: ArrayLike
    warmup: ArrayLike
    floor: ArrayLike
    recurrent_lr: ArrayLike
    weight_decay: ArrayLike
    penalty: ArrayLike
    final_penalty: ArrayLike
    clip: ArrayLike

    @classmethod
    def of(cls, stage: Stage) -> "Schedule":
        values = vars(stage) | {
            "final_penalty": stage.penalty_at_end,
            "clip": stage.clip or np.inf,
        }
        return cls(*(np.asarray(values[name], np.float32) for name in cls._fields))

    def at(self, count: Int[ArrayLike, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The rate and the penalty after `count` updates of the stage."""
        done = jnp.asarray(count, jnp.float32)
        progress = done / self.steps
        rise = jnp.minimum((done + 1) / jnp.maximum(self.warmup * self.steps, 1), 1)
        fall = jnp.maximum(progress - self.warmup, 0) / (1 - self.warmup)
        cosine = self.floor + (1 - self.floor) * jnp.cos(0.5 * jnp.pi * fall) ** 2
        ratio = self.final_penalty / jnp.maximum(self.penalty, 1e-30)
        geometric = jnp.power(ratio, progress) * self.penalty
        linear = progress * self.final_penalty + (1 - progress) * self.penalty
        reaches_zero = jnp.minimum(self.penalty, self.final_penalty) == 0
        return rise * cosine * self.lr, jnp.where(reaches_zero, linear, geometric)


def init_optimizer(optimizer: Optimizer, params: PyTree) -> PyTree:
    """The optimiser's state before any update."""
    return optimizer.at(jnp.ones((), jnp.float32)).init(params)


def apply_update(
    optimizer: Optimizer,
    schedule: Schedule,
    count: Int[Array, ""],
    params: PyTree,
    grads: PyTree,
    state: PyTree,
) -> tuple[PyTree, PyTree]:
    """The parameters and state after one update. Recurrence parameters are never decayed."""
    rate, penalty = schedule.at(count)
    pull = penalty + schedule.weight_decay if optimizer.coupled else penalty
    decay = 0.0 if optimizer.coupled else schedule.weight_decay
    mask = recurrent_mask(params)
    grads = jax.tree.map(lambda g, w, marked: g if marked else g + pull * w, grads, params, mask)
    # One sum over all the arrays is one kernel to compile, and not three for each.
    flat = jnp.concatenate([g.ravel() for g in jax.tree.leaves(grads)])
    scale = jnp.minimum(1, schedule.clip / (jnp.linalg.norm(flat) + 1e-30))
    grads = jax.tree.map(lambda g: scale * g, grads)
    updates, state = optimizer.at(rate).update(grads, state, params, count=count)

    def move(w: Array, update: Array, marked: bool) -> Array:
        change = schedule.recurrent_lr * update if marked else update - rate * decay * w
        return (w + change).astype(w.dtype)

    return jax.tree.map(move, params, updates, mask), state
