"""Lets a client be used on both sides of a fork, as a DataLoader's workers use it.

gRPC works in a child only if no thread was inside it at the fork. So every connection is closed first, and none opens
until the fork is over. Each side then connects again when it next needs to.
"""

import glob
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

_PATIENCE_SECONDS = 10
_SHUTDOWN_SECONDS = 1


class _Inherited(Protocol):
    def forget_connections(self) -> None: ...


inherited: weakref.WeakSet[_Inherited] = weakref.WeakSet()
_gate = threading.Lock()
_inside: dict[threading.Thread, Callable[[], None]] = {}


@contextmanager
def in_grpc(interrupt: Callable[[], None]) -> Iterator[None]:
    """For a thread that ends when it leaves the block, and so lets go of all that it had in gRPC.

    `interrupt` is called before a fork, and must make it leave soon.
    """
    with _gate:
        for thread in [thread for thread in _inside if not thread.is_alive()]:
            del _inside[thread]
        _inside[threading.current_thread()] = interrupt
    try:
        yield
    finally:
        _inside[threading.current_thread()] = lambda: None


def _before() -> None:
    _gate.acquire()
    threads = dict(_inside)
    _inside.clear()
    for thread, interrupt in threads.items():
        interrupt()
        thread.join(_PATIENCE_SECONDS)
    # gRPC then shuts down in the background, under locks that a child would find taken. If the program has channels of
    # its own, it never does.
    stop = time.monotonic() + _SHUTDOWN_SECONDS
    while threads and _has_grpc_threads() and time.monotonic() < stop:
        time.sleep(0.001)


def _has_grpc_threads() -> bool:
    for name in glob.glob("/proc/self/task/*/comm"):
        with suppress(OSError):  # it has just ended
            if Path(name).read_bytes().startswith((b"grpc_", b"event_engine", b"lifeguard")):
                return True
    return False


def _in_child() -> None:
    _gate.release()
    for client in list(inherited):
        client.forget_connections()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)
