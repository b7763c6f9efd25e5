"""Counters in shared memory. Each process adds to a row of its own, and the supervisor sums them for `/metrics`.

prometheus_client's own multiprocess mode costs more for each call than all the rest of a front end's work on it.
"""

import bisect
import itertools
import mmap
from typing import NamedTuple

import numpy as np

from normd.wire.dtypes import Array
from normd.wire.errors import BY_STATUS
from normd.wire.memory import create_memory
from normd.wire.ops import OPS

_next_cell = itertools.count().__next__


class Histogram(NamedTuple):
    bounds: tuple[float, ...]
    cells: tuple[int, ...]  # one for each bound, one for infinity, and the sum


def _histogram(bounds: tuple[float, ...]) -> Histogram:
    return Histogram(bounds, tuple(_next_cell() for _ in range(len(bounds) + 2)))


_SECONDS = tuple(float(f"{digits}e{exponent}") for exponent in range(-5, 2) for digits in (1, 2.5, 5))

UNKNOWN_OP = "unknown"  # the label of a call whose op is not in the table
REQUESTS = {(op, code): _next_cell() for op in (*OPS, UNKNOWN_OP) for code in ("OK", *BY_STATUS)}
REQUEST_SECONDS, QUEUE_SECONDS, COMPUTE_SECONDS = _histogram(_SECONDS), _histogram(_SECONDS), _histogram(_SECONDS)
BATCH_REQUESTS = _histogram(tuple(2**power for power in range(12)))
RECEIVED_BYTES, SENT_BYTES, HEARTBEATS = _next_cell(), _next_cell(), _next_cell()
GAUGES = [_next_cell() for _ in range(7)]
INFLIGHT, ARENA_BYTES, WANTED_BYTES, STREAMS, KEPT_BYTES, DEVICE_USED, DEVICE_TOTAL = GAUGES
_CELLS = _next_cell() + 16  # rows share no cache line


def create_board(workers: int) -> int:
    """A row for each front end, and the last for the engine."""
    return create_memory("normd-board", (workers + 1) * _CELLS * 8)


def open_board(descriptor: int) -> Array:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.float64).reshape(-1, _CELLS)


class Row:
    def __init__(self, board: Array, index: int) -> None:
        self.cells: memoryview[float] = board[index].data

    def observe(self, histogram: Histogram, value: float, count: int = 1) -> None:
        self.cells[histogram.cells[bisect.bisect_left(histogram.bounds, value)]] += count
        self.cells[histogram.cells[-1]] += value * count

    def count_requests(self, op: str, code: str, seconds: float, count: int = 1) -> None:
        self.cells[REQUESTS[op if op in OPS else UNKNOWN_OP, code]] += count
        self.observe(REQUEST_SECONDS, seconds, count)
