"""Calls that arrived whole, in one message. They share a range of the arena and one message to the engine."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from normd.server import board, link
from normd.server.engine_client import EngineClient
from normd.server.recipes import Recipe
from normd.server.results import failure
from normd.wire.errors import DeadlineExceededError, NormdError
from normd.wire.framing import Buffer, Frame
from normd.wire.ops import Operand

_BRIEF_BYTES = 256 << 10
EXPIRED = DeadlineExceededError("the call's time ran out before it was computed")


class Entry(NamedTuple):
    id: int
    payload: Buffer
    deadline: float
    counted: bool
    shared: Mapping[Operand, int] | None = None  # the device's addresses
    holds: object = None  # what must stay alive until the device is done


class Batch:
    def __init__(self, engine: EngineClient, arrived: float) -> None:
        self._engine, self._arrived = engine, arrived
        self._groups: dict[Recipe, list[Entry]] = {}
        self.size = self.count = 0

    def add(self, recipe: Recipe, entry: Entry) -> None:
        if group := self._groups.get(recipe):
            group.append(entry)
        else:
            self._groups[recipe] = [entry]
            self.size += recipe.layout.common.size
        self.size += recipe.layout.size
        self.count += 1

    async def launch(self, answered: Callable[[list[Frame]], None]) -> None:
        """Waits for room, and sends the calls to the engine.

        `answered` must copy the frames, whose memory is reused.
        """
        engine, size = self._engine, max(self.size, 256)
        arena, address = engine.arena, engine.arena_address
        start = position = await engine.take_own(size)
        tables: list[link.Table] = []
        touched = 0
        for recipe, entries in self._groups.items():
            layout, common, jobs = recipe.layout, position, []
            if recipe.kept:
                recipe.keep(layout.common, arena, common)
                layout.common.spell_out(arena, common)
                position += layout.common.size
            for entry in entries:
                layout.fill(arena, position, entry.payload)
                jobs.append(layout.job(address + common, address + position, entry.shared))
                position += layout.size
            deadlines = [entry.deadline for entry in entries]
            tables.append((layout.problem, b"".join(jobs), deadlines if min(deadlines) < math.inf else None))
            touched += recipe.touched_bytes * len(entries)

        def finish(started: Any, error: NormdError | None) -> None:
            try:
                answered(self._frames(start, started, error))
            finally:
                engine.row.cells[board.INFLIGHT] -= self.count
                engine.give_back_own(start, size)

        engine.row.cells[board.INFLIGHT] += self.count
        engine.ask(finish, link.RUN, tables, touched)
        if self.count == 1 and touched <= _BRIEF_BYTES:
            engine.stay_awake()

    def _frames(self, position: int, started: float, error: NormdError | None) -> list[Frame]:
        arena, row, seconds = self._engine.arena, self._engine.row, time.monotonic() - self._arrived
        row.observe(board.QUEUE_SECONDS, started - self._arrived, self.count)
        frames = []
        for recipe, entries in self._groups.items():
            position += recipe.layout.common.size
            op, succeeded = recipe.plan.op.name, 0
            for entry in entries:
                if fault := EXPIRED if entry.deadline < started else error:
                    frames.append(failure(entry.id, fault))
                    row.count_requests(op, fault.status, seconds, entry.counted)
                else:
                    frames.append(recipe.header.frame(entry.id, recipe.answer(arena, position)))
                    succeeded += entry.counted
                position += recipe.layout.size
            row.count_requests(op, "OK", seconds, succeeded)
        return frames
