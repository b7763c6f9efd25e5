"""One call to a server: it keeps a window of pieces in flight, retries them, and merges their answers in order."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator

from normd.client._fleet import Fleet
from normd.client._flights import PieceFlight
from normd.client._handles import Handle
from normd.client._host_call import HostCall
from normd.client._replica import BULK_STREAMS
from normd.client._shared import Region, locate
from normd.wire.dtypes import Array
from normd.wire.errors import NormdError, OverloadedError, UnavailableError
from normd.wire.messages import HANDLE_BYTES
from normd.wire.ops import Operand, Role
from normd.wire.pieces import PIECE_BYTES, Piece, cut, row_bytes, whole
from normd.wire.spans import is_plain

SMALL_BYTES = 128 << 10  # of x; a larger call goes on connections of its own, so that small ones need not wait for it
_WINDOW, _WINDOW_BYTES = 12, 64 << 20
_SHARED_PIECE_BYTES = 16 << 20
_PATIENCE = {UnavailableError: 3.5, OverloadedError: 30.0}  # seconds of retrying without any success
_RESTART_SECONDS = 8.0  # for a server that went away during the call


class RemoteCall:
    def __init__(self, fleet: Fleet, host: HostCall, deadline: float, ended: Callable[[], None]) -> None:
        self.host: HostCall | None = host
        self.handles, self.deadline = host.handles, deadline
        self.shared: dict[Operand, tuple[Region, int]] = {}
        self.stages = False
        self.error: BaseException | None = None
        self._fleet, self._ended = fleet, ended
        self._lock = threading.Lock()  # held to write to the caller's arrays, so that nothing is written after the end
        self._failing_since: float | None = None
        self._landed: dict[int, tuple[Piece, dict[Operand, Array]]] = {}
        self._merged = self._started = 0
        self._was_heard = False
        self._fingerprint: str | None = None
        self._pieces: Iterator[Piece] | None = None
        self._is_small = host.arrays["x"].nbytes <= SMALL_BYTES

    def start(self, host: HostCall, failure: NormdError | None = None, sent: bool = False) -> None:
        """`failure` is how an earlier attempt at a small call ended, which may have been `sent`."""
        plan = host.plan
        if self._is_small:
            self._started, flight = 1, PieceFlight(self, whole(plan), 0)
            flight.sent = sent
            if failure:
                self.lose(flight, failure)
            else:
                self._send(flight)
            return
        piece_bytes = PIECE_BYTES
        if self._fleet.shares_memory:
            large = {operand: host.arrays[operand.name] for operand in plan.inputs} | host.outputs
            large = {operand: array for operand, array in large.items() if operand.role is Role.VALUES}
            self.shared = {
                operand: place for operand, array in large.items() if is_plain(array) and (place := locate(array))
            }
            self.stages = True
            if len(self.shared) == len(large):
                piece_bytes = _SHARED_PIECE_BYTES
        if host.arrays["x"].nbytes > piece_bytes:
            wholes = (
                operand.name for operand in plan.inputs if not operand.is_cut and operand.name not in self.handles
            )
            self.handles |= {
                name: Handle(host.arrays[name]) for name in wholes if host.arrays[name].nbytes <= HANDLE_BYTES
            }
        self._pieces = cut(plan, piece_bytes)
        with self._lock:
            flights = self._next_flights(
                max(min(_WINDOW * self._fleet.size, _WINDOW_BYTES // max(row_bytes(plan), 1)), 1)
            )
        for flight in flights:
            self._send(flight)

    def bind(self, fingerprint: str | None) -> None:
        """Raises unless a piece may go to a server with this fingerprint. All the rows of a call come from one kind."""
        if self._is_small:
            return
        with self._lock:
            self._fingerprint = self._fingerprint or fingerprint
        if fingerprint != self._fingerprint:
            raise UnavailableError(
                "the call began on another kind of device, and no server of that kind can be reached"
            )

    def end(self, error: BaseException | None = None) -> None:
        """After this, nothing is written to the caller's arrays from this process."""
        with self._lock:
            host, self.host = self.host, None
            if host is None:
                return
            self.error = host.explained(error) if isinstance(error, NormdError) else error
        self._ended()

    def land(self, flight: PieceFlight, parts: dict[Operand, Array]) -> None:
        with self._lock:
            host = self.host
            if host is None:
                return
            self._failing_since = None
            for operand in host.outputs:
                if operand in parts:
                    host.write(operand, flight.piece, parts.pop(operand))
            self._landed[flight.index] = (flight.piece, parts)
            merged = self._merged
            while self._merged in self._landed:
                host.merge(*self._landed.pop(self._merged))
                self._merged += 1
            flights = self._next_flights(self._merged - merged) if self._pieces else []
            finished = self._merged == self._started
        for following in flights:
            self._send(following)
        if finished:
            self.end()

    def lose(self, flight: PieceFlight, error: NormdError) -> None:
        host, now = self.host, time.monotonic()
        if host is None:
            return
        self._failing_since = self._failing_since or now
        patience = _PATIENCE.get(type(error), 0.0)
        self._was_heard |= flight.sent
        if type(error) is UnavailableError and self._was_heard:
            patience = _RESTART_SECONDS
        if type(error) is OverloadedError and self.deadline < math.inf:
            patience = self.deadline - self._failing_since
        # In place in shared memory, the piece may be half done.
        spoilt = flight.sent and host.in_place and self.shared and type(error) is not OverloadedError
        delay = min(0.01 * 2 ** min(flight.attempts, 10), 0.5) * random.uniform(0.5, 1)
        # A piece's first failure is no sign that retrying is in vain: other streams may be slow, and yet alive.
        until = self._failing_since + patience if flight.attempts or not patience else math.inf
        if spoilt or self._fleet.is_closed or now + delay >= min(until, self.deadline):
            self.end(error)
        else:
            retry = PieceFlight(self, flight.piece, flight.index, flight.attempts + 1)
            self._fleet.later(delay, lambda: self._send(retry))

    def _next_flights(self, count: int) -> list[PieceFlight]:
        pieces = zip(range(self._started, self._started + count), self._pieces or (), strict=False)
        flights = [PieceFlight(self, piece, index) for index, piece in pieces]
        self._started += len(flights)
        return flights

    def _send(self, flight: PieceFlight) -> None:
        if self.host is not None:
            # A region is pinned for each stream that it is shared on, so a call in shared memory keeps to one.
            stream = (
                self._fleet.quick()
                if self._is_small
                else self._fleet.bulk(self._fingerprint, flight.index > 0, 1 if self.shared else BULK_STREAMS)
            )
            stream.send(flight)
