"""Inferring what a user's arrays mean. An ambiguous one raises an error that names the options."""

from typing import Literal

import numpy as np
from jaxtyping import Bool, Shaped

from zoo.errors import ZooError

Inputs = Literal["auto", "tokens", "features", "dtype"]
Targets = Literal["auto", "classes", "values", "dtype"]
Per = Literal["auto", "position", "sequence"]

MAX_CLASSES = 2**18

_FEW, _MANY = 16, 256
_SAMPLE = 2**20

CHOICES = {
    "inputs": "token ids (-t inputs=tokens) or one feature (-t inputs=features)",
    "targets": "class labels (-t targets=classes) or values to regress (-t targets=values)",
}


def is_float(array: Shaped[np.ndarray, "..."]) -> bool:
    return array.dtype.kind == "f"


def is_whole(array: Shaped[np.ndarray, "..."]) -> bool:
    return not is_float(array) or bool((np.isfinite(array) & (array == np.round(array))).all())


def is_one_hot(rows: Shaped[np.ndarray, "count size"]) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (np.count_nonzero(rows, axis=1) == 1).all())


def are_ids(
    name: str, values: Shaped[np.ndarray, " count"], *, series: bool, vocabulary: bool
) -> bool:
    """Whether scalars are token ids or class labels, as opposed to quantities.

    Args:
        name: `inputs` or `targets`.
        values: The numbers, flattened in order.
        series: Whether there is one per position, as opposed to one per sequence.
        vocabulary: Whether the inputs and the targets share a vocabulary.
    """
    if not is_whole(values):
        return False
    low, high = int(values.min()), int(values.max())
    values = values[:_SAMPLE]
    distinct = np.unique(values)
    # One negative number may mark padding, or be the other class of two.
    if np.count_nonzero(distinct < 0) > 1:
        return False
    smooth = series and len(distinct) > _FEW and _moves_in_small_steps(values)
    if is_float(values):
        if (low, high) == (0, 1):
            return True
        if smooth or low == high or high >= MAX_CLASSES or (low < 0 and name == "inputs"):
            return False
    else:
        recurring = len(distinct) <= max(_FEW, len(values) // 4)
        if high >= MAX_CLASSES or (not smooth and (vocabulary or (high < _MANY and recurring))):
            return True
    raise ZooError(
        f"'{name}' holds whole numbers from {low:,} to {high:,} as {values.dtype}, which may be "
        f"{CHOICES[name]}. Choose one."
    )


def _moves_in_small_steps(values: Shaped[np.ndarray, " count"]) -> bool:
    """Neighbouring ids differ about as much as any two do. A quantity tends to drift."""
    numbers = values.astype(float)
    changed = numbers[np.append(True, np.diff(numbers) != 0)]
    return bool(np.abs(np.diff(changed)).mean() < 0.8 * np.abs(changed - changed.mean()).mean())


def share_vocabulary(inputs: Shaped[np.ndarray, " n"], targets: Shaped[np.ndarray, " m"]) -> bool:
    """Whether nearly every target is among the inputs, and the two have about the same range."""
    if is_float(inputs) or is_float(targets) or int(targets.max()) < int(inputs.max()) // 2:
        return False
    return bool(np.isin(targets[:_SAMPLE], inputs[:_SAMPLE]).mean() > 0.9)


def are_classes(rows: Shaped[np.ndarray, "count size"]) -> bool:
    """Whether target vectors encode classes."""
    if is_one_hot(rows):
        return True
    if (rows >= 0).all() and (are_probabilities(rows) | ~rows.any(1)).all() and rows.any():
        raise ZooError(
            "each vector in 'targets' sums to 1 or is all zero, so these may be probabilities of "
            "classes (-t targets=classes) or values to regress (-t targets=values). Choose one."
        )
    return False


def are_probabilities(rows: Shaped[np.ndarray, "count size"]) -> Bool[np.ndarray, " count"]:
    with np.errstate(invalid="ignore"):
        return (rows >= 0).all(1) & (np.abs(rows.sum(1, dtype=float) - 1) < 2e-3)


def are_per_position(
    inputs: Shaped[np.ndarray, "count time ..."], targets: Shaped[np.ndarray, "count time"]
) -> bool:
    """Whether targets of shape `(count, time)` are one per position, and not one vector each.

    Labels are, since a sequence has only one. So are values that are linear in the inputs so far.
    """
    if (is_whole(targets) and not is_one_hot(targets)) or _is_linear_in_prefix(inputs, targets):
        return True
    raise ZooError(
        f"'targets' has the shape {targets.shape}, and the sequences have {targets.shape[1]} "
        "positions. It may hold one target for each position (-t targets_per=position) or one "
        "vector for each sequence (-t targets_per=sequence). Choose one."
    )


def _is_linear_in_prefix(
    inputs: Shaped[np.ndarray, "count time ..."], targets: Shaped[np.ndarray, "count time"]
) -> bool:
    """Whether each of the first targets is a linear function of the inputs up to the next one."""
    for position in range(min(4, inputs.shape[1] - 1)):
        xs = inputs[:4096, : position + 2].astype(float)
        xs, ys = xs.reshape(len(xs), -1), targets[:4096, position].astype(float)
        if len(xs) < xs.shape[1] + 4 or not (np.isfinite(xs).all() and np.isfinite(ys).all()):
            return False
        xs, ys = xs - xs.mean(0), ys - ys.mean()
        if np.var(ys - xs @ np.linalg.lstsq(xs, ys)[0]) >= 1e-4 * np.var(ys):
            return False
    return True
