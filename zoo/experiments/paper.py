"""The experiments of Zucchet et al. 2023, arXiv 2309.01775."""

from functools import partial
from typing import Any

from zoo.experiments import experiment
from zoo.experiments.experiment import Experiment, analysis_table
from zoo.report.comparisons import PARAMETERS, against, setting, side_by_side

LRUS = ["lru-out", "lru-inout", "lru-mlp", "lru-inout-mlp"]
GATED = ["gated-rnn", "gated-rnn-dense", "gated-rnn-mlp"]
TEACHER, REGRESSION = "teacher-student", "icl-regression"


def _sweep(models: list[str], task: str, **keywords: Any) -> dict[str, Any]:
    return {"models": models, "tasks": task, **keywords}


def _widths(task: str, widths: list[int], **keywords: Any) -> dict[str, Any]:
    return _sweep(["gated-rnn"], task, model_options={"hidden_size": widths}, seeds=2, **keywords)


_STUDENT = _sweep(["gated-rnn"], TEACHER, analyze=True)
_SIZE_SIX = {"task_options": {"size": 6}, "steps": 3000}
_DOUBLED_VARIANCE = {"eval_options": {"weight_scale": 2.0}}
# The paper's networks have neither. That is the default of all these models but `lstm` and `gru`.
_PLAIN = {"norm": False, "skip": False}

_UNITS = ["pruned_hidden_units", "pruned_output_units", "memory_units", "forget_units"]
_MATCH = ["score_kv", "score_q", "polynomial_distance", "is_attention"]
_identification = partial(analysis_table, keys=_UNITS + _MATCH)
_loss_by_width = partial(against, x=setting("hidden_size"), metric="loss")

PAPER = {
    "table1": Experiment(
        finding="The student identifies the teacher, with 10 memory and 4 forget units of 100.",
        minutes=4,
        sweeps=[_STUDENT | {"recipe": "fast", "seeds": 8}],
        paper={"seeds": 1},
        figure=experiment.unit_counts,
        table=_identification,
    ),
    "table1-adamw": Experiment(
        finding="The same under plain AdamW for 200,000 steps, with weak and strong weight decay.",
        minutes=18,
        sweeps=[_STUDENT | {"recipe": "paper", "steps": 200_000, "weight_decay": [1e-4, 0.1]}],
        paper={},
        figure=experiment.unit_counts,
        table=_identification,
    ),
    "pruning": Experiment(
        finding="Under the full protocol, pruning removes 86 of 100 hidden and 87 output units.",
        minutes=90,
        sweeps=[_STUDENT | {"recipe": "paper", "optimizer": ["adamw", "adam"]}],
        paper={},
        figure=experiment.live_units,
        table=_identification,
    ),
    "figure2": Experiment(
        finding="The pruned, sorted weights show the construction's blocks.",
        minutes=2,
        sweeps=[_STUDENT | {"recipe": "fast"}],
        paper={},
        figure=experiment.weight_matrices,
    ),
    "figure3a": Experiment(
        finding="At d = 4, loss falls to zero near twice the 14 units needed.",
        minutes=2,
        sweeps=[_widths(TEACHER, [8, 12, 14, 20, 28, 40], steps=15_000)],
        figure=partial(_loss_by_width, marked=14),
    ),
    "figure3b": Experiment(
        finding="The same at d = 12 and rank 6, where 42 units are needed.",
        minutes=3,
        sweeps=[
            _widths(
                TEACHER, [24, 42, 64, 84, 112], task_options={"size": 12, "rank": 6}, steps=20_000
            )
        ],
        figure=partial(_loss_by_width, marked=42),
    ),
    "figure3c": Experiment(
        finding="On regression, loss minus gd falls to zero near the low-rank size, 9 + 3.",
        minutes=1,
        sweeps=[_widths(REGRESSION, [6, 9, 12, 16, 24], steps=15_000)],
        figure=partial(_loss_by_width, minus="gd", marked=12),
    ),
    "figure4a": Experiment(
        finding="At d = 6, gated RNNs fit best and input gates help; MLP gates, LSTM and GRU lag.",
        minutes=4,
        sweeps=[
            _sweep(
                [*GATED, "lru-out", "lru-inout", "lru-inout-mlp", "lstm", "gru"],
                TEACHER,
                model_options=_PLAIN | {"hidden_size": 64, "layers": [1, 2]},
                seeds=2,
                **_SIZE_SIX,
            )
        ],
        figure=side_by_side,
    ),
    "figure4b": Experiment(
        finding="At doubled variance, large nonlinear models beat gd, GRU most; MLP gates hurt.",
        minutes=5,
        sweeps=[
            _sweep(
                [*GATED, *LRUS, "lstm", "gru"],
                REGRESSION,
                model_options=_PLAIN | {"layers": 1},
                seeds=3,
                **_DOUBLED_VARIANCE,
            )
        ],
        figure=side_by_side,
    ),
    "figure6": Experiment(
        finding="Figures 4a and 4b against parameter count, for all LRU variants.",
        minutes=4,
        sweeps=[
            _sweep(LRUS, TEACHER, model_options={"hidden_size": [16, 32, 64]}, **_SIZE_SIX),
            _sweep(
                LRUS, REGRESSION, model_options={"hidden_size": [16, 32, 48]}, **_DOUBLED_VARIANCE
            ),
        ],
        figure=partial(against, x=PARAMETERS, metric="loss"),
    ),
    "table2": Experiment(
        finding="Output 1 of the regression RNN has three terms, x_j² y_1, each near η*.",
        minutes=2,
        sweeps=[
            _sweep(["gated-rnn"], REGRESSION, recipe="fast", seeds=4, analyze=True),
            _sweep(["gated-rnn"], REGRESSION, recipe="paper", analyze=True),
        ],
        figure=experiment.leading_terms,
        table=partial(analysis_table, keys=["pruned_hidden_units", "leading_terms", "rest_norm"]),
    ),
    "recall": Experiment(
        finding="Side gating solves recall as attention does; in-out gating finds another way.",
        minutes=1,
        sweeps=[
            _sweep(["gated-rnn", "gated-rnn-side"], "associative-recall", seeds=3, analyze=True)
        ],
        figure=experiment.probe_errors,
        table=partial(
            analysis_table,
            keys=["pruned_hidden_units", "pruned_memory_units", "score_kv", "probe_kv"],
        ),
    ),
    "ablation": Experiment(
        finding="GLU against MLP gates on regression, under AdamW and under SOAP.",
        minutes=1,
        sweeps=[
            _sweep(["lru-inout", "lru-inout-mlp"], REGRESSION, optimizer=["adamw", "soap"], seeds=3)
        ],
        figure=side_by_side,
    ),
}
