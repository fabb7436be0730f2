"""A layer as it enters the suite: checked, in the one backbone, and matched in size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx

from zoo.api.planning import plan, with_layer
from zoo.errors import ZooError
from zoo.experiments.matching import matching_width
from zoo.model import SequenceModel, parameter_count, state_size
from zoo.ranking import suite
from zoo.registry.options import option_key
from zoo.registry.pattern import Pattern
from zoo.testing import LENGTHS, failures, run_checks
from zoo.training.job import Job

STATE_LENGTH = 64
"""Where the state is measured, since a cache grows."""


@dataclass(frozen=True)
class Size:
    """`parameters` leaves out the embedding and the readout, which differ from task to task."""

    layers: int
    width: int
    parameters: int
    state_size: int


@dataclass(frozen=True)
class Entrant:
    """A layer or pattern as the user named it, its own options, and its size in the backbone."""

    layer: Any
    name: str
    options: Mapping[str, Any]
    size: Size

    @classmethod
    def of(cls, layer: Any, options: Mapping[str, Any]) -> "Entrant":
        """Refuse options that the suite sets, and a layer that no width brings to its size."""
        if taken := {"hidden_size", "layers", *suite.BACKBONE} & set(map(option_key, options)):
            raise ZooError(
                f"the suite sets {min(taken)}, which is the same for every layer. "
                f"For an option of your layer with that name, write LAYER.{min(taken)}."
            )
        pattern = Pattern.of(layer)
        depth = max(suite.DEPTH, len(pattern.layers))
        job = _job(layer, _in_backbone(layer, options, layers=depth))
        width = matching_width(job, suite.PARAMETERS, _inner_parameters)
        model = replace(job, model_options=job.model_options | {"hidden_size": width}).outline()[0]
        size = Size(depth, width, _inner_parameters(model), state_size(model, STATE_LENGTH))
        if abs(size.parameters / suite.PARAMETERS - 1) > suite.PARAMETER_TOLERANCE:
            raise ZooError(
                f"{pattern} cannot be matched in size: it comes nearest to {suite.PARAMETERS:,} "
                f"parameters at width {width}, with {size.parameters:,}, and must be within "
                f"{suite.PARAMETER_TOLERANCE:.0%}. Let its sizes follow the width, or change "
                "them with -m."
            )
        return cls(layer, str(pattern), dict(options), size)

    @property
    def short_name(self) -> str:
        """Its layers without any path, and its options."""
        values = (f"{name}-{value}" for name, value in self.options.items())
        return "-".join([*Pattern.of(self.layer).labels, *values])

    @property
    def model_options(self) -> dict[str, Any]:
        size = self.size
        return _in_backbone(self.layer, self.options, layers=size.layers, hidden_size=size.width)

    def job(self) -> Job:
        """Its model on the suite's first task."""
        return _job(self.layer, self.model_options)

    def check(self) -> None:
        """`zoo check` on each of its layers, at the width and the lengths that they will meet."""
        lengths = {*LENGTHS, *suite.lengths()}
        pattern = (options := self.job().model_options)["pattern"]
        for label, layer in dict(zip(pattern.labels, pattern.layers, strict=True)).items():
            own = {name: options[f"{label}.{name}"] for name in layer.options}
            if lines := failures(run_checks(layer, own, (self.size.width,), lengths)):
                raise ZooError(f"{layer} fails zoo check, so it is not ranked:\n{lines}")


def _in_backbone(layer: Any, options: Mapping[str, Any], **sizes: int) -> dict[str, Any]:
    """A layer's options with the suite's, which leave any of the layer's of the same name alone."""
    pattern, backbone = Pattern.of(layer), suite.BACKBONE | sizes
    shared = {name for own in backbone for name in pattern.targets(own)}
    shared -= {name for given in options for name in pattern.targets(given)}
    return {name: pattern.options()[name].default for name in shared} | {**options, **backbone}


def _job(layer: Any, options: Mapping[str, Any]) -> Job:
    (model, options), lesson = with_layer(None, layer, options), suite.SKILLS[0].lessons[0]
    return plan(model, lesson.task, model_options=options, task_options=lesson.options)


def _inner_parameters(model: SequenceModel) -> int:
    return parameter_count(eqx.tree_at(lambda m: (m.embedding, m.readout), model, (None, None)))
