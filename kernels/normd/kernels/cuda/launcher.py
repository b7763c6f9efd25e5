"""Loads a program's kernels and launches them, with as little host time as Python allows."""

import struct
import threading
from array import array
from collections.abc import Sequence

from cupy.cuda import driver

from normd.kernels.backend import JOB
from normd.kernels.cuda.compiler import cubin
from normd.kernels.cuda.launches import Program
from normd.kernels.cuda.variants import Variant
from normd.wire.ops import Slot

_MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # of CUfunction_attribute
# The array of a kernel's one parameter, and then that parameter: a `Launch`.
_PARAMETERS = struct.Struct(f"Q{JOB.format}3Q96s")


class Launcher:
    """The kernels of one card, which must be the calling thread's current one."""

    def __init__(self, arch: int) -> None:
        self._arch = arch
        self._functions: dict[Variant, int] = {}
        self._locks: dict[Variant, threading.Lock] = {}

    def has(self, program: Program) -> bool:
        return all(launch.variant in self._functions for launch in program.launches)

    def load(self, variant: Variant) -> int:
        with self._locks.setdefault(variant, threading.Lock()):
            if variant not in self._functions:
                function = driver.moduleGetFunction(driver.moduleLoadData(cubin(variant, self._arch)), "run")
                if shared_bytes := variant.shared_bytes(variant.max_threads):
                    driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                if variant.cluster > 8:
                    driver.funcSetAttribute(function, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
                self._functions[variant] = function
        return self._functions[variant]

    def launch(
        self, program: Program, job: Sequence[float], scratch: int, stream: int, table: int = 0, jobs: int = 1
    ) -> None:
        """Queues the program for one job (the fields of `JOB`), or a batched one for the `jobs` at `table`."""
        parameters = array("B", bytes(_PARAMETERS.size))
        address = parameters.buffer_info()[0]
        for variant, (width, height), threads, shared_bytes, geometry, on_total in program.launches:
            fields = (job[Slot.FIRST], *job[1:]) if on_total else job
            _PARAMETERS.pack_into(
                parameters, 0, address + 8, *fields, table, scratch, scratch + program.partial_bytes, geometry
            )
            function = self._functions.get(variant) or self.load(variant)
            driver.launchKernel(function, width, height * jobs, 1, threads, 1, 1, shared_bytes, stream, address, 0)
