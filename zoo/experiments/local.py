"""Executing orders on this machine: a process per core, or per GPU."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from zoo import interrupts
from zoo.experiments.worker import ENVIRONMENT, Order
from zoo.training.devices import cores
from zoo.training.workers import side_by_side

_START = "from zoo.experiments.worker import main; main()"


@interrupts.deferred()
def run_locally(
    groups: Sequence[Sequence[Order]],
    devices: Sequence[Any],
    workers: int | None,
    on_end: Callable[[Order], None],
) -> None:
    """Fulfil every order. A group shares a process, and so a compilation, if there are enough."""
    if devices[0].platform == "cpu":
        slots = [(core, {"JAX_PLATFORMS": "cpu"}) for core in cores()]
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = visible if len(visible) == len(devices) and visible[0] else range(len(devices))
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        slots = [(None, shared | {"CUDA_VISIBLE_DEVICES": str(name)}) for name in names]
    if workers is not None and workers < len(slots):
        # Unpinned, so that two small sweeps do not crowd onto the same cores.
        slots = [(None, variables) for _, variables in slots[:workers]]
    if side_by_side(devices):
        # A card trains a whole group at once, so one is split only to give every card work.
        parts = math.ceil(len(slots) / max(len(groups), 1))
        groups = [group[i::parts] for group in groups for i in range(min(parts, len(group)))]
    elif len(groups) < 2 * len(slots):
        groups = [[order] for group in groups for order in group]
    waiting = list(groups)
    running: dict[int, tuple[subprocess.Popen[bytes], Sequence[Order]]] = {}
    try:
        while waiting or running:
            for slot in range(len(slots)):
                if waiting and slot not in running:
                    running[slot] = (_start(waiting[0], *slots[slot]), waiting.pop(0))
            time.sleep(0.05)
            interrupts.check()
            for slot, (process, orders) in list(running.items()):
                if (status := process.poll()) is None:
                    continue
                del running[slot]
                _close(process)
                for order in orders:
                    if status and order.remaining():
                        order.fail(f"its process ended with status {status}.")
                    on_end(order)
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            _close(process)


def _start(
    orders: Sequence[Order], core: int | None, variables: dict[str, str]
) -> subprocess.Popen[bytes]:
    # The child inherits the blocked Ctrl-C, which reaches it as our SIGTERM instead.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=2,  # Whatever a plugin prints must not mix with the results.
            env=os.environ | ENVIRONMENT | variables,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert process.stdin
    message = {"core": core, "orders": [asdict(order) for order in orders]}
    with suppress(BrokenPipeError):  # Its exit status then tells.
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
    return process


def _close(process: subprocess.Popen[bytes]) -> None:
    """A worker leaves when its stdin closes, which is also how it learns that we were killed."""
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
    process.wait()
