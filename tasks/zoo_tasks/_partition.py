"""Dividing sequences among training, validation and test, so that no two parts overlap."""

import numpy as np
from jaxtyping import Int

from zoo.errors import ZooError
from zoo_tasks._overlap import Chains

PARTS = ("training", "validation", "test")
MIN_DISTINCT = 10


def partition(
    chains: Chains, origin: Int[np.ndarray, " count"], span: int, *, separate: bool
) -> list[Int[np.ndarray, " _"]]:
    """The sequences of each of `PARTS`. Those that would overlap a later part are in none.

    Args:
        chains: How the sequences repeat and overlap.
        origin: The part for which the file gives each sequence. A held-out part for which it gives
            none is taken from the end of the training sequences.
        span: How many positions of its series a sequence covers, with its targets.
        separate: If false, only identical sequences are kept apart.
    """
    order = chains.order() if separate else np.argsort(chains.hashes)
    rank = np.argsort(order)[chains.kind]
    rows = np.argsort(rank, kind="stable")
    distinct = len(np.unique(chains.kind[origin == 0]))
    if distinct < MIN_DISTINCT and len(np.unique(origin)) < len(PARTS):
        raise ZooError(
            f"it has too few sequences to split: 'inputs' has {distinct} distinct among "
            f"{np.count_nonzero(origin == 0)}, and training, validation and test need "
            f"{MIN_DISTINCT}."
        )
    # A standard error needs two sequences.
    size, parts = max(2, distinct // 10), {}
    for part in sorted((2, 1), key=lambda part: part not in origin):
        own = rows[origin[rows] == part]
        if part not in origin:
            own = rows[origin[rows] == 0]
            own = own[np.isin(rank[own], np.unique(rank[own])[-size:])]
        chosen = np.zeros(len(order), bool)
        chosen[chains.kind[own]] = True
        spent = chains.near(chosen, span if separate else 0)
        parts[part], rows = own, rows[~spent[chains.kind[rows]]]
    parts[0] = rows
    for part, name in enumerate(PARTS):
        if len(parts[part]) < 2:
            raise ZooError(
                f"too few {name} sequences are left ({len(parts[part])} of {len(origin)}) without "
                "those that repeat or overlap another part. Give more data, or shorter windows. "
                "Cut a series into parts before you cut it into windows."
            )
    return [parts[part] for part in range(len(PARTS))]


def count_leaks(
    chains: Chains, seen: Int[np.ndarray, " seen"], held_out: Int[np.ndarray, " held"], span: int
) -> int:
    """How many of the held-out sequences repeat or overlap one that training has seen."""
    chosen = np.zeros(len(chains.hashes), bool)
    chosen[chains.kind[seen]] = True
    return int(chains.near(chosen, span)[chains.kind[held_out]].sum())
