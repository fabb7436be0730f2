"""A job: a model, a task, a recipe and seeds, with every name and option resolved."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import jax
from jaxtyping import PRNGKeyArray

from zoo.errors import ZooError, require_choice
from zoo.model import SequenceModel
from zoo.ops import ScanMethod, kernels, scan_method
from zoo.ops.dispatch import chosen_plugins
from zoo.recipe import SECOND_ORDER, Recipe, Stage
from zoo.registry import OPTIMIZERS, Entry, loading
from zoo.registry.data_file import DataFile
from zoo.task import Task
from zoo.training.batches import key_for
from zoo.training.building import at_once, blame, shapes_of, size_in_bytes
from zoo.training.lapack import unbatched_lapack
from zoo.training.optimizers import Optimizer
from zoo.training.validation import Target

Precision = Literal["highest", "high", "default"]

# A task with more holds data, which compiling its constructor would copy into the program.
_COMPILED_TASK_BYTES = 2**16


@dataclass(frozen=True)
class Footprint:
    """The size of a job's model, and an estimate of the memory that training one seed takes."""

    in_size: int
    out_size: int
    parameters: int
    state_size: int
    bytes: int


@dataclass(frozen=True, eq=False)
class Job:
    """All that decides a run's results.

    Attributes:
        optimizers: Those of the recipe's optimisers that are not built in, by name.
        eval_size: The number of scored positions in the held-out set, if not the usual one.
        initial: The digest of the identity of any run whose weights it starts from.
        kernels: As `zoo.ops.kernels` takes it. Like the device, it changes rounding alone.
    """

    model: Entry
    model_options: dict[str, Any]
    task: Entry
    task_options: dict[str, Any]
    recipe: Recipe
    seeds: tuple[int, ...]
    precision: str = "highest"
    scan: str = "auto"
    optimizers: Mapping[str, Entry] = field(default_factory=dict)
    stop_at: Target | None = None
    eval_size: int | None = None
    initial: str | None = None
    kernels: str = "auto"

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, get_args(Precision))
        require_choice("scan method", self.scan, get_args(ScanMethod))
        chosen_plugins(self.kernels)

    @contextmanager
    def settings(self, device: Any = None) -> Iterator[None]:
        """JAX as this job needs it, in this thread only and whatever the caller has set."""
        with (
            jax.default_matmul_precision(self.precision),
            jax.enable_x64(False),
            jax.threefry_partitionable(True),
            jax.default_device(device or jax.default_device.value),
            scan_method(self.scan),
            kernels(self.kernels),
            unbatched_lapack(),
        ):
            yield

    def build_task(self, seed: int) -> Task:
        key, large = key_for(seed, "task"), size_in_bytes(self.task_outline) > _COMPILED_TASK_BYTES
        task = self._task(key) if large else at_once(self._task, key)
        for file in self.task_options.values():
            if isinstance(file, DataFile) and file.is_edited:
                raise ZooError(f"{file} changed while this run was reading it.")
        return task

    def build_model(self, seed: int, task: Task) -> SequenceModel:
        return at_once(self._model, task.in_size, task.out_size, key_for(seed, "model"))

    def _task(self, key: PRNGKeyArray) -> Task:
        return self.task.build(key=key, options=self.task_options)

    def _model(self, in_size: int, out_size: int, key: PRNGKeyArray) -> SequenceModel:
        return self.model.build(in_size, out_size, key=key, options=self.model_options)

    def outline(self) -> tuple[SequenceModel, Task]:
        """The model and the task with shapes in place of their arrays."""
        task = self.task_outline
        with self.settings(), blame(str(self.model)):
            return shapes_of(lambda key: self._model(task.in_size, task.out_size, key)), task

    @functools.cached_property
    def task_outline(self) -> Task:
        """The task with shapes in place of its arrays."""
        with self.settings(), blame(str(self.task)):
            return shapes_of(self._task)

    def with_task_options(self, options: Mapping[str, Any]) -> "Job":
        return replace(self, task_options=self.task.resolve({**self.task_options, **options}))

    def at_rate(self, lr: float) -> "Job":
        stages = (
            s if s.optimizer == SECOND_ORDER else replace(s, lr=lr) for s in self.recipe.stages
        )
        return replace(self, recipe=replace(self.recipe, stages=tuple(stages)))

    def optimizer(self, stage: Stage) -> Optimizer | None:
        """The stage's optimiser, unless that is of second order."""
        if stage.optimizer == SECOND_ORDER:
            return None
        with loading.forbidden():
            return Optimizer.of(
                (self.optimizers.get(stage.optimizer) or OPTIMIZERS.get(stage.optimizer)).factory
            )

    @property
    def lr(self) -> float | None:
        """The first stage's peak rate, unless its optimiser has a rate of its own."""
        first = self.recipe.stages[0]
        own = self.optimizers.get(first.optimizer)
        return None if own and not Optimizer.of(own.factory).takes_rate else first.lr
