"""The CPU back end. A kernel uses one core, and callers run several pieces at once."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from normd.kernels.backend import JOB, Backend, Work, common_plans
from normd.kernels.cpu.channels import channel_moments, normalize_given, normalize_groups_last
from normd.kernels.cpu.gradient import row_gradients
from normd.kernels.cpu.jit import FEATURES, MODEL, kernel
from normd.kernels.cpu.operands import encode
from normd.kernels.cpu.rows import normalize_rows, row_moments
from normd.kernels.cpu.simd import WITNESSES
from normd.wire.dtypes import Array, address_of
from normd.wire.ops import Operand, Slot
from normd.wire.pieces import Piece
from normd.wire.plans import Problem


class _Kernel(NamedTuple):
    function: Any
    witnesses: tuple[Any, ...]
    shape: Array


@lru_cache(maxsize=4096)
def _kernel_for(problem: Problem) -> _Kernel:
    x, y, acc = problem.dtypes[Slot.X], problem.dtypes[Slot.Y], problem.arithmetic
    choices: dict[str, tuple[Any, ...]] = {
        "normalize": (normalize_rows if problem.repeats == 1 else normalize_groups_last, x, acc),
        "gradient": (row_gradients, x, acc),
        "moments": (row_moments, x, acc),
        "channel_stats": (channel_moments, x),
        "batch_norm": (normalize_given, x, y, acc),
    }
    function, *dtypes = choices[problem.kind]
    return _Kernel(kernel(function, tuple(dtypes)), tuple(WITNESSES[dtype] for dtype in dtypes), encode(problem))


class CpuBackend(Backend):
    name = "cpu"
    model = MODEL
    in_host_memory = True

    def _features(self) -> str:
        return FEATURES

    def attach(self, address: int, size: int) -> int:
        return address

    def detach(self, address: int) -> None:
        """The CPU keeps nothing for a range."""

    def is_sound(self) -> bool:
        return True

    def warm_up(self) -> None:
        for plan in common_plans([16]):
            self._run({plan.problem: b""})

    def schedule(self, tables: Mapping[Problem, bytes]) -> Work:
        return Work(all(_kernel_for(problem).function.overloads for problem in tables), partial(self._run, tables))

    def compute(
        self, piece: Piece, scalar: float, inputs: Mapping[Operand, Array], outputs: Mapping[Operand, Array]
    ) -> None:
        addresses = [0] * len(Slot)
        for arrays in (inputs, outputs):
            for operand, array in arrays.items():
                addresses[operand.slot] = address_of(array)
        self.enqueue(piece.problem, addresses, piece.units, scalar)

    def enqueue(self, problem: Problem, addresses: list[int], units: int, scalar: float, *_: Any, **__: Any) -> None:
        self._run({problem: JOB.pack(*addresses, units, scalar)})

    def _run(self, tables: Mapping[Problem, bytes]) -> None:
        for problem, table in tables.items():
            function, witnesses, shape = _kernel_for(problem)
            jobs = np.ndarray((len(table) // JOB.size, JOB.size // 8), np.int64, table)
            function(*witnesses, jobs, shape)
