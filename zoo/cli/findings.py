"""Print what `zoo analyze` found."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import mean, stdev
from typing import Any

from zoo.cli.display import print_table


def print_analysis(document: dict[str, Any]) -> None:
    """Print an `analysis.json`: tables over the seeds, what was skipped, and the verdicts."""
    seeds = document["seeds"]
    model = document["pattern"] or document["model"]
    print(f"{model} on {document['task']}, recipe {document['method']}")
    if document["guided"]:
        print(
            "This recipe steers towards a small network. It shows what the network can learn, "
            "not what plain AdamW finds; for that, train with --recipe paper."
        )
    columns = [dict(_measurements(seed)) for seed in seeds]
    labels = dict.fromkeys(label for column in columns for label in column)
    if labels:
        print()
        print_table(
            ["", *(f"seed {seed['seed']}" for seed in seeds)],
            ([label, *(column.get(label, "") for column in columns)] for label in labels),
        )
    _print_leading_terms([seed for seed in seeds if seed["leading_terms"]])
    print()
    skipped = dict.fromkeys(item for seed in seeds for item in seed["skipped"].items())
    for reason in dict.fromkeys(reason for _, reason in skipped):
        names = ", ".join(name for name, why in skipped if why == reason)
        print(f"Does not apply ({names}): {reason}")
    for seed in seeds:
        for name, words in seed["words"].items():
            if words not in seed["verdict"]:
                print(f"\nSeed {seed['seed']}, {name}. {words}")
    print(f"\nFigures and analysis.json: {document['analysis_dir']}\n")
    for seed in seeds:
        print(f"Seed {seed['seed']}. {seed['verdict']}")


def _measurements(seed: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for title, prefix in (("after pruning", "pruned_"), ("minimal", "")):
        hidden, memory, forget, output = (
            seed[f"{prefix}{kind}_units"] for kind in ("hidden", "memory", "forget", "output")
        )
        if hidden is not None:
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
    for name, r2 in (seed["algorithm"] or {}).get("r2", {}).items():
        yield f"R² of the rule {name}", f"{r2:.3f}"
    for name, score in (seed["kept"] or {}).get("scores", {}).items():
        yield f"probe from {name}", f"{score:.2f}"
    for name, agreement in (seed["baseline_agreement"] or {}).items():
        distance, cosine = agreement["prediction_error"], agreement["sensitivity_cosine"]
        if cosine is not None:
            yield f"{name}: distance, sensitivity cosine", f"{distance:.2g}, {cosine:.3f}"


def _print_leading_terms(seeds: list[dict[str, Any]]) -> None:
    """Average the polynomials' leading terms over the seeds, if those share one attention layer."""
    terms = defaultdict(list)
    for seed in seeds:
        for term in seed["leading_terms"]:
            terms[term["term"], term["reference"]].append(term["coefficient"])
    if not terms or len({exact for _, exact in terms} - {0}) > 1:
        return

    def average(values: list[float]) -> str:
        return f"{mean(values):.5f}" + (f" ± {stdev(values):.1g}" if len(values) > 1 else "")

    rows = [[term, average(xs), f"{exact:.5f}", len(xs)] for (term, exact), xs in terms.items()]
    rows.append(["norm of the rest", average([seed["rest_norm"] for seed in seeds]), 0, len(seeds)])
    print()
    print_table(["leading terms of output 1", "network, ± s.d.", "attention layer", "seeds"], rows)
