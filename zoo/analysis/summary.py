"""Run every registered analysis on a model, and collect the findings and the verdict."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

from zoo.analysis.contract import Finding, NotApplicable, Subject
from zoo.errors import ZooError
from zoo.model import SequenceModel
from zoo.registry import ANALYSES, OURS, Entry
from zoo.task import Task


@dataclass
class Analysis:
    """The findings on one model.

    The attributes are the keys of a seed in `analysis.json`, which the analysis guide lists under
    "Fields". One whose analysis does not apply is `None`, and `skipped` gives the reason.
    `figures` maps each figure's name to a function that draws it.
    """

    verdict: str = ""
    is_attention: bool | None = None
    hidden_units: int | None = None
    memory_units: int | None = None
    forget_units: int | None = None
    output_units: int | None = None
    pruned_hidden_units: int | None = None
    pruned_memory_units: int | None = None
    pruned_forget_units: int | None = None
    pruned_output_units: int | None = None
    tolerance: float | None = None
    pruning_error: float | None = None
    reduction_error: float | None = None
    decays: list[float] | None = None
    score_kv: float | None = None
    score_q: float | None = None
    polynomial_distance: float | None = None
    leading_terms: list[dict[str, Any]] | None = None
    rest_norm: float | None = None
    output_error: float | None = None
    long_output_error: float | None = None
    recovered: dict[str, Any] | None = None
    probe_kv: float | None = None
    probe_q: float | None = None
    baseline_agreement: dict[str, dict[str, float | None]] | None = None
    gradient_flow: list[float] | None = None
    spectral_radius: float | None = None
    attention: dict[str, Any] | None = None
    algorithm: dict[str, Any] | None = None
    automaton: dict[str, Any] | None = None
    kept: dict[str, Any] | None = None
    transitions: dict[str, Any] | None = None
    plugins: dict[str, Any] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    sources: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    figures: dict[str, Callable[[], Figure]] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "figures"}


def analyze(
    model: SequenceModel,
    task: Task,
    *,
    key: PRNGKeyArray | None = None,
    untrained: SequenceModel | None = None,
    only: Iterable[str] | None = None,
) -> Analysis:
    """Run every registered analysis that applies to a model, on fresh examples of a task.

    Args:
        model: The model to analyse.
        task: The task that it was trained on.
        key: The random key for the examples.
        untrained: The same model at initialisation, which some analyses use as a control.
        only: The analyses to run, if not all. `zoo list analyses` has their names.
    """
    subject = Subject(model, task, jax.random.key(0) if key is None else key, untrained)
    result = Analysis()
    for entry in select_analyses(only):
        finding = _run(entry, subject)
        if entry.package == OURS:
            result = replace(result, **finding.values)
        else:
            result.plugins[entry.name] = dict(finding.values) or None
        if finding.words:
            result.words[entry.name] = finding.words
        if finding.lacks:
            result.skipped[entry.name] = finding.lacks
        result.figures |= finding.figures
        result.sources[entry.name] = {
            "keys": list(finding.values) if entry.package == OURS else [],
            "figures": list(finding.figures),
            "decisive": finding.decisive,
        }
    return replace(result, verdict=_verdict(result.words, result.sources))


def select_analyses(only: Iterable[str] | None) -> list[Entry]:
    """The named analyses or, without names, all that load."""
    if only is not None:
        return [ANALYSES.get(name) for name in ([only] if isinstance(only, str) else only)]
    entries = []
    for name in ANALYSES.names():
        try:
            entries.append(ANALYSES.get(name))
        except ZooError as error:
            warnings.warn(f"{error} It is left out.", stacklevel=3)
    return entries


def merge_findings(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Combine two `Analysis.to_json()` of one model. Where both ran an analysis, the later wins."""
    kept = earlier["sources"].keys() - later["sources"].keys()
    if not kept:
        return later
    both = later | {key: earlier[key] for name in kept for key in earlier["sources"][name]["keys"]}
    for table in ("plugins", "words", "skipped", "sources"):
        entries = {name: x for name, x in earlier[table].items() if name in kept} | later[table]
        both[table] = dict(sorted(entries.items()))
    return both | {"verdict": _verdict(both["words"], both["sources"])}


def _run(entry: Entry, subject: Subject) -> Finding:
    try:
        with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
            finding = entry.factory(subject)
    except NotApplicable as reason:
        return Finding(lacks=str(reason))
    if not isinstance(finding, Finding):
        raise ZooError(f"{entry} must return a zoo.analysis.Finding, not {type(finding).__name__}.")
    return finding


def _verdict(words: Mapping[str, str], sources: Mapping[str, Any]) -> str:
    decisive = [text for name, text in words.items() if sources[name]["decisive"]]
    return " ".join(decisive) or "No verdict: no analysis that names an algorithm applies."
