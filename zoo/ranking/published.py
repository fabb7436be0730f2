"""The orderings on which published comparisons of large models agree, beside the rows' own."""

from collections.abc import Sequence
from typing import NamedTuple

from zoo.ranking import suite
from zoo.ranking.leaderboard import Row, results_in
from zoo.ranking.significance import Difference, difference_in_words, differences
from zoo.report.tables import Table


class Ordering(NamedTuple):
    """`better` is above `worse` by this `measure` in large models, for which `skill` stands."""

    better: str
    worse: str | None
    """`None` for every layer whose state does not grow."""
    measure: str
    skill: str


ORDERINGS = (
    Ordering("attention", None, "recall (SWDE, FDA)", "recall"),
    Ordering("gated-deltanet+attention", "gated-deltanet", "recall", "recall"),
    Ordering("mamba+attention", "mamba", "recall", "recall"),
    Ordering("deltanet", "mamba", "recall", "recall"),
    Ordering("gated-deltanet", "mamba2", "a needle in a long text", "selection"),
    Ordering("gated-deltanet", "deltanet", "perplexity", "language"),
    Ordering("gated-deltanet", "gla", "perplexity", "language"),
    Ordering("mamba3", "mamba2", "perplexity", "language"),
)

_OUTCOMES = {"better": "agrees", "unclear": "unclear", "worse": "disagrees"}


def orderings_table(rows: Sequence[Row]) -> Table:
    lines = [
        [
            f"{x.better} above {x.worse or 'every recurrent layer'}",
            x.measure,
            x.skill,
            *_ours(x, rows),
        ]
        for x in ORDERINGS
    ]
    title = (
        "Each published ordering beside ours. A difference has Welch's 95% interval, with Holm's "
        "correction over the layers of its line. Of several differences the least is shown."
    )
    return Table(title, ["published", "measured by", "skill", "difference", "here"], lines)


def _ours(ordering: Ordering, rows: Sequence[Row]) -> list[str]:
    scores = {
        label: result.scores(skill.curve)
        for skill in suite.SKILLS
        if skill.name == ordering.skill
        for label, result in results_in(rows, skill).items()
    }
    worse = (
        [ordering.worse] if ordering.worse else [x.label for x in rows if not x.size.state_grows]
    )
    worse = [label for label in worse if label in scores]
    if ordering.better not in scores or not worse:
        return ["–", "no rows yet"]
    found = differences([(scores[ordering.better], scores[label]) for label in worse])
    least = min(found, key=lambda difference: difference.mean)
    words = difference_in_words(least.mean, least.interval)
    if ordering.worse:
        return [words, _OUTCOMES[least.verdict]]
    return [words, _outcomes(dict(zip(worse, found, strict=True)))]


def _outcomes(found: dict[str, Difference]) -> str:
    agreed = sum(difference.verdict == "better" for difference in found.values())
    parts = [f"agrees for {agreed} of {len(found)}"]
    for verdict in ("unclear", "worse"):
        if labels := [label for label, x in found.items() if x.verdict == verdict]:
            parts.append(f"{_OUTCOMES[verdict]} for {', '.join(labels)}")
    return "; ".join(parts)
