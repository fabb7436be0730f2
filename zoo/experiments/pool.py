"""Worker processes on this machine: one for each core, or for each GPU.

They start through loky, which sets a child's environment and does not import the user's script
again. An executor would not do: one crash fails all its work, and it cannot stop a running call.
"""

import math
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from zoo import interrupts
from zoo.experiments.work import WorkItem, execute_batch
from zoo.experiments.worker import environment, serve
from zoo.training.devices import cores, vmaps_seeds

_SECONDS_TO_SAVE = 10


class _Slot(NamedTuple):
    core: int | None
    variables: dict[str, str]


class Pool:
    """Workers that start when there is work, and keep their compiled code until `close`."""

    def __init__(self, devices: Sequence[Any], workers: int | None) -> None:
        self.devices, self.slots = devices, _slots(devices, workers)
        self.workers: dict[int, _Worker] = {}
        self.waiting: dict[str, list[Sequence[WorkItem]]] = {}
        self.ended: list[WorkItem] = []

    def start(self) -> None:
        """Start every worker now, so that its imports are done when the work comes."""
        for index, slot in enumerate(self.slots):
            if index not in self.workers:
                self.workers[index] = _Worker(slot)

    def add(self, groups: Mapping[str, Sequence[WorkItem]], first: bool) -> None:
        """Queue items, with `first` ahead of the rest. Those of one group share compiled code."""
        for name, group in groups.items():
            old, new = self.waiting.get(name, []), self._batches(group, len(groups))
            self.waiting[name] = new + old if first else old + new
        if first:
            self.waiting = {name: self.waiting[name] for name in (*groups, *self.waiting)}
        self._collect()  # A worker may have been killed since the last call.
        self._assign()

    @interrupts.deferred()
    def wait(self) -> list[WorkItem]:
        """The next items to end, or none if there is no work. Their workers go on at once."""
        try:
            while True:
                interrupts.check()
                self._collect()
                self._assign()
                if self.ended or not any(worker.items for worker in self.workers.values()):
                    ended, self.ended = self.ended, []
                    return ended
                wait([worker.calls for worker in self.workers.values()], timeout=0.05)
        except BaseException:
            self.close()  # While signals are deferred, so that the runs are saved.
            raise

    def close(self) -> None:
        """Stop the workers. Those that are training save their runs first, all at once."""
        for worker in self.workers.values():
            worker.lifeline.close()
        while self.workers:
            self.workers.popitem()[1].close()

    def _batches(self, group: Sequence[WorkItem], groups: int) -> list[Sequence[WorkItem]]:
        if not vmaps_seeds(self.devices):
            return [[item] for item in group]
        # A GPU trains a whole group at once, so one is split only to give every GPU work.
        count = min(math.ceil(len(self.slots) / groups), len(group))
        return [group[i::count] for i in range(count)]

    def _assign(self) -> None:
        waiting = self.waiting
        for index, slot in enumerate(self.slots):
            if not waiting:
                return
            if index not in self.workers:
                self.workers[index] = _Worker(slot)
            worker = self.workers[index]
            if not worker.items:
                left = {name: len(batches) for name, batches in waiting.items()}
                compiled = {name for each in self.workers.values() for name in each.compiled}
                name = next_group(left, worker.compiled, compiled)
                worker.submit(name, waiting[name].pop(0))
                if not waiting[name]:
                    del waiting[name]

    def _collect(self) -> None:
        for index, worker in list(self.workers.items()):
            is_alive = worker.process.is_alive()
            ended = worker.finished() if is_alive else worker.abandoned()
            # A failure, such as a fault on the GPU, can leave the process unusable.
            if not is_alive or any(item.run.read_error() for item in ended):
                self.workers.pop(index).close()
            self.ended += ended


def next_group(left: Mapping[str, int], own: set[str], compiled: set[str]) -> str:
    """A group that this worker has compiled, else one that none has, else the largest left."""
    preferred = [x for x in left if x in own] or [x for x in left if x not in compiled]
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
    """A child process, the items that it is executing, and the groups that it has compiled."""

    def __init__(self, slot: _Slot) -> None:
        self.items: Sequence[WorkItem] = ()
        self.compiled: set[str] = set()
        context: Any = get_context("loky")
        self.calls, calls = context.Pipe()
        lifeline, self.lifeline = context.Pipe(duplex=False)
        arguments = (calls, lifeline, sys.path, slot.core)
        self.process = context.Process(target=serve, args=arguments, env=slot.variables)
        with calls, lifeline, _ctrl_c_blocked():
            self.process.start()

    def submit(self, group: str, items: Sequence[WorkItem]) -> None:
        self.items = items
        self.compiled.add(group)
        with suppress(ConnectionError):  # It has died, which the pool notices next.
            self.calls.send(partial(execute_batch, items))

    def finished(self) -> Sequence[WorkItem]:
        """Take its items back, if it has replied."""
        with suppress(EOFError, ConnectionError):  # It is dying.
            if self.calls.poll():
                self.calls.recv()
                items, self.items = self.items, ()
                return items
        return ()

    def abandoned(self) -> Sequence[WorkItem]:
        """The items of a worker that has died, with the unfinished ones marked as failed."""
        for item in self.items:
            if item.remaining():
                item.fail(f"its process ended with status {self.process.exitcode}.")
        return self.items

    def close(self) -> None:
        self.lifeline.close()
        self.process.join(_SECONDS_TO_SAVE)
        if self.process.is_alive():
            kill_process_tree(self.process)
        self.calls.close()


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A child inherits this, so that Ctrl-C prints no traceback while its Python starts."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # If a child's start did this, it would unblock Ctrl-C.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
