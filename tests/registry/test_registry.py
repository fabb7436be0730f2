import enum
import functools
import inspect
import subprocess
import sys
from pathlib import Path
from typing import Literal

import equinox as eqx
import jax
import numpy as np
import pytest
from support import KEY, Leaky, RunningSum, strict_json

import zoo
from zoo.registry import LAYERS, MODELS, TASKS, Registry


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package with model entry points on the path, as pip would."""

    def add(package, **targets):
        info = tmp_path / "site" / f"{package}-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        lines = [f"{name} = {target}" for name, target in targets.items()]
        (info / "entry_points.txt").write_text("\n".join(["[zoo.models]", *lines]))
        monkeypatch.syspath_prepend(info.parent)
        MODELS.names()
        monkeypatch.setitem(vars(MODELS), "_installed", Registry("model", "models")._installed)
        return info.parent

    return add


def test_importing_is_quiet_lazy_and_changes_no_setting():
    script = """
import os, sys
import zoo, zoo.cli.commands, zoo.registry
try:
    zoo.cli.commands.app(["--help"])
except SystemExit:
    assert "jax" not in sys.modules
sys.stdout.write("|")
import jax
before = dict(jax.config.values), dict(os.environ)
zoo.list_models()
assert "zoo.models" not in sys.modules and "zoo_tasks" not in sys.modules
zoo.training.Recipe
for name in zoo.__all__:
    getattr(zoo, name)
assert {k: jax.config.values[k] for k in before[0]} == before[0] and os.environ == before[1]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Usage: " in done.stdout and done.stdout.endswith("|")


def test_names_ignore_case_and_underscores():
    assert MODELS.get(" LRU_InOut").name == "lru-inout"
    assert MODELS.get(zoo.models.Mamba).name == "mamba"


def test_options_come_from_the_signature_and_docstring(cli):
    zoo.register_model("leaky", Leaky)
    (option,) = strict_json(cli("describe", "leaky", "--json").out)["options"]
    wanted = {"name": "hidden_size", "type": "int", "default": 3}
    assert option == wanted | {"help": "How many sums there are."}
    assert "max_phase" in cli("describe", "lru-inout").out


def test_every_built_in_option_is_explained():
    for registry in (MODELS, LAYERS, TASKS):
        for entry in map(registry.get, registry.names()):
            if entry.package == "gated-rnn-zoo":
                assert [o.name for o in entry.options.values() if not o.help] == [], entry


def test_typed_text_becomes_the_annotated_type():
    def factory(
        in_size,
        out_size,
        *,
        key,
        count: int = 1,
        rate: "float | None" = 1.0,
        kind: Literal["a", "b"] = "a",
        widths: tuple[int, ...] = (),
        flag=False,
    ): ...

    entry = MODELS.get(factory)
    typed = {"Count": "1e3", "rate": "None", "kind": " B", "widths": "2,3", "flag": "Yes"}
    wanted = {"count": 1000, "rate": None, "kind": "b", "widths": (2, 3), "flag": True}
    assert entry.resolve(typed) == wanted
    for name, value in {"count": 1.5, "rate": "nan", "kind": "c", "flag": "maybe"}.items():
        with pytest.raises(zoo.ZooError, match=f"option '{name}'.*{value}"):
            entry.resolve({name: value})


def shares_names(width, *, key, dropout: float = 0.5, norm: bool = False, skip: int = 7):
    return Leaky(width, width, key=key, hidden_size=skip + norm + round(10 * dropout))


@pytest.mark.parametrize("name", ["dropout", "norm", "skip"])
def test_an_option_of_both_the_backbone_and_a_layer_must_say_which(name):
    zoo.register_layer("mine", shares_names)
    stack = MODELS.get("stack")
    with pytest.raises(zoo.ZooError, match=f"Set the layer's as mine.{name}=VALUE"):
        stack.resolve({"pattern": "mine", name: 0})
    found = stack.resolve({"pattern": "mine", name: 0, f"mine.{name}": 1})
    assert (found[name], found[f"mine.{name}"]) == (0, 1)


def test_an_option_under_two_spellings_or_unknown_to_a_layer_is_named():
    with pytest.raises(zoo.ZooError, match="'hidden_size' and 'hidden-size' are one option"):
        MODELS.get("lstm").resolve({"hidden_size": 4, "hidden-size": 8})
    with pytest.raises(zoo.ZooError, match=r"See: zoo describe stack --layer mamba\+gla$"):
        MODELS.get("stack").resolve({"pattern": "mamba+gla", "absent": 1})


def test_an_entry_point_listed_twice(install):
    install("first", same="support:Leaky", clash="support:Leaky")
    install("second", same="support:Leaky", clash="zoo.models:LSTM")
    assert zoo.list_models().count("same") == 1 and MODELS.get("same").version == "1.2"
    with pytest.raises(zoo.ZooError, match="both first and second"):
        MODELS.get("clash")


def test_a_broken_plugin_is_named_and_harms_nothing(cli, install):
    site = install("shaky", broken="shaky_module:Model", sound="support:Leaky")
    (site / "shaky_module.py").write_text("print('noise')\nraise RuntimeError('no licence')")
    rows = {row["name"]: row for row in strict_json(cli("list", "--json").out)["models"]}
    assert "shaky" in rows["broken"]["error"] and rows["sound"]["error"] is None
    assert "BROKEN" in cli("list", "models").out
    refused = cli("train", "--model", "broken", "--task", "mqar")
    assert refused.status == 2 and "no licence" in refused.err
    assert zoo.create_model("sound", 2, 1, key=KEY)(np.ones((3, 2))).shape == (3, 1)


def test_registration_refuses_a_taken_name_and_a_bad_factory():
    assert zoo.register_task("sum")(RunningSum) is zoo.register_task("Sum", RunningSum)
    assert zoo.create_task("sum", key=KEY, length=3).length == 3
    with pytest.raises(zoo.ZooError, match="already registered by gated-rnn-zoo"):
        zoo.register_model("lstm", Leaky)
    zoo.register_model("lstm", functools.partial(Leaky, hidden_size=7), replace=True)
    assert zoo.create_model("lstm", 1, 1, key=KEY).nu.shape == (7,)
    with pytest.raises(zoo.ZooError, match="'odd' must be a class or function of"):
        zoo.register_model("odd", lambda: None)
    with pytest.raises(zoo.ZooError, match=r"must return a zoo\.SequenceModel"):
        zoo.create_model(lambda a, b, key: 3, 1, 1, key=KEY)


@pytest.mark.slow
def test_a_run_made_from_a_file_opens_only_when_the_file_is_named_again(cli):
    imports = "import equinox as eqx, jax, jax.numpy as jnp, zoo\nprint('noise')\n"
    Path("mine.py").write_text(imports + inspect.getsource(Leaky) + inspect.getsource(RunningSum))
    code = ("--model", "mine.py:Leaky", "--task", "mine.py:RunningSum")
    sizes = ("-m", "hidden_size=2", "-t", "length=4", "--steps", 300)
    (seed,) = strict_json(cli("train", *code, *sizes, "--out", "run", "--json").out)["seeds"]
    assert seed["eval"]["loss"] < 0.02  # Predicting zero gives 1.25.
    for command in ("eval", "resume", "analyze"):
        refused = cli(command, "run")
        assert refused.status == 2 and "--model mine.py:Leaky" in refused.err
    assert strict_json(cli("eval", "run", *code, "--json").out)["seeds"][0]["eval"] == seed["eval"]
    assert zoo.load("run", model="mine.py:Leaky").nu.shape == (2,)
    assert cli("check", "mine.py:RunningSum").status == 0
    (found,) = strict_json(cli("analyze", "run", *code, "--json").out)["seeds"]
    assert found["hidden_units"] is None and found["figures"] and found["skipped"]


class Unusual(Leaky, zoo.hooks.Spectral):
    """A key among the fields and in the state, JAX-only eigenvalues, and an argument of its own."""

    key: jax.Array

    def __init__(self, in_size, out_size, *, key, lags=(1, 2), pair: tuple[int, float] = (1, 0.5)):
        assert type(lags) is tuple and [*map(type, pair)] == [int, float]
        Leaky.__init__(self, in_size, out_size, key=key, hidden_size=sum(lags))
        self.key = key

    def eigenvalues(self):
        return self.nu.at[0].set(2)

    def init_state(self):
        return Leaky.init_state(self), jax.random.key(0)

    def scan(self, state, xs, gain=1):
        h, ys = inspect.unwrap(Leaky.scan)(self, state[0], xs)
        return (h, state[1]), gain * ys


@pytest.mark.slow
def test_an_unusual_model_is_checked_swept_and_reopened(cli):
    zoo.register_model("unusual", Unusual)
    zoo.register_task("sum", RunningSum)
    zoo.testing.check_model("unusual")
    grid = ("--model", "unusual", "--task", "sum", "-m", "lags=(2,3)", "--steps", 2)
    (run,) = strict_json(cli("sweep", *grid, "--optimizer", "sgd", "--json").out)["runs"]
    model = zoo.load(run["run_dir"])
    assert run["status"] == "done" and model.nu.shape == (5,)
    assert not model.scan(model.init_state(), np.ones((2, 1)), gain=0)[1].any()


def test_narrow_weights_and_refused_options_are_bad_input(cli):
    def narrow(*sizes, key):
        return jax.tree.map(lambda w: w.astype("bfloat16"), Leaky(*sizes, key=key))

    zoo.register_model("narrow", narrow)
    done = cli("train", "--model", "narrow", "--task", "mqar")
    assert done.status == 2 and "bfloat16 weights" in done.err and not Path("runs").exists()
    assert cli("check", "mqar", "-t", "length=7").status == 2


class Mode(enum.Enum):
    SLOW = "s"
    FAST = "f"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def fussy(
    in_size,
    out_size,
    *,
    key,
    mode: Mode = Mode.SLOW,
    level=Level.LOW,
    window_size: int = 4,
    folder: Path | None = None,
    anything=None,
):
    assert (mode, type(level), level, window_size) == (Mode.FAST, Level, 2, -1)
    assert (folder, anything) == (Path("here"), {1: (2, "3")})
    return Leaky(in_size, out_size, key=key)


def test_any_option_that_is_accepted_survives_run_json(cli):
    zoo.register_model("fussy", fussy)
    assert "SLOW | FAST" in cli("describe", "fussy").out
    options = {"mode": "fast", "level": "2", "window_size": "-1", "folder": "here"}
    settings = {"model_options": options | {"anything": {1: (2, "3")}}, "steps": 2, "out": "run"}
    zoo.train("fussy", RunningSum, **settings)
    assert isinstance(zoo.load("run"), Leaky)
    with pytest.raises(zoo.ZooError, match=r"'anything'.*cannot be stored"):
        zoo.train(
            lambda a, b, key, anything=None: Leaky(a, b, key=key),
            RunningSum,
            model_options={"anything": object()},
        )


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
@pytest.mark.parametrize("hide", [lambda x: x, lambda x: lambda: x], ids=["static", "closure"])
def test_an_array_in_a_static_field_is_named(cli, hide):
    class Static(Leaky):
        table: object = eqx.field(static=True)

        def __init__(self, in_size, out_size, *, key):
            Leaky.__init__(self, in_size, out_size, key=key)
            self.table = hide(jax.numpy.arange(3.0))

    zoo.register_model("static", Static)
    done = cli("train", "--model", "static", "--task", "mqar")
    assert (
        done.status == 2 and "'table' keeps a JAX array" in done.err and not Path("runs").exists()
    )


def test_a_heads_axis_in_an_op_is_named_with_both_shapes(cli):
    class Headed(Leaky):
        def scan(self, state, xs):
            q = jax.numpy.ones((len(xs), 2, 4))
            return zoo.ops.matrix_recurrence(q, q, q, jax.numpy.ones((4, 4)))

    zoo.register_model("headed", Headed)
    done = cli("train", "--model", "headed", "--task", "mqar")
    assert done.status == 2 and all(x in done.err for x in ("'query'", "(time, keys)", "[32,2,4]"))
