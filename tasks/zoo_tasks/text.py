"""Next-byte prediction on a file."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real, UInt8

import zoo
from zoo.errors import require_positive
from zoo.task import Predictor, Split
from zoo_tasks._files import load, replaced
from zoo_tasks._ngrams import BYTES, NGrams, fit_ngrams
from zoo_tasks._tokens import require

MAX_BYTES = 10**9
MAX_HELD_OUT = 500_000

_BYTES_PER_HELD_OUT = 20


class ByteCrossEntropy(zoo.CrossEntropy):
    """Cross-entropy that is also reported in bits."""

    def __call__(
        self, predictions: Float[ArrayLike, "*position out"], targets: Real[ArrayLike, "..."]
    ) -> dict[str, Float[Array, "*position"]]:
        metrics = super().__call__(predictions, targets)
        return metrics | {"bits_per_byte": metrics["loss"] / math.log(2)}


class Text(zoo.Task):
    """Predict the next byte of your own file.

    The file is cut into training, validation and test splits, in that order. The last two are
    each 5% of the file, and at most 500 kB.

    Args:
        path: Any file of at most 1 GB. Its bytes are the tokens.
        length: The number of positions in a window.
    """

    data: UInt8[Array, " bytes"]
    ngrams: NGrams
    other: UInt8[Array, " other"] | None
    length: int = eqx.field(static=True)
    in_size = BYTES
    out_size = BYTES
    objective = ByteCrossEntropy()

    def __init__(self, *, key: PRNGKeyArray, path: zoo.DataFile, length: int = 64) -> None:
        _require_length(length)
        data, self.ngrams = load(_read, path, MAX_BYTES)
        needed = _BYTES_PER_HELD_OUT * (length + 2)
        if len(data) < needed:
            raise zoo.ZooError(
                f"cannot use {zoo.DataFile(path)}: it is too short. It has {len(data):,} bytes, "
                f"and length={length} needs {needed:,}, so that 5% of it is more than a window."
            )
        self.data, self.length = data, length  # pyright: ignore[reportAttributeAccessIssue]
        self.other = None

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        stop = _training_size(len(self.data))
        start = jax.random.randint(key, (), 0, stop - self.length, jnp.int32)
        return self._window(self.data, start, stop)

    def split_size(self, split: Split) -> int:
        return math.ceil((len(self._byte_range(split)) - 1) / self.length)

    def split_example(self, split: Split, index: Int[ArrayLike, ""]) -> zoo.Example:
        span, other = self._byte_range(split), self.other
        data = other if split == "test" and other is not None else self.data
        return self._window(data, span.start + jnp.asarray(index) * self.length, span.stop)

    def for_scoring(self, changed: Mapping[str, Any]) -> "Text | None":
        """Use all of another file as the test split."""
        if "path" not in changed:
            return None
        rest = changed.keys() - {"path", "length"}
        if rest:
            raise zoo.ZooError(f"another file cannot be scored with another '{min(rest)}'.")
        length = changed.get("length", self.length)
        _require_length(length)
        other = load(_bytes, changed["path"], MAX_BYTES)
        if len(other) < length + 2:
            raise zoo.ZooError(
                f"cannot use {changed['path']}: it is too short. It has {len(other):,} bytes, and "
                f"length={length} needs {length + 2:,}. Score it with a smaller length."
            )
        return replaced(self, other=other, length=length)

    def summary(self) -> str:
        validation, test = (len(self._byte_range(split)) for split in ("validation", "test"))
        return (
            f"{_training_size(len(self.data)):,} bytes for training, {validation:,} for validation "
            f"and {test:,} for the test, in windows of {self.length:,}."
        )

    def baselines(self) -> dict[str, Predictor]:
        """Kneser-Ney models, fitted to the training split."""
        # `jax.jit` hashes its function, which fails for a bound method that holds arrays.
        models = NGrams.unigram, NGrams.bigram, NGrams.trigram
        return {model.__name__: partial(model, self.ngrams) for model in models}

    def training_defaults(self) -> dict[str, dict[str, float]]:
        return {"general": {"steps": 2000, "batch_size": 32, "lr": 5e-3}}

    def _byte_range(self, split: Split) -> range:
        if split == "test" and self.other is not None:
            return range(len(self.other))
        size = _held_out_size(len(self.data))
        start = _training_size(len(self.data)) + {"validation": 0, "test": size}[split]
        return range(start, start + size)

    def _window(
        self, data: UInt8[Array, " bytes"], start: Int[Array, ""], stop: int
    ) -> zoo.Example:
        """The window at `start`, with unscored zeros for whatever lies from `stop` on."""
        places = start + jnp.arange(self.length + 1)
        inside = places < stop
        ids = jnp.where(inside, data[places], 0).astype(jnp.int32)
        return zoo.Example(ids[:-1], ids[1:], inside[1:].astype(float))


def _require_length(length: int) -> None:
    require_positive(length=length)
    # A standard error needs two windows, and a split's first byte is no target.
    longest = MAX_HELD_OUT - 2
    require(length <= longest, f"length must be at most {longest:,}", length=length)


def _held_out_size(size: int) -> int:
    return min(size // _BYTES_PER_HELD_OUT, MAX_HELD_OUT)


def _training_size(size: int) -> int:
    return size - 2 * _held_out_size(size)


def _bytes(path: Path) -> UInt8[np.ndarray, " bytes"]:
    return np.fromfile(path, np.uint8)


def _read(path: Path) -> tuple[UInt8[np.ndarray, " bytes"], NGrams]:
    data = _bytes(path)
    if len(data) < 2:
        raise zoo.ZooError("it is too short. It has no second byte to predict.")
    return data, fit_ngrams(data[: _training_size(len(data))])
