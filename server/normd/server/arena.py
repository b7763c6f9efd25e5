"""The memory through which tensors pass between the front ends and the engine."""

import bisect
import mmap
from collections import deque
from collections.abc import Callable

import numpy as np

from normd.server.settings import LEASED_ARENA_BYTES, OWN_ARENA_BYTES
from normd.wire.memory import create_memory

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def arena_bytes(workers: int) -> int:
    """The leased part comes first, and then each front end's own."""
    return LEASED_ARENA_BYTES + workers * OWN_ARENA_BYTES


def create_arena(workers: int) -> int:
    return create_memory("normd-arena", arena_bytes(workers))


def own_part(worker: int) -> Pool:
    return Pool(LEASED_ARENA_BYTES + worker * OWN_ARENA_BYTES, OWN_ARENA_BYTES)


def leased_part() -> Pool:
    return Pool(0, LEASED_ARENA_BYTES)


def address_of(memory: mmap.mmap) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


class Pool:
    """Hands out ranges of one part, first come first served, so that small requests cannot starve a large one."""

    def __init__(self, start: int, size: int) -> None:
        self._gaps = [(start, start + size)]
        self._waiting: deque[tuple[int, Callable[[int], None]]] = deque()
        self.used = self.wanted = 0

    def take(self, size: int) -> int | None:
        """The start of a range, if one can be had at once."""
        return None if self._waiting else self._cut(size)

    def request(self, size: int, granted: Callable[[int], None]) -> None:
        """Calls `granted` with the start of a range, now or when there is one."""
        self._waiting.append((size, granted))
        self.wanted += size
        self._grant()

    def give_back(self, start: int, size: int) -> None:
        self.used -= size
        stop, gaps = start + size, self._gaps
        index = bisect.bisect(gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, stop))
        self._grant()

    def _grant(self) -> None:
        while self._waiting and (start := self._cut(self._waiting[0][0])) is not None:
            size, granted = self._waiting.popleft()
            self.wanted -= size
            granted(start)

    def _cut(self, size: int) -> int | None:
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                self.used += size
                return start
        return None
