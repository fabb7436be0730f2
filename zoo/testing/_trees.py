"""Comparing trees of arrays."""

from typing import Any

import numpy as np

from zoo.runs.checkpoint import Checkpoint


def differ_anywhere(first: Any, second: Any, tolerance: float = 1e-4) -> bool:
    """Whether any array differs by more than that share of its largest entry."""

    def arrays(tree: Any) -> list[np.ndarray]:
        return [np.asarray(x, complex) for x in Checkpoint.of({"": tree}, {}).arrays.values()]

    pairs = zip(arrays(first), arrays(second), strict=True)
    return not all(
        np.allclose(a, b, rtol=0, atol=tolerance * np.nan_to_num(np.abs(a)).max(initial=0) + 1e-30)
        for a, b in pairs
    )
