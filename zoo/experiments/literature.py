"""Other papers' experiments at sizes that fit two cores, and what those papers report."""

from functools import partial
from typing import Any

from zoo.experiments.experiment import Experiment, Published, scaled_accuracies
from zoo.report.comparisons import STATE_SIZE, against, against_position, side_by_side

WORDS, ARITHMETIC = "word-problem", "modular-arithmetic"


def _words(**options: Any) -> dict[str, Any]:
    return {"tasks": WORDS, "task_options": {"scored": "last", "min_length": 2} | options}


# With only the last position scored, a model learns from the few short examples. On lengths up to
# 40 that can take the papers' 100,000 steps, and on lengths up to 12 it takes a few thousand.
_PARITY = _words(group="Z2", length=12)
_TWO_PARITIES = _words(group="Z2", min_length=3, length=[12, 40])
_SUMS = {"tasks": ARITHMETIC, "task_options": {"length": 12}, "steps": 4000}
# A walk of 12 steps seldom goes round the cycle, so a counter would solve it.
_CYCLE = _words(group="Z5", generators="steps", length=40)


def _scored_up_to(length: int) -> dict[str, Any]:
    return {"eval_options": {"min_length": 41, "length": length}, "eval_size": 1024, "seeds": 3}


def _both_signs(layer: str, task: dict[str, Any], **options: Any) -> dict[str, Any]:
    own = {"hidden_size": 32, "negative": [False, True]} | options
    return task | _scored_up_to(256) | {"layers": layer, "model_options": own}


def _regular(layer: str, lr: float, **options: Any) -> list[dict[str, Any]]:
    own = _scored_up_to(500) | {"layers": layer, "model_options": options, "lr": lr}
    return [task | own for task in (_PARITY, _CYCLE, _SUMS)]


def _recall(layer: str, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "layers": f"conv+{layer}",
        "tasks": "mqar",
        "model_options": {"hidden_size": [12, 20, 32]} | options,
        "task_options": {"vocab_size": 64, "length": 32, "pairs": 8},
        "steps": 2000,
        "lr": [3e-3, 1e-2],
        "eval_size": 8192,
        "seeds": 3,
    }


# Scaled accuracy without and with negative eigenvalues, as the median seed and the best.
_GRAZZI = {
    (WORDS, "mamba"): ("0 (0)", "1 (1)"),
    (WORDS, "deltanet"): ("0.010 (0.017)", "0.999 (1)"),
    (ARITHMETIC, "mamba"): ("0.066 (0.095)", "0.214 (0.241)"),
    (ARITHMETIC, "deltanet"): ("0.214 (0.314)", "0.826 (0.971)"),
}
_ZOOLOGY = {
    "deltanet": "0.79 at 9 kB, 0.96 at 34 kB",
    "gated-deltanet": "0.89 at 17 kB, 0.99 at 67 kB",
    "rwkv7": "0.82 at 17 kB",
    "gla": "0.77 at 18 kB, 0.95 at 68 kB",
    "mamba2": "0.69 at 16 kB, 0.83 at 65 kB",
}
_BARE = {"layers": 1, "hidden_size": 32, "heads": 4, "expand": 1, "conv_size": 0, "gated": False}

LITERATURE = {
    "negative-eigenvalues": Experiment(
        finding="Grazzi et al.: with negative eigenvalues, DeltaNet and Mamba extrapolate parity.",
        minutes=10,
        sweeps=[
            _both_signs("deltanet", _TWO_PARITIES, layers=1, heads=4, conv_size=0, mlp_ratio=2),
            _both_signs("mamba", _TWO_PARITIES, layers=1, state_size=4),
            _both_signs("deltanet", _SUMS, mlp_ratio=2),
            _both_signs("mamba", _SUMS, state_size=4),
        ],
        paper={"steps": 100_000, "batch_size": 1024, "weight_decay": 0.1},
        figure=scaled_accuracies,
        table=Published(
            [
                ({"task": task, "pattern": layer, f"{layer}.negative": negative}, text)
                for (task, layer), texts in _GRAZZI.items()
                for negative, text in zip((False, True), texts, strict=True)
            ],
            metric="scaled_accuracy",
        ),
    ),
    "deltaproduct": Experiment(
        finding="Siems et al.: one layer learns S3 only with two steps and negative eigenvalues.",
        minutes=4,
        sweeps=[
            {
                "layers": "deltaproduct",
                "tasks": WORDS,
                "model_options": _BARE
                | {"mlp_ratio": 2, "steps": [1, 2], "negative": [False, True]},
                "task_options": {"length": 32},
                "eval_options": {"length": 256},
                "eval_size": 65_536,
                "seeds": 3,
            },
        ],
        paper={"steps": 4900, "batch_size": 2048},
        figure=against_position,
        table=Published(
            [
                ({"deltaproduct.steps": 2, "deltaproduct.negative": True}, "learns"),
                ({"pattern": "deltaproduct"}, "does not learn"),
            ]
        ),
    ),
    "regular-languages": Experiment(
        finding="Delétang et al.: RNNs and LSTMs extrapolate regular tasks; attention does not.",
        minutes=11,
        sweeps=[
            *_regular("elman", lr=3e-3, layers=1, hidden_size=128),
            *_regular("lstm", lr=1e-2, layers=1, hidden_size=64),
            *_regular("attention", lr=3e-3, hidden_size=32, heads=2, mlp_ratio=2),
        ],
        paper={"steps": 1_000_000, "batch_size": 128, "lr": 1e-3, "seeds": 10},
        figure=side_by_side,
        table=Published(
            [
                ({"pattern": "attention", "task.group": "Z2"}, "(0.520)"),
                ({"pattern": "attention", "task.group": "Z5"}, "(0.619)"),
                ({"pattern": "attention", "task": ARITHMETIC}, "(0.242)"),
                ({"pattern": "elman"}, "(1.000)"),
                ({"pattern": "lstm"}, "(1.000)"),
            ]
        ),
    ),
    "recall-capacity": Experiment(
        finding="Zoology: recall grows with the state, and delta rules recall most for their size.",
        minutes=16,
        # A convolution comes first, so none of these layers has one of its own.
        sweeps=[
            _recall("deltanet", {"deltanet.conv_size": 0}),
            _recall("gated-deltanet", {"gated-deltanet.conv_size": 0, "expand": 1}),
            _recall("rwkv7", {}),
            _recall("gla", {"gla.conv_size": 0}),
            _recall("mamba2", {"mamba2.conv_size": 0, "expand": 1, "state_size": 8}),
        ],
        paper={"steps": 22_500, "batch_size": 256, "weight_decay": 0.1},
        figure=partial(against, x=STATE_SIZE),
        table=Published([({"pattern": f"conv+{name}"}, text) for name, text in _ZOOLOGY.items()]),
    ),
}
