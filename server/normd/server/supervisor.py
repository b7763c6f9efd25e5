"""The process that `normd serve` is: it owns the addresses and the counters, and keeps the other processes alive."""

import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import Any

from normd.server import board
from normd.server.access import Access
from normd.server.arena import create_arena
from normd.server.children import Child, EngineOrders, EngineReport, FrontEndOrders
from normd.server.listeners import Listeners, address_of
from normd.server.logs import set_up_logging
from normd.server.monitoring import Monitor
from normd.server.settings import DRAIN_SECONDS, Settings
from normd.wire.errors import NormdError, UnavailableError

log = logging.getLogger("normd")

_SILENT_SECONDS = 15  # after which a process counts as dead
_MOST_FAILURES = 5  # in a row, each within `_SOUND_SECONDS` of a start
_SOUND_SECONDS = 10


class _Stop(Exception):
    """A signal asked the server to stop."""


class _Failure(Exception):
    """A process died, or went silent."""


def serve(settings: Settings, announce: Callable[[str], None]) -> None:
    """Runs until SIGTERM or SIGINT. Calls `announce` with a line that says where it listens, once it is ready."""
    set_up_logging()
    access = Access(settings.access)
    with Listeners() as listeners:
        for address in settings.listen:
            listeners.claim(address, settings.insecure or settings.access.guard_a_network)
        _Supervisor(settings, access, listeners, announce).run()


class _Supervisor:
    """If any process fails, all are replaced, with a new arena. So no range can outlive the one that held it."""

    def __init__(
        self, settings: Settings, access: Access, listeners: Listeners, announce: Callable[[str], None]
    ) -> None:
        self._settings, self._listeners, self._announce = settings, listeners, announce
        self._device = settings.device
        self._board = board.create_board(settings.workers)
        self._rows = board.open_board(self._board)
        self._monitor = Monitor(self._rows, access.certificates)
        self._http = listeners.bind(settings.metrics)
        self._children: list[Child] = []
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        self._monitor.serve(self._http)
        failures = 0
        while True:
            started = None
            try:
                self._start()
                started = time.monotonic()
                self._watch()
            except _Stop:
                self._drain()
                return
            except _Failure as failure:
                failures = 1 if started and time.monotonic() - started > _SOUND_SECONDS else failures + 1
                if failures == _MOST_FAILURES or not (started or self._monitor.restarts):
                    raise UnavailableError(f"the server cannot keep running: {failure}") from None
                log.error("%s; restarting", failure)
                self._monitor.restarts += 1
            finally:
                self._monitor.ready = False
                while self._children:
                    self._children.pop().kill()
                self._rows[:, board.GAUGES] = 0

    def _start(self) -> None:
        workers, addresses = self._settings.workers, self._listeners.addresses
        with ExitStack() as handed_over:
            arena = create_arena(workers)
            handed_over.callback(os.close, arena)
            links = [[handed_over.enter_context(end).fileno() for end in socket.socketpair()] for _ in range(workers)]
            ends, sharing = [pair[0] for pair in links], [listener.fileno() for listener in self._listeners.sharing]
            orders = EngineOrders(self._device, arena, self._board, ends, sharing)
            self._children.append(Child("engine", orders, [arena, self._board, *ends, *sharing]))
            for index, (_, link) in enumerate(links):
                # Only one process can listen on a path.
                mine = [address for address in addresses if not (index and address.startswith("unix:"))]
                self._children.append(
                    Child(
                        "front_end",
                        FrontEndOrders(index, mine, self._settings.access, arena, self._board, link),
                        [arena, self._board, link],
                    )
                )

        engine, *front_ends = self._children
        report: EngineReport = self._receive(engine)
        self._device = report.device.split()[0]  # a restart must not fall back to another
        for front_end in front_ends:
            with suppress(OSError):  # its death is reported below
                front_end.line.send(report)
        for front_end in front_ends:
            self._receive(front_end)
        self._monitor.ready = True
        log.info("using %s: %s", report.device, report.reason)
        if not self._monitor.restarts:
            self._announce(
                f"normd is ready on {' '.join(addresses)}, with metrics on http://{address_of(self._http)}/metrics, "
                f"using {report.device}"
            )

    def _receive(self, child: Child) -> Any:
        self._wait([child], None)
        try:
            message = child.line.recv()
        except EOFError, OSError:
            raise _death_of(child) from None
        if isinstance(message, NormdError):
            raise _Failure(message) if self._monitor.restarts else message
        return message

    def _wait(self, children: list[Child], seconds: float | None) -> list[Child]:
        """The children that have spoken, or died."""
        woken = wait([self._signals, *(child.line for child in children)], seconds)
        if self._signals in woken:
            raise _Stop
        return [child for child in children if child.line in woken]

    def _watch(self) -> None:
        engine, *front_ends = self._children
        beats, silences = self._rows[:, board.HEARTBEATS].copy(), 0 * self._rows[:, 0]
        while True:
            for child in self._wait(self._children, 1):
                raise _death_of(child)
            silences = (silences + 1) * (beats == self._rows[:, board.HEARTBEATS])
            beats = self._rows[:, board.HEARTBEATS].copy()
            if silences.max() > _SILENT_SECONDS:
                raise _Failure(
                    f"the {[*front_ends, engine][silences.argmax()].name} was silent for {_SILENT_SECONDS} s"
                )

    def _drain(self) -> None:
        was_ready, self._monitor.ready = self._monitor.ready, False
        front_ends = self._children[1:] if was_ready else []
        log.info("stopping")
        for front_end in front_ends:
            front_end.process.terminate()
        deadline = time.monotonic() + DRAIN_SECONDS + 2
        for front_end in front_ends:
            with suppress(subprocess.TimeoutExpired):
                front_end.process.wait(max(deadline - time.monotonic(), 0))


def _death_of(child: Child) -> _Failure:
    return _Failure(f"the {child.name.replace('_', ' ')} exited with status {child.process.wait()}")
