"""Running every analysis on a model and a task, and the verdict."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.figure import Figure

from zoo.analysis.applicability import NotApplicable
from zoo.analysis.contract import Finding, Subject
from zoo.errors import ZooError
from zoo.model import SequenceModel
from zoo.registry import ANALYSES, OURS, Entry
from zoo.task import Task


@dataclass
class Analysis:
    """What `analyze` found. What does not apply is `None`, with the reason in `skipped`.

    docs/analysis.md defines each field.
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
    """Run every registered analysis that applies to a model on a task, on fresh examples.

    Args:
        model: The model to open.
        task: What it was trained on.
        key: For the examples.
        untrained: The same model before training, which some findings stand beside.
        only: The analyses to run; `zoo list analyses` has their names.
    """
    subject = Subject(model, task, jax.random.key(0) if key is None else key, untrained)
    found, values = Analysis(), {}
    for entry in chosen(only):
        try:
            finding = _run(entry, subject)
        except NotApplicable as reason:
            finding = Finding(lacks=str(reason))
        if entry.package == OURS:
            values |= finding.values
        else:
            found.plugins[entry.name] = dict(finding.values) or None
        found.words |= {entry.name: finding.words} if finding.words else {}
        found.skipped |= {entry.name: finding.lacks} if finding.lacks else {}
        found.figures |= finding.figures
        found.sources[entry.name] = {
            "keys": list(finding.values) if entry.package == OURS else [],
            "figures": list(finding.figures),
            "decisive": finding.decisive,
        }
    return replace(found, verdict=_verdict(found.words, found.sources), **values)


def _verdict(words: Mapping[str, str], sources: Mapping[str, Any]) -> str:
    decisive = [text for name, text in words.items() if sources[name]["decisive"]]
    return " ".join(decisive) or "No verdict: no analysis that names an algorithm applies."


def merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Two analyses of one model, as JSON: the later, and whatever only the earlier one ran."""
    kept = earlier["sources"].keys() - later["sources"].keys()
    if not kept:
        return later
    both = later | {key: earlier[key] for name in kept for key in earlier["sources"][name]["keys"]}
    for table in ("plugins", "words", "skipped", "sources"):
        entries = {name: x for name, x in earlier[table].items() if name in kept} | later[table]
        both[table] = {name: entries[name] for name in sorted(entries)}
    return both | {"verdict": _verdict(both["words"], both["sources"])}


def chosen(only: Iterable[str] | None) -> list[Entry]:
    """The named analyses, or all. Among all, a plugin that fails to load is left out."""
    if only is not None:
        return [ANALYSES.get(name) for name in ([only] if isinstance(only, str) else only)]
    entries = []
    for name in ANALYSES.names():
        try:
            entries.append(ANALYSES.get(name))
        except ZooError as error:
            warnings.warn(f"{error} It is left out.", stacklevel=3)
    return entries


def _run(entry: Entry, subject: Subject) -> Finding:
    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        finding = subject.once(entry.factory)
    if not isinstance(finding, Finding):
        raise ZooError(f"{entry} must return a zoo.analysis.Finding, not {type(finding).__name__}.")
    return finding
