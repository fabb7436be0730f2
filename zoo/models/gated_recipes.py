"""How the recipe `fast` trains the gated RNN on the paper's two tasks.

A penalty kills spare units, the network shrinks to the rest, and the penalty fades so that it
leaves no bias.
"""

from zoo.config import SECOND_ORDER, Recipe, Stage

WIDTHS = ("hidden_size", "gate_size")
"""These are tuned for the architecture at any width, not for an ablation of it."""


def _sparse(optimizer: str, steps: int, batch_size: int, **settings: float) -> Stage:
    return Stage(optimizer, steps, batch_size, warmup=0.02, recurrent_lr=10.0, **settings)


STUDENT = Recipe(
    "fast",
    (
        _sparse("adam", 10_000, 8, lr=3e-3, floor=0.1, penalty=3e-3, clip=100, shrink=1e-4),
        _sparse(
            "soap", 8000, 8, lr=3e-3, floor=0.03, penalty=3e-3, final_penalty=3e-4, shrink=3e-4
        ),
        _sparse("soap", 6940, 8, lr=1e-3, penalty=3e-4, final_penalty=1e-7, shrink=1e-4),
        Stage(SECOND_ORDER, 60, 40),
    ),
)

REGRESSION = Recipe(
    "fast",
    (
        _sparse("adam", 25_000, 64, lr=3e-3, floor=0.1, penalty=3e-4, shrink=1e-3),
        _sparse("adam", 15_000, 256, lr=1e-3, penalty=3e-4, final_penalty=1e-4, shrink=1e-3),
    ),
)
