"""Finite groups as multiplication tables, in which element 0 is the identity."""

import functools
import itertools
import re
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

import zoo

Generators = Literal["all", "swaps", "steps"]

_DEGREES = {"Z": range(2, 257), "S": range(2, 6), "A": range(3, 6)}


class Group(NamedTuple):
    """`table[a, b]` is `a · b`. `generators` maps each generating set's name to its elements."""

    table: Int[np.ndarray, "order order"]
    generators: dict[Generators, Int[np.ndarray, " _"]]


@functools.cache
def group_named(name: str) -> Group:
    """`Zn` is addition modulo n, `Sn` the permutations of n things, and `An` the even ones."""
    match = re.fullmatch(r"([ZSA])([0-9]{1,3})", name)
    if not match or int(match[2]) not in _DEGREES[match[1]]:
        known = ", ".join(f"{kind}{n[0]} to {kind}{n[-1]}" for kind, n in _DEGREES.items())
        raise zoo.ZooError(f"group must be one of {known}, but got '{name}'.")
    family, degree = match[1], int(match[2])
    if family == "Z":
        elements, steps = np.arange(degree), np.unique([0, 1, degree - 1])
        return Group(np.add.outer(elements, elements) % degree, {"all": elements, "steps": steps})
    # In lexicographic order, and `(a · b)[i] = a[b[i]]`: `b` rearranges what `a` has arranged.
    orders = [p for p in itertools.permutations(range(degree)) if family == "S" or _is_even(p)]
    index = {order: i for i, order in enumerate(orders)}
    table = np.array([[index[tuple(a[i] for i in b)] for b in orders] for a in orders])
    group = Group(table, {"all": np.arange(len(orders))})
    if family == "S":
        group.generators["swaps"] = np.flatnonzero(np.not_equal(orders, range(degree)).sum(1) <= 2)
    return group


def _is_even(order: tuple[int, ...]) -> bool:
    return sum(a > b for a, b in itertools.combinations(order, 2)) % 2 == 0
