"""One thread's way to the card, for jobs on host memory."""

import ctypes
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from normd.kernels.backend import JOB
from normd.wire.dtypes import ITEMSIZE
from normd.wire.ops import Slot
from normd.wire.plans import Problem

UNITS = len(Slot)  # the field of a job
TABLE_JOBS = 4096
PORTABLE_AND_MAPPED = 3  # cudaHostAlloc's and cudaHostRegister's flags
_KEPT_BYTES = 256 << 20  # of the card, between jobs

type Job = tuple[Any, ...]  # the fields of `JOB`


class Lane:
    """A stream, memory on the card, and a pinned table that the card reads in place."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.table = runtime.hostAlloc(TABLE_JOBS * JOB.size, PORTABLE_AND_MAPPED)
        self.listed = 0
        self._pool = cupy.cuda.MemoryPool()
        self._borrowed: list[Any] = []
        self._results: list[tuple[int, int, int]] = []

    def allocate(self, size: int) -> int:
        """Memory on the card, until the next `wait`."""
        self._borrowed.append(self._pool.malloc(size))
        return int(self._borrowed[-1].ptr)

    def upload(self, source: int, size: int) -> int:
        target = self.allocate(size)
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.stream.ptr)
        return target

    def result_for(self, target: int, size: int) -> int:
        """Memory on the card, which `download` copies to `target`."""
        self._results.append((target, source := self.allocate(size), size))
        return source

    def on_copies(self, problem: Problem, job: Job) -> Job:
        """The job with its large operands on the card. `download` brings the results back."""
        fields, values = list(job), job[UNITS] * problem.unit
        inputs = {Slot.WEIGHT: problem.period, Slot.BIAS: problem.period, Slot.X: values, Slot.OTHER: values}
        for slot, count in inputs.items():
            if job[slot]:
                fields[slot] = self.upload(job[slot], count * ITEMSIZE[problem.dtypes[slot]])
        for slot in (Slot.Y, Slot.FIRST) if problem.kind == "normalize" else (Slot.Y,):
            if job[slot]:
                fields[slot] = self.result_for(job[slot], values * ITEMSIZE[problem.dtypes[slot]])
        return tuple(fields)

    def list_jobs(self, jobs: list[Job]) -> int:
        """Writes jobs to the table, and returns their address."""
        if self.listed + len(jobs) > TABLE_JOBS:
            self.stream.synchronize()
            self.listed = 0
        address: int = self.table + self.listed * JOB.size
        ctypes.memmove(address, b"".join([JOB.pack(*job) for job in jobs]), len(jobs) * JOB.size)
        self.listed += len(jobs)
        return address

    def download(self) -> None:
        for result in self._results:
            runtime.memcpyAsync(*result, runtime.memcpyDefault, self.stream.ptr)

    def wait(self) -> None:
        self._results.clear()
        self.stream.synchronize()
        self.listed = 0
        if self._borrowed:
            self._borrowed.clear()
            if self._pool.total_bytes() > _KEPT_BYTES:
                self._pool.free_all_blocks()

    def __del__(self, free: Callable[[int], None] = runtime.freeHost) -> None:
        free(self.table)
