"""The paper's experiments and the leaderboard, as data."""

from typing import Any

from zoo.experiments.experiment import Experiment

LRUS = ["lru", "lru-inout", "lru-mlp", "lru-inout-mlp"]
GATED = ["gated-rnn", "gated-rnn-dense", "gated-rnn-mlp"]
TEACHER, REGRESSION = "teacher-student", "icl-regression"


def _sweep(models: Any, task: Any, **settings: Any) -> dict[str, Any]:
    return {"models": models, "tasks": task, **settings}


def _widths(*widths: int) -> dict[str, Any]:
    return {"hidden_size": list(widths)}


_IDENTIFY = _sweep("gated-rnn", TEACHER, recipe="fast", seeds=8, analyze=True)
_SIX = {"task_options": {"size": 6}, "steps": 3000}
_SHIFT = {"eval_options": {"weight_scale": 2.0}}

PAPER = {
    "table1": Experiment(
        "The student identifies the teacher; pruning leaves 10 memory and 4 forget units of 100.",
        4,
        (_IDENTIFY,),
        figure="units",
        paper={"seeds": 1},
    ),
    "table1-adamw": Experiment(
        "The same claim under plain AdamW for 200,000 steps, with weak and with strong decay.",
        18,
        (
            _IDENTIFY
            | {"recipe": "paper", "seeds": 1, "steps": 200_000, "weight_decay": [1e-4, 0.1]},
        ),
        figure="units",
        paper={},
    ),
    "pruning": Experiment(
        "Under the whole protocol, 86 of 100 hidden and 87 of 100 output units prune away.",
        90,
        (_IDENTIFY | {"recipe": "paper", "seeds": 1, "optimizer": ["adamw", "adam"]},),
        figure="pruning",
        paper={},
    ),
    "figure2": Experiment(
        "The pruned, sorted weights show the construction's blocks.",
        2,
        (_IDENTIFY | {"seeds": 1},),
        figure="weights",
        paper={},
    ),
    "figure3a": Experiment(
        "At d = 4, loss falls to zero near twice the 14 units needed.",
        2,
        (
            _sweep(
                "gated-rnn",
                TEACHER,
                model_options=_widths(8, 12, 14, 20, 28, 40),
                steps=15000,
                seeds=2,
            ),
        ),
        x="hidden_size",
        needed=14,
    ),
    "figure3b": Experiment(
        "The same at d = 12 and rank 6, where 42 units are needed.",
        3,
        (
            _sweep(
                "gated-rnn",
                TEACHER,
                model_options=_widths(24, 42, 64, 84, 112),
                task_options={"size": 12, "rank": 6},
                steps=20000,
                seeds=2,
            ),
        ),
        x="hidden_size",
        needed=42,
    ),
    "figure3c": Experiment(
        "On regression, loss minus gd falls to zero near the low-rank size, 9 + 3.",
        1,
        (
            _sweep(
                "gated-rnn",
                REGRESSION,
                model_options=_widths(6, 9, 12, 16, 24),
                steps=15000,
                seeds=2,
            ),
        ),
        figure="excess",
        x="hidden_size",
        needed=12,
    ),
    "figure4a": Experiment(
        "At d = 6, gated RNNs fit best and lru-inout beats lru; MLP gates, LSTM and GRU fit badly.",
        4,
        (
            _sweep(
                [*GATED, "lru", "lru-inout", "lru-inout-mlp", "lstm", "gru"],
                TEACHER,
                model_options=_widths(64) | {"layers": [1, 2]},
                seeds=2,
                **_SIX,
            ),
        ),
    ),
    "figure4b": Experiment(
        "At doubled variance, large nonlinear models beat gd, GRU most; MLP gates hurt.",
        5,
        (_sweep([*GATED, *LRUS, "lstm", "gru"], REGRESSION, seeds=3, **_SHIFT),),
    ),
    "figure6": Experiment(
        "Figures 4a and 4b against parameter count, for all LRU variants.",
        4,
        (
            _sweep(LRUS, TEACHER, model_options=_widths(16, 32, 64), **_SIX),
            _sweep(LRUS, REGRESSION, model_options=_widths(16, 32, 48), **_SHIFT),
        ),
        x="parameters",
    ),
    "table2": Experiment(
        "Output 1 of the regression RNN has three terms, x_j² y_1, each near η*.",
        2,
        (
            _sweep("gated-rnn", REGRESSION, recipe="fast", seeds=4, analyze=True),
            _sweep("gated-rnn", REGRESSION, recipe="paper", analyze=True),
        ),
        figure="terms",
    ),
    "recall": Experiment(
        "Side gating solves recall with an attention-like algorithm; in-out gating finds another.",
        1,
        (_sweep(["gated-rnn", "gated-rnn-side"], "associative-recall", seeds=3, analyze=True),),
        figure="probes",
    ),
    "ablation": Experiment(
        "GLU against MLP gates on regression, under AdamW and under SOAP.",
        1,
        (_sweep(["lru-inout", "lru-inout-mlp"], REGRESSION, optimizer=["adamw", "soap"], seeds=3),),
    ),
    "leaderboard": Experiment(
        "Every registered model on three tasks, at 16,000 parameters and one budget.",
        17,
        tuple(
            _sweep(
                None,
                task,
                parameters=16_000,
                steps=1500,
                batch_size=32,
                seeds=2,
                task_options=options,
            )
            for task, options in (
                (REGRESSION, {}),
                ("mqar", {"vocab_size": 32, "length": 16, "pairs": 4}),
                ("selective-copy", {"length": 16, "tokens": 4}),
            )
        ),
        figure="leaderboard",
    ),
}
