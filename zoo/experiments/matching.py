"""Choosing a model's width to match a parameter count."""

import math
from collections.abc import Callable
from contextlib import suppress

from zoo.errors import ZooError
from zoo.model import SequenceModel, parameter_count
from zoo.training.job import Job

# A model may refuse this many widths in a row, as when its heads must divide the width.
_MAX_REFUSED = 32


def matching_width(
    job: Job, target: int, count: Callable[[SequenceModel], int] = parameter_count
) -> int:
    """The `hidden_size` at which the job's model has the `count` nearest to the target."""
    if "hidden_size" not in job.model_options:
        raise ZooError(f"{job.model} has no option hidden_size, so its size cannot be matched.")
    counts: dict[int, int] = {}

    def measure(width: int) -> int:
        if width not in counts:
            counts[width] = count(job.with_model_options({"hidden_size": width}).model_outline)
        return width

    def measure_from(first: int) -> int:
        """Measure the first width from this one that the model accepts, and return it."""
        for width in range(first, first + _MAX_REFUSED):
            with suppress(ZooError):
                return measure(width)
        return measure(first + _MAX_REFUSED)

    # Counts follow a power law closely, so the secant method on logarithmic axes needs few steps.
    last, width = measure_from(16), measure_from(64)
    for _ in range(8):
        if counts[width] == counts[last]:
            break
        slope = math.log(counts[width] / counts[last]) / math.log(width / last)
        guess = width * (target / counts[width]) ** (1 / max(slope, 0.25))
        last, width = width, measure_from(int(min(max(guess, 1), 2**20)))
    for neighbour in (width - 2, width - 1) if counts[width] > target else (width + 1,):
        measure_from(max(neighbour, 1))
    return min(counts, key=lambda width: abs(counts[width] - target))
