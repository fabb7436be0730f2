"""A few outputs stored with a model's weights, which show whether its code is still the same."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo.errors import WAY_OUT, ZooError
from zoo.model import SequenceModel, as_inputs, trainable
from zoo.task import Task, example_outline, has_ids
from zoo.training.building import blame
from zoo.training.compiling import run_once
from zoo.training.lapack import unbatched_lapack

_POSITIONS, _FEATURES = 8, 8

# Another device or kernel may move an output by this share of the largest one so far, and by a
# hundred times what it moves when the weights are off by a few roundings.
_SHARE, _ROUNDING, _MARGIN = 1e-3, 1e-6, 100


def fingerprint(model: SequenceModel, task: Task) -> dict[str, Any]:
    """The model's outputs on made-up inputs of the task's form, and how far each may move.

    The task may be an `eval_shape` of one.
    """
    example = example_outline(task)
    form = {"length": example.inputs.shape[0], "in_size": task.in_size, "ids": has_ids(example)}
    outputs, moved = (_outputs(each, **form) for each in (model, nudged(model)))
    with np.errstate(all="ignore"):
        allowed = _SHARE * np.abs(outputs).max(1) + _MARGIN * np.abs(moved - outputs).max(1)
    allowed = _few(np.maximum.accumulate(allowed)[:, None])
    return form | {"outputs": _few(outputs).tolist(), "tolerance": allowed.tolist()}


def verify(model: SequenceModel, stored: Mapping[str, Any]) -> None:
    """Refuse a model that does not give the outputs of its fingerprint."""
    with blame("the run's model"):
        found = _few(_outputs(model, stored["length"], stored["in_size"], stored["ids"]))
    # JSON has `null` for what was not finite, and any output may stand there.
    wanted, allowed = np.array(stored["outputs"], float), np.array(stored["tolerance"], float)
    with np.errstate(all="ignore"):
        same = found.shape == wanted.shape and np.all(
            (np.abs(found - wanted) <= allowed) | np.isnan(wanted + allowed)
        )
    if not same:
        raise ZooError(
            "this run's model does not give the outputs that were stored with its weights, so it "
            "is not the model that trained. Either its code has changed, or it uses random "
            "numbers that are not among its arrays, such as a matrix drawn when its file loads. "
            f"{WAY_OUT}"
        )


def _outputs(model: SequenceModel, length: int, in_size: int, ids: bool) -> np.ndarray:
    random = np.random.RandomState(0)  # The one generator whose stream NumPy never changes.
    if ids:
        inputs = random.randint(in_size, size=length).astype(np.int32)
    else:
        inputs = random.standard_normal((length, in_size)).astype(np.float32)
    with jax.default_matmul_precision("highest"), jax.enable_x64(False), unbatched_lapack():
        return np.asarray(_run(model, inputs, in_size), float)


@run_once
def _run(model: SequenceModel, inputs: Array, in_size: int) -> Float[Array, "time out"]:
    return model.scan(model.init_state(), jnp.asarray(as_inputs(model, inputs, in_size)))[1]


def nudged(model: SequenceModel) -> SequenceModel:
    """The model with its weights off by a few roundings."""
    random = np.random.default_rng(0)

    def nudge(weight: Any) -> np.ndarray:
        signs = 2 * random.integers(0, 2, np.shape(weight), np.int8) - 1
        return np.asarray(np.asarray(weight) * (1 + np.float32(_ROUNDING) * signs))

    return map_weights(nudge, model)


def map_weights(change: Callable[[Any], Any], model: SequenceModel) -> SequenceModel:
    """The model with `change` applied to each trainable array."""
    weights, rest = eqx.partition(model, trainable(model))
    return eqx.combine(jax.tree.map(change, weights), rest)


def _few(values: np.ndarray) -> np.ndarray:
    """Evenly spaced rows and columns, from the first to the last."""
    rows, columns = (
        np.unique(np.linspace(0, size - 1, count).round().astype(int))
        for size, count in zip(values.shape, (_POSITIONS, _FEATURES), strict=True)
    )
    return values[np.ix_(rows, columns)]
