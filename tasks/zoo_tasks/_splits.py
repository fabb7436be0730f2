"""Splitting sequences into training, validation and test sets that do not overlap."""

import numpy as np
from jaxtyping import Int

from zoo.errors import ZooError
from zoo_tasks._overlap import Chains

SPLITS = ("training", "validation", "test")
TRAINING, VALIDATION, TEST = range(len(SPLITS))
MIN_DISTINCT = 10


def split_sequences(
    chains: Chains, origin: Int[np.ndarray, " count"], span: int, *, separate: bool
) -> list[Int[np.ndarray, " _"]]:
    """Return the indices of the sequences in each of `SPLITS`.

    A sequence that overlaps one in a split that was filled earlier is dropped. Splits that the
    file provides are filled first, test before validation, and training is filled last.

    Args:
        chains: How the sequences repeat and overlap.
        origin: The split in which the file puts each sequence. A held-out split that the file
            lacks is taken from the end of the training sequences.
        span: How many positions of its series a sequence covers, including its targets.
        separate: If false, only identical sequences are kept apart.
    """
    order = chains.order() if separate else np.argsort(chains.hashes)
    rank = np.argsort(order)[chains.ids]
    remaining = np.argsort(rank, kind="stable")
    distinct = len(np.unique(chains.ids[origin == TRAINING]))
    if distinct < MIN_DISTINCT and len(np.unique(origin)) < len(SPLITS):
        raise ZooError(
            f"it has too few sequences to split: 'inputs' has {distinct} distinct among "
            f"{np.count_nonzero(origin == TRAINING)}, and training, validation and test need "
            f"{MIN_DISTINCT}."
        )
    size = max(2, distinct // 10)  # A standard error needs two sequences.
    members = {}
    for split in sorted((TEST, VALIDATION), key=lambda split: split not in origin):
        if split in origin:
            members[split] = remaining[origin[remaining] == split]
        else:
            pool = remaining[origin[remaining] == TRAINING]
            members[split] = pool[np.isin(rank[pool], np.unique(rank[pool])[-size:])]
        taken = chains.overlapping(members[split], span if separate else 0)
        remaining = remaining[~taken[remaining]]
    members[TRAINING] = remaining
    for split, name in enumerate(SPLITS):
        if len(members[split]) < 2:
            raise ZooError(
                f"too few {name} sequences are left ({len(members[split])} of {len(origin)}) "
                "without those that repeat or overlap another split. Give more data, or shorter "
                "windows. Split a series before you cut it into windows."
            )
    return [members[TRAINING], members[VALIDATION], members[TEST]]
