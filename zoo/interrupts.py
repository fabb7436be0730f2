"""Stopping on a signal, at any moment.

A handler only sets a flag: an exception raised in one can land in a finaliser, which swallows it,
or in a half-finished import. Work that has something to save runs inside `deferred()` and calls
`check()` where it can stop. Anywhere else a watcher thread ends the process at once, also while
the main thread is inside the compiler. Without `watch`, as in a user's program, none of this acts.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from zoo.errors import Interrupted

STATUS = 130

received: int | None = None
"""The first signal that came."""

_lock = threading.Lock()
_deferrals = 0
_watched: set[int] = set()
_message = ""
_last: Callable[[], None] | None = None


def watch(*numbers: int, message: str = "", last: Callable[[], None] | None = None) -> None:
    """From now on, each of these signals stops the process with `message` and status 130.

    `last` is called just before, on any thread, once all is saved.
    """
    global _message, _last
    _message, _last = message, last
    if not _watched:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        threading.Thread(target=_await_signal, args=(reader,), daemon=True).start()
    _watched.update(numbers)
    for number in numbers:
        signal.signal(number, _note)


def advise(advice: str) -> None:
    """Say how to go on, should the process be stopped from here on."""
    global _message
    _message = f"Interrupted. {advice}"


@contextmanager
def deferred() -> Iterator[None]:
    """Let a signal wait for the next `check()`, or for the end of the block."""
    global _deferrals
    with _lock:
        _deferrals += 1
    try:
        yield
    finally:
        with _lock:
            _deferrals -= 1
    check()


def check() -> None:
    """Raise `Interrupted` if a signal has come."""
    if received is not None:
        raise Interrupted


def leave() -> NoReturn:
    """End a stopped process, without waiting for threads that compile or train."""
    _lock.acquire()  # Held until exit, so that only one thread prints.
    _exit()


def _note(number: int, _frame: object = None) -> None:
    global received
    received = received or number


def _await_signal(reader: int) -> None:
    while (number := os.read(reader, 1)[0]) not in _watched:
        pass
    _note(number)
    with _lock:
        if not _deferrals:
            _exit()


def _exit() -> NoReturn:
    # Past Python's streams, whose locks the main thread may hold.
    cursor = "\x1b[?25h\n" if sys.__stderr__ and sys.__stderr__.isatty() else ""
    try:
        if _message:
            os.write(2, f"{cursor}{_message}\n".encode(errors="backslashreplace"))
        if _last:
            _last()
    finally:
        os._exit(STATUS)
