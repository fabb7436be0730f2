"""Detecting sequences that are duplicates, or overlapping windows of one series."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Real, UInt8, UInt64

_CHUNK = 2**20
_FAR = 2**40
_BASE = 0x9E3779B97F4A7C15


class Chains(NamedTuple):
    """The distinct sequences, each linked to the next window of its series.

    Attributes:
        ids: For each sequence, its index among the distinct ones.
        hashes: A hash of each distinct sequence.
        after: The next window, or the sequence itself if none follows.
        shift: How many positions later the next window starts, or `_FAR` if there is none.
    """

    ids: Int[np.ndarray, " count"]
    hashes: UInt64[np.ndarray, " distinct"]
    after: Int[np.ndarray, " distinct"]
    shift: Int[np.ndarray, " distinct"]

    def order(self) -> Int[np.ndarray, " distinct"]:
        """Shuffle the series, keeping the windows of each in order.

        Sorting by a hash is a shuffle that does not depend on a random generator's version.
        """
        shuffled = np.argsort(self.hashes)
        if (self.shift == _FAR).all():
            return shuffled
        follows = self._reversed()[1][shuffled] < _FAR
        order, after, seen = [], self.after.tolist(), bytearray(len(shuffled))
        # A periodic series closes into a ring, which has no first window.
        for at in [*shuffled[~follows].tolist(), *shuffled[follows].tolist()]:
            while not seen[at]:
                order.append(at)
                seen[at], at = True, after[at]
        return np.array(order)

    def overlapping(
        self, indices: Int[np.ndarray, " some"], span: int
    ) -> Bool[np.ndarray, " count"]:
        """Which sequences equal one of these, or start less than `span` positions from one."""
        chosen = np.zeros(len(self.hashes), bool)
        chosen[self.ids[indices]] = True
        found = chosen.copy()
        for neighbour, shift in ((self.after, self.shift), self._reversed()):
            at = np.flatnonzero(chosen)
            distance = np.zeros_like(at)
            while len(at):
                at, distance = neighbour[at], distance + shift[at]
                close = (distance < span) & ~chosen[at]
                at, distance = at[close], distance[close]
                found[at] = True
        return found[self.ids]

    def _reversed(self) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " distinct"]]:
        before, shift = np.arange(len(self.after)), np.full(len(self.after), _FAR)
        linked = np.flatnonzero(self.shift < _FAR)
        before[self.after[linked]], shift[self.after[linked]] = linked, self.shift[linked]
        return before, shift


def find_chains(inputs: Real[np.ndarray, "count time ..."]) -> Chains:
    """Link each 32-bit sequence to the one whose prefix matches its longest suffix."""
    hashes = _hashes(inputs.reshape(len(inputs), -1))
    # File order breaks ties between two windows that could come next.
    first = np.sort(np.unique(hashes, return_index=True)[1])
    by_hash = np.argsort(hashes[first])
    ids = by_hash[np.searchsorted(hashes[first], hashes, sorter=by_hash)]
    distinct = np.atleast_3d(inputs if len(first) == len(inputs) else inputs[first])
    after, shift = _link(distinct)
    # Windows that were normalised separately share no values, but they share their shape.
    if (shift == _FAR).mean() > 0.1 and inputs.dtype.kind == "f" and inputs.shape[1] > 3:
        by_shape = _link(_step_ratios(distinct))
        if np.count_nonzero(by_shape[1] < _FAR) > 1.1 * np.count_nonzero(shift < _FAR):
            after, shift = by_shape
    return Chains(ids, hashes[first], after, shift)


def _step_ratios(
    rows: Real[np.ndarray, "count time features"],
) -> UInt8[np.ndarray, "count shorter features"]:
    """Quantise the ratios of successive differences, which are invariant to scale and shift."""
    with np.errstate(over="ignore"):
        steps = np.diff(rows, axis=1)
    angles = np.arctan2(steps[:, :-1], steps[:, 1:])
    # The offset keeps simple ratios, which quantised data is full of, off the edges of the bins.
    angles *= 7
    angles += 32.3
    return angles.astype(np.uint8)


def _link(
    rows: Real[np.ndarray, "count time features"],
) -> tuple[Int[np.ndarray, " count"], Int[np.ndarray, " count"]]:
    count, time = rows.shape[:2]
    ends = _RollingHashes(rows)
    after, shift = np.arange(count), np.full(count, _FAR)
    last, first = np.arange(count), np.arange(count)
    for length in _overlap_lengths(ends)[::-1]:
        suffixes, prefixes = (_numbered(x[0]) for x in ends.at(np.array([length]), last, first))
        _, i, j = np.intersect1d(suffixes, prefixes, return_indices=True)
        others = last[i] != first[j]
        i, j = i[others], j[others]
        after[last[i]], shift[last[i]] = first[j], time - length
        last, first = np.delete(last, i), np.delete(first, j)
    return after, shift


class _RollingHashes:
    """Polynomial hashes of every sequence's suffix and prefix of any length."""

    def __init__(self, rows: Real[np.ndarray, "count time features"]) -> None:
        self.count, self.time = rows.shape[:2]
        self.powers = np.full(self.time, _BASE, np.uint64).cumprod()
        self.sums = np.empty((self.time, self.count), np.uint64)
        step = max(1, _CHUNK // rows[0].size)
        for i in range(0, self.count, step):
            symbols = _hashes(rows[i : i + step].reshape(-1, rows.shape[2])).reshape(-1, self.time)
            self.sums[:, i : i + step] = (symbols * self.powers).cumsum(1).T

    def at(
        self,
        lengths: Int[np.ndarray, " lengths"],
        ending: Int[np.ndarray, " n"],
        starting: Int[np.ndarray, " n"],
    ) -> tuple[UInt64[np.ndarray, "lengths n"], UInt64[np.ndarray, "lengths n"]]:
        """The suffixes of some sequences and the prefixes of others, equal where they match."""
        length, rest = lengths[:, None], self.time - lengths[:, None]
        suffixes = self.sums[-1, ending] - self.sums[rest - 1, ending]
        return suffixes, self.sums[length - 1, starting] * self.powers[rest - 1]


def _overlap_lengths(ends: _RollingHashes) -> Int[np.ndarray, " lengths"]:
    """The lengths at which suffixes match other sequences' prefixes more often than by chance.

    Take the substrings that occur exactly twice among the suffixes and prefixes of a length. Among
    independent sequences, the two are on average at least as often of one kind as of different
    kinds, whatever the alphabet or the padding. Among windows, one is a suffix and one a prefix.
    """
    everyone, step = np.arange(ends.count), max(1, _CHUNK // ends.count)
    single, same, both = np.zeros((3, ends.time), int)
    for start in range(1, ends.time, step):
        lengths = np.arange(start, min(start + step, ends.time))
        suffixes, prefixes = ends.at(lengths, everyone, everyone)
        # The lowest bit marks a prefix. A sequence that matches itself does not count.
        marked = np.sort(np.hstack([suffixes >> 1 << 1, prefixes | 1]))
        steps = marked[:, 1:] ^ marked[:, :-1]
        new = np.pad(steps > 1, [(0, 0), (1, 1)], constant_values=True)
        twice = new[:, :-2] & ~new[:, 1:-1] & new[:, 2:]
        single[lengths] = (new[:, :-1] & new[:, 1:]).sum(1)
        same[lengths] = (twice & (steps == 0)).sum(1)
        both[lengths] = (twice & (steps == 1)).sum(1) - (suffixes == prefixes).sum(1)
    excess = both - 4 * same
    # Where substrings of half the length hardly ever repeat, even one match is no accident.
    rare = (single > 100 * same + 15)[np.arange(ends.time) // 2]
    certain = (excess >= min(16, 0.75 * ends.count)) | (rare & (excess > 0))
    return np.flatnonzero((excess > 0) & certain.any())


def _numbered(hashes: UInt64[np.ndarray, " count"]) -> UInt64[np.ndarray, " count"]:
    """Add an occurrence count to equal hashes, so that the nth suffix meets the nth prefix."""
    order = np.argsort(hashes, kind="stable")
    occurrence = np.empty_like(hashes)
    occurrence[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return hashes + occurrence


def _hashes(rows: Real[np.ndarray, "count width"]) -> UInt64[np.ndarray, " count"]:
    factors = _scramble(np.arange(rows.shape[1], dtype=np.uint64)) | 1
    step, bits = max(1, _CHUNK // rows.shape[1]), f"u{rows.itemsize}"
    # Adding zero turns -0.0 into 0.0, so that equal numbers have equal bits.
    chunks = ((rows[i : i + step] + 0).view(bits) for i in range(0, len(rows), step))
    return _scramble(np.concatenate([chunk @ factors for chunk in chunks]))


def _scramble(x: UInt64[np.ndarray, " count"]) -> UInt64[np.ndarray, " count"]:
    """The output function of SplitMix64."""
    x = (x + 1) * _BASE
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
