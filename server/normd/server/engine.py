"""The one process that talks to the device.

It launches together whatever the front ends have sent since it last looked.
"""

import gc
import logging
import mmap
import os
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from normd.kernels import JOB, Backend, open_device
from normd.server import board, link
from normd.server.arena import address_of, leased_part
from normd.server.children import EngineOrders, EngineReport, exit_with_supervisor, join_supervisor
from normd.server.regions import Regions
from normd.server.settings import spin_seconds, usable_cores
from normd.wire.errors import NormdError, UnavailableError
from normd.wire.plans import Problem

log = logging.getLogger("normd")

_HEAVY_BYTES = 1 << 20  # more than this runs on another thread, so that small calls need not wait for it


class _Peer:
    """A front end."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.decoder = link.Decoder()
        self._lock = threading.Lock()

    def answer(self, ticket: int, value: Any, error: str | None = None) -> None:
        with self._lock, suppress(OSError):  # the supervisor deals with one that has died
            self.socket.sendall(link.encode(ticket, value, error))


class _Batch(NamedTuple):
    peer: _Peer
    ticket: int
    tables: list[link.Table]


class Engine:
    def __init__(self, backend: Backend, orders: EngineOrders) -> None:
        self._backend = backend
        self._peers = {descriptor: _Peer(descriptor) for descriptor in orders.links}
        self._row = board.Row(board.open_board(orders.board), -1)
        self._row_lock = threading.Lock()
        self._leases = leased_part()
        self._regions = Regions(backend, orders.sharing)
        self._heavy = ThreadPoolExecutor(usable_cores() if backend.in_host_memory else 3)
        self._compiling = ThreadPoolExecutor(8)
        self._heavy_running: set[object] = set()

    def serve(self) -> None:
        poll = select.poll()
        for descriptor in self._peers:
            poll.register(descriptor, select.POLLIN)
        spin, spin_until = spin_seconds(), 0.0
        threading.Thread(target=self._watch_device, daemon=True).start()
        while True:
            self._row.cells[board.HEARTBEATS] += 1
            light: list[_Batch] = []
            # Spinning would keep the GIL from the other threads.
            for descriptor, _ in poll.poll(0 if time.monotonic() < spin_until and not self._heavy_running else 1000):
                peer = self._peers[descriptor]
                try:
                    data = peer.socket.recv(1 << 16)
                except ConnectionError:
                    data = b""
                if not data:
                    poll.unregister(descriptor)
                for message in peer.decoder.feed(data):
                    self._handle(light, peer, *message)
            if light:
                self._run(light, may_compile=False)
                spin_until = time.monotonic() + spin

    def _watch_device(self) -> None:
        """Asking for its memory also finds a lost context, before a call does."""
        cells = self._row.cells
        while True:
            try:
                cells[board.DEVICE_USED], cells[board.DEVICE_TOTAL] = self._backend.memory()
            except RuntimeError:
                log.exception("the device does not answer")
                os._exit(1)
            time.sleep(1)

    def _handle(self, light: list[_Batch], peer: _Peer, verb: int, ticket: int, *arguments: Any) -> None:
        if verb == link.RUN:
            tables, size = arguments
            if size <= _HEAVY_BYTES:
                light.append(_Batch(peer, ticket, tables))
            else:
                self._heavy_running.add(future := self._heavy.submit(self._run, [_Batch(peer, ticket, tables)], False))
                future.add_done_callback(self._heavy_running.discard)
            return
        if verb == link.LEASE:
            self._leases.request(arguments[0], lambda start: peer.answer(ticket, start))
        elif verb == link.GIVE_BACK:
            self._leases.give_back(*arguments)
        elif verb == link.REDEEM:
            peer.answer(ticket, self._regions.redeem(*arguments))
        else:
            self._regions.unshare(*arguments)
        self._row.cells[board.ARENA_BYTES] = self._leases.used
        self._row.cells[board.WANTED_BYTES] = self._leases.wanted

    def _run(self, batches: list[_Batch], may_compile: bool) -> None:
        started, error = time.monotonic(), None
        try:
            tables = _merged(batches, started)
            work = self._backend.schedule(tables)
            if not (work.compiled or may_compile):
                self._set_aside(batches)
                return
            work.run()
            self._observe(tables, time.monotonic() - started)
        except Exception as failure:
            log.exception("a launch failed")
            if not self._backend.is_sound():
                os._exit(1)
            error = f"the device failed: {failure}"
        for batch in batches:
            batch.peer.answer(batch.ticket, started, error)

    def _set_aside(self, batches: list[_Batch]) -> None:
        """Only the batches that need a new kernel wait for the compiler."""
        if len(batches) == 1:
            self._compiling.submit(self._run, batches, True)
        else:
            for batch in batches:
                self._run([batch], may_compile=False)

    def _observe(self, tables: dict[Problem, bytes], seconds: float) -> None:
        with self._row_lock:
            for table in tables.values():
                self._row.observe(board.BATCH_REQUESTS, len(table) // JOB.size)
                self._row.observe(board.COMPUTE_SECONDS, seconds, len(table) // JOB.size)


def _merged(batches: list[_Batch], now: float) -> dict[Problem, bytes]:
    """One table for each problem, without the jobs whose time has run out."""
    parts: dict[tuple[Any, ...], list[bytes]] = {}
    for batch in batches:
        for problem, jobs, deadlines in batch.tables:
            if deadlines and min(deadlines) < now:
                kept = (at * JOB.size for at, deadline in enumerate(deadlines) if deadline >= now)
                jobs = b"".join(jobs[start : start + JOB.size] for start in kept)
            if jobs:
                parts.setdefault(problem, []).append(jobs)
    return {Problem._make(problem): b"".join(jobs) for problem, jobs in parts.items()}


def main() -> None:
    line, orders = join_supervisor()
    exit_with_supervisor(line)
    arena = mmap.mmap(orders.arena, 0)
    try:
        backend, reason = open_device(orders.device)
        with ThreadPoolExecutor(1) as pinning:
            address = pinning.submit(backend.attach, address_of(arena), len(arena))
            backend.warm_up()
        report = EngineReport(backend.description, reason, backend.fingerprint, address.result())
    except (NormdError, RuntimeError) as error:
        line.send(error if isinstance(error, NormdError) else UnavailableError(f"the device cannot be set up: {error}"))
        return
    engine = Engine(backend, orders)
    gc.freeze()
    sys.setswitchinterval(0.0005)  # Numba holds the GIL while it compiles
    line.send(report)
    engine.serve()


if __name__ == "__main__":
    main()
