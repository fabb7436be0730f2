"""A sweep, and its expansion into runs."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zoo.api import plan
from zoo.errors import ZooError, require_positive, suggest
from zoo.model import parameter_count
from zoo.options import convert, option_key
from zoo.registry import MODELS, TASKS, Entry, Factory
from zoo.runs.directory import slug
from zoo.runs.files import to_json
from zoo.training.job import Job
from zoo.training.storage import job_to_json

MAX_RUNS = 10_000

TRAINING = ("recipe", "optimizer", "steps", "batch_size", "lr", "weight_decay", "precision")


@dataclass(frozen=True)
class Sweep:
    """Every combination of these values. Anywhere, a lone value stands for a list of one.

    Attributes:
        models: Names, paths or factories.
        tasks: The same for tasks.
        model_options: Values by option. An option reaches the models that have it.
        task_options: The same for tasks.
        seeds: A count, for seeds from 0, or a list of the seeds' values.
        recipe: With several models, `fast` means `general`: none gets a special recipe.
        parameters: Choose each model's `hidden_size` to come nearest to this parameter count.
        seeds_per_run: Seeds that share a run directory; a GPU trains those at once.
        eval_options: Task options under which each run is also scored, and then reported.
        analyze: Also run `zoo analyze` on each run.
    """

    models: Any
    tasks: Any
    model_options: Mapping[str, Any] = field(default_factory=dict)
    task_options: Mapping[str, Any] = field(default_factory=dict)
    seeds: Any = 1
    recipe: Any = "general"
    optimizer: Any = None
    steps: Any = None
    batch_size: Any = None
    lr: Any = None
    weight_decay: Any = None
    precision: Any = "highest"
    parameters: Any = None
    seeds_per_run: Any = 1
    eval_options: Mapping[str, Any] = field(default_factory=dict)
    analyze: Any = False


@dataclass(frozen=True)
class Cell:
    """One point of the grid: a job's runs, by folder name, and what follows each."""

    runs: dict[str, Job]
    model: str | Factory
    task: str | Factory
    eval_options: dict[str, Any]
    analyze: bool

    @property
    def job(self) -> Job:
        return next(iter(self.runs.values()))


def listed(name: str, value: Any) -> list[Any]:
    """A lone value as a list of one."""
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise ZooError(f"'{name}' is an empty list, which leaves nothing to run.")
    return values


def expand(sweep: Sweep) -> list[Cell]:
    """The sweep's cells, with every name and value checked."""
    models, tasks = listed("models", sweep.models), listed("tasks", sweep.tasks)
    axes = {name: listed(name, getattr(sweep, name)) for name in (*TRAINING, "parameters")}
    model_axes, task_axes = (
        {name: listed(name, values) for name, values in options.items()}
        for options in (sweep.model_options, sweep.task_options)
    )
    seeds = _seeds(sweep.seeds)
    lists = (models, tasks, seeds, *axes.values(), *model_axes.values(), *task_axes.values())
    if (size := math.prod(map(len, lists))) > MAX_RUNS:
        raise ZooError(f"this grid has {size:,} runs, past the limit of {MAX_RUNS:,} in one sweep.")
    require_positive(seeds_per_run=(share := convert("seeds_per_run", sweep.seeds_per_run, int)))
    analyze = convert("analyze", sweep.analyze, bool)
    model_choices = _choices(MODELS.get, models, model_axes)
    task_choices = _choices(TASKS.get, tasks, task_axes)
    cells: dict[str, Cell] = {}
    matched: dict[str, int] = {}
    for (task, task_options), (model, model_options), point in itertools.product(
        task_choices, model_choices, _product(axes)
    ):
        settings = dict(point)
        target = settings.pop("parameters")
        if len(models) > 1 and str(settings["recipe"]).strip().lower() == "fast":
            settings["recipe"] = "general"
        job = plan(model, task, model_options=model_options, task_options=task_options, **settings)
        if target is not None:
            if "hidden_size" in map(option_key, model_options):
                raise ZooError("'parameters' chooses hidden_size, so give only one of the two.")
            require_positive(parameters=(target := convert("parameters", target, int)))
            key = repr((model, task, model_options, task_options, target))
            matched[key] = matched.get(key) or matching_width(job, target)
            job = replace(job, model_options=job.model_options | {"hidden_size": matched[key]})
        job.task.resolve(sweep.eval_options)
        stem, batches = _stem(job), (seeds[i : i + share] for i in range(0, len(seeds), share))
        runs = {
            f"{stem}-seed{'+'.join(map(str, batch[:1] + batch[1:][-1:]))}": replace(
                job, seeds=batch
            )
            for batch in map(tuple, batches)
        }
        cells[stem] = Cell(runs, model, task, dict(sweep.eval_options), analyze)
    return list(cells.values())


def _seeds(given: Any) -> Sequence[int]:
    if isinstance(given, list | tuple | range):
        seeds = sorted({convert("seeds", seed, int) for seed in listed("seeds", given)})
        if seeds[0] < 0:
            raise ZooError(f"a seed must not be negative, got {seeds[0]}.")
        return seeds
    require_positive(seeds=(count := convert("seeds", given, int)))
    return range(count)


def _product(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _choices(
    find: Callable[[Any], Entry], sources: list[Any], axes: Mapping[str, list[Any]]
) -> list[tuple[Any, dict[str, Any]]]:
    """Each source with each combination of the options that it has."""
    if odd := [source for source in sources if not (isinstance(source, str) or callable(source))]:
        raise ZooError(f"a model or task must be a name, got {odd[0]!r}.")
    entries = [find(source) for source in sources]
    known = [{name.lower() for name in entry.options} for entry in entries]
    for name in axes:
        if option_key(name) not in (everything := set().union(*known)):
            raise ZooError(
                f"no {entries[0].kind} in this sweep has an option '{name}'. "
                f"{suggest(name, sorted(everything))}"
            )
    return [
        (source, options)
        for source, own in zip(sources, known, strict=True)
        for options in _product({k: v for k, v in axes.items() if option_key(k) in own})
    ]


def matching_width(job: Job, target: int) -> int:
    """The `hidden_size` whose parameter count is nearest to the target."""
    if "hidden_size" not in job.model_options:
        raise ZooError(f"{job.model} has no option hidden_size, so its size cannot be matched.")
    counts: dict[int, int] = {}

    def measure(width: int) -> int:
        """Count at this width, or at the next one that the model accepts."""
        for tried in range(width, width + 33):
            options = job.model_options | {"hidden_size": tried}
            try:
                if tried not in counts:
                    counts[tried] = parameter_count(
                        replace(job, model_options=options).outline()[0]
                    )
                return tried
            except ZooError:
                if tried == width + 32:
                    raise
        raise AssertionError

    # Counts follow a power law closely, so secants on logarithmic axes settle in a few tries.
    last, width = measure(16), measure(64)
    for _ in range(8):
        if counts[width] == counts[last]:
            break
        slope = math.log(counts[width] / counts[last]) / math.log(width / last)
        guess = width * (target / counts[width]) ** (1 / max(slope, 0.25))
        last, width = width, measure(int(min(max(guess, 1), 2**20)))
    for neighbour in (width - 2, width - 1) if counts[width] > target else (width + 1,):
        measure(max(neighbour, 1))
    return min(counts, key=lambda width: abs(counts[width] - target))


def _stem(job: Job) -> str:
    """A folder name that changes with anything that decides the results, a file's text included."""
    identity: dict[str, Any] = job_to_json(job) | {"seeds": None}
    names = []
    for entry in (job.model, job.task):
        location, _, factory = entry.name.rpartition(":")
        names.append(factory)
        identity[entry.kind] = identity[entry.kind] | {"package": None, "version": None}
        if location.endswith(".py"):
            identity[entry.kind]["name"] = [factory, Path(location).read_bytes().hex()]
    return f"{slug('-'.join(names))}-{hashlib.sha256(to_json(identity).encode()).hexdigest()[:8]}"
