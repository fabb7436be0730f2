"""The type of an option that names a file of data."""

import functools
import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from itertools import product
from pathlib import Path


class DataFile(str):
    """A path whose file's digest is part of a run's identity.

    It is made absolute, so that the run opens from any folder.
    """

    def __new__(cls, path: str | os.PathLike[str]) -> "DataFile":
        return super().__new__(cls, Path(path).expanduser().absolute())

    @property
    def name(self) -> str:
        return Path(self).name

    @property
    def stamp(self) -> tuple[int, ...]:
        """Changes with the file, so that it can key a cache of what was read."""
        status = Path(self).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @functools.cached_property
    def digest(self) -> str | None:
        """The file's SHA-256 when this was first asked, or `None` if it was not there."""
        return _digest(self, self.stamp) if Path(self).is_file() else None

    @property
    def is_edited(self) -> bool:
        return self.digest != DataFile(self).digest

    def moved(self, near: Path, digests: Collection[str]) -> "DataFile":
        """This file, or if it has none of these digests, one that does and whose path ends alike.

        That is sought from `near`, the working folder and the folders above those.
        """
        if self.digest in digests:
            return self
        parts = Path(self).parts
        starts = (top for path in (near.resolve(), Path.cwd()) for top in (path, *path.parents))
        for start, first in product(dict.fromkeys(starts), range(1, len(parts))):
            with suppress(OSError):
                if (file := DataFile(start.joinpath(*parts[first:]))).digest in digests:
                    return file
        return self


@functools.lru_cache(64)
def _digest(path: str, _stamp: tuple[int, ...]) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
