"""Conformance checks for the authors of plugins. `zoo check NAME` runs the same ones."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from zoo.errors import ZooError
from zoo.model import SequenceModel
from zoo.registry import LAYERS, MODELS, TASKS, Entry, Factory
from zoo.runs.checkpoint import Checkpoint
from zoo.task import baselines, is_finite, reference, validate_example, with_rows
from zoo.training.batches import draw, held_out
from zoo.training.building import at_once, blame, shapes_of
from zoo.training.compiling import run_once
from zoo.training.examples import count_fault, value_fault
from zoo.training.lapack import unbatched_lapack
from zoo.training.losses import position_metrics

__all__ = ["check_layer", "check_model", "check_task"]

_LENGTH, _SPLIT, _WIDTH = 13, 2, 16
_SIZES = {"model": (5, 3), "layer": (_WIDTH,), "task": ()}


def check_model(model: str | Factory, in_size: int = 5, out_size: int = 3, **options: Any) -> None:
    """Raise an `AssertionError` that lists each way in which a model breaks its contract."""
    entry = MODELS.get(model)
    _raise_any(entry, run_checks(entry, options, (in_size, out_size)))


def check_layer(layer: str | Factory, width: int = _WIDTH, **options: Any) -> None:
    """Raise an `AssertionError` that lists each way in which a layer breaks its contract."""
    entry = LAYERS.get(layer)
    _raise_any(entry, run_checks(entry, options, (width,)))


def check_task(task: str | Factory, **options: Any) -> None:
    """Raise an `AssertionError` that lists each way in which a task breaks its contract."""
    entry = TASKS.get(task)
    _raise_any(entry, run_checks(entry, options))


def run_checks(
    entry: Entry, options: Mapping[str, Any], sizes: tuple[int, ...] | None = None
) -> dict[str, str | None]:
    """What is wrong, or `None`, for each check. If the first fails, the others cannot run."""
    resolved, sizes = entry.resolve(options), sizes or _SIZES[entry.kind]
    if resolved.get("tie") is True:
        sizes = sizes[:1] * len(sizes)

    def build(key: PRNGKeyArray) -> Any:
        return entry.build(*sizes, key=key, options=resolved)

    if options:
        try:
            shapes_of(build)
        except ZooError:
            raise  # Options that the factory refuses are bad input, not a broken contract.
        except Exception:
            pass  # The first check says what is wrong.
    suite = _TaskChecks(build) if entry.kind == "task" else _ModelChecks(build, sizes[0], sizes[-1])
    problems: dict[str, str | None] = {}
    for title, check in suite.checks().items():
        try:
            with jax.default_matmul_precision("highest"), unbatched_lapack(), blame("it"):
                problems[title] = check()
        except ZooError as error:
            problems[title] = str(error).removeprefix("it: ")
        if next(iter(problems.values())):
            break
    return problems


def failures(problems: Mapping[str, str | None]) -> str:
    """A line for each check that failed."""
    return "\n".join(f"- {title}: {problem}" for title, problem in problems.items() if problem)


def _raise_any(entry: Entry, problems: Mapping[str, str | None]) -> None:
    if lines := failures(problems):
        raise AssertionError(f"{entry} breaks its contract:\n{lines}")


def _differ(first: Any, second: Any, tolerance: float = 1e-4) -> bool:
    """Whether any array differs by more than that share of its largest entry."""

    def arrays(tree: Any) -> list[np.ndarray]:
        return [np.asarray(x, complex) for x in Checkpoint.of({"": tree}, {}).arrays.values()]

    pairs = zip(arrays(first), arrays(second), strict=True)
    return not all(
        np.allclose(a, b, rtol=0, atol=tolerance * np.nan_to_num(np.abs(a)).max(initial=0) + 1e-30)
        for a, b in pairs
    )


def _named(tree: Any, is_bad: Callable[[Any], Any]) -> str:
    leaves = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_inexact_array))
    return ", ".join(jax.tree_util.keystr(path)[1:] for path, leaf in leaves if is_bad(leaf))


class _ModelChecks:
    def __init__(self, build: Callable[[Any], SequenceModel], in_size: int, out_size: int) -> None:
        self.build, self.out_size = build, out_size
        self.batch = np.random.default_rng(0).normal(size=(2, _LENGTH, in_size)).astype(np.float32)
        self.xs = self.batch[0]
        self.scan = run_once(lambda model, state, xs: model.scan(state, xs))

    def checks(self) -> dict[str, Callable[[], str | None]]:
        return {
            "shapes under jit": self.shapes,
            "real leaves": self.real_leaves,
            "causality": self.causality,
            "split scans": self.split_scans,
            "vmap": self.vmap,
            "finite gradients": self.gradients,
            "save and load": self.save_and_load,
        }

    def run(self, model: SequenceModel, xs: Any) -> Any:
        return self.scan(model, model.init_state(), xs)[1]

    def shapes(self) -> str | None:
        # Noise on every weight, so that one that starts at zero hides no fault.
        rng = np.random.default_rng(1)

        def shake(leaf: Any) -> Any:
            noise = 0.02 * rng.normal(size=np.shape(leaf))
            return jnp.asarray(leaf + noise, leaf.dtype) if eqx.is_inexact_array(leaf) else leaf

        shapes_of(self.build)
        self.model = jax.tree.map(shake, jax.device_get(at_once(self.build, jax.random.key(0))))
        result = self.scan(self.model, start := self.model.init_state(), self.xs)
        if not isinstance(result, tuple) or len(result) != 2:
            return "scan must return the pair (state, outputs)."
        self.state, self.ys = result
        if (shape := getattr(self.ys, "shape", None)) != (expected := (_LENGTH, self.out_size)):
            return (
                f"scan must return (state, outputs), with outputs of shape {expected}, not {shape}."
            )
        before, after = (jax.tree.map(np.shape, state) for state in (start, self.state))
        if before != after:
            return f"scan returns a state of shapes {after}, but init_state() has {before}."
        return None if np.isfinite(self.ys).all() else "the outputs are not finite."

    def real_leaves(self) -> str | None:
        if names := _named(self.model, np.iscomplexobj):
            return f"{names} is complex. Keep its real and imaginary parts as two real arrays."
        leaves = [leaf for leaf in jax.tree.leaves(self.model) if eqx.is_array(leaf)]
        if any(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in leaves):
            return "a weight has less than 32 bits. Keep it in float32 and cast it in scan."
        return None if _named(self.model, lambda _: True) else "there is no array to train."

    def causality(self) -> str | None:
        for position in range(_LENGTH - 1, 0, -1):
            changed = self.xs.copy()
            changed[position] += 1
            if _differ(self.ys[:position], np.asarray(self.run(self.model, changed))[:position]):
                return f"changing the input at position {position} changes an earlier output."
        return None

    def split_scans(self) -> str | None:
        state, outputs = self.scan(self.model, self.model.init_state(), self.xs[:_SPLIT])
        parts = [outputs]
        for position in range(_SPLIT, _LENGTH):
            state, outputs = self.scan(self.model, state, self.xs[position : position + 1])
            parts.append(outputs)
        if _differ(self.ys, np.concatenate(parts), 1e-3):
            return (
                "scanning a sequence in pieces gives other outputs than scanning it whole. scan "
                "must start from the state it is given, and return all that later outputs need."
            )
        if _differ(self.state, state, 1e-3):
            return "scanning in pieces ends in another state than scanning the sequence whole."
        return None

    def vmap(self) -> str | None:
        together = run_once(lambda model, batch: jax.vmap(model)(batch))(self.model, self.batch)
        if _differ(np.stack([self.run(self.model, xs) for xs in self.batch]), together, 1e-3):
            return "jax.vmap(model) gives other outputs than one sequence at a time."
        return None

    def gradients(self) -> str | None:
        gradient = run_once(eqx.filter_grad(lambda model, xs: jnp.square(model(xs)).mean()))
        for inputs, xs in (("random", self.xs), ("zero", 0 * self.xs)):
            if names := _named(gradient(self.model, xs), lambda g: not np.isfinite(g).all()):
                return f"on {inputs} inputs, the gradient of {names} is not finite."
        if not _named(gradient(self.model, self.xs), np.any):
            return "every gradient is zero, so training would change nothing."
        return None

    def save_and_load(self) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            Checkpoint.of({"model": self.model}, {}).save(path := Path(folder, "model.safetensors"))
            loaded = Checkpoint.read(path).restore("model", shapes_of(self.build, seed=1))
        if _differ(self.ys, self.run(loaded, self.xs), 1e-6):
            return (
                "a saved and loaded model gives other outputs. Only arrays are saved, so anything "
                "drawn at random must be an array field, not a number, a closure or a static field."
            )
        return None


class _TaskChecks:
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self.build = build

    def checks(self) -> dict[str, Callable[[], str | None]]:
        return {
            "shapes under jit": self.shapes,
            "values": self.values,
            "keys": self.keys,
            "scored suffix": lambda: count_fault(self.task, self.batch),
            "ids": self.ids,
            "splits": self.splits,
            "baselines and reference": self.predictors,
        }

    def draw(self, task: Any, seed: int) -> Any:
        # A new function each time, so that the task's Python code runs again.
        sample = run_once(lambda key: jax.vmap(task.sample)(jax.random.split(key, 32)))
        return jax.device_get(sample(jax.random.key(seed)))

    def shapes(self) -> None:
        self.task = at_once(self.build, jax.random.key(0))
        validate_example(self.task, jax.eval_shape(self.task.sample, jax.random.key(0)))
        self.batch = self.draw(self.task, 1)

    def values(self) -> str | None:
        if not self.batch.weights.any():
            return "all weights are 0, so nothing is scored: some must be positive."
        return value_fault(self.task, self.batch)

    def keys(self) -> str | None:
        if _differ(self.batch, self.draw(at_once(self.build, jax.random.key(0)), 1), 0):
            return "the same keys give other examples. All randomness must come from the keys."
        if (self.batch.inputs == self.batch.inputs[0]).all():
            return "every key gives the same inputs. Draw them from the key that sample is given."
        return None

    def ids(self) -> str | None:
        compact = run_once(draw)(self.task, jax.random.key(1), len(self.batch.weights))
        if _differ(with_rows(self.task, self.batch), compact, 1e-5):
            return "sample_ids must give the example of sample, with ids in place of one-hot rows."
        return None

    def splits(self) -> str | None:
        if not is_finite(self.task):
            return None
        for split in ("validation", "test"):
            batch = next(held_out(self.task, jax.random.key(0), split, 1))
            validate_example(self.task, jax.tree.map(lambda x: x[0], batch))
            if fault := value_fault(self.task, batch):
                return f"in the {split} split, {fault}"
        return None

    def predictors(self) -> str | None:
        named = {
            f"baseline '{name}'": predictor for name, predictor in baselines(self.task).items()
        }
        if (layer := reference(self.task)) is not None:
            named["reference()"] = layer
        example = with_rows(self.task, jax.tree.map(lambda x: x[0], self.batch))
        for name, predictor in named.items():
            outputs = run_once(lambda xs, predictor=predictor: predictor(xs))(example.inputs)
            if outputs.shape != (expected := (len(example.inputs), self.task.out_size)):
                return f"{name} must return shape {expected}, not {outputs.shape}."
            metrics, _ = run_once(position_metrics)(self.task, outputs, example)
            if not np.isfinite(metrics["loss"]).all():
                return f"the loss of {name} is not finite."
        return None
