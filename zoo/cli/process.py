"""What the command does to its own process: settings, warnings, errors and exit status."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from zoo import interrupts
from zoo.errors import Interrupted, RunError, ZooError
from zoo.training import compile_cache


def configure_environment() -> None:
    """Defaults that JAX reads at import. Whatever the user has set stands."""
    # The optimiser's small eigenproblems lose more to waking threads than they gain.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    compile_cache.use_cache()
    # Importing and tracing make millions of objects that live on, and few cycles.
    gc.set_threshold(200_000)


def run_guarded(command: Callable[[], Any]) -> None:
    """Run a command. Exit with 2 on bad input, 1 on a failed run and 130 when interrupted."""
    configure_environment()
    if "" not in sys.path:
        sys.path.append("")  # so that `--model module:factory` finds a module in this folder
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = compile_cache.show_warning
    atexit.register(_ignore_signals)
    atexit.register(_skip_collection)
    try:
        command()
    except (ZooError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(2 if isinstance(error, ZooError) else 1)  # Other threads may still be compiling.
    except Interrupted:
        interrupts.leave()


def _skip_collection() -> None:
    """Collecting all that JAX made only delays the exit. Triton prints pages about any leak."""
    if "triton" not in sys.modules:
        gc.freeze()


def _ignore_signals() -> None:
    """The work is done, and Python is about to put the default handlers back."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
