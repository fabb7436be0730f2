"""How groups stand to each other: which settings tell them apart, and which rate is best."""

from collections.abc import Sequence
from typing import Any

from zoo.report.groups import TASK, Group, bucket, by_task
from zoo.training.identity import without_rate
from zoo.training.rates import Merit, at_edge, best_rate, merit

STAGE_SETTINGS = ("optimizer", "lr", "batch_size", "weight_decay")
RUN_SETTINGS = ("stop_at", "eval_size", "initial", "library")
CODE_SETTINGS = {"model": "code_digest", "task": f"{TASK}code_digest"}


def find_swept(groups: Sequence[Group]) -> None:
    """Set each group's `swept`."""
    departures = {group: _departures(group) for group in groups}
    for own in by_task(groups).values():
        # Models have their own options and rates, but a score means little without these.
        shared = [
            name
            for name in _varied([departures[group] for group in own])
            if name.startswith(TASK) or name in RUN_SETTINGS
        ]
        for peers in bucket(own, lambda group: group.name).values():
            names = [*_varied([departures[group] for group in peers]), *shared]
            for group in peers:
                values = group.every_setting
                group.swept = {name: values[name] for name in names if values.get(name) is not None}


def _departures(group: Group) -> dict[str, Any]:
    """The settings that tell it from others. An option that a run lacks is at its default."""
    model, task = group.identity["model"], group.identity["task"]
    shown = ("recipe", "steps", "precision", *STAGE_SETTINGS, *CODE_SETTINGS.values())
    return (
        {k: v for k, v in model["options"].items() if not (group.layers and k == "pattern")}
        | {TASK + name: value for name, value in task["options"].items()}
        | group.identity["recipe"]["stages"][0]
        | {name: group.settings.get(name) for name in shown}
        | {name: group.identity.get(name) for name in ("scan", *RUN_SETTINGS)}
    )


def _varied(departures: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that vary, without those that merely follow from the recipe or the optimiser."""

    def variants(*names: str) -> int:
        return len({repr([own.get(name) for name in names]) for own in departures})

    names = dict.fromkeys(name for own in departures for name in own)
    cause = "recipe" if variants("recipe") > 1 else "optimizer"
    return [
        name
        for name in names
        if variants(name) > 1
        and (
            name in (cause, *CODE_SETTINGS.values(), *RUN_SETTINGS)
            or name.startswith(TASK)
            or variants(cause, name) > variants(cause)
        )
    ]


def choose_rates(groups: Sequence[Group]) -> None:
    """Among groups that differ only in rate, set `tuned`, `chosen` and `at_edge`."""
    for rivals in bucket(groups, lambda group: without_rate(group.identity)).values():
        merits = {group: merit([trial.result for trial in group.trials]) for group in rivals}
        # Recipes may share their first rate and differ in a later stage's. The best speaks for it.
        leaders = {
            rate: min(own, key=merits.__getitem__)
            for rate, own in bucket(rivals, lambda group: group.settings["lr"]).items()
        }
        tried: dict[float, Merit] = {rate: merits[group] for rate, group in leaders.items()}
        best = leaders[best_rate(tried)]
        for group in rivals:
            group.tuned, group.chosen = len(rivals) > 1, group is best
        best.at_edge = bool(best.done) and at_edge(tried)
