"""Tests run with every annotation checked and no implicit rank promotion."""

import gc
import os
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit  # noqa: F401  (imported later, it would close the stream that pytest captures)
from jaxtyping import install_import_hook

# Tests spend their time compiling, not running. XLA's older code generator, which later versions
# drop, halves that. CI meets the newer one in the plain command and under the newest JAX.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0"
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiled code is kept between runs, and shared by the workers and the processes that tests start.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import numpy as np

import zoo._typing

install_import_hook(["zoo", "zoo_tasks"], "zoo._typing.checker")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(200_000)

from made_runs import make, score, shift  # noqa: E402

import zoo.cli  # noqa: E402
import zoo.interrupts  # noqa: E402
import zoo.registry  # noqa: E402
import zoo.training.devices  # noqa: E402
import zoo.training.step  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def no_cache_in_the_users_home(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """Compiled kernels use up Linux's 65,530 memory maps per process, and XLA then crashes."""
    zoo.training.devices.free_compiled_code()


@pytest.fixture
def traces(monkeypatch):
    """An entry for each time that the training step is traced."""
    found, apply = [], zoo.training.step.apply_update
    monkeypatch.setattr(zoo.training.step, "apply_update", lambda *a: found.append(1) or apply(*a))
    # Earlier tests may have left the process just short of dropping its compiled code.
    monkeypatch.setattr(zoo.training.devices, "_SHARE_OF_MAPS", 1)
    return found


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers is gone after it."""
    for registry in (
        zoo.registry.ANALYSES,
        zoo.registry.OPTIMIZERS,
        zoo.registry.MODELS,
        zoo.registry.LAYERS,
        zoo.registry.TASKS,
    ):
        monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(zoo.interrupts, "watch", lambda *_, **__: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "_exit", sys.exit)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["zoo", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            warnings.simplefilter("default", UserWarning)
            zoo.cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def lengths(tmp_path):
    """Two runs, each scored at three lengths."""
    shift(make(tmp_path / "a", score(0.9), state_size=4), {16: 0.9, 64: 0.3, 32: 0.6})
    shift(make(tmp_path / "b", score(0.8), layer="=lstm"), {16: 0.8, 64: 0.7, 32: 0.75})
    return tmp_path


@pytest.fixture
def text(tmp_path):
    def create(content, **options):
        (path := tmp_path / "data.txt").write_bytes(bytes(content))
        return zoo.create_task("text", key=jax.random.key(0), path=path, **options)

    return create


@pytest.fixture
def arrays(tmp_path):
    def create(save=np.savez, seed=0, options=None, **content):
        save(path := tmp_path / "data.npz", **content)
        return zoo.create_task("arrays", key=jax.random.key(seed), path=path, **options or {})

    return create


@pytest.fixture(scope="module")
def without_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoo.experiments.grid.Point.is_portable", False)
        yield
