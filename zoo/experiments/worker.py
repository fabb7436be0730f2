"""The main loop of a worker process, which sets itself up before anything imports JAX."""

import gc
import os
import signal
import sys
import threading
import warnings
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any

from zoo import interrupts
from zoo.errors import Interrupted
from zoo.training import compile_cache


def environment(platform: str) -> dict[str, str]:
    """The environment variables of a process that trains on this platform."""
    variables = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    if platform == "cpu":
        # The last bits of XLA's results on a CPU depend on its number of threads. With one, a run
        # gives the same result wherever it trains. On a GPU those threads only compile.
        variables["PJRT_NPROC"] = "1"
    return variables


def serve(calls: Any, lifeline: Any, path: list[str], core: int | None) -> None:
    """Make each call that arrives on the connection `calls`, and reply when it has returned.

    When the parent closes `lifeline`, or dies, the worker saves any run that it is on and exits.
    """
    if core is not None and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {core})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops its workers.
    interrupts.watch(signal.SIGTERM)
    threading.Thread(target=_stop_when_closed, args=(lifeline,), daemon=True).start()
    os.dup2(2, 1)  # What a plugin prints must not mix with the command's results.
    sys.path[:] = path
    gc.set_threshold(200_000)  # As in the command's own process.
    warnings.showwarning = compile_cache.show_warning
    try:
        import_module("zoo.experiments.work")  # Seconds, which need not wait for the first call.
        while True:
            call = calls.recv()
            call()
            sys.stdout.flush()
            calls.send(None)
    except (Interrupted, EOFError, ConnectionError):
        interrupts.leave()


def _stop_when_closed(lifeline: Any) -> None:
    wait([lifeline])
    signal.raise_signal(signal.SIGTERM)
