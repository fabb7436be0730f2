"""`zoo.rank`: from a layer to its card."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import asdict
from pathlib import Path
from typing import Any

from zoo._validation import MAX_INTEGER, Integer, parse
from zoo.errors import ZooError
from zoo.experiments.sweeping import Sweeper
from zoo.ranking import leaderboard, suite
from zoo.ranking.candidate import Candidate, SpeedTest
from zoo.ranking.card import page
from zoo.ranking.results import describe
from zoo.ranking.training import Finding, SkillRuns, analyze_best, train_suite
from zoo.registry import loading
from zoo.registry.pattern import Pattern
from zoo.registry.provenance import one_version
from zoo.runs.directory import slug
from zoo.runs.files import check_outputs, to_json, write_outputs
from zoo.runs.migrations.outputs import adopt_card
from zoo.training.devices import select_devices

_PAGE, _JSON = "card.html", "card.json"


@one_version()
def rank(
    layer: Any,
    *,
    model_options: Mapping[str, Any] | None = None,
    quick: bool = False,
    seed: int = 0,
    out: str | Path | None = None,
    **execution: Any,
) -> dict[str, Any]:
    """Check a layer, train it on the suite of skills, and rank it among the baseline layers.

    Finished runs are reused, so a second call continues where the first was stopped, and a whole
    card builds on a quick one.

    Example:
        ```python
        card = zoo.rank("mine.py:Mine", quick=True)
        card["skills"]["recall"]["score"]
        ```

    Args:
        layer: A name or path, several joined by `+`, a factory, or a list of those.
        model_options: The layer's options, or the backbone's gates.
        quick: Train one seed at each skill's easiest difficulty, and compare it with the
            baselines' results under the same conditions.
        seed: The first seed. The baselines' is 0.
        out: The folder of the runs, `card.json` and `card.html`; `runs/rank-NAME` by default.
        **execution: `device`, `workers`, `cluster` and `progress`, as for `run_sweep`.

    Returns:
        The contents of `card.json`.
    """
    seed, options = parse(Integer, seed, "seed"), model_options or {}
    if not 0 <= seed <= MAX_INTEGER // 2:
        raise ZooError(f"seed must be between 0 and {MAX_INTEGER // 2}, got {seed}.")
    device = select_devices("auto" if execution.get("cluster") else execution.get("device", "auto"))
    candidate = Candidate.matched(layer, options)
    name = "-".join([*Pattern.of(layer).labels, *(f"{k}-{v}" for k, v in options.items())])
    folder = Path(out or Path("runs", f"rank-{slug(name)}")).expanduser()
    adopt_card(folder)
    check_outputs(folder, (_PAGE, _JSON))
    # One card is of one version of the layer, however its file is edited meanwhile.
    with loading.pinned(), closing(Sweeper(folder, **execution)) as sweeper:
        candidate.check()
        skills = train_suite(candidate, sweeper, quick=quick, first_seed=seed)
        with ThreadPoolExecutor(1) as thread:  # The analyses leave a core free to compile on.
            speed_test = thread.submit(copy_context().run, SpeedTest, candidate, device[0])
            findings = analyze_best(candidate, sweeper, skills)
    rows = leaderboard.read_rows()
    card = {
        "layer": candidate.name,
        "label": leaderboard.label_of(candidate.name, options),
        "suite": suite.VERSION,
        "quick": quick,
        **asdict(candidate.size),
        "speed": speed_test.result().relative_speed(),
        "skills": {k: _skill_to_json(skills[k], findings.get(k), rows, quick) for k in skills},
        "page": str(folder / _PAGE),
    }
    html = page(card, skills, findings, rows)
    write_outputs(folder, {_PAGE: html, _JSON: to_json(card, indent=2) + "\n"})
    return card


def _skill_to_json(
    runs: SkillRuns, finding: Finding | None, rows: list[leaderboard.Row], quick: bool
) -> dict[str, Any]:
    """docs/ranking.md defines each key."""
    result, baselines = runs.result(), leaderboard.results_in(rows, runs.skill.name, quick=quick)
    content = {
        "score": result.score,
        "spread": list(result.spread) if result.spread else None,
        "seeds": result.seeds,
        "grades": result.scores,
        "rank": result.rank(baselines),
        "of": len(baselines) + 1,
        "ties": result.ties(baselines),
        "lr": result.lr,
        "rates": {f"{lr:g}": score for lr, score in result.validation.items()},
        "searched": {f"{lr:g}": scores for lr, scores in result.validation_by_seed.items()},
        "at_edge": result.at_edge,
        "trained": result.in_distribution,
        "improving": result.improving,
        "diverged": result.diverged,
        "words": describe(runs.skill, result),
        "algorithm": finding.words if finding else None,
    }
    if result.always_diverged:
        content |= dict.fromkeys(("score", "spread", "rank", "ties", "lr"))
    return content
