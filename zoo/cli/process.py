"""What the command does to its own process: settings, signals, errors and exit status."""

import os
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from zoo.errors import Interrupted, RunError, ZooError


def configure_environment() -> None:
    """Defaults that JAX reads at import. Whatever the user has set stands."""
    # The optimiser's small eigenproblems lose more to waking threads than they gain.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "0")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gated-rnn-zoo"
        cache.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(cache, os.W_OK):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))


def run_guarded(command: Callable[[], Any]) -> None:
    """Run a command. Exit with 2 on bad input, 1 on a failed run and 130 when interrupted."""
    configure_environment()
    if "" not in sys.path:
        sys.path.append("")  # so that `--model module:factory` finds a module in this folder
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    # A cache entry cut short by a kill or a full disk only means compiling again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        command()
    except ZooError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        _leave(f"Error: {error}", 1)
    except Interrupted as interrupt:
        _leave(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]), 130)


def _interrupt(_number: int, _frame: Any) -> None:
    # A second signal must not cut short the save that the first one starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise Interrupted


def _leave(message: str, status: int) -> NoReturn:
    """Exit without waiting for threads that are still compiling or finishing a chunk."""
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)
