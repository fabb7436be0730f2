"""Checkpoints: safetensors keyed by tree path, with a SHA-256 over everything in them."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zoo.errors import ZooError, summarise
from zoo.runs import migrations
from zoo.runs.directory import RunDirectory
from zoo.runs.files import to_json, write_atomically
from zoo.runs.schema import FORMAT_VERSION, Record

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """Arrays by their path in a tree, and metadata that is JSON."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    @classmethod
    def of(cls, trees: Mapping[str, Any], metadata: dict[str, Any]) -> "Checkpoint":
        """Keep the array leaves of each named tree."""
        arrays = {
            # safetensors scrambles an array that is not contiguous.
            _name(prefix, path): np.asarray(_raw(leaf), order="C")
            for prefix, tree in trees.items()
            for path, leaf in jax.tree.leaves_with_path(tree)
            if eqx.is_array(leaf)
        }
        return cls(arrays, metadata | {"format_version": FORMAT_VERSION})

    @property
    def step(self) -> int:
        return self.metadata["step"]

    @property
    def digest(self) -> str:
        return _digest(self.arrays, to_json(self.metadata))

    def to_bytes(self) -> bytes:
        header = {"record": to_json(self.metadata), "sha256": self.digest}
        return safetensors.numpy.save(self.arrays, header)

    def save(self, run: RunDirectory) -> None:
        """Add it to the run. Once it is whole, keep only it and the seed's previous one."""
        seed = self.metadata["seed"]
        path = run.checkpoint_file(seed, self.step)
        write_atomically(path, self.to_bytes())
        for old in [file for file in run.checkpoint_files(seed) if file < path][1:]:
            old.unlink()

    @classmethod
    def read(cls, path: Path, record: Record) -> "Checkpoint":
        """Load and verify a file of the run that has this record."""
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header, names = file.metadata(), file.keys()
                arrays = {name: np.array(file.get_tensor(name)) for name in names}
            text, digest = header["record"], header["sha256"]
        except Exception as error:
            raise ZooError(f"checkpoint {path} is damaged ({summarise(error)}).") from None
        if digest != _digest(arrays, text):
            raise ZooError(f"checkpoint {path} is damaged (its SHA-256 does not match).")
        metadata = json.loads(text)
        return cls(migrations.upgrade_checkpoint(arrays, metadata, record), metadata)

    @classmethod
    def newest(cls, run: RunDirectory, seed: int) -> "Checkpoint | None":
        """The seed's newest whole checkpoint, with a warning for each newer, damaged one."""
        record = run.read()
        for path in run.checkpoint_files(seed):
            try:
                return cls.read(path, record)
            except ZooError as error:
                warnings.warn(f"{error} Using the previous one, if any.", stacklevel=2)
        return None

    def restore(
        self,
        prefix: str,
        template: T,
        *,
        resized: bool = False,
        advice: str = " Has the model's code changed?",
    ) -> T:
        """`template`, which may hold shapes only, with the stored arrays as its leaves.

        With `resized` a leaf may be smaller than the template's, as in a network that shrank.
        """
        unused = {name for name in self.arrays if name.split(".")[0] == prefix}

        def fill(path: Any, leaf: Any) -> Any:
            if not hasattr(leaf, "dtype"):
                return leaf
            if (name := _name(prefix, path)) not in self.arrays:
                raise ZooError(f"the checkpoint has no '{name}'.{advice}")
            unused.discard(name)
            stored = jax.device_put(self.arrays[name])
            stored = jax.random.wrap_key_data(stored) if _is_key(leaf) else stored
            if stored.shape != leaf.shape and not (resized and stored.ndim == leaf.ndim):
                raise ZooError(
                    f"'{name}' has shape {stored.shape} in the checkpoint and {leaf.shape} in the "
                    f"model.{advice}"
                )
            return stored

        restored = jax.tree.map_with_path(fill, template)
        if unused:
            raise ZooError(f"the model has no '{min(unused)}'.{advice}")
        return restored


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}".rstrip(".")


def _digest(arrays: Mapping[str, np.ndarray], metadata: str) -> str:
    digest = hashlib.sha256(metadata.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
