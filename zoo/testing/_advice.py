"""What `zoo check` says beside its checks: what does not apply, and which op would be faster."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from zoo.model import SequenceModel, scans_by_steps, streams
from zoo.training.compiling import run_once

_NO_STATE = "A layer reads whole sequences, so the checks of a state do not apply."


def advice(model: SequenceModel, in_size: int) -> list[str]:
    """Sentences about a model that has passed its checks."""
    if not streams(model):
        return [_NO_STATE]
    arrays = jax.tree.leaves(eqx.filter(model.init_state(), eqx.is_inexact_array))
    if not scans_by_steps(model) or not arrays or any(map(jnp.iscomplexobj, arrays)):
        return []
    vectors, products = map(np.asarray, run_once(_products)(model, in_size))
    (first, second), (here, elsewhere, of_second) = vectors, products
    is_linear = _close(here, elsewhere)
    if is_linear and any(array.ndim > 1 for array in arrays):
        found, op = "linear in a matrix", "matrix_recurrence"
        if _close(here * second, of_second * first):
            found, op = "a decay of a matrix", "matrix_recurrence or zoo.ops.selective_scan"
    elif is_linear and _close(here * second, of_second * first):
        found, op = "an elementwise decay", "linear_recurrence"
    else:
        found, op = "a general cell", "cell_scan"
    return [f"Its step is {found}. For long sequences, try a scan with zoo.ops.{op}."]


def _products(model: SequenceModel, in_size: int) -> tuple[Array, Array]:
    """Vectors `u` and `v`, and with the step's Jacobian `J` at each: `uJ(u)`, `uJ(v)` and `vJ(u)`.

    A step is linear if the first two are equal, and `J` is diagonal if `v ⊙ uJ = u ⊙ vJ`.
    """
    arrays, rest = eqx.partition(model.init_state(), eqx.is_inexact_array)
    flat, unflatten = ravel_pytree(arrays)
    u, v = vectors = jax.random.uniform(jax.random.key(0), (2, len(flat)), minval=0.1)
    x = jax.random.normal(jax.random.key(1), (in_size,))

    def advance(flat: Float[Array, " state"]) -> Any:
        state, _ = model.step(eqx.combine(unflatten(flat), rest), x)
        return ravel_pytree(eqx.filter(state, eqx.is_inexact_array))[0]

    at_u, at_v = (jax.vjp(advance, point)[1] for point in (u, v))
    return vectors, jnp.stack([at_u(u)[0], at_v(u)[0], at_u(v)[0]])


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first - second).max(initial=0) <= 1e-5 * np.abs(first).max(initial=0))
