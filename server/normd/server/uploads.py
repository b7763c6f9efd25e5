"""A call whose payload spans messages.

It leases all the arena that it needs at once, and turns a few pieces' worth as a ring: one piece is uploaded while
another is computed, and a third is sent back. If others wait for the arena, it lets them go first between two pieces.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from normd.server import board, link
from normd.server.batches import EXPIRED, Entry
from normd.server.engine_client import EngineClient
from normd.server.layouts import Layout, Wholes
from normd.server.recipes import Recipe, check_fit
from normd.server.results import ResultHeader, failure, last_part
from normd.server.settings import BATCH_BYTES, LEASED_ARENA_BYTES
from normd.wire.errors import NormdError
from normd.wire.framing import Frame
from normd.wire.pieces import Piece
from normd.wire.totals import Totals

_RING = 3
_RING_BYTES = LEASED_ARENA_BYTES // 8  # a larger piece goes round alone
_TURN_SECONDS = 1  # for which a lease is kept, although others wait


class _Running(NamedTuple):
    layout: Layout
    start: int
    done: asyncio.Future[NormdError | None]


class Upload:
    def __init__(self, engine: EngineClient, recipe: Recipe, entry: Entry, block_rows: int) -> None:
        self._engine, self._recipe, self._entry = engine, recipe, entry
        plan, pieces = recipe.plan, recipe.cut(block_rows)
        first = list(itertools.islice(pieces, _RING))  # none is larger than the very first
        self._pieces = itertools.chain(first, pieces)
        self._common = Wholes(plan, (operand for operand in plan.inputs if not operand.is_cut))
        self._step = self._layout(first[0]).size
        fits = len(first) * self._step <= min(_RING_BYTES, LEASED_ARENA_BYTES - self._common.size)
        self._ring = len(first) if fits else 1
        self._size = max(self._common.size + self._ring * self._step, 256)
        check_fit(recipe, self._size)
        self._arrived = self._leased_at = time.monotonic()
        self._start: int | None = None  # of the lease
        self._free: asyncio.Queue[int] = asyncio.Queue()
        self._running: asyncio.Queue[_Running | None] = asyncio.Queue()
        self._launched: set[asyncio.Future[NormdError | None]] = set()
        self._error: NormdError | None = None

    def _layout(self, piece: Piece) -> Layout:
        order = [operand for operand in self._recipe.order if operand.is_cut]
        return Layout(self._recipe.plan, piece, self._common, order, self._recipe.shared)

    async def run(
        self,
        read_into: Callable[[memoryview], Awaitable[None]],
        send: Callable[[Frame], Awaitable[None]],
        uploaded: Callable[[], None],
    ) -> None:
        """Answers the call. `uploaded` is called when no more of its payload will be read."""
        engine, entry = self._engine, self._entry
        engine.row.cells[board.INFLIGHT] += 1
        status = "CANCELLED"
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._receive(read_into)).add_done_callback(lambda _: uploaded())
                totals = await self._send_parts(send)
            status = self._error.status if self._error else "OK"
        finally:
            engine.row.cells[board.INFLIGHT] -= 1
            engine.row.count_requests(
                self._recipe.plan.op.name, status, time.monotonic() - self._arrived, entry.counted
            )
            if (start := self._start) is not None:
                # Not before the device is done with it.
                asyncio.gather(*self._launched).add_done_callback(
                    lambda _: engine.tell(link.GIVE_BACK, start, self._size)
                )
        await send(failure(entry.id, self._error) if self._error else last_part(entry.id, totals.result()))

    async def _lease(self) -> int:
        """Returns the start of the common area, which the ring follows."""
        self._start = start = await self._engine.lease(self._size)
        self._leased_at = time.monotonic()
        for index in range(self._ring):
            self._free.put_nowait(start + self._common.size + index * self._step)
        return start

    def _should_make_way(self) -> bool:
        return (
            self._engine.is_arena_wanted()
            and time.monotonic() - self._leased_at > _TURN_SECONDS
            and self._common.size <= BATCH_BYTES  # it must be kept elsewhere meanwhile
        )

    async def _make_way(self, common: int) -> int:
        """Gives the lease back, and queues for another."""
        arena, size = self._engine.arena, self._common.size
        kept = bytes(arena[common : common + size])
        self._start = None
        self._engine.tell(link.GIVE_BACK, common, self._size)
        common = await self._lease()
        arena[common : common + size] = kept
        return common

    async def _receive(self, read_into: Callable[[memoryview], Awaitable[None]]) -> None:
        arena, recipe, common = self._engine.arena, self._recipe, await self._lease()
        try:
            recipe.keep(self._common, arena, common)
            for operand in recipe.order:
                if not operand.is_cut:
                    place = common + self._common.given[operand]
                    await read_into(arena[place : place + recipe.plan.inputs[operand].nbytes])
            self._common.spell_out(arena, common)
            for piece in self._pieces:
                if self._should_make_way():
                    for _ in range(self._ring):  # until its pieces are answered
                        await self._free.get()
                    if self._error:
                        break
                    common = await self._make_way(common)
                layout, start = self._layout(piece), await self._free.get()
                if self._error:
                    break
                for offset, size in layout.inputs:
                    await read_into(arena[start + offset : start + offset + size])
                self._running.put_nowait(_Running(layout, start, self._launch(layout, common, start)))
        except NormdError as error:
            self._error = self._error or error
        self._running.put_nowait(None)

    def _launch(self, layout: Layout, common: int, start: int) -> asyncio.Future[NormdError | None]:
        engine, entry, sent = self._engine, self._entry, time.monotonic()
        done: asyncio.Future[NormdError | None] = asyncio.get_running_loop().create_future()
        self._launched.add(done)

        def finish(started: Any, error: NormdError | None) -> None:
            engine.row.observe(board.QUEUE_SECONDS, started - sent)
            self._launched.discard(done)
            done.set_result(EXPIRED if entry.deadline < started else error)

        job = layout.job(engine.arena_address + common, engine.arena_address + start, entry.shared)
        table = (layout.problem, job, [entry.deadline] if entry.deadline < math.inf else None)
        engine.ask(finish, link.RUN, [table], self._recipe.touched_bytes)
        return done

    async def _send_parts(self, send: Callable[[Frame], Awaitable[None]]) -> Totals:
        arena, totals = self._engine.arena, Totals(self._recipe.plan, self._recipe.span)
        while running := await self._running.get():
            layout, start, done = running
            error = await asyncio.shield(done)
            self._error = self._error or error
            if not self._error:
                totals.add(layout.piece, layout.total_parts(arena, start))
                if layout.cut_outputs:
                    header = ResultHeader(
                        ((operand, layout.piece.part(operand)) for operand in layout.cut_outputs), last=False
                    )
                    await send(header.frame(self._entry.id, layout.cut_views(arena, start)))
            self._free.put_nowait(start)
        return totals
