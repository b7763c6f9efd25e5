"""Merges the outputs that sum over all of x, piece by piece."""

import math
from collections.abc import Mapping

import numpy as np

from normd.wire.dtypes import Array, numpy_dtype
from normd.wire.ops import Operand, Role
from normd.wire.pieces import Piece
from normd.wire.plans import Plan
from normd.wire.stats import ChannelStats


class Totals:
    """Running results for the pieces of `span`, in float64. Pieces must be added in order, which fixes the bits."""

    def __init__(self, plan: Plan, span: Piece) -> None:
        self._plan, self._span = plan, span
        self._totals: dict[Operand, Array] = {}

    def add(self, piece: Piece, parts: Mapping[Operand, Array]) -> None:
        """Takes a piece's outputs, as a kernel wrote them or as another `Totals` gave them."""
        plan, alone = self._plan, piece == self._span
        for operand, (shape, _) in plan.outputs.items():
            if operand.role is Role.CHANNEL_MOMENT and operand not in self._totals:
                self._totals[operand] = parts[operand].copy() if alone else np.empty(self._span.problem.groups)
            elif operand.role is Role.ROW_SUM:
                self._add_sum(operand, parts[operand], shape)
        if plan.op.kind == "channel_stats" and not alone:
            self._add_moments(piece, parts)

    def result(self) -> dict[Operand, Array]:
        return {operand: _rounded(total, self._plan.outputs[operand].dtype) for operand, total in self._totals.items()}

    def _add_sum(self, operand: Operand, part: Array, shape: tuple[int, ...]) -> None:
        total, folds = self._totals.get(operand), part.size != math.prod(shape)
        if total is None and not folds:
            self._totals[operand] = part.reshape(shape).copy()
            return
        with np.errstate(all="ignore"):
            part = self._plan.fold(operand, part.astype(np.float64)) if folds else part.reshape(shape)
            self._totals[operand] = np.asarray(part if total is None else np.add(total, part, dtype=np.float64))

    def _add_moments(self, piece: Piece, parts: Mapping[Operand, Array]) -> None:
        first = piece.first_channel - self._span.first_channel
        channels = slice(first, first + piece.problem.groups)
        done, problem = piece.start - self._span.start, self._span.problem
        seen = done // problem.unit * problem.inner + done % problem.inner
        so_far = ChannelStats(seen, **{operand.name: total[channels] for operand, total in self._totals.items()})
        new = ChannelStats(
            piece.units * piece.problem.inner, **{operand.name: parts[operand] for operand in self._totals}
        )
        merged = so_far + new
        for operand, total in self._totals.items():
            total[channels] = getattr(merged, operand.name)


def _rounded(total: Array, dtype: str) -> Array:
    if total.dtype == numpy_dtype(dtype):
        return total
    with np.errstate(over="ignore"):
        return total.astype(numpy_dtype(dtype))


def empty_outputs(plan: Plan) -> dict[Operand, Array]:
    """The outputs of a call whose x has no values: sums are 0, and statistics are NaN."""
    return {
        operand: np.full(tensor.shape, 0 if operand.role is Role.ROW_SUM else np.nan, numpy_dtype(tensor.dtype))
        for operand, tensor in plan.outputs.items()
    }
