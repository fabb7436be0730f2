"""Choosing a model's width to match a parameter count."""

import math
from collections.abc import Callable
from contextlib import suppress

import equinox as eqx

from zoo.errors import ZooError
from zoo.model import SequenceModel, as_inputs, parameter_count
from zoo.registry import OURS
from zoo.task import example_outline
from zoo.training.building import blame
from zoo.training.job import Job

# A model may refuse this many widths in a row, as when its heads must divide the width.
_MAX_REFUSED = 32


def matching_width(
    job: Job, target: int, count: Callable[[SequenceModel], int] = parameter_count
) -> int:
    """The `hidden_size` at which the job's model runs, with the `count` nearest to the target.

    If it runs at no width near that, its fault is left for the job's checks to report.
    """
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

    def miss(width: int) -> int:
        return abs(counts[measure(width)] - target)

    # Our own constructors refuse every width that cannot run, which saves a trace.
    best, plugins = min(counts, key=miss), (job.config.model, *job.config.model.layers)
    if all(plugin.package == OURS for plugin in plugins) or _runs(job, best):
        return best
    below = range(best - 1, max(best - _MAX_REFUSED, 0), -1)
    above = range(best + 1, best + _MAX_REFUSED)
    nearest = [next((x for x in side if _runs(job, x)), None) for side in (below, above)]
    return min(filter(None, nearest), key=miss, default=best)


def _runs(job: Job, width: int) -> bool:
    """Whether the model can be built at this width, and can read the task's inputs."""
    task = job.task_outline
    with suppress(ZooError), job.jax_context(), blame(str(job.model)):
        eqx.filter_eval_shape(
            lambda model, inputs: model(as_inputs(model, inputs, task.in_size)),
            job.with_model_options({"hidden_size": width}).model_outline,
            example_outline(task).inputs,
        )
        return True
    return False
