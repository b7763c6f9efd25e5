"""How a kernel reads its jobs, and the operands whose dtype it learns only when it runs."""

from typing import Any

import numpy as np

from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.simd import LANES, WITNESSES, Witness, load, read, size_of, store
from normd.wire.dtypes import FLOATS, Array
from normd.wire.ops import Slot
from normd.wire.plans import Problem

# The columns of a table of jobs.
X, OTHER, WEIGHT, BIAS, MEAN, SPREAD, Y, FIRST, SECOND = (int(slot) for slot in Slot)
UNITS, SCALAR = len(Slot), len(Slot) + 1
# A problem as integers: a dtype's code for each slot, and then these.
NORM, REPEATS, GROUPS, INNER, RUN, PERIOD = range(len(Slot), len(Slot) + 6)
LAYER, RMS, L2 = range(3)

type Job = Any  # one row of the table
type Shape = Any

_FLOAT16, _BFLOAT16, _FLOAT32, _FLOAT64 = (WITNESSES[name] for name in FLOATS)


def encode(problem: Problem) -> Array:
    codes = [FLOATS.index(dtype) if dtype in FLOATS else -1 for dtype in problem.dtypes]
    norm = ("layer", "rms", "l2").index(problem.norm)
    return np.array(
        [*codes, norm, problem.repeats, problem.groups, problem.inner, problem.run, problem.period], np.int64
    )


@inlined
def scalar_of(job: Job) -> float:
    return float(read(_FLOAT64, job.ctypes.data, SCALAR))


@inlined
def read_any(code: int, address: int, index: int) -> float:
    if code == 0:
        value = read(_FLOAT16, address, index)
    elif code == 1:
        value = read(_BFLOAT16, address, index)
    elif code == 2:
        value = read(_FLOAT32, address, index)
    else:
        value = read(_FLOAT64, address, index)
    return float(value)


@inlined
def _is(acc: Witness, code: int) -> bool:
    return code == (2 if size_of(acc) == 4 else 3)


@called
def room_to_widen(acc: Witness, shape: Shape, slot: int) -> Array:
    """Memory for `widened`. The caller must keep it alive for as long as it uses the address."""
    return np.empty(0 if shape[slot] < 0 or _is(acc, shape[slot]) else shape[PERIOD] * size_of(acc), np.uint8)


@called
def widened(acc: Witness, job: Job, shape: Shape, slot: int, room: Array) -> int:
    """The address of a job's weight or bias as values of `acc`, or 0 if it has none."""
    code, source, target = shape[slot], job[slot], np.int64(room.ctypes.data)
    if not room.size:
        return int(source)
    for index in range(0, shape[PERIOD], LANES):
        count = min(shape[PERIOD] - index, LANES)
        if code == 0:
            values = load(_FLOAT16, acc, source, index, count)
        elif code == 1:
            values = load(_BFLOAT16, acc, source, index, count)
        elif code == 2:
            values = load(_FLOAT32, acc, source, index, count)
        else:
            values = load(_FLOAT64, acc, source, index, count)
        store(acc, target, index, count, values)
    return int(target)


@called
def keep_alive(room: Array) -> None:
    """Numba frees an array after its last use, and taking its address is not one."""
