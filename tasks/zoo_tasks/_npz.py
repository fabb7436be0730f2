"""Reading the arrays of an `.npz`, after their headers have shown that it is safe."""

import itertools
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int
from numpy.lib import format as npy

from zoo.errors import ZooError, suggest, summarise

_SAVE = "Save it with numpy.savez(path, inputs=..., targets=...)."
_KINDS = {"c": "complex numbers", "S": "strings", "U": "strings", "M": "dates", "m": "durations"}
_PREFIXES = ("", "validation_", "test_")
_NAMES = ("inputs", "targets", "weights")


def read_parts(path: Path, limit: int) -> tuple[dict[str, np.ndarray], Int[np.ndarray, " count"]]:
    """The file's inputs, targets and any weights, and the part for which it gives each sequence.

    Any validation arrays (part 1) and test arrays (part 2) are joined to the plain ones (part 0).
    """
    found = _read_npz(path, _NAMES[:2], [p + name for p in _PREFIXES for name in _NAMES][2:], limit)
    found = {name: np.atleast_1d(array) for name, array in found.items()}
    given = [prefix for prefix in _PREFIXES if any(prefix + name in found for name in _NAMES)]
    names = [name for name in _NAMES if any(prefix + name in found for prefix in given)]
    for prefix, name in itertools.product(given, names) if len(given) > 1 else ():
        if (own := prefix + name) not in found:
            raise ZooError(f"it has no array named '{own}'. Each part needs {', '.join(names)}.")
        wanted = (len(found[prefix + "inputs"]), *found[name].shape[1:])
        if found[own].shape != wanted:
            raise ZooError(
                f"'{own}' must have the shape {wanted}, but has {found[own].shape}. Only the "
                "number of sequences may differ between the parts."
            )
    origin = np.repeat([*map(_PREFIXES.index, given)], [len(found[p + "inputs"]) for p in given])
    if len(given) > 1:
        found = {name: np.concatenate([found[p + name] for p in given]) for name in names}
    return found, origin


def _read_npz(
    path: Path, required: Sequence[str], optional: Sequence[str], limit: int
) -> dict[str, np.ndarray]:
    """The file's arrays of real numbers, by name, if they take at most `limit` bytes in all."""
    with path.open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise ZooError(f"it is one bare .npy array, not an .npz. {_SAVE}")
        if not zipfile.is_zipfile(file):
            raise ZooError(f"it is not an .npz, or is cut short. {_SAVE}")
        try:
            with zipfile.ZipFile(file) as archive:
                members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                _check_names(list(members), required, optional)
                _check_size(sum(member.file_size for member in members.values()), limit)
                _check_size(sum(_size(archive, *item) for item in members.items()), limit)
                return {name: _array(archive, member) for name, member in members.items()}
        except (ZooError, MemoryError):
            raise
        except Exception as error:  # Each decompressor and the header's parser has its own kinds.
            raise ZooError(f"it is a damaged .npz ({summarise(error)}). {_SAVE}") from None


def _check_names(names: Sequence[str], required: Sequence[str], optional: Sequence[str]) -> None:
    known = [*required, *optional]
    missing = [name for name in required if name not in names]
    lacks = f"no array named '{missing[0]}'" if missing else ""
    for name in names:
        if name not in known:
            also = f", and {lacks}" if lacks else ""
            meant = suggest(re.sub(r"^(val|valid|dev)_", "validation_", name), known)
            raise ZooError(f"it has the unknown array '{name}'{also}. {meant}")
    if lacks:
        raise ZooError(f"it has {lacks}. {_SAVE}")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ZooError(f"its arrays take {size:,} bytes in memory, past the limit of {limit:,}.")


def _size(archive: zipfile.ZipFile, name: str, member: zipfile.ZipInfo) -> int:
    """The bytes that an array takes, from its header. Narrow types are widened to 32 bits."""
    with archive.open(member) as file:
        first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
    if dtype.hasobject:
        raise ZooError(
            f"'{name}' holds pickled Python objects, which are never loaded. Save an array of "
            "numbers: pad sequences to one length, and give the padding the weight 0."
        )
    if dtype.kind not in "biuf":
        held = _KINDS.get(dtype.kind, f"values of type {dtype}")
        raise ZooError(f"'{name}' holds {held}, but must hold floats, integers or booleans.")
    return math.prod(shape) * max(dtype.itemsize, 4)


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)
