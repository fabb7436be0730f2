"""What a run from an earlier release lacks. Nothing else knows how older runs differ."""

from typing import Any

# Options whose default is not what runs had before the option existed, with the value that they had.
_LAYER_OPTIONS: dict[str, dict[str, Any]] = {"mlstm": {"multiple_of": 1}}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """A `run.json` with every option that its model needs to be built as it was."""
    model = record["model"]
    for layer in model.get("layers", ()):
        if layer.get("package") == "gated-rnn-zoo":
            for name, value in _LAYER_OPTIONS.get(layer["name"], {}).items():
                model["options"].setdefault(f"{layer['name']}.{name}", value)
    return record
