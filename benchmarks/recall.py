"""One training step at the published size of `mqar`: 8,192 tokens, length 64 and 4 pairs."""

from collections.abc import Iterator
from importlib import import_module

from jaxtyping import PRNGKeyArray

import zoo
from benchmarks.layers import KEY, installed
from benchmarks.race import Row, race, with_and_without_kernels
from benchmarks.training import compiled_step
from zoo.task import with_one_hot
from zoo.training import Stage
from zoo.training.batches import draw
from zoo_tasks.mqar import MultiQueryRecall

SETTING = {"vocab_size": 8192, "length": 64, "pairs": 4}
STAGE = Stage("adamw", 3000, batch_size=64, lr=3e-3)


class OneHotRecall(MultiQueryRecall):
    """The same examples as one-hot vectors, with a readout at every position."""

    def sample(self, key: PRNGKeyArray) -> zoo.Example:
        return with_one_hot(self, super().sample(key))


def recall() -> Iterator[Row]:
    task, one_hot = (zoo.create_task(kind, key=KEY, **SETTING) for kind in ("mqar", OneHotRecall))
    model = zoo.create_model("deltanet", task.in_size, task.out_size, key=KEY, tie=True)
    contenders = with_and_without_kernels(lambda name: compiled_step(name, model, task, STAGE, 4))
    with zoo.ops.kernels("reference"):
        name = "zoo without kernels, on one-hot vectors"
        contenders.append(compiled_step(name, model, one_hot, STAGE, 1))
    if installed("torch"):
        batch = draw(task, KEY, STAGE.batch_size)
        contenders.append(import_module("benchmarks.torch_peers").recall_loop(model, batch))
    yield from race("deltanet training step on mqar", contenders, rounds=5)
