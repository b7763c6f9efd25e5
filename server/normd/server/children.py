"""How the supervisor starts the engine and the front ends, and what it tells them."""

import os
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from normd.server.access import AccessFiles
from normd.server.logs import set_up_logging

_ENVIRONMENT = {
    # Messages are a few MiB. With glibc's defaults each would be mapped, faulted in and unmapped again.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "4",
    "OPENBLAS_NUM_THREADS": "1",
    "GRPC_VERBOSITY": "ERROR",
}


class EngineOrders(NamedTuple):
    device: str
    arena: int  # descriptors, all
    board: int
    links: list[int]
    sharing: list[int]


class EngineReport(NamedTuple):
    device: str
    reason: str
    fingerprint: str
    arena_address: int  # as jobs refer to it


class FrontEndOrders(NamedTuple):
    index: int  # type: ignore[assignment]
    addresses: list[str]
    access: AccessFiles
    arena: int
    board: int
    link: int


class Child:
    """A fresh interpreter, since neither gRPC nor CUDA survives a fork. It has its own process group, so that Ctrl-C
    reaches only the supervisor."""

    def __init__(self, module: str, orders: EngineOrders | FrontEndOrders, descriptors: Sequence[int]) -> None:
        self.name = module
        mine, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"normd.server.{module}", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                env=_ENVIRONMENT | dict(os.environ),
                process_group=0,
            )
        self.line = Connection(mine.detach())
        self.line.send(orders)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.line.close()


def join_supervisor() -> tuple[Connection, Any]:
    """In a child: the line to the supervisor, and its orders."""
    set_up_logging()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each connection and shared region takes one
    line = Connection(int(sys.argv[1]))
    return line, line.recv()


def exit_with_supervisor(line: Connection) -> None:
    """Once nothing more is to be received: ends this process as soon as the supervisor is gone."""

    def watch() -> None:
        line.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
