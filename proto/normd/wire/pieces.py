"""Cuts a call into pieces: the unit of batching, striping and retry."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from normd.wire.dtypes import ITEMSIZE, TensorType
from normd.wire.errors import InvalidArgumentError
from normd.wire.ops import Axes, Operand, Role, Slot
from normd.wire.plans import Plan, Problem

PIECE_BYTES = 2 << 20


class Piece(NamedTuple):
    """x's values from `start` to `stop` in C order, which a kernel sees as `units` units of `problem`."""

    start: int
    stop: int
    units: int
    problem: Problem
    first_channel: int = 0  # of a piece that is less than one sample

    def bounds(self, operand: Operand) -> tuple[int, int]:
        """This piece's range in the flat values of an operand that is cut."""
        step = self.problem.unit if operand.role is Role.PER_ROW else 1
        return self.start // step, self.stop // step

    def size_of(self, operand: Operand) -> int:
        """How many values of an operand a kernel reads or writes for this piece."""
        if operand.role is Role.VALUES:
            return self.stop - self.start
        return self.units if operand.role is Role.PER_ROW else self.problem.period

    def part(self, operand: Operand) -> TensorType:
        return TensorType((self.size_of(operand),), self.problem.dtypes[operand.slot])


@lru_cache(maxsize=1024)
def whole(plan: Plan) -> Piece:
    return Piece(0, plan.size, plan.units, plan.problem)


def cut(plan: Plan, piece_bytes: int = PIECE_BYTES) -> Iterator[Piece]:
    """The pieces of a call, in order: each is as many rows as fit `piece_bytes` in either direction, or one row."""
    if not plan.size:
        return
    problem = plan.problem
    unit, plane = problem.unit, problem.inner
    unit_bytes = max(
        sum(tensor.nbytes for operand, tensor in side.items() if operand.is_cut) // plan.units
        for side in (plan.inputs, plan.outputs)
    )
    fitting = max(piece_bytes * unit // unit_bytes, 1)
    # Pieces of `step` values never cross a multiple of `fence`.
    if fitting >= unit or plan.op.axes is not Axes.CHANNELS:
        fence, step = plan.size, max(fitting // unit, 1) * unit
    elif fitting >= plane:
        fence, step = unit, fitting // plane * plane
    else:
        fence, step = plane, fitting
    for base in range(0, plan.size, fence):
        for start in range(base, base + fence, step):
            yield span(plan, start, min(start + step, base + fence))


def blocks(plan: Plan, rows: int) -> Iterator[Piece]:
    """The pieces of a call whose sender chose their size."""
    step = rows * plan.problem.unit
    return (span(plan, start, min(start + step, plan.size)) for start in range(0, plan.size, step or 1))


def span(plan: Plan, start: int, stop: int) -> Piece:
    """The piece with these bounds. Raises `InvalidArgumentError` if there can be none."""
    problem, length = plan.problem, stop - start
    unit, plane = problem.unit, problem.inner
    if 0 <= start < stop <= plan.size:
        if start % unit == 0 and length % unit == 0:
            return Piece(start, stop, length // unit, problem)
        if plan.op.axes is Axes.CHANNELS:
            channel = start % unit // plane
            if start % plane == 0 and length % plane == 0 and start % unit + length <= unit:
                return Piece(start, stop, 1, problem._replace(groups=length // plane, period=length // plane), channel)
            if start % plane + length <= plane:
                return Piece(start, stop, 1, problem._replace(groups=1, period=1, inner=length, run=length), channel)
    raise InvalidArgumentError(
        f"the span from {start} to {stop} must be whole rows or samples of {unit} values, within x's {plan.size}"
    )


def row_bytes(plan: Plan) -> int:
    """The bytes of x that cannot be cut apart."""
    return 0 if plan.op.axes is Axes.CHANNELS else plan.problem.unit * ITEMSIZE[plan.problem.dtypes[Slot.X]]
