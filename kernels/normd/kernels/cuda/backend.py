"""The CUDA back end."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import cupy
from cupy.cuda import nvrtc, runtime

from normd.kernels.backend import JOB, Backend, Work, common_plans
from normd.kernels.cuda.lane import PORTABLE_AND_MAPPED, TABLE_JOBS, UNITS, Job, Lane
from normd.kernels.cuda.launcher import Launcher
from normd.kernels.cuda.launches import Program, program
from normd.kernels.cuda.tilings import Card
from normd.wire.dtypes import Array
from normd.wire.errors import UnavailableError
from normd.wire.ops import Operand, Slot
from normd.wire.pieces import Piece
from normd.wire.plans import Problem

# Between these sizes a job runs on copies on the card, so that nothing crosses the bus twice. Others run in place.
_FEW_VALUES, _MOST_COPIED_VALUES = 1 << 16, 1 << 27


class _Step(NamedTuple):
    problem: Problem
    program: Program
    jobs: list[Job]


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
        runtime.hostRegister(address, size, PORTABLE_AND_MAPPED)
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

    def memory(self) -> tuple[int, int]:
        runtime.setDevice(self.index)
        free, total = runtime.memGetInfo()
        return total - free, total

    def warm_up(self) -> None:
        plans = common_plans([4, 64, 100, 768, 1001, 4096])
        programs = [program(plan.problem, plan.units, True, True, self._card) for plan in plans]
        variants = {launch.variant for each in programs for launch in each.launches}
        with ThreadPoolExecutor(os.process_cpu_count(), initializer=runtime.setDevice, initargs=(self.index,)) as pool:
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
                    addresses[operand.slot] = lane.result_for(array.ctypes.data, array.nbytes)
                self.enqueue(piece.problem, addresses, piece.units, scalar, lane.stream.ptr, lane.allocate)
                lane.download()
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
        each = program(problem, units, _is_aligned(addresses), False, self._card)
        scratch = allocate(each.scratch_bytes) if each.scratch_bytes else 0
        callers = runtime.getDevice()
        runtime.setDevice(self.index)  # this also gives a new thread its context
        try:
            self._launcher.launch(each, (*addresses, units, scalar), scratch, stream)
        finally:
            if callers != self.index:
                runtime.setDevice(callers)

    def _lane(self) -> Lane:
        if not hasattr(self._thread, "lane"):
            runtime.setDevice(self.index)
            self._thread.lane = Lane()
        lane: Lane = self._thread.lane
        return lane

    def _steps(self, problem: Problem, table: bytes) -> Iterator[_Step]:
        """Jobs share a launch if their kernel takes a table, and they are of about one size."""
        alike: dict[tuple[int, bool], list[Job]] = {}
        for job in JOB.iter_unpack(table):
            alike.setdefault(((job[UNITS] - 1).bit_length() // 3, _is_aligned(job)), []).append(job)
        for (_, aligned), jobs in alike.items():
            shared = program(problem, max(job[UNITS] for job in jobs), aligned, True, self._card)
            if shared.launches[0].variant.batched:
                yield from (
                    _Step(problem, shared, jobs[at : at + TABLE_JOBS]) for at in range(0, len(jobs), TABLE_JOBS)
                )
            else:
                yield from (
                    _Step(problem, program(problem, job[UNITS], aligned, True, self._card), [job]) for job in jobs
                )

    def _run(self, steps: list[_Step]) -> None:
        lane = self._lane()
        try:
            for problem, each, jobs in steps:
                if _FEW_VALUES < jobs[0][UNITS] * problem.unit <= _MOST_COPIED_VALUES:
                    jobs = [lane.on_copies(problem, job) for job in jobs]
                if each.launches[0].variant.batched:
                    self._launcher.launch(each, jobs[0], 0, lane.stream.ptr, lane.list_jobs(jobs), len(jobs))
                else:
                    self._launcher.launch(each, jobs[0], lane.allocate(each.scratch_bytes), lane.stream.ptr)
            lane.download()
        finally:
            lane.wait()


def _is_aligned(job: Sequence[int]) -> bool:
    """Whether every operand that is read or written in vectors starts on a multiple of 16."""
    x, other, weight, bias, _, _, y, first, second = job[:UNITS]
    return not (x | other | weight | bias | y | first | second) & 15
