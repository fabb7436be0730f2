"""Sequences from an `.npz` file."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Real

import zoo
from zoo.errors import require_choice
from zoo.task import Objective, Predictor, Split
from zoo_tasks._files import load, replaced
from zoo_tasks._heuristics import Inputs, Per, Targets
from zoo_tasks._npz import read_npz
from zoo_tasks._overlap import find_chains
from zoo_tasks._sequences import Interpretation, Sequences, interpret
from zoo_tasks._splits import SPLITS, TEST, TRAINING, split_sequences

MAX_BYTES = 10**9

Overlap = Literal["separate", "ignore"]


class Arrays(zoo.Task):
    """Learn your own sequences, from an `.npz` with `inputs`, `targets` and optionally `weights`.

    The first axis runs over sequences. One target per sequence is scored at the last position.
    Validation and test each get 10% of the sequences, unless the file has its own
    `validation_inputs`, `test_inputs` and so on. No two splits share or overlap a sequence.

    Args:
        path: The file, whose arrays take at most 1 GB in memory.
        inputs: Token ids or features. `auto` infers which, and fails if that is ambiguous.
            `dtype` takes integers for ids and floats for features.
        targets: Class labels or values to regress, with `auto` and `dtype` as for the inputs.
        targets_per: Whether targets of shape (sequences, time) are one number for each position,
            or one vector for each sequence.
        overlap: `ignore` shuffles overlapping windows into different splits, which leaks.
    """

    training: Sequences
    validation: Sequences
    test: Sequences
    constant: Float[Array, " out"]
    meaning: Interpretation = eqx.field(static=True)
    in_size: int = eqx.field(static=True)
    most_scored: int | None = eqx.field(static=True)
    left_out: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        key: PRNGKeyArray,
        path: zoo.DataFile,
        inputs: Inputs = "auto",
        targets: Targets = "auto",
        targets_per: Per = "auto",
        overlap: Overlap = "separate",
    ) -> None:
        require_choice("inputs", inputs, get_args(Inputs))
        require_choice("targets", targets, get_args(Targets))
        require_choice("targets_per", targets_per, get_args(Per))
        require_choice("overlap", overlap, get_args(Overlap))
        asked = Interpretation(inputs, targets, targets_per)
        fields, leaks = load(_read, path, MAX_BYTES, asked, overlap)
        for name, value in fields.items():
            setattr(self, name, value)
        if leaks:
            warnings.warn(
                f"these scores are not held out: with overlap=ignore, {leaks:,} of the "
                f"{self.split_size('test'):,} test sequences of {Path(path).name} overlap training "
                "ones. Train a new run, with overlap=separate.",
                stacklevel=1,
            )

    @property
    def out_size(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return len(self.constant)

    @property
    def objective(self) -> Objective:  # pyright: ignore[reportIncompatibleVariableOverride]
        return zoo.CrossEntropy() if self.meaning.targets == "classes" else zoo.SquaredError()

    @property
    def scored_suffix(self) -> int | None:
        return 1 if self.test.weights.shape[-1] == self.validation.weights.shape[-1] == 1 else None

    @property
    def max_scored(self) -> int | None:
        return self.most_scored

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        index = jax.random.randint(key, (), 0, len(self.training.weights), jnp.int32)
        return _sequence(self.training, index)

    def split_size(self, split: Split) -> int:
        return len(getattr(self, split).weights)

    def split_example(self, split: Split, index: Int[ArrayLike, ""]) -> zoo.Example:
        return _sequence(getattr(self, split), jnp.asarray(index))

    def baselines(self) -> dict[str, Predictor]:
        """The training split's mean target, or its label frequencies."""

        def constant(inputs: Float[Array, "time in"]) -> Float[Array, "time out"]:
            return jnp.broadcast_to(self.constant, (len(inputs), self.out_size))

        return {"frequencies" if self.meaning.targets == "classes" else "mean": constant}

    def for_scoring(self, changed: Mapping[str, Any]) -> "Arrays":
        """Use all of another file as the test split, interpreted as this one was."""
        rest = changed.keys() - {"path"}
        if rest:
            raise zoo.ZooError(
                f"a model is scored with the '{min(rest)}' that it was trained with, since another "
                "would change the data or hold out what it has seen. Train a new run instead."
            )
        other = load(
            _read_whole, changed["path"], MAX_BYTES, self.meaning, self.in_size, self.out_size
        )
        seen, new = np.asarray(self.training.inputs), np.asarray(other.inputs)
        if seen.shape[1:] == new.shape[1:]:
            chains = find_chains(np.concatenate([seen, new]))
            leaks = chains.overlapping(np.arange(len(seen)), seen.shape[1])[len(seen) :].sum()
            if leaks:
                warnings.warn(
                    f"{leaks:,} of the {len(new):,} sequences of {Path(changed['path']).name} "
                    "repeat or overlap training ones, so its scores are not held out.",
                    stacklevel=1,
                )
        # `training` is replaced too, because the batch size follows from the length of `sample`.
        return replaced(
            self, training=other, test=other, most_scored=_most_scored(self.validation, other)
        )

    def summary(self) -> str:
        counts = [len(split.weights) for split in (self.training, self.validation, self.test)]
        text = (
            f"Sequences of length {self.training.inputs.shape[1]:,}: {counts[0]:,} for training, "
            f"{counts[1]:,} for validation and {counts[2]:,} for the test."
        )
        if self.left_out:
            text += f" {self.left_out:,} that repeat or overlap another split are left out."
        if self.meaning.inputs == "tokens":
            inputs = f"token ids from 0 to {self.in_size - 1:,}"
        else:
            inputs = f"features of size {self.in_size:,}"
        if self.meaning.targets == "classes":
            targets = f"one of {self.out_size:,} classes"
        else:
            targets = f"a regression target of size {self.out_size:,}"
        return f"{text}\nInputs are {inputs}. Each {self.meaning.per} has {targets}."


def _sequence(data: Sequences, index: Int[Array, ""]) -> zoo.Example:
    inputs = data.inputs[index]

    def at_the_end(x: Real[Array, "scored ..."]) -> Real[Array, "time ..."]:
        return jnp.pad(x, [(len(inputs) - len(x), 0), *[(0, 0)] * (x.ndim - 1)])

    return zoo.Example(inputs, at_the_end(data.targets[index]), at_the_end(data.weights[index]))


def _read(path: Path, asked: Interpretation, overlap: Overlap) -> tuple[dict[str, Any], int]:
    """Return the fields of `Arrays`, and how many test sequences overlap training ones."""
    arrays, origin = read_npz(path, MAX_BYTES)
    data, meaning = interpret(asked, **arrays)
    # One-hot targets give the number of classes, even if the last one never occurs.
    width = arrays["targets"].size // data.weights.size
    in_size, out_size = _size(data.inputs), max(_size(data.targets), width)
    del arrays
    # A forecast reaches past its window: by one position, or by the size of a sequence's target.
    horizon = data.targets[0].size if meaning.per == "sequence" else 1
    chains, time = find_chains(data.inputs), data.inputs.shape[1]
    members = split_sequences(chains, origin, time + horizon, separate=overlap == "separate")
    splits = {}
    for name, indices in zip(SPLITS, members, strict=True):
        splits[name] = Sequences(*(array[indices] for array in data))
        if not splits[name].weights.any():
            raise zoo.ZooError(
                f"nothing is scored in the {name} split: its {len(indices)} sequences all have "
                "the weight 0. Leave out the sequences that have no weight."
            )
    _, targets, weights = splits["training"]
    if meaning.targets == "classes":
        constant = _frequencies(targets, weights, out_size)
    else:
        constant = _mean(targets, weights)
    fields = splits | {
        "constant": constant,
        "meaning": meaning,
        "in_size": in_size,
        "most_scored": _most_scored(data),
        "left_out": len(origin) - sum(map(len, members)),
    }
    return fields, int(chains.overlapping(members[TRAINING], time)[members[TEST]].sum())


def _read_whole(path: Path, meaning: Interpretation, in_size: int, out_size: int) -> Sequences:
    """Read all of a file's sequences, and check that they fit a model of these sizes."""
    arrays, _ = read_npz(path, MAX_BYTES)
    data, _ = interpret(meaning, **arrays)
    if len(data.inputs) < 2:
        raise zoo.ZooError("it has one sequence, and a standard error needs two.")
    for name, array, found, size in (
        ("inputs", data.inputs, _size(data.inputs), in_size),
        ("targets", data.targets, _size(data.targets), out_size),
    ):
        if array.ndim == 2 and found > size:
            raise zoo.ZooError(
                f"'{name}' holds {found - 1:,}, but the model knows only 0 to {size - 1:,}."
            )
        if array.ndim == 3 and found != size:
            raise zoo.ZooError(
                f"'{name}' holds vectors of size {found:,}, but the model's have size {size:,}."
            )
    return data


def _size(array: Real[np.ndarray, "count time ..."]) -> int:
    return int(array.max()) + 1 if array.ndim == 2 else array.shape[2]


def _most_scored(*splits: Sequences) -> int | None:
    """The most scored positions in a sequence, if few enough that a sparse readout is faster."""
    most = max(int(np.count_nonzero(np.asarray(split.weights), axis=1).max()) for split in splits)
    return most if all(2 * most <= split.weights.shape[1] for split in splits) else None


def _mean(
    targets: Float[np.ndarray, "count scored out"], weights: Float[np.ndarray, "count scored"]
) -> Float[np.ndarray, " out"]:
    total = np.einsum("nto,nt->o", targets, weights, dtype=np.float64)
    return (total / weights.sum(dtype=np.float64)).astype(np.float32)


def _frequencies(
    targets: Real[np.ndarray, "count scored ..."],
    weights: Float[np.ndarray, "count scored"],
    size: int,
) -> Float[np.ndarray, " out"]:
    """Logits, with Witten-Bell smoothing, so that a label that training lacks has a finite loss."""
    labels = targets.ndim == 2
    counts = (
        np.bincount(targets.ravel(), weights.ravel(), size) if labels else _mean(targets, weights)
    )
    counts = counts * np.count_nonzero(weights) / counts.sum() + np.count_nonzero(counts) / size
    return np.log(counts / counts.sum()).astype(np.float32)
