"""A layer to be trained on skills: put in the suite's backbone, matched in size, and checked."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx

from zoo.errors import ZooError
from zoo.experiments.matching import matching_width
from zoo.model import SequenceModel, parameter_count, state_size, streams
from zoo.ranking import suite
from zoo.registry.options import option_key
from zoo.registry.pattern import Pattern
from zoo.testing import failures, run_checks
from zoo.training.job import Job
from zoo.training.planning import plan


@dataclass(frozen=True)
class Size:
    """`parameters` leaves out the embedding and the readout, which differ from task to task."""

    layers: int
    width: int
    mlp_ratio: int
    parameters: int
    state_size: int
    """After `suite.STATE_LENGTH` tokens."""
    state_grows: bool
    streams: bool = True
    """A layer that does not stream shows no state, so its inputs count as that."""

    @classmethod
    def of(cls, job: Job) -> "Size":
        model, options = job.model_outline, job.model_options
        return cls(
            layers=options["layers"],
            width=options["hidden_size"],
            mlp_ratio=options["mlp_ratio"],
            parameters=_inner_parameters(model),
            state_size=_state(model),
            state_grows=state_size(model, suite.STATE_LENGTH + 1) > _state(model),
            streams=streams(model),
        )


@dataclass(frozen=True)
class Candidate:
    """A layer or pattern as the user gave it, their options, and its matched size."""

    layer: Any
    options: Mapping[str, Any]
    size: Size

    @classmethod
    def matched(
        cls, layer: Any, options: Mapping[str, Any], parameters: int | None = None
    ) -> "Candidate":
        """The layer at the width that brings it nearest to this parameter count, or the suite's."""
        parameters = parameters or suite.PARAMETERS
        refuse_options(options, ["hidden_size"], "which is chosen to match the size")
        job = _job(layer, _in_backbone(layer, options))
        width = matching_width(job, parameters, _inner_parameters)
        size = Size.of(job.with_model_options({"hidden_size": width}))
        if not _is_near(size.parameters, parameters):
            raise ZooError(
                f"{Pattern.of(layer)} cannot be matched in size: it comes nearest to "
                f"{parameters:,} parameters at width {width}, with {size.parameters:,}, and must "
                f"be within {suite.TOLERANCE:.0%}. Make its sizes depend on the width, or change "
                "them with its options. Widths at which it fails are skipped: try zoo check."
            )
        return cls(layer, dict(options), size)

    def with_state(self, target: int, parameters: int) -> "Candidate":
        """Narrowed until its state has this size, with an MLP that makes up the parameters."""
        job = self.job()
        job = job.with_model_options({"hidden_size": matching_width(job, target, _state)})
        one, two = (
            _inner_parameters(job.with_model_options({"mlp_ratio": ratio}).model_outline)
            for ratio in (1, 2)
        )
        ratio = max(0, 1 + round((parameters - one) / (two - one)))
        size = Size.of(job.with_model_options({"mlp_ratio": ratio}))
        if not (_is_near(size.state_size, target) and _is_near(size.parameters, parameters)):
            raise ZooError(
                f"{self.label} cannot be matched to a state of {target:,} values and "
                f"{parameters:,} parameters: at width {size.width} it has {size.state_size:,} and "
                f"{size.parameters:,}, and both must be within {suite.TOLERANCE:.0%}. Change its "
                "state with one of its own options."
            )
        return replace(self, size=size)

    @property
    def name(self) -> str:
        return str(Pattern.of(self.layer))

    @property
    def label(self) -> str:
        """The name and the options, as `zoo compare` takes them."""
        return " ".join([self.name, *(_quoted(pair) for pair in spelled(self.options))])

    @property
    def short_label(self) -> str:
        """The label without any paths, for a figure."""
        names = "+".join(layer.short_name for layer in Pattern.of(self.layer).layers)
        return " ".join([names, *spelled(self.options)])

    @property
    def model_options(self) -> dict[str, Any]:
        sizes = {"hidden_size": self.size.width, "mlp_ratio": self.size.mlp_ratio}
        options = _in_backbone(self.layer, self.options)
        return {k: v for k, v in options.items() if option_key(k) not in sizes} | sizes

    def job(self) -> Job:
        """Its model on `suite.PROBE`."""
        return _job(self.layer, self.model_options)

    def job_on(self, task: Any, options: Mapping[str, Any], settings: Mapping[str, Any]) -> Job:
        """Its model on another task, with these training settings."""
        model = {"layer": self.layer, "model_options": self.model_options}
        return plan(None, task, task_options=options, **model, **{"recipe": "general", **settings})

    def only_caches(self) -> bool:
        """Whether its layers keep their inputs and nothing else, as attention does."""
        if not self.size.state_grows:
            return False
        model: Any = self.job().model_outline
        return not any(state_size(block.layer, 0) for block in model.blocks)

    def check(self, lengths: Iterable[int]) -> None:
        """Run `zoo check` on each of its layers, at its width and at these lengths."""
        options = self.job().model_options
        pattern = options["pattern"]
        for label, layer in dict(zip(pattern.labels, pattern.layers, strict=True)).items():
            own = {name: options[f"{label}.{name}"] for name in layer.options}
            if lines := failures(run_checks(layer, own, (self.size.width,), lengths)):
                raise ZooError(
                    f"{layer} fails zoo check at width {self.size.width}, so it is not trained:\n"
                    f"{lines}"
                )


def spelled(options: Mapping[str, Any]) -> list[str]:
    """Each option as it is typed: `negative=true`."""
    return [f"{k}={str(v).lower() if isinstance(v, bool) else v}" for k, v in options.items()]


def refuse_options(options: Mapping[str, Any], fixed: Iterable[str], reason: str) -> None:
    """Refuse these options of the backbone."""
    if given := set(fixed) & set(map(option_key, options)):
        raise ZooError(
            f"the suite sets {min(given)}, {reason}. "
            f"For an option of your layer with that name, write LAYER.{min(given)}."
        )


def _quoted(pair: str) -> str:
    name, _, value = pair.partition("=")
    return f"{name}={shlex.quote(value)}"


def _in_backbone(layer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the backbone's options that are not given. A layer's of the same name keeps its value."""
    pattern = Pattern.of(layer)
    backbone = suite.BACKBONE | {"layers": max(suite.DEPTH, len(pattern.layers))}
    given = set(map(option_key, options))
    shared = {name for own in (*backbone, "hidden_size") for name in pattern.targets(own)}
    shared -= {name for own in options for name in pattern.targets(own)}
    defaults = {name: pattern.options()[name].default for name in shared}
    return defaults | {k: v for k, v in backbone.items() if k not in given} | dict(options)


def _job(layer: Any, options: Mapping[str, Any]) -> Job:
    probe = suite.PROBE
    return plan(None, probe.task, layer=layer, model_options=options, task_options=probe.options)


def _inner_parameters(model: SequenceModel) -> int:
    without = eqx.tree_at(
        lambda m: (m.embedding, m.readout), model, (None, None), is_leaf=lambda x: x is None
    )
    return parameter_count(without)


def _state(model: SequenceModel) -> int:
    return state_size(model, suite.STATE_LENGTH)


def _is_near(size: int, target: int) -> bool:
    return abs(size / target - 1) <= suite.TOLERANCE
