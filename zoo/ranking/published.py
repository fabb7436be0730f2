"""What published comparisons of large models show, and which skill stands for which measure."""

import math
from collections.abc import Callable
from typing import NamedTuple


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


class Study(NamedTuple):
    """A published table in which one recipe trains many layers as language models.

    Attributes:
        figures: By the label of our nearest row: the perplexity, and the mean accuracy on recall
            tasks in real text, if the table has that.
    """

    name: str
    arxiv: str
    scale: str
    figures: dict[str, tuple[float, float | None]]


STUDIES = (
    Study(
        "DeltaNet",
        "2406.06484",
        "1.3B, 100B tokens",
        {
            "attention": (16.85, 41.8),
            "retnet": (18.64, 30.6),
            "mamba": (17.06, 27.6),
            "gla": (17.25, 37.4),
            "deltanet": (16.87, 34.7),
        },
    ),
    Study(
        "Gated DeltaNet",
        "2412.06464",
        "1.3B, 100B tokens",
        {
            "retnet": (19.08, 22.9),
            "hgrn2": (19.10, 20.1),
            "mamba": (17.92, 21.0),
            "deltanet": (17.71, 26.2),
            "mamba2": (16.56, 29.8),
            "gated-deltanet": (16.42, 30.6),
            "attention": (18.53, 37.0),
            "mamba+attention": (16.13, 37.3),
            "gated-deltanet+attention": (16.07, 39.0),
        },
    ),
    Study(
        "Titans",
        "2501.00663",
        "400M, 15B tokens",
        {
            "attention": (30.63, None),
            "retnet": (29.92, None),
            "hgrn2": (32.33, None),
            "gla": (27.96, None),
            "mamba": (29.22, None),
            "mamba2": (26.34, None),
            "deltanet": (27.69, None),
            "ttt": (26.11, None),
            "gated-deltanet": (25.47, None),
            "titans": (25.03, None),
            "mamba+attention": (25.32, None),
        },
    ),
    Study(
        "MoM",
        "2502.13685",
        "1.3B, 100B tokens",
        {
            "attention": (17.61, 37.31),
            "retnet": (18.18, 26.45),
            "hgrn2": (17.32, 27.13),
            "gla": (17.61, 31.93),
            "gsa": (16.69, 32.05),
            "gated-deltanet": (17.14, 32.30),
        },
    ),
    Study(
        "Comba",
        "2506.02475",
        "1.3B, 100B tokens",
        {
            "attention": (17.61, 37.31),
            "retnet": (18.18, 26.45),
            "gla": (17.61, 31.93),
            "mamba": (17.12, 27.70),
            "gated-deltanet": (17.14, 32.29),
            "comba": (16.01, 36.96),  # With d = 1 at the start, as ours has.
        },
    ),
    Study(
        "Mamba-3",
        "2603.15569",
        "1.5B, 100B tokens",
        {
            "attention": (10.51, 46.6),
            "gated-deltanet": (10.45, 35.8),
            "mamba2": (10.47, 35.2),
            "mamba3": (10.35, 35.1),
            "mamba3 -m rank=4": (10.24, 37.4),
        },
    ),
    Study(
        "Gated DeltaNet-2",
        "2605.22791",
        "1.3B, 100B tokens",
        {
            "mamba2": (16.79, 26.84),
            "gated-deltanet": (16.40, 28.09),
            "kda": (16.81, 28.67),
            "mamba3": (16.30, 27.03),
            "mamba3 -m rank=4": (16.45, 28.35),
            "gated-deltanet2": (15.90, 29.88),
            "attention": (19.22, 38.07),
        },
    ),
)


class Measure(NamedTuple):
    """One of a study's two figures, and the skill that is to predict it.

    Attributes:
        goodness: From the figure to a scale on which more is better.
        clear: The least gap on that scale that counts as clear.
    """

    name: str
    skill: str
    goodness: Callable[[float], float]
    clear: float


MEASURES = (
    Measure("perplexity", "language", lambda perplexity: -math.log(perplexity), math.log(1.02)),
    Measure("recall", "recall", lambda accuracy: accuracy, 2.0),
)

HELD_OUT = (
    *("retnet", "hgrn2", "gated-deltanet2", "comba", "gsa", "ttt", "titans", "m2rnn", "linoss"),
    "mamba3 -m rank=4",
)
"""The rows of layers that were written after the suite was frozen."""


APPEARED = {
    "attention": 1706,
    "retnet": 2307,
    "mamba": 2312,
    "gla": 2312,
    "hgrn2": 2404,
    "mamba2": 2405,
    "deltanet": 2406,
    "mamba+attention": 2406,
    "ttt": 2407,
    "gsa": 2409,
    "gated-deltanet": 2412,
    "gated-deltanet+attention": 2412,
    "titans": 2501,
    "comba": 2506,
    "kda": 2510,
    "mamba3": 2603,
    "mamba3 -m rank=4": 2603,
    "gated-deltanet2": 2605,
}
"""The year and month of each layer's paper, as its arXiv number begins."""
