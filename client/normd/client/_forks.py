"""Lets a client be used on both sides of a fork, as a DataLoader's workers use it.

gRPC works in a child only if no thread was inside it at the fork. So every connection is closed first, and none opens
until the fork is over. Each side then connects again when it next needs to.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

_PATIENCE_SECONDS = 10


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
    for thread, interrupt in list(_inside.items()):
        interrupt()
        thread.join(_PATIENCE_SECONDS)


def _in_child() -> None:
    _gate.release()
    for client in list(inherited):
        client.forget_connections()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)
