"""Runs of older formats, brought to today's as they are read. No other part knows of them.

Files are left as they are until a run trains on. Even then its older checkpoints stay, so each
checkpoint states its own format, and `run.json` keeps what their migration needs.
"""

import copy
from collections.abc import Sequence
from typing import Any

from zoo.registry import OURS
from zoo.runs.migrations.models import RETIRED, upgrade_arrays, upgrade_model
from zoo.runs.schema import Record

__all__ = [
    "RETIRED",
    "analyses_to_repeat",
    "upgrade_checkpoint",
    "upgrade_record",
    "upgrade_shifted",
]

# Options whose default is not what runs had before they existed, with the value that those had.
_TASK_OPTIONS = {
    "arrays": {
        "inputs": "dtype",
        "targets": "dtype",
        "targets_per": "position",
        "overlap": "ignore",
    }
}


def upgrade_record(record: dict[str, Any], version: int) -> dict[str, Any]:
    """The contents of a `run.json` of that format, in today's."""
    if version >= 3:
        return record
    model, task = record["model"], record["task"]
    for component in (model, task):
        if component["package"] == OURS:
            component.setdefault("code", {})  # Format 1 has no digests, and built-ins need none.
    if task["package"] == OURS:
        task["options"] = _TASK_OPTIONS.get(task["name"], {}) | task["options"]
    for optimizer in record.get("optimizers", {}).values():
        optimizer["takes_lr"] = optimizer.pop("takes_rate")
    for stage in record["recipe"]["stages"]:
        if stage["warmup"] > 1:  # The learning rate rose throughout, to this share of its peak.
            stage |= {"lr": stage["lr"] / stage["warmup"], "warmup": 1}
        # Negative settings, which mean nothing, were not refused.
        stage |= {name: 0 for name, x in stage.items() if isinstance(x, int | float) and x < 0}
    return record | {"model": upgrade_model(copy.deepcopy(model)), "migrated_from": model}


def upgrade_checkpoint(
    arrays: dict[str, Any], metadata: dict[str, Any], record: Record
) -> dict[str, Any]:
    """The arrays of one of this run's checkpoints, or of its initial weights, in today's format."""
    if metadata.get("format_version", 2) >= 3 or record.migrated_from is None:
        return arrays
    arrays = upgrade_arrays(arrays, record.migrated_from)
    if "step" not in metadata:
        return arrays
    arrays.setdefault("tally.unscored", 0 * arrays["tally.diverged_at"])
    _, stage = record.recipe.stage_at(metadata["step"])
    if stage.optimizer.strip().lower() not in ("soap", "adamw", "adam", "sgd"):
        return arrays
    # These are now Optax chains, in which their state is the first.
    return {
        name.replace(".", ".0.", 1) if name.startswith("optimizer.") else name: array
        for name, array in arrays.items()
    }


def upgrade_shifted(shifted: dict[str, Any]) -> dict[str, Any]:
    """Of `shifted.json`, format 1 has one setting, and format 2 repeats its first one's seeds."""
    seeds = shifted.pop("seeds", ())
    return {"curve": [{"options": shifted["task_options"], "seeds": seeds}]} | shifted


def analyses_to_repeat(document: dict[str, Any], names: Sequence[str]) -> list[str]:
    """Those of `names` that an `analysis.json` holds without saying which checkpoint they describe.

    New findings cannot be merged with these, so `zoo analyze --only` computes them again.
    """
    if all("checkpoint" in entry for entry in document["seeds"]):
        return []
    return [name for name in names if document.get("only") is None or name in document["only"]]
