"""The layer to be ranked: put in the suite's backbone, matched in size, checked and timed."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from zoo.errors import ZooError
from zoo.experiments.matching import matching_width
from zoo.model import SequenceModel, parameter_count, state_size
from zoo.ranking import suite
from zoo.registry.options import option_key
from zoo.registry.pattern import Pattern
from zoo.testing import LENGTHS, failures, run_checks
from zoo.training.compiling import run_throughout
from zoo.training.job import Job
from zoo.training.planning import plan

MEASURED_LENGTH = 64
"""The length at which the speed and the state's size are measured, since a cache grows."""

SPEED_BASELINE = "attention"


@dataclass(frozen=True)
class Size:
    """`parameters` leaves out the embedding and the readout, which differ from task to task."""

    layers: int
    width: int
    parameters: int
    state_size: int


@dataclass(frozen=True)
class Candidate:
    """A layer or pattern as the user gave it and as text, its options, and its matched size."""

    layer: Any
    name: str
    options: Mapping[str, Any]
    size: Size

    @classmethod
    def matched(cls, layer: Any, options: Mapping[str, Any]) -> "Candidate":
        """The layer at the width that brings it nearest to the suite's parameter count."""
        fixed = {"hidden_size", "layers", *suite.BACKBONE} & set(map(option_key, options))
        if fixed:
            raise ZooError(
                f"the suite sets {min(fixed)}, which is the same for every layer. "
                f"For an option of your layer with that name, write LAYER.{min(fixed)}."
            )
        pattern = Pattern.of(layer)
        depth = max(suite.DEPTH, len(pattern.layers))
        job = _job(layer, _with_backbone(layer, options, layers=depth))
        width = matching_width(job, suite.PARAMETERS, _inner_parameters)
        model = job.with_model_options({"hidden_size": width}).model_outline
        size = Size(depth, width, _inner_parameters(model), state_size(model, MEASURED_LENGTH))
        if abs(size.parameters / suite.PARAMETERS - 1) > suite.PARAMETER_TOLERANCE:
            raise ZooError(
                f"{pattern} cannot be matched in size: it comes nearest to {suite.PARAMETERS:,} "
                f"parameters at width {width}, with {size.parameters:,}, and must be within "
                f"{suite.PARAMETER_TOLERANCE:.0%}. Make its sizes depend on the width, or change "
                "them with -m."
            )
        return cls(layer, str(pattern), dict(options), size)

    @property
    def model_options(self) -> dict[str, Any]:
        size = self.size
        return _with_backbone(self.layer, self.options, layers=size.layers, hidden_size=size.width)

    def job(self) -> Job:
        """Its model on the suite's first task."""
        return _job(self.layer, self.model_options)

    def check(self) -> None:
        """Run `zoo check` on each of its layers, at its width and at every length of the suite."""
        lengths = {*LENGTHS, *suite.lengths()}
        options = self.job().model_options
        pattern = options["pattern"]
        for label, layer in dict(zip(pattern.labels, pattern.layers, strict=True)).items():
            own = {name: options[f"{label}.{name}"] for name in layer.options}
            if lines := failures(run_checks(layer, own, (self.size.width,), lengths)):
                raise ZooError(f"{layer} fails zoo check, so it is not ranked:\n{lines}")


def _with_backbone(layer: Any, options: Mapping[str, Any], **sizes: int) -> dict[str, Any]:
    """Add the backbone's options. A layer's option of the same name keeps its own value."""
    pattern, backbone = Pattern.of(layer), suite.BACKBONE | sizes
    shared = {name for own in backbone for name in pattern.targets(own)}
    shared -= {name for given in options for name in pattern.targets(given)}
    return {name: pattern.options()[name].default for name in shared} | {**options, **backbone}


def _job(layer: Any, options: Mapping[str, Any]) -> Job:
    task = suite.SKILLS[0].tasks[0]
    return plan(None, task.name, layer=layer, model_options=options, task_options=task.options)


def _inner_parameters(model: SequenceModel) -> int:
    return parameter_count(eqx.tree_at(lambda m: (m.embedding, m.readout), model, (None, None)))


class SpeedTest:
    """Forward and backward passes, compiled now so that they can be timed on an idle machine."""

    def __init__(self, candidate: Candidate, device: Any) -> None:
        baseline = Candidate.matched(SPEED_BASELINE, {})
        self.timers = [_timer(each.job(), device) for each in (candidate, baseline)]

    def relative_speed(self) -> float:
        """The baseline's median time over the candidate's. The two take turns."""
        turns = [[timer() for timer in self.timers] for _ in range(25)]
        candidate, baseline = map(statistics.median, zip(*turns, strict=True))
        return float(f"{baseline / candidate:.2g}")


def _timer(job: Job, device: Any) -> Callable[[], float]:
    task = job.task_outline
    with job.jax_context(device):
        model = job.build_model(0, task)
    ids = np.random.default_rng(0).integers(task.in_size, size=(32, MEASURED_LENGTH), dtype="int32")
    gradient = eqx.filter_grad(lambda model, ids: jax.vmap(model)(ids).mean())
    gradient = run_throughout(gradient, device.platform, small=False)

    def seconds() -> float:
        with job.jax_context(device):
            return timeit.timeit(lambda: jax.block_until_ready(gradient(model, ids)), number=1)

    seconds()  # The first call compiles.
    return seconds
