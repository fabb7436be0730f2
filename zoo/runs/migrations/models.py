"""The models of formats 1 and 2, as today's.

In those formats a model could differ from the layer of its name. Most of those networks are today's
layers with some options; the rest are in `retired.py`.
"""

import re
from functools import partial
from typing import Any

from zoo.registry import OURS

RETIRED = {
    "gla-v1": "zoo.runs.migrations.retired:gla",
    "deltanet-v1": "zoo.runs.migrations.retired:deltanet",
    "gated-deltanet-v1": "zoo.runs.migrations.retired:gated_deltanet",
    "mamba2-v1": "zoo.runs.migrations.retired:mamba2",
    "rg-lru-v1": "zoo.runs.migrations.retired:rg_lru",
}
"""The path of each factory that only stored runs use. Importing one imports JAX."""

_MODEL_NAMES = {"lru": "lru-out"} | {name.removesuffix("-v1"): name for name in RETIRED}

# The options that make today's model the old one.
_ADDED_OPTIONS = {"mamba": {"init": "gaussian"}, "s5": {"blocks": 1, "glu": False}}

# Today's defaults where they differ from the old ones. A run's label lists what departs from them.
_DEEP = {"layers": 2, "norm": True, "skip": True}
_NEW_DEFAULTS = {
    "elman": _DEEP,
    "gru": _DEEP,
    "lstm": _DEEP,
    "mamba": _DEEP | {"hidden_size": 64, "init": "uniform"},
    "s5": {"output_gate": "none", "state_size": None, "blocks": None, "glu": True},
}


def upgrade_model(model: dict[str, Any]) -> dict[str, Any]:
    """The `model` of an older `run.json`, with today's names and every option that it needs."""
    options, changed = model["options"], model.setdefault("changed", {})
    if model["package"] == OURS:
        name = model["name"]
        model["name"] = _MODEL_NAMES.get(name, name)
        options |= _ADDED_OPTIONS.get(name, {})
        for option, default in _NEW_DEFAULTS.get(name, {}).items():
            changed[option] = options[option]
            if options[option] == default:
                del changed[option]
    if model["package"] == "zoo-mingru":
        # Its models had a GLU after each layer by default, which format 1 does not record.
        changed["output_gate"] = options.setdefault("output_gate", "glu")
    layers = _built_in_layers(model)
    if "mlstm" in layers:
        options.setdefault("mlstm.multiple_of", 1)
    if "linear-attention" in layers:
        _rename_linear_attention(model)
    return model


def upgrade_arrays(arrays: dict[str, Any], old_model: dict[str, Any]) -> dict[str, Any]:
    """The arrays of an older checkpoint of that model, under today's names.

    The layers `lru` and `s5` held their recurrence in a module of its own. The order of the leaves
    is the same, so an optimiser's state that is not stored by path needs no change.
    """
    layers = _built_in_layers(old_model)
    if not layers:
        return arrays
    blocks_per_layer = 2 if old_model["options"].get("mlp_ratio") else 1

    def flatten(match: re.Match[str]) -> str:
        layer = layers[int(match["block"]) // blocks_per_layer % len(layers)]
        return match["layer"] if layer in ("lru", "s5") else match[0]

    nested = re.compile(r"(?P<layer>blocks\.(?P<block>\d+)\.layer\.recurrence\.)recurrence\.")
    return {nested.sub(flatten, name, count=1): array for name, array in arrays.items()}


def _built_in_layers(model: dict[str, Any]) -> list[str | None]:
    """The name of each layer of the model's pattern, or `None` for one that is not built in."""
    return [x["name"] if x.get("package") == OURS else None for x in model.get("layers", ())]


def _rename_linear_attention(model: dict[str, Any]) -> None:
    """Call that layer `linear-mha`: in the list of layers, the pattern and `LAYER.OPTION`."""
    rename = partial(re.sub, r"(^|\+)linear-attention(?=$|\+|\.\w+$)", r"\1linear-mha")
    pattern = "+".join(layer["name"] for layer in model["layers"])
    patterns = [name for name, value in model["options"].items() if value == pattern]
    for layer in model["layers"]:
        layer["name"] = rename(layer["name"])
    for part in ("options", "changed"):
        model[part] = {
            rename(name): rename(value) if name in patterns else value
            for name, value in model[part].items()
        }
