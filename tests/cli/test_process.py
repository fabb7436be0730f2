"""Every command ends: on a signal, without a deadlock, and however many runs came before."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TINY, ZOO, Leaky, RunningSum, assert_close, wait_for, zoo_process

import zoo
from zoo.cli import progress
from zoo.training import compile_cache as cache
from zoo.training import compiling, devices
from zoo.training.planning import plan


def catches(process, number):
    """Whether the process has a handler yet. Before Python has started, none of ours can run."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_signal_at_any_moment_ends_the_command_with_130(tmp_path, command):
    rng = random.Random(0)
    for attempt in range(int(os.environ.get("ZOO_TEST_SIGNALS", 6))):
        arguments = [*ZOO, command, *TINY, "--steps", "1000000", "--out", tmp_path / str(attempt)]
        settings = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        with subprocess.Popen(arguments, **settings) as process:
            try:
                wait_for(lambda: catches(process, signal.SIGTERM))
                time.sleep(rng.uniform(0, 4))
                os.killpg(process.pid, [signal.SIGINT, signal.SIGTERM][attempt % 2])
                err = process.communicate(timeout=60)[1]
            finally:
                process.kill()
        assert (process.returncode, err.count("Interrupted")) == (130, 1), err
        assert "Traceback" not in err and "Exception" not in err


@pytest.mark.slow
def test_a_signal_inside_a_finaliser_is_not_lost(tmp_path):
    (tmp_path / "rude.py").write_text(
        "import os, time\n"
        "class Rude:\n"
        "    def __del__(self): os.kill(os.getpid(), 2); time.sleep(0.1)\n"
        "Rude()\n"
        "time.sleep(600)\n"
    )
    done = zoo_process("describe", "rude.py:Rude", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.slow
def test_a_plugins_batched_linear_algebra_ends():
    """Without the trainer's settings, this deadlocks on JAX 0.10 and two cores."""
    script = """
import jax, numpy as np
from zoo.training.planning import plan
matrices = np.random.default_rng(0).normal(size=(8, 256, 32, 32)) + 9 * np.eye(32)
solve = jax.jit(lambda stacks: [jax.scipy.linalg.solve_triangular(x, x) for x in stacks])
with plan("lstm", "mqar").jax_context():
    for _ in range(30):
        jax.block_until_ready(solve(matrices))
"""
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240, env=variables)


@pytest.mark.slow
def test_unbatched_linear_algebra_gives_the_same_values():
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)

    def everything(x):
        square = x @ x.mT + jnp.eye(4)[None, None]
        factors = (jnp.linalg.eigh(square), jnp.linalg.svd(x), jnp.linalg.qr(x))
        gradient = jax.grad(lambda a: jnp.linalg.solve(a, x).sum())(square)
        return factors, jnp.linalg.cholesky(square), gradient

    wanted = jax.jit(everything)(x)
    with plan("lstm", "mqar").jax_context():
        assert_close(jax.jit(everything)(x), wanted, 1e-5)


@pytest.mark.slow
def test_compiled_code_is_freed_before_memory_maps_run_out(tmp_path, monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    def train(length):
        brief = {"steps": 2, "optimizer": "sgd", "out": tmp_path / str(length)}
        zoo.train(Leaky, RunningSum, task_options={"length": length}, **brief)
        return maps()

    monkeypatch.setattr(devices, "_SHARE_OF_MAPS", 0)
    first, later = train(5), train(6)
    monkeypatch.setattr(devices, "_SHARE_OF_MAPS", 1)
    assert later - first < (train(7) - later) / 3


@pytest.mark.slow
def test_output_that_the_terminal_cannot_encode_still_prints():
    done = zoo_process(
        "describe", "lru", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, errors="replace"
    )
    assert done.returncode == 0 and "max_phase" in done.stdout


def test_a_long_silence_is_broken(capsys, monkeypatch):
    monkeypatch.setattr(progress, "PLAIN_SECONDS", 0.01)
    with progress.working("compiling"):
        wait_for(lambda: "compiling  (" in capsys.readouterr().err)


def test_scoring_reports_its_progress(tmp_path):
    heard = []
    zoo.train(Leaky, RunningSum, steps=5, out=tmp_path, progress=heard.append)
    shares = [status.scored for status in heard if status.scored is not None]
    assert shares == sorted(shares) and shares[0] == 0 and 0.9 < shares[-1] < 1


def test_the_cache_is_cut_to_its_limit_by_last_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setattr(cache, "MAX_BYTES", 25)
    (folder := tmp_path / "gated-rnn-zoo").mkdir()
    (folder / "tuning").mkdir()
    for name, used in {"a": 3, "b": 1, "tuning/c": 2, "tuning/d": 0}.items():
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (used, 0))
    cache.use_cache()
    assert sorted(path.name for path in folder.rglob("*")) == ["a", "c", "tuning"]


@pytest.mark.slow
def test_a_cut_cache_entry_is_replaced(tmp_path):
    script = """
import sys, warnings, zoo.training.compile_cache
zoo.training.compile_cache.use_cache()
warnings.showwarning = zoo.training.compile_cache.show_warning
import jax
jax.jit(jax.numpy.sin)(1.0)
"""
    command, variables = (
        [sys.executable, "-c", script],
        os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)},
    )
    subprocess.run(command, env=variables, check=True)
    (entry,) = tmp_path.glob("jit_sin*-cache")
    entry.write_bytes(entry.read_bytes()[:40])
    assert subprocess.run(command, env=variables, capture_output=True).stderr == b""
    assert entry.stat().st_size > 40


@pytest.mark.parametrize("compiled", [compiling.run_once, compiling.run_often])
def test_xla_is_held_back_on_a_cpu_alone(monkeypatch, compiled):
    compiling._dropped()
    monkeypatch.setattr(compiling.eqx, "filter_jit", lambda _, **settings: lambda: settings)
    function = compiled(print)
    for platform in ("cpu", "gpu", "cpu"):
        with jax.default_device(platform):
            options = function().get("compiler_options", {})
        assert ("xla_backend_optimization_level" in options) == (platform == "cpu")


@pytest.mark.parametrize(
    ("arguments", "variable", "value"),
    [
        (["eval", "absent", "--device", "CPU"], "JAX_PLATFORMS", "cpu"),
        (["sweep", "absent.toml", "--device", "cpu"], "JAX_PLATFORMS", "cpu"),
        (["sweep", "absent.toml"], "JAX_PLATFORMS", None),
        (["sweep", "absent.toml"], "XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
        (["rank", "absent"], "XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    ],
)
def test_a_command_says_what_it_needs_of_a_gpu_before_jax_is_imported(arguments, variable, value):
    script = f"""
import os, sys, zoo.cli

class Stop:
    def find_spec(self, name, *_):
        if name == "jax":
            print(os.environ.get({variable!r}), file=sys.__stdout__, flush=True)
            os._exit(0)

sys.meta_path.insert(0, Stop())
zoo.cli.main()
"""
    variables = {name: text for name, text in os.environ.items() if name != variable}
    command = [sys.executable, "-c", script, *arguments]
    assert subprocess.check_output(command, env=variables, text=True, timeout=60) == f"{value}\n"
