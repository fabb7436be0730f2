"""An analysis as text."""

from collections.abc import Iterator
from statistics import mean, stdev
from typing import Any

from zoo.cli.display import print_table


def print_analysis(document: dict[str, Any]) -> None:
    seeds = document["seeds"]
    model = document["pattern"] or document["model"]
    print(f"{model} on {document['task']}, recipe {document['method']}")
    if document["guided"]:
        print(
            "This recipe steers towards a small network. It shows what the network can learn, "
            "not what plain AdamW finds; for that, train with --recipe paper."
        )
    columns = [dict(_evidence(seed)) for seed in seeds]
    labels = dict.fromkeys(label for column in columns for label in column)
    if labels:
        print()
        print_table(
            ["", *(f"seed {seed['seed']}" for seed in seeds)],
            ([label, *(column.get(label, "") for column in columns)] for label in labels),
        )
    _print_terms([seed for seed in seeds if seed["leading_terms"]])
    reasons: dict[str, dict[str, None]] = {}
    for seed in seeds:
        for name, reason in seed["skipped"].items():
            reasons.setdefault(reason, {})[name] = None
    print()
    for reason, names in reasons.items():
        print(f"Does not apply ({', '.join(names)}): {reason}")
    for seed in seeds:
        for name, words in seed["words"].items():
            if words not in seed["verdict"]:
                print(f"\nSeed {seed['seed']}, {name}. {words}")
    print(f"\nFigures and analysis.json: {document['analysis_dir']}\n")
    for seed in seeds:
        print(f"Seed {seed['seed']}. {seed['verdict']}")


def _evidence(seed: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for title, prefix in (("after pruning", "pruned_"), ("minimal", "")):
        if seed[f"{prefix}hidden_units"] is not None:
            hidden, memory, forget, output = (
                seed[f"{prefix}{kind}_units"] for kind in ("hidden", "memory", "forget", "output")
            )
            yield f"{title}: hidden (memory, forget)", f"{hidden} ({memory}, {forget})"
            yield f"{title}: output units", str(output)
    decays, recovered = seed["decays"] or [], seed["recovered"] or {}
    memory, forget = seed["pruned_memory_units"], seed["pruned_forget_units"]
    numbers = {
        "output change from pruning": seed["pruning_error"],
        "output change from reduction": seed["reduction_error"],
        "1 − λ, worst memory unit": 1 - decays[memory - 1] if memory else None,
        "λ, worst forget unit": decays[-forget] if forget else None,
        "Score KV": seed["score_kv"],
        "Score Q": seed["score_q"],
        "polynomial distance": seed["polynomial_distance"],
        "output error against the task's layer": seed["output_error"],
        "the same at ten times the length": seed["long_output_error"],
        "recovered layer against the network": recovered.get("error"),
        "recovered W_V against the task's": recovered.get("value_error"),
        "recovered W_KᵀW_Q against the task's": recovered.get("key_query_error"),
        "probe, state to key-values (1 − R²)": seed["probe_kv"],
        "probe, state to queries (1 − R²)": seed["probe_q"],
    }
    yield from ((label, f"{x:.2g}") for label, x in numbers.items() if x is not None)
    if seed["spectral_radius"] is not None:
        yield "spectral radius", f"{seed['spectral_radius']:.6g}"
    for name, fit in (seed["algorithm"] or {"r2": {}})["r2"].items():
        yield f"R² of the rule {name}", f"{fit:.3f}"
    for name, score in (seed["kept"] or {"scores": {}})["scores"].items():
        yield f"probe from {name}", f"{score:.2f}"
    for name, found in (seed["baseline_agreement"] or {}).items():
        if (cosine := found["sensitivity_cosine"]) is not None:
            text = f"{found['prediction_error']:.2g}, {cosine:.3f}"
            yield f"{name}: distance, sensitivity cosine", text


def _print_terms(seeds: list[dict[str, Any]]) -> None:
    """The leading terms over the seeds, if those share one attention layer."""
    found: dict[tuple[str, float], list[float]] = {}
    for seed in seeds:
        for term in seed["leading_terms"]:
            found.setdefault((term["term"], term["reference"]), []).append(term["coefficient"])
    if not found or len({reference for _, reference in found} - {0}) > 1:
        return

    def spread(values: list[float]) -> str:
        return f"{mean(values):.5f}" + (f" ± {stdev(values):.1g}" if len(values) > 1 else "")

    rows = [[term, spread(xs), f"{theirs:.5f}", len(xs)] for (term, theirs), xs in found.items()]
    rows.append(["norm of the rest", spread([seed["rest_norm"] for seed in seeds]), 0, len(seeds)])
    print()
    print_table(["leading terms of output 1", "network, ± s.d.", "attention layer", "seeds"], rows)
