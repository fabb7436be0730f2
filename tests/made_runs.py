"""Run folders with given scores, for the tests of reports and figures."""

import json
from pathlib import Path

from zoo.runs.directory import RunDirectory, record_to_json

STORED = Path(__file__).parent / "stored" / "format-1" / "finished"


def score(accuracy, seed=0, chance=0.1, **more):
    scores = {"loss": 1 - accuracy, "accuracy": accuracy}
    result = {"seed": seed, "status": "done", "step": 20, "eval": scores, "validation": scores}
    baselines = {"chance": {"loss": 2.0, "accuracy": chance}}
    return result | {"baselines": baselines, "parameters": 117} | more


def make(path, *seeds, layer="mamba", lr=0.01, state=6, task=None, top=None, **options):
    """A run of the backbone, on a task of length 16."""
    record, seeds = record_to_json(RunDirectory(STORED).read()), list(seeds or [score(0.5)])
    record["migrated_from"] = None
    options, task = {"pattern": layer} | options, task or {}
    record["model"] |= {"name": "stack", "options": options, "changed": options, "code": {}}
    record["model"]["layers"] = [{"name": layer}]
    record["task"] |= {"name": "mqar", "options": {"length": 16} | task, "changed": task}
    record["recipe"]["stages"][0]["lr"], record["footprint"]["state_size"] = lr, state
    record["seeds"], record["result"]["seeds"] = [seed["seed"] for seed in seeds], seeds
    path.mkdir(parents=True, exist_ok=True)
    (path / "run.json").write_text(json.dumps(record | (top or {})))
    return path


def shift(run, accuracies):
    curve = [
        {"options": {"length": n}, "seeds": [score(accuracy, chance=1 / n)], "state_size": 2 * n}
        for n, accuracy in accuracies.items()
    ]
    document = {"task_options": {"length": list(accuracies)}, "curve": curve}
    (run / "shifted.json").write_text(json.dumps(document))


def lines(panel):
    """The points of each line that the legend names."""
    named = (line for line in panel.lines if not line.get_label().startswith("_"))
    return {line.get_label(): line.get_xydata().round(6).tolist() for line in named}
