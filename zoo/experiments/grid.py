"""A sweep, and its expansion into a list of jobs."""

import itertools
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, make_dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from zoo._validation import Count, Integer, parse
from zoo.config import SETTINGS, Settings, digest
from zoo.errors import ZooError, suggest
from zoo.experiments.matching import matching_width
from zoo.registry import ANALYSES, MODELS, TASKS, Entry, Factory, Registry
from zoo.registry.options import option_key, targets
from zoo.registry.pattern import patterns
from zoo.runs.directory import slug
from zoo.runs.files import to_json
from zoo.training.job import Job
from zoo.training.planning import plan, with_layer
from zoo.training.stored import Code

MAX_RUNS = 10_000

_EverySetting: Any = make_dataclass(
    "_EverySetting", [(name, Any, None) for name in SETTINGS], frozen=True, kw_only=True
)


@dataclass(frozen=True)
class Sweep(_EverySetting):
    """A grid of runs: every combination of the given values.

    Every training setting of `zoo.train`, such as `steps`, `lr` or `stop_at`, is a keyword too.
    With `lr="auto"`, each point of the grid searches for its own learning rate, and trains all
    seeds at each one that it tries. Anywhere, a single value stands for a list of one.

    Example:
        ```python
        Sweep(["lstm", "mamba"], "mqar", {"hidden_size": [32, 64]}, seeds=3, lr=[3e-3, 1e-2])
        ```

    Attributes:
        models: Names, paths or factories.
        tasks: The same for tasks.
        model_options: Values by option. An option applies to the models that have it.
        task_options: The same for tasks.
        seeds: A count, for seeds from 0, or a list of the seeds themselves.
        layers: Layers, or patterns joined by `+`. Each adds the model `stack` with that pattern.
        recipe: With several models, `fast` means `general`, so that none gets a special recipe.
        parameters: Choose each model's `hidden_size` to come nearest to this parameter count.
        seeds_per_run: How many seeds share a run directory.
        eval_options: Task options under which each run is also scored, in every combination.
        analyze: Also run `zoo analyze` on each run. A list names the only analyses to run.
    """

    models: Any = None
    tasks: Any = None
    model_options: Mapping[str, Any] = field(default_factory=dict)
    task_options: Mapping[str, Any] = field(default_factory=dict)
    seeds: Any = 1
    _: KW_ONLY
    layers: Any = None
    recipe: Any = "general"
    parameters: Any = None
    seeds_per_run: Any = 1
    eval_options: Mapping[str, Any] = field(default_factory=dict)
    analyze: Any = False


@dataclass(frozen=True, eq=False)
class Point:
    """One point of a grid: a job, the seeds of each of its runs, and what follows training."""

    job: Job
    seeds_by_run: tuple[tuple[int, ...], ...]
    eval_options: dict[str, Any]
    analyze: bool | list[str]
    varied: tuple[str, ...]
    """The training settings that have several values in the grid."""
    searched: bool = False
    """Whether a search proposed the job's learning rate."""

    @property
    def runs(self) -> dict[str, Job]:
        """Each run's job, by the name of its folder."""
        job = self.job
        model = job.config.model.changed.get("pattern") or job.model.short_name
        stem = f"{slug(f'{model}-{job.task.short_name}')}-{job.config.identity[:10]}"
        return {
            f"{stem}-seed{_label(seeds)}": job.with_config(seeds=seeds)
            for seeds in self.seeds_by_run
        }

    @property
    def code(self) -> Code:
        """The job's code, as `zoo.resume` takes it."""
        job = self.job
        pattern = next(iter(patterns(job.model_options).values()), None)
        if pattern and all(layer.registered or layer.home for layer in pattern.layers):
            pattern = str(pattern)
        optimizers = [_source(entry) for entry in job.optimizers.values()]
        return Code(
            model=_source(job.model),
            task=_source(job.task),
            layer=pattern,
            optimizer=optimizers[0] if len(optimizers) == 1 else None,
        )

    @property
    def is_portable(self) -> bool:
        """Whether another process can import the job's code. If not, it runs in this one."""
        job = self.job
        entries = [job.model, job.task, *job.optimizers.values()]
        for pattern in patterns(job.model_options).values():
            entries += pattern.layers
        return all(entry.package or entry.home for entry in entries)

    def with_lr(self, lr: float) -> "Point":
        """The point at one of the learning rates that its search tries."""
        return replace(self, job=self.job.with_lr(lr), searched=True)


def listed(name: str, value: Any) -> list[Any]:
    """The values of one key of a sweep, which may be a single one."""
    values = list(value) if type(value) in (list, tuple, range) else [value]
    if not values:
        raise ZooError(f"'{name}' is an empty list, which leaves nothing to run.")
    return values


def expand(sweep: Sweep) -> list[Point]:
    """The sweep's distinct points, with every name and value checked."""
    models = _models(sweep)
    tasks = [(task, {}) for task in listed("tasks", sweep.tasks)]
    model_axes, task_axes = _axes(sweep.model_options), _axes(sweep.task_options)
    axes = _axes({name: getattr(sweep, name) for name in (*SETTINGS, "parameters")})
    seeds = _seeds(sweep.seeds)
    every_axis = [models, tasks, seeds, *axes.values(), *model_axes.values(), *task_axes.values()]
    size = math.prod(map(len, every_axis))
    if size > MAX_RUNS:
        raise ZooError(f"this grid has {size:,} runs, past the limit of {MAX_RUNS:,} in one sweep.")

    varied = tuple(name for name in SETTINGS if len(axes[name]) > 1)
    for setting in fields(Settings):
        if setting.name in varied and not setting.compare:
            raise ZooError(
                f"'{setting.name}' takes one value, since runs that differ only there are the same."
            )
    if len(models) > 1:
        axes["recipe"] = [_without_special(recipe) for recipe in axes["recipe"]]
    per_run = parse(Count, sweep.seeds_per_run, "seeds_per_run")
    seeds_by_run = tuple(tuple(seeds[i : i + per_run]) for i in range(0, len(seeds), per_run))
    eval_options, analyze = _as_stored(sweep.eval_options), _analyses(sweep.analyze)

    points: dict[tuple[str, bool], Point] = {}
    for job in _jobs(_choices(MODELS, models, model_axes), _choices(TASKS, tasks, task_axes), axes):
        point = Point(job, seeds_by_run, eval_options, analyze, varied)
        points[job.config.identity, job.search] = point
    return list(points.values())


_Choice = tuple[Any, dict[str, Any]]
"""A model or a task as the user named it, and options for it."""


def _jobs(
    models: list[_Choice], tasks: list[_Choice], axes: Mapping[str, list[Any]]
) -> Iterator[Job]:
    for (task, task_options), (model, model_options) in itertools.product(tasks, models):
        widths: dict[int, int] = {}
        for settings in _product(axes):
            parameters = parse(Count | None, settings.pop("parameters"), "parameters")
            job = plan(
                model, task, model_options=model_options, task_options=task_options, **settings
            )
            if parameters:
                if "hidden_size" in map(option_key, model_options):
                    raise ZooError("'parameters' chooses hidden_size, so give only one of the two.")
                if parameters not in widths:
                    widths[parameters] = matching_width(job, parameters)
                job = job.with_model_options({"hidden_size": widths[parameters]})
            yield job


def _models(sweep: Sweep) -> list[_Choice]:
    if sweep.tasks is None or (sweep.models is None and sweep.layers is None):
        raise ZooError("a sweep needs tasks, and models or layers.")
    models: list[_Choice] = []
    if sweep.models is not None:
        models += [(model, {}) for model in listed("models", sweep.models)]
    if sweep.layers is not None:
        models += [with_layer(None, layer, {}) for layer in listed("layers", sweep.layers)]
    return models


def _choices(
    registry: Registry, sources: list[_Choice], axes: Mapping[str, list[Any]]
) -> list[_Choice]:
    """Each model or task, with each combination of values for the options that it has."""
    choices: list[_Choice] = []
    known, used = set[str](), set[str]()
    ignored_by: dict[str, list[str]] = {name: [] for name in axes}
    for source, fixed in sources:
        if not (isinstance(source, str) or callable(source)):
            raise ZooError(f"a {registry.kind} must be a name, got {source!r}.")
        if clash := fixed.keys() & set(map(option_key, axes)):
            raise ZooError(f"layers set the option {min(clash)}, so give only one of the two.")
        entry = registry.get(source)
        # The factory's own options come first, since a pattern among them adds its layers'.
        own_names = {name.lower() for name in entry.options}
        own_axes = {name: axes[name] for name in axes if option_key(name) in own_names}
        for own in _product(own_axes):
            given = fixed | own
            names = [name for name in axes if targets(entry.options, given, name)]
            layer_axes = {name: axes[name] for name in names if name not in own}
            choices += [(source, given | of_layers) for of_layers in _product(layer_axes)]
            used.update(names)
            known.update(entry.all_options(given))
            for name in axes.keys() - names:
                ignored_by[name].append(str(given.get("pattern", entry.name)))

    for name, ignoring in ignored_by.items():
        if name not in used:
            bare = {option.rpartition(".")[2] for option in known}
            nearest = suggest(name, sorted(known | bare))
            raise ZooError(f"no {registry.kind} in this sweep has an option '{name}'. {nearest}")
        if ignoring and "." not in name:
            listing = ", ".join(dict.fromkeys(ignoring))
            warnings.warn(f"option '{name}' is ignored by: {listing}.", stacklevel=3)
    return choices


def _axes(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: listed(name, values) for name, values in given.items()}


def _product(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _seeds(given: Any) -> Sequence[int]:
    if not isinstance(given, list | tuple | range):
        return range(parse(Count, given, "seeds"))
    seeds = parse(list[Annotated[Integer, Field(ge=0)]], listed("seeds", given), "a seed")
    return sorted(set(seeds))


def _without_special(recipe: Any) -> Any:
    return "general" if str(recipe).strip().lower() == "fast" else recipe


def _analyses(given: Any) -> bool | list[str]:
    if isinstance(given, list | tuple):
        return [ANALYSES.get(str(name)).name for name in given]
    return parse(bool, given, "analyze")


def _as_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as JSON gives them back, to be compared with those in `shifted.json`."""
    lists = {name: list(x) if isinstance(x, range) else x for name, x in options.items()}
    return json.loads(to_json(lists))


def _source(entry: Entry) -> str | Factory:
    return entry.name if entry.registered or entry.home else entry.factory


def _label(seeds: tuple[int, ...]) -> str:
    """Seeds in a folder's name: the first and the last, and a hash unless they are consecutive."""
    if len(seeds) == 1:
        return str(seeds[0])
    ends = f"{seeds[0]}+{seeds[-1]}"
    return ends if seeds[-1] - seeds[0] < len(seeds) else f"{ends}-{digest(seeds)[:6]}"
