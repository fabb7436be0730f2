"""How well the skills predict published language models, beside two trivial predictors."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from zoo.ranking import suite
from zoo.ranking.leaderboard import Row, results_in
from zoo.ranking.published import (
    APPEARED,
    HELD_OUT,
    MEASURES,
    ORDERINGS,
    STUDIES,
    Measure,
    Ordering,
    Study,
)
from zoo.ranking.significance import Difference, difference_in_words, differences
from zoo.report.tables import Table

GROUPS = NEW, DESIGN, OTHER = ("with a new layer", "guided the design", "other older layers")

_OUTCOMES = {"better": "agrees", "unclear": "unclear", "worse": "disagrees"}


class Pair(NamedTuple):
    """Two layers that every study with both puts in this order, by a clear gap in all or not."""

    better: str
    worse: str
    is_clear: bool


def published(study: Study, measure: Measure) -> dict[str, float]:
    """By label, on a scale on which more is better."""
    figures = {label: pair[MEASURES.index(measure)] for label, pair in study.figures.items()}
    return {label: measure.goodness(x) for label, x in figures.items() if x is not None}


def agreed_pairs(measure: Measure) -> list[Pair]:
    gaps = defaultdict[tuple[str, str], list[float]](list)
    for study in STUDIES:
        values = published(study, measure)
        for one, other in permutations(values, 2):
            gaps[one, other].append(values[one] - values[other])
    return [Pair(*pair, min(x) >= measure.clear) for pair, x in gaps.items() if min(x) > 0]


def group_of(pair: Pair, measure: Measure) -> str:
    guides = [x.worse for x in ORDERINGS if (x.better, x.skill) == (pair.better, measure.skill)]
    if pair.worse in guides or (None in guides and "attention" not in pair.worse):
        return DESIGN
    return NEW if pair.better in HELD_OUT or pair.worse in HELD_OUT else OTHER


def markdown(rows: Sequence[Row]) -> str:
    shares, correlations, misses = tables(rows)
    parts = ["## Orderings\n", shares.markdown(), "## Whole tables\n", correlations.markdown()]
    return "\n".join([*parts, "## The misses\n", misses.markdown()] if misses.rows else parts)


def tables(rows: Sequence[Row]) -> tuple[Table, Table, Table]:
    """The shares of orderings that are right, the rank correlations, and the clear misses."""
    states = {row.label: row.size.state_size for row in rows}
    shares, correlations, misses = [], [], []
    for measure, skill in ((x, y) for x in MEASURES for y in suite.SKILLS if y.name == x.skill):
        seeds = {label: x.scores(skill.curve) for label, x in results_in(rows, skill).items()}
        means = {label: fmean(x) for label, x in seeds.items()}
        predictors = (means, states, APPEARED)
        pairs = [x for x in agreed_pairs(measure) if x.better in seeds and x.worse in seeds]
        verdicts = {x: differences([(seeds[x.better], seeds[x.worse])])[0].verdict for x in pairs}
        for group in GROUPS:
            among = [x for x in pairs if group_of(x, measure) == group]
            clear, found = [x for x in among if x.is_clear], [verdicts[x] for x in among]
            tested = ", ".join(str(found.count(x)) for x in ("better", "unclear", "worse"))
            cells = [f"{len(among)} ({len(clear)})"]
            cells += [f"{_right(among, by)} ({_right(clear, by)})" for by in predictors]
            shares.append([measure.name, group, *cells, tested])
        for study in STUDIES:
            if values := {k: x for k, x in published(study, measure).items() if k in seeds}:
                each = [_spearman(values, by) for by in predictors]
                source = f"{study.name}, arXiv {study.arxiv}"
                correlations.append([measure.name, source, study.scale, str(len(values)), *each])
        wrong = [x for x in pairs if verdicts[x] == "worse" and group_of(x, measure) == NEW]
        for better in dict.fromkeys(x.better for x in wrong):
            worse = ", ".join(x.worse for x in wrong if x.better == better)
            misses.append([measure.name, better, worse])
    return (
        Table(
            "The share of the published orderings that each predictor gets right; in brackets, of "
            "those with a clear gap. The last column counts the orderings that the card's test "
            "confirms, leaves unclear and contradicts, each pair alone at 5%.",
            ["measure", "pairs", "count", "card", "state", "date", "tested"],
            shares,
        ),
        Table(
            "Spearman's rank correlation of each predictor with each table.",
            ["measure", "table", "scale", "layers", "card", "state", "date"],
            correlations,
        ),
        Table(
            "The orderings with a new layer that the card's test contradicts.",
            ["measure", "this layer", "is published above these, and is below them on the card"],
            misses,
        ),
    )


def _right(pairs: Sequence[Pair], predictor: dict[str, Any]) -> str:
    """A tie counts as half right."""
    signs = [np.sign(predictor[x.better] - predictor[x.worse]) for x in pairs]
    return f"{(1 + fmean(signs)) / 2:.0%}" if pairs else "–"


def _spearman(values: dict[str, float], predictor: dict[str, Any]) -> str:
    from scipy.stats import spearmanr  # Slow to import.

    if len(values) < 3:
        return "–"
    found: Any = spearmanr(list(values.values()), [predictor[label] for label in values])
    return f"{found.statistic:z.2f}".replace("-", "−")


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
