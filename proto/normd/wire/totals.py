"""Merges the outputs that sum over all of x, piece by piece."""

from collections.abc import Mapping

import numpy as np

from normd.wire.dtypes import NUMPY, Array
from normd.wire.ops import Operand, Role
from normd.wire.pieces import Piece
from normd.wire.plans import Plan
from normd.wire.stats import ChannelStats


class Totals:
    """Float64 running results for the pieces of `span`. Pieces must be added in order, which fixes the result's bits."""

    def __init__(self, plan: Plan, span: Piece) -> None:
        self._plan, self._span = plan, span
        self._sums = {
            operand: np.zeros(tensor.shape) for operand, tensor in plan.outputs.items() if operand.role is Role.ROW_SUM
        }
        self._moments = {
            operand: np.full(span.problem.groups, np.nan)
            for operand in plan.outputs
            if operand.role is Role.CHANNEL_MOMENT
        }

    def add(self, piece: Piece, parts: Mapping[Operand, Array]) -> None:
        """Takes a piece's outputs, as a kernel wrote them or as another `Totals` gave them."""
        with np.errstate(all="ignore"):
            for operand, total in self._sums.items():
                part = parts[operand].astype(np.float64)
                total += part.reshape(total.shape) if part.size == total.size else self._plan.fold(operand, part)
        if self._moments:
            self._add_moments(piece, parts)

    def result(self) -> dict[Operand, Array]:
        with np.errstate(over="ignore"):
            sums = {
                operand: total.astype(NUMPY[self._plan.outputs[operand].dtype]) for operand, total in self._sums.items()
            }
        return sums | self._moments

    def _add_moments(self, piece: Piece, parts: Mapping[Operand, Array]) -> None:
        first = piece.first_channel - self._span.first_channel
        channels = slice(first, first + piece.problem.groups)
        done, problem = piece.start - self._span.start, self._span.problem
        seen = done // problem.unit * problem.inner + done % problem.inner
        so_far = ChannelStats(seen, **{operand.name: total[channels] for operand, total in self._moments.items()})
        new = ChannelStats(
            piece.units * piece.problem.inner, **{operand.name: parts[operand] for operand in self._moments}
        )
        merged = so_far + new
        for operand, total in self._moments.items():
            total[channels] = getattr(merged, operand.name)


def empty_outputs(plan: Plan) -> dict[Operand, Array]:
    """The outputs of a call whose x has no values: sums are 0, and statistics are NaN."""
    return {
        operand: np.full(tensor.shape, 0 if operand.role is Role.ROW_SUM else np.nan, NUMPY[tensor.dtype])
        for operand, tensor in plan.outputs.items()
    }
