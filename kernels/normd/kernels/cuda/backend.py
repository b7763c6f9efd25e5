"""The CUDA back end."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import cupy
from cupy.cuda import nvrtc, runtime

from normd.kernels.backend import JOB, Backend, Work, common_plans
from normd.kernels.cuda.launcher import Launcher
from normd.kernels.cuda.launches import Program, program
from normd.kernels.cuda.tilings import Card
from normd.wire.dtypes import ITEMSIZE, Array
from normd.wire.errors import UnavailableError
from normd.wire.ops import Operand, Slot
from normd.wire.pieces import Piece
from normd.wire.plans import Problem

_UNITS = len(Slot)  # the field of a job
_TABLE_JOBS = 4096
_PORTABLE_AND_MAPPED = 3  # cudaHostAlloc's and cudaHostRegister's flags
_FEW_VALUES = 1 << 16  # a larger job reads its weights from a copy on the card, not across the bus for each row

_Job: TypeAlias = tuple[Any, ...]  # the fields of `JOB`


class _Step(NamedTuple):
    problem: Problem
    program: Program
    jobs: list[_Job]


class _Lane:
    """What one thread needs to run jobs: a stream, and a pinned table that the card reads in place."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.table = runtime.hostAlloc(_TABLE_JOBS * JOB.size, _PORTABLE_AND_MAPPED)
        self.listed = 0
        self.borrowed: list[Any] = []

    def allocate(self, size: int) -> int:
        """Memory on the card, until the next `wait`."""
        with self.stream:
            self.borrowed.append(cupy.cuda.alloc(size))
        return int(self.borrowed[-1].ptr)

    def copy(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self.stream.ptr)

    def upload(self, source: int, size: int) -> int:
        target = self.allocate(size)
        self.copy(target, source, size)
        return target

    def with_weights_on_card(self, problem: Problem, job: _Job) -> _Job:
        fields = list(job)
        for slot in (Slot.WEIGHT, Slot.BIAS):
            if fields[slot]:
                fields[slot] = self.upload(fields[slot], problem.period * ITEMSIZE[problem.dtypes[slot]])
        return tuple(fields)

    def list_jobs(self, jobs: list[_Job]) -> int:
        """Writes jobs to the table, and returns their address."""
        if self.listed + len(jobs) > _TABLE_JOBS:
            self.stream.synchronize()
            self.listed = 0
        address: int = self.table + self.listed * JOB.size
        ctypes.memmove(address, b"".join([JOB.pack(*job) for job in jobs]), len(jobs) * JOB.size)
        self.listed += len(jobs)
        return address

    def wait(self) -> None:
        self.stream.synchronize()
        self.listed = 0
        self.borrowed.clear()

    def __del__(self, free: Callable[[int], None] = runtime.freeHost) -> None:
        free(self.table)


class CudaBackend(Backend):
    in_host_memory = False

    def __init__(self, index: int) -> None:
        try:
            count = runtime.getDeviceCount()
            if index >= count:
                raise UnavailableError(f"there is no cuda:{index}; this machine has {count} cards")
            properties = runtime.getDeviceProperties(index)
            nvrtc.getVersion()
        except (RuntimeError, OSError) as error:
            raise UnavailableError(f"no card can be used: {error}") from error
        self.index, self.name, self.model = index, f"cuda:{index}", properties["name"].decode()
        self._card = Card(properties["major"] * 10 + properties["minor"], properties["multiProcessorCount"])
        self._launcher = Launcher(self._card.arch)
        self._thread = threading.local()

    def _features(self) -> str:
        return f"{self._card} {nvrtc.getVersion()}"

    def attach(self, address: int, size: int) -> int:
        runtime.setDevice(self.index)
        runtime.hostRegister(address, size, _PORTABLE_AND_MAPPED)
        return int(runtime.pointerGetAttributes(address).devicePointer)

    def detach(self, address: int) -> None:
        runtime.setDevice(self.index)
        runtime.hostUnregister(address)

    def is_sound(self) -> bool:
        try:
            self._lane().wait()
        except runtime.CUDARuntimeError:
            return False
        return True

    def warm_up(self) -> None:
        plans = common_plans([4, 64, 100, 768, 1001, 4096])
        programs = [program(plan.problem, plan.units, True, True, self._card) for plan in plans]
        variants = {launch.variant for each in programs for launch in each.launches}
        with ThreadPoolExecutor(
            len(os.sched_getaffinity(0)), initializer=runtime.setDevice, initargs=(self.index,)
        ) as pool:
            list(pool.map(self._launcher.load, variants))

    def schedule(self, tables: Mapping[Problem, bytes]) -> Work:
        steps = [step for problem, table in tables.items() for step in self._steps(problem, table)]
        return Work(all(self._launcher.has(step.program) for step in steps), partial(self._run, steps))

    def compute(
        self, piece: Piece, scalar: float, inputs: Mapping[Operand, Array], outputs: Mapping[Operand, Array]
    ) -> None:
        with cupy.cuda.Device(self.index):
            lane = self._lane()
            try:
                addresses = [0] * len(Slot)
                for operand, array in inputs.items():
                    addresses[operand.slot] = lane.upload(array.ctypes.data, array.nbytes)
                for operand, array in outputs.items():
                    addresses[operand.slot] = lane.allocate(array.nbytes)
                self.enqueue(piece.problem, addresses, piece.units, scalar, lane.stream.ptr, lane.allocate)
                for operand, array in outputs.items():
                    lane.copy(array.ctypes.data, addresses[operand.slot], array.nbytes)
            finally:
                lane.wait()

    def enqueue(
        self,
        problem: Problem,
        addresses: list[int],
        units: int,
        scalar: float,
        stream: int,
        allocate: Callable[[int], int],
    ) -> None:
        """Queues one job on memory of the card, and does not wait. `allocate` gives scratch memory in stream order."""
        each = program(problem, units, _is_aligned(addresses), False, self._card)
        scratch = allocate(each.scratch_bytes) if each.scratch_bytes else 0
        callers = runtime.getDevice()
        runtime.setDevice(self.index)  # this also gives a new thread its context
        try:
            self._launcher.launch(each, (*addresses, units, scalar), scratch, stream)
        finally:
            if callers != self.index:
                runtime.setDevice(callers)

    def _lane(self) -> _Lane:
        if not hasattr(self._thread, "lane"):
            runtime.setDevice(self.index)
            self._thread.lane = _Lane()
        lane: _Lane = self._thread.lane
        return lane

    def _steps(self, problem: Problem, table: bytes) -> Iterator[_Step]:
        """Jobs share a launch if their kernel takes a table, and they are of about one size."""
        alike: dict[tuple[int, bool], list[_Job]] = {}
        for job in JOB.iter_unpack(table):
            alike.setdefault(((job[_UNITS] - 1).bit_length() // 3, _is_aligned(job)), []).append(job)
        for (_, aligned), jobs in alike.items():
            shared = program(problem, max(job[_UNITS] for job in jobs), aligned, True, self._card)
            if shared.launches[0].variant.batched:
                yield from (
                    _Step(problem, shared, jobs[at : at + _TABLE_JOBS]) for at in range(0, len(jobs), _TABLE_JOBS)
                )
            else:
                yield from (
                    _Step(problem, program(problem, job[_UNITS], aligned, True, self._card), [job]) for job in jobs
                )

    def _run(self, steps: list[_Step]) -> None:
        lane = self._lane()
        try:
            for problem, each, jobs in steps:
                if jobs[0][_UNITS] > 1 and jobs[0][_UNITS] * problem.unit > _FEW_VALUES:
                    jobs = [lane.with_weights_on_card(problem, job) for job in jobs]
                if each.launches[0].variant.batched:
                    self._launcher.launch(each, jobs[0], 0, lane.stream.ptr, lane.list_jobs(jobs), len(jobs))
                else:
                    self._launcher.launch(each, jobs[0], lane.allocate(each.scratch_bytes), lane.stream.ptr)
        finally:
            lane.wait()


def _is_aligned(job: Sequence[int]) -> bool:
    """Whether every operand that is read or written in vectors starts on a multiple of 16."""
    x, other, weight, bias, _, _, y, first, second = job[:_UNITS]
    return not (x | other | weight | bias | y | first | second) & 15
