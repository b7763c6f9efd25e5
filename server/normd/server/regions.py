"""The engine's side of shared memory: it takes callers' memfds on a side socket, and maps and pins each once."""

import mmap
import os
import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from normd.kernels import Backend
from normd.server.arena import address_of
from normd.server.settings import SHARED_REGIONS, shared_bytes_limit
from normd.wire.errors import InvalidArgumentError, NormdError, OverloadedError
from normd.wire.memory import can_shrink
from normd.wire.messages import write_error

_TICKET_SECONDS = 10


class Regions:
    def __init__(self, backend: Backend, listeners: list[int]) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._mapped: dict[int, mmap.mmap] = {}  # by the address that jobs use
        self._tickets: dict[bytes, int] = {}
        self._count = self._bytes = 0
        self._workers = ThreadPoolExecutor(8)  # pinning and unpinning take a while
        for listener in listeners:
            threading.Thread(target=self._accept, args=(socket.socket(fileno=listener),), daemon=True).start()

    def redeem(self, ticket: bytes) -> tuple[int, int] | None:
        """A region's address and size, once."""
        address = self._tickets.pop(ticket, None)
        return None if address is None else (address, len(self._mapped[address]))

    def unshare(self, address: int) -> None:
        self._workers.submit(self._unmap, self._mapped.pop(address))

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                self._workers.submit(self._answer, listener.accept()[0])

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, ExitStack() as received:
            connection.settimeout(2)
            descriptors = socket.recv_fds(connection, 1, 1)[1]
            for descriptor in descriptors:
                received.callback(os.close, descriptor)
            try:
                reply = b"\0" + self._ticket_for(self._map(descriptors))
            except NormdError as error:
                reply = write_error(error).SerializeToString()
            connection.send(reply)

    def _map(self, descriptors: list[int]) -> int:
        try:
            # A file that shrank under its mapping would kill the engine with SIGBUS.
            if len(descriptors) != 1 or can_shrink(descriptors[0]):
                raise ValueError("it is not sealed")
            memory = mmap.mmap(descriptors[0], 0)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"a region must be one writable memfd with F_SEAL_SHRINK, not empty: {error}"
            ) from None
        self._reserve(1, len(memory))
        try:
            address = self._backend.attach(address_of(memory), len(memory))
        except RuntimeError as error:
            self._reserve(-1, -len(memory))
            raise OverloadedError(f"the region cannot be pinned: {error}") from None
        self._mapped[address] = memory
        return address

    def _reserve(self, count: int, size: int) -> None:
        with self._lock:
            if self._count + count > SHARED_REGIONS or self._bytes + size > shared_bytes_limit():
                raise OverloadedError(
                    f"the server shares at most {SHARED_REGIONS} regions, of {shared_bytes_limit()} bytes in all"
                )
            self._count, self._bytes = self._count + count, self._bytes + size

    def _ticket_for(self, address: int) -> bytes:
        ticket = secrets.token_bytes(16)
        self._tickets[ticket] = address
        threading.Timer(_TICKET_SECONDS, self._expire, (ticket,)).start()
        return ticket

    def _expire(self, ticket: bytes) -> None:
        if region := self.redeem(ticket):
            self.unshare(region[0])

    def _unmap(self, memory: mmap.mmap) -> None:
        self._backend.detach(address_of(memory))
        self._reserve(-1, -len(memory))
        memory.close()
