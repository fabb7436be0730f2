"""Choosing a model's width for a parameter count."""

import math
from collections.abc import Callable
from dataclasses import replace

from zoo.errors import ZooError
from zoo.model import SequenceModel, parameter_count
from zoo.training.job import Job


def matching_width(
    job: Job, target: int, count: Callable[[SequenceModel], int] = parameter_count
) -> int:
    """The `hidden_size` whose parameter count is nearest to the target."""
    if "hidden_size" not in job.model_options:
        raise ZooError(f"{job.model} has no option hidden_size, so its size cannot be matched.")
    counts: dict[int, int] = {}

    def measure(width: int) -> int:
        """Count at this width, or at the next one that the model accepts."""
        for tried in range(width, width + 33):
            options = job.model_options | {"hidden_size": tried}
            try:
                if tried not in counts:
                    counts[tried] = count(replace(job, model_options=options).outline()[0])
                return tried
            except ZooError:
                if tried == width + 32:
                    raise
        raise AssertionError

    # Counts follow a power law closely, so secants on logarithmic axes settle in a few tries.
    last, width = measure(16), measure(64)
    for _ in range(8):
        if counts[width] == counts[last]:
            break
        slope = math.log(counts[width] / counts[last]) / math.log(width / last)
        guess = width * (target / counts[width]) ** (1 / max(slope, 0.25))
        last, width = width, measure(int(min(max(guess, 1), 2**20)))
    for neighbour in (width - 2, width - 1) if counts[width] > target else (width + 1,):
        measure(max(neighbour, 1))
    return min(counts, key=lambda width: abs(counts[width] - target))
