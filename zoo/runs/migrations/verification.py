"""Testing a user's code against a run whose checkpoints have no fingerprint of its outputs."""

import math
import warnings
from collections.abc import Callable, Sequence

from zoo.errors import WAY_OUT, ZooError
from zoo.registry.provenance import IN_MEMORY
from zoo.runs.schema import Record


def verify_older_run(
    record: Record, edited: Sequence[str], rescore: Callable[[int], float | None] | None
) -> None:
    """Refuse such a run unless its model's files are unchanged and it gives its stored score.

    Args:
        record: Any run. A newer one is tested by its fingerprints, and passes here.
        edited: The model's files that have changed.
        rescore: Gives a seed's held-out loss, or `None` if its final checkpoint is missing.
    """
    if record.library is not None or not (record.model.code_digest or record.task.code_digest):
        return
    if edited:
        raise ZooError(
            f"{' and '.join(edited)} changed after this run was made, and it stored no outputs by "
            f"which to test the model. {WAY_OUT}"
        )
    if rescore is None:
        if IN_MEMORY in (record.model.code or ()):
            warnings.warn(
                "this run stored no outputs by which to test the code that you gave. "
                "zoo.evaluate tests it by the stored score.",
                stacklevel=3,
            )
        return
    for result in record.result.seeds:
        then = result.eval.get("loss")
        now = None if then is None else rescore(result.seed)
        if then is None or now is None:
            continue
        if not math.isclose(now, then, rel_tol=1e-2, abs_tol=1e-6):
            raise ZooError(
                f"this run's held-out loss was {then:.4g} and is now {now:.4g}, so its code is not "
                f"what trained it. {WAY_OUT}"
            )
        return
