"""A sweep, and its expansion into runs."""

import functools
import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.api.planning import centre_of_search, plan, with_layer
from zoo.errors import ZooError, require_positive, suggest
from zoo.experiments.matching import matching_width
from zoo.registry import ANALYSES, MODELS, TASKS, Factory, Registry
from zoo.registry.options import Option, option_key, targets
from zoo.registry.pattern import patterns
from zoo.registry.values import convert
from zoo.runs.directory import slug
from zoo.runs.files import to_json
from zoo.training.identity import digest
from zoo.training.job import Job
from zoo.training.rates import is_auto
from zoo.training.storage import job_to_json

MAX_RUNS = 10_000

TRAINING = ("recipe", "optimizer", "steps", "batch_size", "lr", "weight_decay", "precision")
TRAINING += ("stop_at", "eval_size", "kernels")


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
        lr: Rates, or `auto` to search for the best as `zoo train` does, with all seeds at each.
        parameters: Choose each model's `hidden_size` to come nearest to this parameter count.
        seeds_per_run: Seeds that share a run directory.
        eval_options: Task options under which each run is also scored. Each combination of their
            values is one setting.
        analyze: Also run `zoo analyze` on each run. A list names the only analyses to run.
        layers: Layers, or patterns joined by `+`. Each adds the model `stack` with that pattern.
    """

    models: Any = None
    tasks: Any = None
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
    layers: Any = None
    stop_at: Any = None
    eval_size: Any = None
    kernels: Any = "auto"


@dataclass(frozen=True, eq=False)
class Point:
    """One point of the grid: a job, the seeds of each of its runs, and what follows each run.

    `model`, `task` and `optimizer` name the code as the sweep did. With `search`, the job's rate
    is only where the search for one starts; with `searched`, it is one that the search tries.
    """

    job: Job
    batches: tuple[tuple[int, ...], ...]
    model: str | Factory
    task: str | Factory
    optimizer: Any
    eval_options: dict[str, Any]
    analyze: bool | list[str]
    search: bool = False
    searched: bool = False

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The job as it is stored."""
        return job_to_json(self.job)

    @property
    def runs(self) -> dict[str, Job]:
        """Each run's job, by the name of its folder."""
        model = self.record["model"]["changed"].get("pattern") or self.job.model.short_name
        stem = f"{slug(f'{model}-{self.job.task.short_name}')}-{self.record['identity'][:10]}"
        return {f"{stem}-seed{_spell(b)}": replace(self.job, seeds=b) for b in self.batches}

    @property
    def layer(self) -> Any:
        """The job's pattern: as text where names and paths reach every layer, or else as it is."""
        for pattern in patterns(self.job.model_options).values():
            return str(pattern) if all(x.registered or x.home for x in pattern.layers) else pattern
        return None

    def at_rate(self, lr: float) -> "Point":
        return replace(self, job=self.job.at_rate(lr), search=False, searched=True)

    @property
    def is_portable(self) -> bool:
        """Whether another process can find the code; if not, the runs happen in this one."""
        job = self.job
        layers = [x for pattern in patterns(job.model_options).values() for x in pattern.layers]
        findable = (
            x.package or x.home for x in (job.model, job.task, *layers, *job.optimizers.values())
        )
        named = (
            isinstance(x, str)
            for x in (self.model, self.task, self.layer or "", self.optimizer or "")
        )
        return all(findable) and all(named)


def listed(name: str, value: Any) -> list[Any]:
    """A lone value as a list of one."""
    values = list(value) if type(value) in (list, tuple, range) else [value]
    if not values:
        raise ZooError(f"'{name}' is an empty list, which leaves nothing to run.")
    return values


def expand(sweep: Sweep) -> list[Point]:
    """The sweep's points, with every name and value checked."""
    if sweep.tasks is None or (sweep.models is None and sweep.layers is None):
        raise ZooError("a sweep needs tasks, and models or layers.")
    models, layers, tasks = (
        [] if (given := getattr(sweep, name)) is None else listed(name, given)
        for name in ("models", "layers", "tasks")
    )
    axes = {name: listed(name, getattr(sweep, name)) for name in (*TRAINING, "parameters")}
    model_axes, task_axes = (
        {name: listed(name, values) for name, values in options.items()}
        for options in (sweep.model_options, sweep.task_options)
    )
    seeds = _seeds(sweep.seeds)
    lists = (
        models + layers,
        tasks,
        seeds,
        *axes.values(),
        *model_axes.values(),
        *task_axes.values(),
    )
    if (size := math.prod(map(len, lists))) > MAX_RUNS:
        raise ZooError(f"this grid has {size:,} runs, past the limit of {MAX_RUNS:,} in one sweep.")
    require_positive(seeds_per_run=(share := convert("seeds_per_run", sweep.seeds_per_run, int)))
    if len(axes["kernels"]) > 1:
        raise ZooError("'kernels' takes one value, since runs that differ only there are the same.")
    if isinstance(sweep.analyze, list | tuple):
        analyze = [ANALYSES.get(str(name)).name for name in sweep.analyze]
    else:
        analyze = convert("analyze", sweep.analyze, bool)
    sources = [(model, {}) for model in models] + [with_layer(None, x, {}) for x in layers]
    model_choices = _choices(MODELS, sources, model_axes)
    task_choices = _choices(TASKS, [(task, {}) for task in tasks], task_axes)
    batches = tuple(tuple(seeds[i : i + share]) for i in range(0, len(seeds), share))
    eval_options = json.loads(
        to_json({k: list(v) if isinstance(v, range) else v for k, v in sweep.eval_options.items()})
    )
    points: dict[tuple[str, bool], Point] = {}
    matched: dict[str, int] = {}
    for (task, task_options), (model, model_options), training in itertools.product(
        task_choices, model_choices, _product(axes)
    ):
        settings = dict(training)
        target = settings.pop("parameters")
        if len(sources) > 1 and str(settings["recipe"]).strip().lower() == "fast":
            settings["recipe"] = "general"
        if search := is_auto(settings["lr"]):
            settings["lr"] = None
        job = plan(model, task, model_options=model_options, task_options=task_options, **settings)
        _refuse_doubles(job.task.options, {}, eval_options)
        if target is not None:
            if "hidden_size" in map(option_key, model_options):
                raise ZooError("'parameters' chooses hidden_size, so give only one of the two.")
            require_positive(parameters=(target := convert("parameters", target, int)))
            key = repr((model, task, model_options, task_options, target))
            matched[key] = matched.get(key) or matching_width(job, target)
            job = replace(job, model_options=job.model_options | {"hidden_size": matched[key]})
        if search:
            centre_of_search(job)
        code = (model, task, settings["optimizer"] if job.optimizers else None)
        point = Point(job, batches, *code, eval_options, analyze, search)
        points[point.record["identity"], search] = point
    return list(points.values())


def _spell(seeds: tuple[int, ...]) -> str:
    """A run's seeds in its folder's name: the first and last, and a hash if those are not all."""
    text = "+".join(map(str, seeds[:1] + seeds[1:][-1:]))
    return text if seeds[-1] - seeds[0] < len(seeds) else f"{text}-{digest(seeds)[:6]}"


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


def _refuse_doubles(
    options: Mapping[str, Option], given: Mapping[str, Any], names: Iterable[str]
) -> None:
    """Refuse two spellings of one option. `LAYER.OPTION` may still override a bare `OPTION`."""
    seen: dict[tuple[Any, ...], str] = {}
    for name in names:
        meaning = ("." in name, *(targets(options, given, name) or [name]))
        if (first := seen.setdefault(meaning, name)) != name:
            raise ZooError(f"'{first}' and '{name}' are one option. Give all its values under one.")


def _choices(
    registry: Registry, sources: list[tuple[Any, dict[str, Any]]], axes: Mapping[str, list[Any]]
) -> list[tuple[Any, dict[str, Any]]]:
    """Each source, given with options of its own, with each combination of those that it has."""
    kind, choices, known = registry.kind, [], set[str]()
    missed: dict[str, dict[str, None]] = {name: {} for name in axes}
    reached = set[str]()
    for source, fixed in sources:
        if not (isinstance(source, str) or callable(source)):
            raise ZooError(f"a model or task must be a name, got {source!r}.")
        entry = registry.get(source)
        if clash := fixed.keys() & set(map(option_key, axes)):
            raise ZooError(f"layers set the option {min(clash)}, so give only one of the two.")
        spellings = {name.lower() for name in entry.options}
        # Its own options come first, since a pattern among them brings more.
        for own in _product({k: v for k, v in axes.items() if option_key(k) in spellings}):
            given = fixed | own
            known |= {
                part
                for name in entry.all_options(given)
                for part in (name, name.rpartition(".")[2])
            }
            has = {k: v for k, v in axes.items() if targets(entry.options, given, k)}
            _refuse_doubles(entry.options, given, has)
            reached |= has.keys()
            for name in axes.keys() - has.keys():
                missed[name][str(given.get("pattern", entry.name))] = None
            for more in _product({k: v for k, v in has.items() if k not in own}):
                choices.append((source, given | more))
    for name, without in missed.items():
        if name not in reached:
            raise ZooError(
                f"no {kind} in this sweep has an option '{name}'. {suggest(name, sorted(known))}"
            )
        if without and "." not in name:
            warnings.warn(f"option '{name}' is ignored by: {', '.join(without)}.", stacklevel=3)
    return choices
