"""Validating a user's arrays, and converting their many shapes and dtypes to one form."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int32, Real, Shaped

from zoo.errors import ZooError
from zoo_tasks import _heuristics as heuristics
from zoo_tasks._heuristics import CHOICES, MAX_CLASSES, Inputs, Per, Targets, is_float, is_whole

_UNSCORED = " To leave a position unscored, give it 0 in 'weights'."


class Interpretation(NamedTuple):
    """What the arrays are taken to mean."""

    inputs: Inputs
    targets: Targets
    per: Per


class Sequences(NamedTuple):
    """A data set. Integer arrays hold ids or labels, and have no feature axis.

    `scored` is `time`, or 1 where a sequence has one target. Unscored targets are 0.
    """

    inputs: Real[Any, "count time ..."]
    targets: Real[Any, "count scored ..."]
    weights: Float32[Any, "count scored"]


def interpret(
    asked: Interpretation,
    inputs: Shaped[np.ndarray, "..."],
    targets: Shaped[np.ndarray, "..."],
    weights: Shaped[np.ndarray, "..."] | None = None,
) -> tuple[Sequences, Interpretation]:
    """Convert the arrays to 32 bits and C order, and resolve each `auto` in `asked`."""
    if inputs.ndim not in (2, 3) or not inputs.size:
        raise ZooError(
            "'inputs' must have the shape (sequences, time) or (sequences, time, features), "
            f"with no empty axis, but has {inputs.shape}."
        )
    for name, array in (("targets", targets), ("weights", weights)):
        if array is not None and array.shape[:1] != inputs.shape[:1]:
            raise ZooError(
                f"the arrays disagree in length: 'inputs' has {len(inputs)} sequences, but "
                f"'{name}' has the shape {array.shape}."
            )
    targets = _shape_targets(targets, inputs, weights, asked)
    weights = _weights(weights, inputs.shape[1], targets.shape[:2])
    scored = weights > 0
    tokens, classes = _choose(asked, inputs, targets[scored], series=scored.shape[1] > 1)
    targets = np.where(scored[..., None], targets, targets.dtype.type(0))
    sequences = Sequences(
        _tokens(inputs) if tokens else _floats("inputs", np.atleast_3d(inputs)),
        _classes(targets, scored) if classes else _floats("targets", targets, _UNSCORED),
        weights,
    )
    return sequences, Interpretation(
        "tokens" if tokens else "features",
        "classes" if classes else "values",
        "position" if targets.shape[1] == inputs.shape[1] else "sequence",
    )


def _choose(
    asked: Interpretation,
    inputs: Shaped[np.ndarray, "count time ..."],
    targets: Shaped[np.ndarray, "n size"],
    *,
    series: bool,
) -> tuple[bool, bool]:
    """Whether the inputs are tokens, and whether the scored targets are classes."""
    flat, single = inputs.ndim == 2, targets.shape[1] == 1
    shared = flat and single and heuristics.share_vocabulary(inputs.ravel(), targets.ravel())
    if asked.inputs == "auto":
        tokens = flat and heuristics.are_ids(
            "inputs", inputs.ravel(), series=True, vocabulary=shared
        )
    elif asked.inputs == "dtype":
        tokens = flat and not is_float(inputs)
    else:
        tokens = asked.inputs == "tokens"
    if asked.targets == "dtype":
        classes = not is_float(targets)
    elif asked.targets != "auto":
        classes = asked.targets == "classes"
    elif single:
        shared = shared and tokens
        classes = heuristics.are_ids("targets", targets.ravel(), series=series, vocabulary=shared)
    else:
        classes = heuristics.are_classes(targets)
    return tokens, classes


def _shape_targets(
    targets: Shaped[np.ndarray, "count ..."],
    inputs: Shaped[np.ndarray, "count time ..."],
    weights: Shaped[np.ndarray, "count ..."] | None,
    asked: Interpretation,
) -> Shaped[np.ndarray, "count scored size"]:
    time, shape = inputs.shape[1], targets.shape
    if targets.ndim > 3 or not targets.size:
        raise ZooError(f"'targets' must have 1 to 3 axes, none empty, but has the shape {shape}.")
    disagree = (
        f"the arrays disagree in length: 'inputs' has the shape {inputs.shape}, 'targets' {shape}."
    )
    if targets.ndim == 2 and shape[1] > 1:
        if asked.per == "sequence":
            vector = True
        elif shape[1] == time:
            scores_early = weights is not None and weights.reshape(len(weights), -1)[:, :-1].any()
            vector = not (
                asked.per == "position"
                or scores_early
                or heuristics.are_per_position(inputs, targets)
            )
        else:
            # A series that was shifted for next-step prediction at one end only looks like this.
            off_by_one = inputs.ndim == 2 and abs(shape[1] - time) == 1
            labels = not is_float(targets) and asked.targets != "values"
            if (off_by_one or labels) and not heuristics.is_one_hot(targets):
                raise ZooError(
                    f"{disagree} Give one target for each position. For one vector of {shape[1]} "
                    f"numbers for each sequence, give it the shape {(shape[0], 1, shape[1])} or "
                    "add -t targets_per=sequence."
                )
            vector = True
        targets = targets[:, None] if vector else targets
    targets = targets.reshape(*targets.shape, *[1] * (3 - targets.ndim))
    if targets.shape[1] not in (1, time):
        raise ZooError(f"{disagree} Give one target per position, or one per sequence.")
    return targets


def _tokens(inputs: Shaped[np.ndarray, "count time ..."]) -> Int32[np.ndarray, "count time"]:
    if inputs.shape[2:] not in ((), (1,)):
        raise ZooError(
            f"token ids have the shape (sequences, time), but 'inputs' has {inputs.shape}."
        )
    return _indices("inputs", inputs.reshape(inputs.shape[:2]), "token id")


def _classes(
    targets: Shaped[np.ndarray, "count scored size"], scored: Bool[np.ndarray, "count scored"]
) -> Real[np.ndarray, "count scored ..."]:
    """Labels where the targets are scalar or one-hot, and otherwise probabilities."""
    if targets.shape[2] == 1:
        return _indices("targets", targets[..., 0], "label", _UNSCORED)
    if heuristics.is_one_hot(targets[scored]):
        return targets.argmax(-1).astype(np.int32)
    valid = heuristics.are_probabilities(targets[scored])
    if not valid.all():
        raise ZooError(
            "a vector of classes in 'targets' must be one-hot or hold probabilities, but one of "
            f"sequence {np.nonzero(scored)[0][valid.argmin()]} does not.{_UNSCORED}"
        )
    return _floats("targets", targets)


def _weights(
    weights: Shaped[np.ndarray, "count ..."] | None, time: int, shape: tuple[int, ...]
) -> Float32[np.ndarray, "count scored"]:
    if weights is None:
        return np.ones(shape, np.float32)
    if weights.shape[1:] not in ((), (1,), (time,), (time, 1)):
        raise ZooError(
            f"the arrays disagree in length: 'weights' must have the shape {(shape[0], time)} or "
            f"{shape[:1]}, but has {weights.shape}."
        )
    weights = _floats("weights", weights.reshape(len(weights), -1))
    if weights.min() < 0:
        raise ZooError(f"'weights' must not be negative, but {_first(weights, weights < 0)}.")
    if not weights.any():
        raise ZooError("'weights' is all zero, so nothing is scored.")
    if weights[:, : -shape[1]].any():
        raise ZooError(
            "one target per sequence is scored at the last position, but 'weights' scores an "
            "earlier one. Give one weight per sequence, or one target per position."
        )
    return np.broadcast_to(weights[:, -shape[1] :], shape)


def _floats(
    name: str, array: Shaped[np.ndarray, "*shape"], hint: str = ""
) -> Float32[np.ndarray, "*shape"]:
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(array, np.float32)
    bad = ~np.isfinite(narrow)
    if bad.any():
        rule = "fit in float32" if np.isfinite(array.flat[bad.argmax()]) else "be finite"
        raise ZooError(f"'{name}' must {rule}, but {_first(array, bad)}.{hint}")
    return narrow


def _indices(
    name: str, array: Shaped[np.ndarray, "*shape"], what: str, hint: str = ""
) -> Int32[np.ndarray, "*shape"]:
    floats = f"The array may be {CHOICES[name]}."
    if not is_whole(array):
        found = _first(array, ~np.isfinite(array) | (array != np.round(array)))
        raise ZooError(f"a {what} in '{name}' must be a whole number, but {found}.{hint}")
    if int(array.min()) < 0:
        found = _first(array, array < 0)
        raise ZooError(f"a {what} in '{name}' must not be negative, but {found}.{hint} {floats}")
    if int(array.max()) >= MAX_CLASSES:
        raise ZooError(
            f"a {what} in '{name}' must be below the limit of {MAX_CLASSES:,}, but "
            f"{_first(array, array >= MAX_CLASSES)}. Number them from 0. {floats}"
        )
    return np.ascontiguousarray(array, np.int32)


def _first(array: Shaped[np.ndarray, "*shape"], bad: Bool[np.ndarray, "*shape"]) -> str:
    place = np.unravel_index(bad.argmax(), bad.shape)
    value = "NaN" if np.isnan(array[place]) else array[place]
    return f"sequence {place[0]} holds {value}"
