"""The options that the record of a run from an earlier release lacks."""

from typing import Any

# Options whose default is not what runs had before they existed, with the value that those had.
_LAYER_OPTIONS: dict[str, dict[str, Any]] = {"mlstm": {"multiple_of": 1}}
_TASK_OPTIONS: dict[str, dict[str, Any]] = {
    "arrays": {
        "inputs": "dtype",
        "targets": "dtype",
        "targets_per": "position",
        "overlap": "ignore",
    }
}

_OURS = "gated-rnn-zoo"


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A `run.json` with every option that its model and task need to be built as they were."""
    model, task = record["model"], record["task"]
    for layer in model.get("layers", ()):
        if layer.get("package") == _OURS:
            for name, value in _LAYER_OPTIONS.get(layer["name"], {}).items():
                model["options"].setdefault(f"{layer['name']}.{name}", value)
    if task["package"] == _OURS:
        task["options"] = _TASK_OPTIONS.get(task["name"], {}) | task["options"]
    return record
