"""One connection to a server, with one long-lived stream on it: a thread that writes, and one that reads."""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import grpc

from normd.client._channels import Endpoint
from normd.client._forks import in_grpc
from normd.client._kept import Kept
from normd.client._pulse import SILENT_SECONDS, Pulse
from normd.v1 import normd_pb2 as pb
from normd.wire.errors import NormdError, UnavailableError
from normd.wire.framing import Buffer, Deframer, Frame, pack, unpack
from normd.wire.messages import CROWDED, FINGERPRINT, SERVICE, read_error

# Of small calls in one message: enough to share its cost, few enough that both ends stay busy.
_MESSAGE_BYTES = 512 << 10
# Behind this many unanswered messages, the next one waits a little to be filled. Else small ones would stay small.
_AHEAD, _FILL_SECONDS = 4, 0.02
_SHORT_BYTES = 64 << 10
_MAKE_WAY_SECONDS = 1
_NUDGE_SECONDS = 0.5
_DIALS = 8  # in search of the front end with the fewest streams


class Flight(Protocol):
    """One piece on its way to a server and back."""

    id: int

    def write(self, kept: Kept, fingerprint: str | None, frames: list[Frame]) -> bool:
        """Adds the frames that send it. False if it is not to be sent after all."""

    def receive(self, payload: list[Buffer], last: bool) -> None:
        """Takes one whole part of its answer."""

    def fail(self, error: NormdError) -> None: ...


class Stream:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._target = endpoint, endpoint.target
        self._outbox: queue.SimpleQueue[Flight | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._kept = Kept(endpoint.target, weakref.WeakMethod(self._wake))
        self._pulse = Pulse()
        self._ahead = deque([0] * _AHEAD, _AHEAD)  # a flight's id from each of the latest messages
        self._is_filling = False
        self._rpc: Any = None
        self._deframer: Deframer[pb.Result] = Deframer()
        self._payload: list[Buffer] = []
        self.flights: dict[int, Flight] = {}
        self.error: NormdError | None = None  # why it has ended
        self.takes_calls = True  # not once it drains, or has ended
        self.fingerprint: str | None = None  # the server's, once it has accepted the stream
        self.reader = threading.Thread(target=self._run, name="normd-stream", daemon=True)
        self.reader.start()
        threading.Thread(target=self._watch, name="normd-pulse", daemon=True).start()

    def send(self, flight: Flight) -> None:
        self.flights[flight.id] = flight
        self._outbox.put(flight)
        if self.error and self.flights.pop(flight.id, None):  # `close` may have missed it
            flight.fail(self.error)

    def close(self, error: NormdError) -> None:
        with self._lock:
            self.error, self.takes_calls = self.error or error, False
            rpc = self._rpc
        self._pulse.stop()
        self._wake()
        if rpc:
            rpc.cancel()
        for number in list(self.flights):
            if flight := self.flights.pop(number, None):  # whoever takes a flight out ends it
                flight.fail(self.error)

    def _make_way(self) -> None:
        """Closes the stream for a fork. Pieces that are not answered soon are sent again after it."""
        self.takes_calls, stop = False, time.monotonic() + _MAKE_WAY_SECONDS
        while self.flights and time.monotonic() < stop:
            time.sleep(0.001)
        self.close(UnavailableError("the connection was closed for a fork"))

    def _wake(self) -> None:
        self._outbox.put(None)

    def _watch(self) -> None:
        if self._pulse.falls_silent():
            self.close(UnavailableError(f"the server at {self._target} has been silent for {SILENT_SECONDS} s"))

    def _run(self) -> None:
        error: NormdError = UnavailableError(f"the server at {self._target} closed the stream")
        try:
            with in_grpc(self._make_way):
                for dial in range(_DIALS):
                    with self._endpoint.channel() as channel:
                        if self._converse(channel, choosy=dial < _DIALS - 1):
                            break
        except Exception as failure:
            error = self._explained(failure)
        self.close(error)
        self._rpc = None

    def _converse(self, channel: grpc.Channel, choosy: bool) -> bool:
        """Uses a connection until it ends. False if it was given up at once, for a better one."""
        decided, given_up = threading.Event(), False

        def requests() -> Iterator[bytes]:
            decided.wait()
            if self.fingerprint and not given_up:
                yield from self._messages()

        method: Any = channel.stream_stream(f"/{SERVICE}/Stream", None, self._read_if_short)
        rpc = method(requests(), metadata=self._endpoint.metadata)
        try:
            with self._lock:
                self._rpc = rpc
                if self.error:
                    return True
            greeting = dict(rpc.initial_metadata() or ())
            self._pulse.hear(0)
            if greeting.get(CROWDED) == "1" and choosy and not self._endpoint.is_unix:
                given_up = True
                return False
            self.fingerprint = greeting.get(FINGERPRINT)
        finally:
            decided.set()
        for raw in rpc:
            if raw:
                self._read(raw)
        return True

    def _messages(self) -> Iterator[bytes]:
        outbox, kept, pulse, told = self._outbox, self._kept, self._pulse, 0
        try:
            while not self.error:
                try:
                    flight = outbox.get(timeout=_NUDGE_SECONDS if self.flights else None)
                except queue.Empty:
                    yield b""  # Traefik reports that it has lost the server only when the next message comes
                    continue
                if (released := kept.take_released()) or told != pulse.message_bytes:
                    told = pulse.message_bytes
                    yield pb.StreamRequest(release=released, message_bytes=told).SerializeToString()
                frames = self._fill(flight)
                del flight  # an idle stream keeps no caller's arrays alive
                yield from pack(frames)
                if kept.released:
                    self._wake()
        except Exception as failure:
            self.close(self._explained(failure))

    def _fill(self, flight: Flight | None) -> list[Frame]:
        """The frames of this flight, and of those that are queued behind it."""
        outbox, size, latest, stop = self._outbox, 0, 0, time.monotonic() + _FILL_SECONDS
        frames: list[Frame] = []
        self._is_filling = True
        with suppress(queue.Empty):
            while True:
                if flight is not None:
                    size, latest = size + self._write(flight, frames), flight.id
                if size >= _MESSAGE_BYTES:
                    break
                is_behind = self._ahead[0] in self.flights and self._ahead[-1] in self.flights
                flight = outbox.get(is_behind, max(stop - time.monotonic(), 0))
        self._is_filling = False
        if latest:
            self._ahead.append(latest)
        return frames

    def _write(self, flight: Flight, frames: list[Frame]) -> int:
        try:
            if flight.write(self._kept, self.fingerprint, frames):
                return frames[-1][1] + 256
            self.flights.pop(flight.id, None)
        except NormdError as error:
            if self.flights.pop(flight.id, None):
                flight.fail(error)
        return 0

    def _read_if_short(self, raw: bytes) -> bytes:
        """gRPC's own thread calls this as a deserializer.

        Answering here spares a lone call the waking of the reader.
        """
        if self._pulse.hear(len(raw)):
            self._wake()
        if len(raw) > _SHORT_BYTES:
            return raw
        try:
            self._read(raw)
        except Exception as failure:
            self.close(self._explained(failure))
        return b""

    def _read(self, raw: bytes) -> None:
        message, data = unpack(pb.StreamResponse, raw)
        if message.draining:
            self.takes_calls = False
        chunks = self._deframer.feed(message.results[:], data)
        unfinished, payload = self._deframer.open, self._payload
        for result, chunk, _, fault in chunks:
            if fault:
                raise NormdError(f"the server's answer is malformed: {fault}")
            payload.append(chunk)
            if result is not unfinished:
                self._deliver(result, payload)
                payload = []
        self._payload = payload
        if self._is_filling:
            self._wake()

    def _explained(self, failure: Exception) -> NormdError:
        if isinstance(failure, NormdError):
            return failure
        if isinstance(failure, grpc.RpcError):
            return self._endpoint.translated(failure)
        return NormdError(f"the stream to {self._target} failed: {failure!r}")

    def _deliver(self, result: pb.Result, payload: list[Buffer]) -> None:
        last = result.last
        flight = self.flights.pop(result.id, None) if last else self.flights.get(result.id)
        if flight is None:
            return
        if result.HasField("error"):
            flight.fail(read_error(result.error))
            return
        try:
            flight.receive(payload, last)
        except Exception as failure:
            flight.fail(self._explained(failure))
