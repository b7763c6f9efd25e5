"""The two directions of a stream: chunks of payloads coming in, and frames going out."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from normd.server import board
from normd.server.settings import MESSAGE_CALLS, STREAM_BYTES
from normd.v1 import normd_pb2 as pb
from normd.wire.errors import CancelledError, InvalidArgumentError
from normd.wire.framing import MESSAGE_BYTES, Deframer, Frame, pack, unpack

_PROGRESS_BYTES = 64 << 10  # less than this does not end a stall
_LEAST_MESSAGE_BYTES = 16 << 10
_HEARTBEAT_SECONDS = 3


class Inbox:
    def __init__(self, context: Any, row: board.Row, obey: Callable[[pb.StreamRequest], None]) -> None:
        """`obey` takes the fields of a message that are not part of a call."""
        self._read, self._row, self._obey = context.read, row, obey
        self._deframer: Deframer[pb.Call] = Deframer()
        self.chunks: deque[tuple[pb.Call, memoryview, bool, str | None]] = deque()
        self.waiting_since: float | None = None  # for more of a payload
        self._cancelled: Iterable[int] = ()
        self._waited = self._progress = 0.0
        self._ended = False
        self._current = memoryview(b"")
        self._call = pb.Call()

    async def fill(self) -> bool:
        """Reads a message into `chunks`. False at the end of the stream."""
        raw: Any = grpc.aio.EOF if self._ended else await self._read()
        if raw is grpc.aio.EOF:
            self._ended = True
            return False
        self._row.cells[board.RECEIVED_BYTES] += len(raw)
        message, data = unpack(pb.StreamRequest, raw)
        if len(message.calls) > MESSAGE_CALLS:
            raise InvalidArgumentError(f"a message begins {len(message.calls)} calls; the limit is {MESSAGE_CALLS}")
        self._cancelled = message.cancel
        self._obey(message)
        self.chunks += self._deframer.feed(list(message.calls), data)
        return True

    def begin_payload(self, call: pb.Call, first: memoryview) -> None:
        self._call, self._current, self._waited = call, first, 0.0

    async def read_into(self, target: memoryview) -> None:
        """Fills `target` from the payload under way. Raises a `NormdError` of that call if it cannot."""
        while target:
            if not self._current:
                self._current = await self._next_chunk()
            size = min(len(target), len(self._current))
            target[:size] = self._current[:size]
            target, self._current = target[size:], self._current[size:]

    async def _next_chunk(self) -> memoryview:
        while not self.chunks:
            self.waiting_since = time.monotonic() - self._waited
            try:
                more = await self.fill()
            finally:
                self._waited, self.waiting_since = time.monotonic() - self.waiting_since, None
            if not more:
                raise InvalidArgumentError(self._deframer.fault_at_end())
            if self._call.id in self._cancelled:
                raise CancelledError("the caller cancelled the call")
        _, data, _, fault = self.chunks.popleft()
        if fault:
            raise InvalidArgumentError(fault)
        self._progress += len(data)
        if self._progress >= _PROGRESS_BYTES:
            self._waited = self._progress = 0.0
        return data


class Outbox:
    def __init__(self, context: Any, row: board.Row) -> None:
        self._write, self._row = context.write, row
        self._queue: deque[tuple[Iterable[bytes], int, asyncio.Future[None] | None]] = deque()
        self._filled, self.drained = asyncio.Event(), asyncio.Event()
        self.owed = 0  # bytes of answers that are being computed, or wait to be written
        self.waiting_since: float | None = None  # for the caller to read
        self.is_paced, self._message_bytes, self._written_at = False, MESSAGE_BYTES, 0.0

    def pace(self, message_bytes: int) -> None:
        self.is_paced, self._message_bytes = True, min(max(message_bytes, _LEAST_MESSAGE_BYTES), MESSAGE_BYTES)

    def beat(self, now: float) -> None:
        if self.is_paced and not self.waiting_since and now - self._written_at >= _HEARTBEAT_SECONDS:
            self.post_messages([b""])

    def post(self, frames: list[Frame], promised: int = 0) -> None:
        """Copies frames, and queues them. `promised` is what was added to `owed` for them."""
        self.post_messages(list(pack(frames, self._message_bytes)), promised)

    def post_messages(self, messages: list[bytes], promised: int = 0) -> None:
        size = sum(map(len, messages))
        self.owed += size - promised
        self._queue.append((messages, size, None))
        self._filled.set()

    async def send(self, frame: Frame) -> None:
        """Returns when the frame's memory has been read."""
        written: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._queue.append((pack([frame], self._message_bytes), 0, written))
        self._filled.set()
        await written

    async def wait_until_owing(self, most: int = STREAM_BYTES) -> None:
        while self.owed > most:
            self.drained.clear()
            await self.drained.wait()

    async def write_forever(self) -> None:
        while True:
            while self._queue:
                messages, size, written = self._queue.popleft()
                for message in messages:
                    self.waiting_since = self._written_at = time.monotonic()
                    self._row.cells[board.SENT_BYTES] += len(message)
                    await self._write(message)
                self.waiting_since = None
                self.owed -= size
                self.drained.set()
                if written and not written.done():
                    written.set_result(None)
            self._filled.clear()
            await self._filled.wait()
