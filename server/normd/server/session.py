"""One stream: it checks each call, and hands it to a batch or an upload."""

import asyncio
import math
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

from normd.server import board
from normd.server.batches import Batch, Entry
from normd.server.engine_client import EngineClient
from normd.server.holdings import Holdings
from normd.server.pipes import Inbox, Outbox
from normd.server.recipes import Recipe
from normd.server.results import failure, last_part
from normd.server.settings import (
    BATCH_BYTES,
    DRAIN_SECONDS,
    KEPT_BYTES,
    QUEUED_BYTES,
    SLOW_LINK_SECONDS,
    STALL_SECONDS,
    STREAM_BYTES,
    UPLOADS,
)
from normd.server.uploads import Upload
from normd.v1 import normd_pb2 as pb
from normd.wire.errors import DeadlineExceededError, InvalidArgumentError, NormdError, OverloadedError, UnavailableError
from normd.wire.totals import empty_outputs

_BATCH_CALLS = 512
_LAST_CALL_SECONDS = 0.25  # that a draining stream stays open for the next piece of a call


def unread(seconds: int) -> DeadlineExceededError:
    return DeadlineExceededError(f"no answer was read for {seconds} s; read the stream while writing to it")


def check_room(engine: EngineClient) -> None:
    if engine.own.wanted > QUEUED_BYTES:
        raise OverloadedError(f"more than {QUEUED_BYTES} bytes of calls are waiting; try again later")


class Session:
    def __init__(self, engine: EngineClient, context: Any) -> None:
        self._engine = engine
        self._holdings = Holdings(engine)
        self._inbox = Inbox(context, engine.row, self._obey)
        self._outbox = Outbox(context, engine.row)
        self._batch = Batch(engine, 0.0)
        self._uploads: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._draining = False
        self._arrived = 0.0

    async def run(self) -> None:
        """Returns when all is answered. Raises a `NormdError` if the stream itself must end with one."""
        self._spawn(self._outbox.write_forever())
        self._spawn(self._receive())
        try:
            await self._ended
        finally:
            for task in self._tasks:
                task.cancel()
            self._holdings.release_all()

    def drain(self) -> None:
        """Lets the calls that have begun finish, for a while, and refuses new ones."""
        if self._draining:
            return
        self._draining = True
        self._outbox.post_messages([pb.StreamResponse(draining=True).SerializeToString()])
        self._spawn(self._end_when_idle())

    def check_progress(self, now: float) -> None:
        holds_up_others = self._uploads and self._engine.is_arena_wanted()
        patience = SLOW_LINK_SECONDS if self._outbox.is_paced and not holds_up_others else STALL_SECONDS
        if (self._outbox.waiting_since or now) < now - patience:
            self._end(unread(patience))
        elif (self._inbox.waiting_since or now) < now - patience:
            self._end(DeadlineExceededError(f"a call's payload stalled for {patience} s"))
        else:
            self._outbox.beat(now)

    def _obey(self, message: pb.StreamRequest) -> None:
        if message.release:
            self._holdings.release(message.release)
        if message.message_bytes:
            self._outbox.pace(message.message_bytes)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._uploads.discard(task)
        if not task.cancelled() and task.exception():
            self._end(task.exception())

    def _end(self, error: BaseException | None = None) -> None:
        if not self._ended.done():
            self._ended.set_exception(error) if error else self._ended.set_result(None)

    async def _finish_answers(self) -> None:
        if self._uploads:
            await asyncio.wait(self._uploads)
        await self._outbox.wait_until_owing(0)

    async def _end_when_idle(self) -> None:
        for _ in range(int(DRAIN_SECONDS / _LAST_CALL_SECONDS)):
            arrived = self._arrived
            await asyncio.sleep(_LAST_CALL_SECONDS)
            if arrived == self._arrived and not (
                self._uploads or self._outbox.owed or self._inbox.chunks or self._inbox.waiting_since
            ):
                break
        self._end(
            UnavailableError("the stream was closed before its calls had finished")
            if self._uploads or self._outbox.owed
            else None
        )

    async def _receive(self) -> None:
        inbox, outbox = self._inbox, self._outbox
        while inbox.chunks or await inbox.fill():
            self._arrived = time.monotonic()
            self._batch = Batch(self._engine, self._arrived)
            while inbox.chunks:
                call, data, first, fault = inbox.chunks.popleft()
                if not first:  # the rest of a call that has failed
                    continue
                try:
                    if fault:
                        raise InvalidArgumentError(fault)
                    if waiting := self._take(call, data):
                        await waiting
                except NormdError as error:
                    outbox.post([failure(call.id, error)])
                    if call.HasField("operation") and not call.continuation:
                        self._engine.row.count_requests(call.operation.op, error.status, 0.0)
                if outbox.owed > STREAM_BYTES:
                    await outbox.wait_until_owing()
            await self._launch()
        await self._finish_answers()
        self._end()

    def _take(self, call: pb.Call, data: memoryview) -> Coroutine[Any, Any, None] | None:
        """Starts on a call. Returns what is left to do before the next one, which for a small call is nothing."""
        action = call.WhichOneof("action")
        if action != "operation":
            if action is None:
                raise InvalidArgumentError("a call must have an operation, a put or a share")
            return self._put(call, data) if action == "put" else self._holdings.share(call)
        recipe, size, timeout, counted = self._holdings.recipe(call), call.size, call.timeout, not call.continuation
        if size != recipe.payload_bytes:
            raise InvalidArgumentError(
                f"the call declares {size} bytes; its shapes and dtypes make {recipe.payload_bytes}"
            )
        if not timeout >= 0:
            raise InvalidArgumentError(f"timeout is {timeout}; it must be seconds, or 0 for no limit")
        if counted:
            if self._draining:
                raise UnavailableError("the server is closing this stream; open another")
            check_room(self._engine)
        deadline = self._arrived + timeout if timeout else math.inf
        if recipe.is_empty:
            return self._answer_empty(call, recipe)
        entry = Entry(call.id, data, deadline, counted, *(self._holdings.place(call, recipe) if recipe.shared else ()))
        if not recipe.is_small or len(data) < size or call.block_rows:
            return self._upload(call, Upload(self._engine, recipe, entry, call.block_rows), data)
        self._batch.add(recipe, entry)
        return self._launch() if self._batch.size > BATCH_BYTES // 2 or self._batch.count == _BATCH_CALLS else None

    async def _launch(self) -> None:
        batch, self._batch = self._batch, Batch(self._engine, self._arrived)
        if batch.count:
            promised = batch.size + batch.count * 256
            self._outbox.owed += promised
            await batch.launch(partial(self._outbox.post, promised=promised))

    async def _upload(self, call: pb.Call, upload: Upload, data: memoryview) -> None:
        await self._launch()
        while len(self._uploads) >= UPLOADS:
            await asyncio.wait(self._uploads, return_when=asyncio.FIRST_COMPLETED)
        self._inbox.begin_payload(call, data)
        uploaded = asyncio.Event()
        self._uploads.add(self._spawn(upload.run(self._inbox.read_into, self._outbox.send, uploaded.set)))
        await uploaded.wait()
        self._arrived = time.monotonic()
        self._batch = Batch(self._engine, self._arrived)

    async def _put(self, call: pb.Call, data: memoryview) -> None:
        tensor, parts = self._holdings.check_put(call), []
        if self._engine.row.cells[board.KEPT_BYTES] + call.size > KEPT_BYTES:
            # The calls that follow would only learn that the handle is missing.
            self._end(
                full := OverloadedError(f"a front end keeps at most {KEPT_BYTES} bytes of handles; try again later")
            )
            raise full
        if len(data) < call.size:
            await self._launch()
        self._inbox.begin_payload(call, data)
        for start in range(0, call.size, BATCH_BYTES // 8):  # memory grows with what arrives, not with what is declared
            parts.append(bytearray(min(call.size - start, BATCH_BYTES // 8)))
            await self._inbox.read_into(memoryview(parts[-1]))
        self._holdings.put(call.put.handle, tensor, b"".join(parts))

    async def _answer_empty(self, call: pb.Call, recipe: Recipe) -> None:
        self._outbox.post([last_part(call.id, empty_outputs(recipe.plan))])
        self._engine.row.count_requests(recipe.plan.op.name, "OK", 0.0, not call.continuation)
