"""The skills, seeds, folder and checked lengths of a card or a comparison."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo._validation import MAX_INTEGER, Integer, parse
from zoo.errors import ZooError, require_choice
from zoo.ranking import suite
from zoo.ranking.skill import Skill
from zoo.registry import TASKS
from zoo.registry.pattern import Pattern, canonical
from zoo.runs.directory import slug
from zoo.task import sequence_length
from zoo.testing import LENGTHS
from zoo.training.job import outline


def choose_skills(names: Sequence[str] | None) -> list[Skill]:
    """The skills of these names in the suite's order, or all."""
    if not names:
        return list(suite.SKILLS)
    wanted = [canonical(str(name)) for name in ([names] if isinstance(names, str) else names)]
    for name in wanted:
        require_choice("skill", name, (skill.name for skill in suite.SKILLS))
    return [skill for skill in suite.SKILLS if skill.name in wanted]


def choose_seeds(first: Any, count: int) -> range:
    first = parse(Integer, first, "seed")
    if not 0 <= first <= MAX_INTEGER // 2:
        raise ZooError(f"seed must be between 0 and {MAX_INTEGER // 2}, got {first}.")
    seeds = range(first, first + count)
    if taken := [seed for seed in suite.SEARCH_SEEDS if seed in seeds]:
        raise ZooError(
            f"seed {taken[0]} chooses the learning rate, so it is never scored. "
            "Start from another seed."
        )
    return seeds


def default_folder(layer: Any, options: Mapping[str, Any]) -> Path:
    words = [*Pattern.of(layer).labels, *(f"{name}-{value}" for name, value in options.items())]
    return Path("runs", f"rank-{slug('-'.join(words))}")


def lengths_to_check(skills: Iterable[Skill]) -> set[int]:
    """A short length, and every one at which these skills train or score a layer."""
    lengths = {min(LENGTHS)}
    for skill in skills:
        task = TASKS.get(skill.task)
        for options in (skill.options, {**skill.options, **skill.eval_options}):
            lengths.add(sequence_length(outline(task, task.resolve(options))))
    return lengths
