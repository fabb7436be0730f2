"""How many held-out sequences of a generated task were also drawn in training."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from zoo.recipe import Recipe
from zoo.task import Example, Task
from zoo.training.batches import training_examples

# While nothing has shown, the search ends once a share of 1% would have shown three times, or
# after so many sequences.
_ENOUGH, _MOST_IN_VAIN = 300, 2**17


def sequences(batch: Example) -> Iterator[bytes]:
    """The inputs of each sequence that is scored, up to its last scored position."""
    scored = np.asarray(batch.weights) != 0
    ends = scored.shape[1] - scored[:, ::-1].argmax(1)
    for inputs, end, counts in zip(np.asarray(batch.inputs), ends, scored.any(1), strict=True):
        if counts:
            yield inputs[:end].tobytes()


def repeated_share(
    held_out: Iterable[int], task: Task, seed: int, recipe: Recipe, steps: int
) -> float:
    """The share of these sequences, given by their `hash`, that the seed's first steps drew.

    The training data is drawn again, and is never kept.
    """
    unseen = Counter(held_out)
    total, repeats, drawn = unseen.total(), 0, 0
    for batch, done in training_examples(task, seed, recipe, steps):
        repeats += sum(unseen.pop(hash(sequence), 0) for sequence in sequences(batch))
        drawn += len(batch.weights)
        if not unseen or (not repeats and (total * done >= _ENOUGH or drawn >= _MOST_IN_VAIN)):
            break
    return repeats / total
