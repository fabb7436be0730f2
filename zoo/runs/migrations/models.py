"""The models of formats 1 and 2, as today's."""

from collections.abc import Callable
from typing import Any

RETIRED: dict[str, Callable[..., Any]] = {}
"""By the name that `upgrade_model` gives it, each factory that only stored runs use."""


def upgrade_model(model: dict[str, Any]) -> dict[str, Any]:
    """The `model` of an older `run.json`, with today's names and every option that it needs."""
    for layer in model.get("layers", ()):
        if layer["name"] == "mlstm" and layer.get("package") == "gated-rnn-zoo":
            model["options"].setdefault("mlstm.multiple_of", 1)
    return model


def upgrade_arrays(arrays: dict[str, Any], old_model: dict[str, Any]) -> dict[str, Any]:
    """The arrays of an older checkpoint of that model, under today's names."""
    return arrays
