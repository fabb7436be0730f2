"""Reading the arrays of an `.npz` file."""

import itertools
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import numpy as np
from jaxtyping import Int
from numpy.lib.npyio import NpzFile

from zoo.errors import ZooError, suggest, summarise

_HOW_TO_SAVE = "Save it with numpy.savez(path, inputs=..., targets=...)."
_KINDS = {"c": "complex numbers", "S": "strings", "U": "strings", "M": "dates", "m": "durations"}
_PREFIXES = ("", "validation_", "test_")
_NAMES = ("inputs", "targets", "weights")


def read_npz(path: Path, limit: int) -> tuple[dict[str, np.ndarray], Int[np.ndarray, " count"]]:
    """Read the inputs, targets and any weights, if they take at most `limit` bytes.

    Returns:
        The arrays by name, with any `validation_` and `test_` arrays appended, and the split that
        each sequence came from: 0 for the plain arrays, 1 for validation and 2 for test.
    """
    with path.open("rb") as file:
        arrays = _load(file, limit)
    prefixes = [prefix for prefix in _PREFIXES if any(prefix + name in arrays for name in _NAMES)]
    if prefixes == [""]:
        return arrays, np.zeros(len(arrays["inputs"]), int)
    names = [name for name in _NAMES if any(prefix + name in arrays for prefix in prefixes)]
    for prefix, name in itertools.product(prefixes, names):
        full = prefix + name
        if full not in arrays:
            raise ZooError(f"it has no array named '{full}'. Each split needs {', '.join(names)}.")
        expected = (len(arrays[prefix + "inputs"]), *arrays[name].shape[1:])
        if arrays[full].shape != expected:
            raise ZooError(
                f"'{full}' must have the shape {expected}, but has {arrays[full].shape}. Only the "
                "number of sequences may differ between the splits."
            )
    joined = {name: np.concatenate([arrays[p + name] for p in prefixes]) for name in names}
    counts = [len(arrays.get(prefix + "inputs", ())) for prefix in _PREFIXES]
    return joined, np.repeat(np.arange(len(_PREFIXES)), counts)


def _load(file: BinaryIO, limit: int) -> dict[str, np.ndarray]:
    try:
        archive = NpzFile(file, allow_pickle=False)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ZooError(
            f"it is not an .npz (a bare .npy array is not one), or is cut short. {_HOW_TO_SAVE}"
        ) from None
    with archive:
        _check_names(archive.files)
        # The uncompressed sizes are known at once, and nothing is read past them.
        members = archive.zip.infolist()  # pyright: ignore[reportOptionalMemberAccess]
        _check_size(sum(member.file_size for member in members), limit)
        arrays = {name: _numbers(archive, name) for name in archive.files}
    # Narrow types are about to be widened to 32 bits.
    _check_size(sum(array.size * max(array.itemsize, 4) for array in arrays.values()), limit)
    return arrays


def _numbers(archive: NpzFile, name: str) -> np.ndarray:
    try:
        array = np.atleast_1d(archive[name])
    except Exception as error:  # NumPy and each decompressor have their own exception types.
        raise ZooError(
            f"'{name}' holds pickled Python objects, which are never loaded, or is damaged "
            f"({summarise(error)}). Save an array of numbers: pad sequences to one length, and "
            "give the padding the weight 0."
        ) from None
    if array.dtype.kind not in "biuf":
        held = _KINDS.get(array.dtype.kind, f"values of type {array.dtype}")
        raise ZooError(f"'{name}' holds {held}, but must hold floats, integers or booleans.")
    return array


def _check_names(names: Collection[str]) -> None:
    known = [prefix + name for prefix in _PREFIXES for name in _NAMES]
    missing = [name for name in ("inputs", "targets") if name not in names]
    for name in names:
        if name not in known:
            also = f", and no array named '{missing[0]}'" if missing else ""
            hint = suggest(re.sub(r"^(val|valid|dev)_", "validation_", name), known)
            raise ZooError(f"it has the unknown array '{name}'{also}. {hint}")
    if missing:
        raise ZooError(f"it has no array named '{missing[0]}'. {_HOW_TO_SAVE}")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ZooError(f"its arrays take {size:,} bytes in memory, past the limit of {limit:,}.")
