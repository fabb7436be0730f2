"""`zoo.rank`: from a layer to its card."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from zoo.experiments.sweeping import Sweeper
from zoo.ranking import card, document, leaderboard, suite
from zoo.ranking.candidate import Candidate, refuse_options, spelled
from zoo.ranking.results import SkillResult
from zoo.ranking.selection import choose_seeds, choose_skills, default_folder, lengths_to_check
from zoo.ranking.skill import Skill
from zoo.ranking.training import Trial, drive
from zoo.registry import loading
from zoo.registry.provenance import one_version
from zoo.runs.migrations.outputs import adopt_card

_STEM = "card"


@one_version()
def rank(
    layer: Any,
    *,
    model_options: Mapping[str, Any] | None = None,
    quick: bool = False,
    skills: Sequence[str] | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    on_skill: Callable[[str], None] | None = None,
    **execution: Any,
) -> dict[str, Any]:
    """Check a layer, train it on the suite of skills, and rank it among the baseline layers.

    Finished runs are reused, so a second call continues where the first was stopped.

    Example:
        ```python
        card = zoo.rank("mine.py:Mine", quick=True, skills=["recall"])
        card["skills"]["recall"]["score"]
        ```

    Args:
        layer: A name or path, several joined by `+`, a factory, or a list of those.
        model_options: The layer's options, or the backbone's gates.
        quick: Train one seed of each skill, with no search for the learning rate.
        skills: The names of the skills to train, if not all.
        seed: The first seed. The baselines' is 0.
        out: The folder of the runs and of the card's files; `runs/rank-NAME` by default.
        on_skill: Called as each skill ends, with a line that gives its result.
        **execution: `device`, `workers`, `cluster` and `progress`, as for `run_sweep`.

    Returns:
        The contents of `card.json`.
    """
    chosen, options = choose_skills(skills), dict(model_options or {})
    seeds = choose_seeds(seed, 1 if quick else suite.SEEDS)
    refuse_options(options, ["layers", *suite.BACKBONE], "which is the same for every layer")
    folder = Path(out or default_folder(layer, options)).expanduser()
    adopt_card(folder)
    document.check_folder(folder, _STEM, chosen)
    ended: dict[Skill, SkillResult] = {}
    # One card is of one version of the layer, however its file is edited meanwhile.
    with loading.pinned(), closing(Sweeper(folder, curves=False, **execution)) as sweeper:
        sweeper.start()
        candidate = Candidate.matched(layer, options)
        # Each length is a compilation. The trainer tests causality at its own in any case.
        candidate.check(lengths_to_check([] if quick else chosen))
        rule = "lower if it diverges" if quick else "search"
        trials = [(x, Trial(candidate, x, seeds, rule, explain=not quick)) for x in chosen]
        for skill, result in drive(sweeper, trials):
            ended[skill] = result
            if on_skill:
                on_skill(f"{skill.name}: {result.in_words(skill.curve)}")
    results, rows = {skill: ended[skill] for skill in chosen}, leaderboard.read_rows()
    command = [
        "zoo",
        "rank",
        candidate.name,
        *(x for pair in spelled(options) for x in ("-m", pair)),
    ]
    if quick:
        command.append("--quick")
    if seeds[0]:
        command += ["--seed", str(seeds[0])]
    content = {
        "layer": candidate.name,
        "label": leaderboard.label_of(candidate.name, options),
        "suite": suite.VERSION,
        "quick": quick,
        **asdict(candidate.size),
        "optimizer": results[chosen[0]].optimizer,
        "eigenvalues": card.eigenvalues_to_json(results),
        "skills": {
            skill.name: card.skill_to_json(skill, result, leaderboard.results_in(rows, skill))
            | {"command": shlex.join([*command, "--skill", skill.name])}
            for skill, result in results.items()
        },
        "page": str(folder / f"{_STEM}.html"),
    }
    sections = card.sections(content, candidate.short_label, results, rows)
    document.write(folder, _STEM, content, card.summary(content), sections, pdf=not quick)
    return content
