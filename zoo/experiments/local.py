"""Executing orders on this machine: a process per core, or per GPU."""

import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from zoo import interrupts
from zoo.experiments.worker import Order, environment
from zoo.training.devices import cores
from zoo.training.workers import side_by_side

_START = "from zoo.experiments.worker import main; main()"


class _Slot(NamedTuple):
    core: int | None
    variables: dict[str, str]


class Pool:
    """Workers that start when there is work, and keep what they have compiled until `close`."""

    def __init__(self, devices: Sequence[Any], workers: int | None) -> None:
        self.devices = devices
        self.slots, self.batches = _slots(devices, workers), side_by_side(devices)
        self.workers: dict[int, _Worker] = {}

    @interrupts.deferred()
    def run(self, groups: Mapping[str, Sequence[Order]], on_end: Callable[[Order], None]) -> None:
        """Fulfil every order. Those under one name, in this call or a later, compile alike."""
        # A card trains a whole group at once, so one is split only to give every card work.
        parts = math.ceil(len(self.slots) / max(len(groups), 1))
        waiting: dict[str, list[Sequence[Order]]] = {
            name: [group[i::parts] for i in range(min(parts, len(group)))]
            if self.batches
            else [[order] for order in group]
            for name, group in groups.items()
        }
        try:
            self._collect(on_end)  # A worker may have been killed since the last call.
            while waiting or any(worker.orders for worker in self.workers.values()):
                self._hand_out(waiting)
                wait([worker.answers for worker in self.workers.values()], timeout=0.05)
                interrupts.check()
                self._collect(on_end)
        except BaseException:
            self.close()  # Within the deferral, so that the runs save.
            raise

    def _hand_out(self, waiting: dict[str, list[Sequence[Order]]]) -> None:
        for index, slot in enumerate(self.slots):
            if waiting and index not in self.workers:
                self.workers[index] = _Worker(slot)
            if waiting and not (worker := self.workers[index]).orders:
                left = {name: len(parts) for name, parts in waiting.items()}
                known = {name for each in self.workers.values() for name in each.known}
                worker.take(name := next_group(left, worker.known, known), waiting[name].pop(0))
                if not waiting[name]:
                    del waiting[name]

    def _collect(self, on_end: Callable[[Order], None]) -> None:
        for index, worker in list(self.workers.items()):
            ended = worker.ended()
            # A failure can leave a process unfit for more, as a GPU's faults do.
            if worker.process.returncode is not None or any(order.failure() for order in ended):
                self.workers.pop(index).close()
            for order in ended:
                on_end(order)

    def close(self) -> None:
        """Stop the workers. Those amid a run save it first, all at once."""
        for worker in self.workers.values():
            worker.process.terminate()
        while self.workers:
            self.workers.popitem()[1].close()


def next_group(left: Mapping[str, int], own: set[str], known: set[str]) -> str:
    """One that this worker has compiled, else one that none has, else that with the most left."""
    preferred = [x for x in left if x in own] or [x for x in left if x not in known]
    return preferred[0] if preferred else max(left, key=left.__getitem__)


def _slots(devices: Sequence[Any], workers: int | None) -> list[_Slot]:
    shared = environment(devices[0].platform)
    if devices[0].platform == "cpu":
        slots = [_Slot(core, shared | {"JAX_PLATFORMS": "cpu"}) for core in cores()]
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = visible if len(visible) == len(devices) and visible[0] else range(len(devices))
        shared |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        slots = [_Slot(None, shared | {"CUDA_VISIBLE_DEVICES": str(name)}) for name in names]
    if workers is not None and workers < len(slots):
        # Unpinned, so that two small sweeps do not crowd onto the same cores.
        return [slot._replace(core=None) for slot in slots[:workers]]
    return slots


class _Worker:
    """A child process, the orders that it is on, and the groups that it has compiled."""

    def __init__(self, slot: _Slot) -> None:
        self.orders: Sequence[Order] = ()
        self.known: set[str] = set()
        self.answers, theirs = os.pipe()
        os.set_blocking(self.answers, False)
        # The child inherits the blocked Ctrl-C, which reaches it as our SIGTERM instead.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START],
                stdin=subprocess.PIPE,
                stdout=2,  # Whatever a plugin prints must not mix with the results.
                env=os.environ | slot.variables,
                pass_fds=[theirs],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            os.close(theirs)
        self._send({"core": slot.core, "answers": theirs})

    def take(self, group: str, orders: Sequence[Order]) -> None:
        self.orders = orders
        self.known.add(group)
        self._send([asdict(order) for order in orders])

    def ended(self) -> Sequence[Order]:
        """Its orders, once it has answered or died."""
        if (status := self.process.poll()) is not None:
            for order in self.orders:
                if order.remaining():
                    order.fail(f"its process ended with status {status}.")
        elif not self._has_answered():
            return ()
        orders, self.orders = self.orders, ()
        return orders

    def _has_answered(self) -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(self.answers, 1))
        return False

    def _send(self, message: Any) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # Its exit status then tells.
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def close(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            os.close(self.answers)
