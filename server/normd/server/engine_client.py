"""A front end's access to the arena and the engine."""

import asyncio
import itertools
import mmap
import os
import time
from collections.abc import Callable
from typing import Any

from normd.server import board, link
from normd.server.arena import own_part
from normd.server.children import EngineReport, FrontEndOrders
from normd.server.settings import spin_seconds
from normd.wire.errors import NormdError

Answered = Callable[[Any, NormdError | None], None]


class EngineClient(asyncio.Protocol):
    def __init__(self, orders: FrontEndOrders, report: EngineReport) -> None:
        self.arena = memoryview(mmap.mmap(orders.arena, 0))
        self.arena_address = report.arena_address
        self.own = own_part(orders.index)
        self.rows = board.open_board(orders.board)
        self.row = board.Row(self.rows, orders.index)
        self._loop, self._spin_seconds, self._spin_until = asyncio.get_running_loop(), spin_seconds(), 0.0
        self._decoder = link.Decoder()
        self._tickets = itertools.count(1)
        self._waiting: dict[int, Answered] = {}

    def connection_made(self, transport: Any) -> None:
        self._write = transport.write

    def connection_lost(self, exc: Exception | None) -> None:
        os._exit(1)  # callers learn of it at once, and send their pieces again

    def data_received(self, data: bytes) -> None:
        for ticket, value, error in self._decoder.feed(data):
            self._waiting.pop(ticket)(value, None if error is None else NormdError(error))

    def tell(self, verb: int, *arguments: Any) -> None:
        self._write(link.encode(verb, 0, *arguments))

    def ask(self, answered: Answered, verb: int, *arguments: Any) -> None:
        ticket = next(self._tickets)
        self._waiting[ticket] = answered
        self._write(link.encode(verb, ticket, *arguments))

    def stay_awake(self) -> None:
        """Keeps the event loop polling for a moment, for an answer and then the caller's next call."""
        spinning, self._spin_until = self._spin_until, time.monotonic() + self._spin_seconds
        if self._spin_seconds and not spinning:
            self._spin()

    def _spin(self) -> None:
        if time.monotonic() < self._spin_until:
            self._loop.call_soon(self._spin)
        else:
            self._spin_until = 0.0

    async def take_own(self, size: int) -> int:
        """A range of this front end's part."""
        start = self.own.take(size)
        if start is None:
            start = await _granted(
                lambda grant: self.own.request(size, grant), lambda late: self.give_back_own(late, size)
            )
        self.row.cells[board.ARENA_BYTES] = self.own.used
        return start

    def give_back_own(self, start: int, size: int) -> None:
        self.own.give_back(start, size)
        self.row.cells[board.ARENA_BYTES] = self.own.used

    def is_arena_wanted(self) -> bool:
        """Whether any call waits for a lease."""
        return bool(self.rows[-1, board.WANTED_BYTES])

    async def lease(self, size: int) -> int:
        start: int = await self._ask_for(link.LEASE, size, lambda late: self.tell(link.GIVE_BACK, late, size))
        return start

    async def redeem(self, ticket: bytes) -> tuple[int, int] | None:
        region: tuple[int, int] | None = await self._ask_for(
            link.REDEEM, ticket, lambda late: self.tell(link.UNSHARE, late[0]) if late else None
        )
        return region

    async def _ask_for(self, verb: int, argument: Any, undo: Callable[[Any], None]) -> Any:
        return await _granted(lambda grant: self.ask(lambda value, _: grant(value), verb, argument), undo)


async def _granted(request: Callable[[Callable[[Any], None]], None], undo: Callable[[Any], None]) -> Any:
    """Waits for a grant. If the waiter is cancelled, the grant is undone when it comes."""
    future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    request(future.set_result)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda done: undo(done.result()))
        raise
