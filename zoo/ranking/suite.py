"""The suite: its skills, and what is the same for every layer.

The baselines' results hold for one `VERSION`. Raise it with any change that could move a score.
"""

from zoo.ranking.skill import Curve, Skill, points

VERSION = 3

BACKBONE = {"norm": True, "skip": True, "mlp_ratio": 2, "tie": False, "dropout": 0.0}
DEPTH = 2

PARAMETERS, TOLERANCE = 16_000, 0.15
"""The size without embedding and readout, and the share by which a matched size may miss."""

STATE_LENGTH = 64
"""The number of tokens after which a card counts the state, since a cache grows."""

SEEDS = 5
"""How many seeds are scored."""

SEARCH_SEED = 999_999
"""The seed that chooses the learning rate. It is never scored."""

PROBE = Skill("probe", "", "mqar", {"vocab_size": 16, "length": 48, "pairs": 4}, 1, 1)
"""Never trained. A layer's size and its fingerprint are taken on this task's inputs."""


def _tracking(name: str, description: str, group: str, steps: int, eigenvalues: bool) -> Skill:
    return Skill(
        name,
        description,
        "word-problem",
        {"group": group, "length": 16},
        steps=steps,
        batch_size=32,
        eval_options={"length": 256},
        curve=Curve(
            unit="length",
            points=points([*range(0, 32, 4), *range(32, 257, 16)], lambda i: i + 1),
            trained=16,
            scored=(32, 256),
            phrase="tracks {} tokens at 90%",
        ),
        analysis="automaton",
        eigenvalues=eigenvalues,
    )


# They start to train in this order, and cards list them in it.
SKILLS = (
    Skill(
        "recall",
        "close the innermost open bracket",
        "dyck",
        {"length": 32, "depth": 6},
        steps=300,
        batch_size=16,
        eval_options={"length": 64, "min_length": 64},
        curve=Curve(
            unit="brackets",
            points=points(range(0, 61, 4), lambda i: i + 1),
            trained=32,
            scored=(16, 64),
            phrase="holds {} brackets at 90%",
        ),
    ),
    Skill(
        "regression",
        "linear regression in context",
        "icl-functions",
        {"size": 5, "points": 16},
        steps=600,
        batch_size=32,
        curve=Curve(
            unit="examples seen",
            points=points(range(17), lambda i: i),
            trained=15,
            scored=(5, 15),
            phrase="does with 15 examples what least squares does with {}",
            trivial="zero",
            best="least-squares",
        ),
        analysis="algorithm",
    ),
    _tracking("parity", "keep a running sum modulo 2", "Z2", 1000, eigenvalues=True),
    _tracking("group", "keep a running product in S3", "S3", 1500, eigenvalues=False),
)
