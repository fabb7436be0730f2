"""The suite: its skills, and what is the same for every layer.

The baselines' results hold for one `VERSION`. Raise it with any change that could move a score.
"""

from zoo.ranking.skill import Curve, Skill, points

VERSION = 3

BACKBONE = {"norm": True, "skip": True, "mlp_ratio": 2, "canon": 4, "tie": False, "dropout": 0.0}
DEPTH = 2

PARAMETERS, TOLERANCE = 16_000, 0.15
"""The size without embedding and readout, and the share by which a matched size may miss."""

STATE_LENGTH = 64
"""The number of tokens after which a card counts the state, since a cache grows."""

SEEDS = 5
"""How many seeds are scored."""

SEARCH_SEEDS = (999_999, 999_998, 999_997)
"""The first searches for the learning rate, and the others confirm it. They are never scored."""

SOLVED_LOSS = 0.001
"""A default learning rate with a lower validation loss is kept, since noise would rank the rest."""

PROBE = Skill("probe", "", "growing-recall", {"length": 48}, 1, 1)
"""Never trained. A layer's size and its fingerprint are taken on this task's inputs."""

# All token tasks train at one length, and are scored at two, so that a layer compiles few times.
_TRAINED, _LONGER, _LONGEST = 48, 144, 768
_BATCH_SIZE = 16


def _settings(eval_size: int) -> dict[str, float]:
    # Some layers mark recurrence parameters, which must not earn them a learning rate of their own.
    return {"recurrent_lr": 1.0, "eval_size": eval_size}


def _tracking(name: str, description: str, options: dict[str, str], steps: int) -> Skill:
    return Skill(
        name,
        description,
        "running-product",
        options | {"length": _TRAINED},
        steps=steps,
        batch_size=_BATCH_SIZE,
        settings=_settings(32_768),
        eval_options={"length": _LONGEST},
        curve=Curve(
            unit="length",
            points=points(
                [*range(0, 48, 4), *range(48, 192, 16), *range(192, 769, 48)], lambda i: i + 1
            ),
            trained=_TRAINED,
            scored=(_TRAINED, _LONGEST),
            phrase="tracks {} tokens at 90%",
        ),
        analysis="automaton",
        eigenvalues=name == "parity",
    )


# They start to train in this order, and cards list them in it.
SKILLS = (
    Skill(
        "recall",
        "give the value that came with a key, as the pairs pile up",
        "growing-recall",
        {"length": _TRAINED},
        steps=1500,
        batch_size=_BATCH_SIZE,
        settings=_settings(16_384),
        eval_options={"length": _LONGER},
        curve=Curve(
            unit="pairs",
            points=points(range(0, 49, 2), lambda write: write + 1),
            trained=16,
            scored=(4, 48),
            phrase="holds {} pairs at 90%",
        ),
        analysis="attention",
    ),
    Skill(
        "overwrite",
        "give a key's latest value, when three writes in four replace one",
        "growing-recall",
        {"length": _TRAINED, "overwrites": 3},
        steps=1500,
        batch_size=_BATCH_SIZE,
        settings=_settings(16_384),
        eval_options={"length": _LONGER},
        curve=Curve(
            unit="keys",
            # The first three keys take a round each, and every later one four.
            points=points([0, 1, 2, *range(3, 48, 4)], lambda i: min(i + 1, (i + 13) // 4)),
            trained=7,
            scored=(4, 14),
            phrase="keeps {} keys current at 90%",
        ),
    ),
    Skill(
        "selection",
        "keep 8 values through a long run of distractors",
        "flip-flop",
        {"length": _TRAINED},
        steps=1000,
        batch_size=_BATCH_SIZE,
        settings=_settings(16_384),
        eval_options={"length": _LONGEST, "writes": 0},
        curve=Curve(
            unit="distractors",
            points=points([8, 12, 16, 24, *range(32, 257, 16)], lambda write: write - 7),
            trained=8,
            scored=(0, 248),
            phrase="ignores {} distractors at 90%",
        ),
    ),
    Skill(
        "hops",
        "follow a name to its key, and that key to its value",
        "two-hops",
        {"length": _TRAINED},
        steps=2000,
        batch_size=_BATCH_SIZE,
        settings=_settings(32_768),
        eval_options={"length": _LONGER},
        curve=Curve(
            unit="links",
            # The first of a round's 9 answers takes a single hop, and is left out.
            points={links: range(9 * links - 8, 9 * links) for links in range(1, 13)},
            trained=4,
            scored=(2, 12),
            phrase="follows {} links at 90%",
        ),
    ),
    Skill(
        "language",
        "predict a Markov chain that is new in every sequence",
        "markov",
        {"length": _TRAINED},
        steps=1500,
        batch_size=_BATCH_SIZE,
        settings=_settings(32_768),
        eval_options={"length": _LONGER},
        curve=Curve(
            unit="tokens seen",
            points=points(range(0, _LONGER + 1, 8), lambda i: i + 1),
            trained=_TRAINED,
            scored=(16, _LONGER),
            phrase="like Bayes after {} tokens",
            best="bayes",
        ),
    ),
    Skill(
        "regression",
        "linear regression in context, in 6 dimensions",
        "icl-functions",
        {"size": 6, "points": 16},
        steps=1200,
        batch_size=24,
        settings=_settings(16_384),
        curve=Curve(
            unit="examples seen",
            points=points(range(17), lambda i: i),
            trained=15,
            scored=(3, 15),
            phrase="like least squares on {} examples",
            trivial="zero",
            best="least-squares",
        ),
        analysis="algorithm",
    ),
    _tracking("parity", "keep a running sum modulo 2", {"group": "Z2"}, 600),
    _tracking(
        "group",
        "keep a running product of swaps in S3",
        {"group": "S3", "generators": "swaps"},
        1200,
    ),
)
