"""Checks a call's header, and works out once all that the same header will need again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

from normd.server.layouts import Layout, Wholes
from normd.server.results import ResultHeader
from normd.server.settings import BATCH_BYTES, LEASED_ARENA_BYTES, MAX_CHANNELS, OPERATION_BYTES
from normd.v1 import normd_pb2 as pb
from normd.wire import pieces
from normd.wire.dtypes import Array, TensorType, as_bytes
from normd.wire.errors import InvalidArgumentError
from normd.wire.framing import Buffer
from normd.wire.messages import read_operation
from normd.wire.ops import Axes, Op, Operand, Role
from normd.wire.pieces import Piece
from normd.wire.plans import Plan
from normd.wire.totals import Totals

_LARGEST_ROW_BYTES = 256 << 20


def max_row_bytes(op: Op) -> int:
    """The longest row that fits the arena with weights of its own dtype or float32, or 0 if any does."""
    if op.axes is Axes.CHANNELS:
        return 0
    return _LARGEST_ROW_BYTES // 2 if op.kind == "gradient" else _LARGEST_ROW_BYTES


@lru_cache(maxsize=1024)
def plan_of(operation: bytes) -> Plan:
    if len(operation) > OPERATION_BYTES:  # which also bounds this cache
        raise InvalidArgumentError(
            f"the operation is {len(operation)} bytes; the limit is {OPERATION_BYTES}, and on a stream it has no data"
        )
    return within_limits(read_operation(pb.Operation.FromString(operation)))


def within_limits(plan: Plan) -> Plan:
    if plan.units and pieces.row_bytes(plan) > max_row_bytes(plan.op):
        raise InvalidArgumentError(
            f"a row or sample of x is {pieces.row_bytes(plan)} bytes; "
            f"the limit of {plan.op.name} is {max_row_bytes(plan.op)}"
        )
    if plan.op.axes is Axes.CHANNELS and plan.problem.groups > MAX_CHANNELS:
        raise InvalidArgumentError(f"x has {plan.problem.groups} channels; the limit is {MAX_CHANNELS}")
    if not plan.size and (size := sum(tensor.nbytes for tensor in plan.outputs.values())) > BATCH_BYTES:
        raise InvalidArgumentError(f"x is empty, and its outputs are {size} bytes; the limit is {BATCH_BYTES}")
    return plan


class Recipe:
    """A valid call: `order` has the inputs in its payload, and `kept` the values of those that are handles."""

    def __init__(
        self,
        plan: Plan,
        span: Piece,
        order: Sequence[Operand],
        kept: Mapping[Operand, bytes],
        shared: Collection[Operand] = (),
    ) -> None:
        self.plan, self.span, self.order, self.kept, self.shared = plan, span, order, kept, shared
        self.is_empty = not plan.size
        if self.is_empty:
            self.payload_bytes, self.is_small = sum(plan.inputs[operand].nbytes for operand in order), False
            return
        self.layout = layout = Layout(plan, span, Wholes(plan, kept), order, shared)
        self.payload_bytes = layout.payload_bytes
        self.is_small = layout.size + layout.common.size <= BATCH_BYTES
        self.touched_bytes = layout.size + sum(span.part(operand).nbytes for operand in shared)
        outputs = {operand: span.part(operand) for operand in layout.cut_outputs} | {
            operand: plan.outputs[operand] if operand.role is Role.ROW_SUM else span.part(operand)
            for operand in layout.totals
        }
        self.header = ResultHeader(outputs.items(), last=True)
        self._folds = any(
            operand.role is Role.ROW_SUM and outputs[operand].size != span.problem.period for operand in outputs
        )

    def keep(self, wholes: Wholes, arena: memoryview, start: int) -> None:
        """Copies the handles' values to an area."""
        for operand, values in self.kept.items():
            place = start + wholes.given[operand]
            arena[place : place + len(values)] = values

    def answer(self, arena: memoryview, start: int) -> list[Buffer]:
        """The payload of a call that ran as one piece."""
        views = self.layout.cut_views(arena, start)
        if self.layout.totals:
            parts: Mapping[Operand, Array] = self.layout.total_parts(arena, start)
            if self._folds:
                totals = Totals(self.plan, self.span)
                totals.add(self.span, parts)
                parts = totals.result()
            views += map(as_bytes, parts.values())
        return views

    def cut(self, block_rows: int) -> Iterator[Piece]:
        """The pieces in which the payload arrives."""
        if self.shared or self.span != pieces.whole(self.plan):
            return iter([self.span])
        if sum(operand.is_cut for operand in self.order) == 1:
            return pieces.cut(self.plan)
        return pieces.blocks(self.plan, block_rows or self.plan.units)


def check_fit(recipe: Recipe, size: int) -> None:
    if size > LEASED_ARENA_BYTES:
        hint = "; set block_rows, or send fewer rows" if sum(operand.is_cut for operand in recipe.order) > 1 else ""
        raise InvalidArgumentError(
            f"a piece takes {size} bytes with its weights and outputs; the limit is {LEASED_ARENA_BYTES}{hint}"
        )


def span_of(call: pb.Call, plan: Plan) -> Piece:
    return pieces.span(plan, call.span.start, call.span.stop) if call.HasField("span") else pieces.whole(plan)


def stream_recipe(call: pb.Call, operation: bytes, handles: Mapping[int, tuple[TensorType, bytes]]) -> Recipe:
    plan = plan_of(operation)
    placeable = {operand.name: operand for operand in (*plan.inputs, *plan.outputs) if operand.role is Role.VALUES}
    names = [placement.name for placement in call.placements]
    if len(placeable.keys() & names) != len(names):
        raise InvalidArgumentError(f"a placement must name one of {', '.join(placeable)}, each at most once")
    shared = [placeable[name] for name in names]

    by_name = {operand.name: operand for operand in plan.inputs}
    order: list[Operand] = []
    kept: dict[Operand, bytes] = {}
    for tensor in call.operation.inputs:
        operand = by_name[tensor.name]
        if tensor.data or tensor.values:
            raise InvalidArgumentError(f"{operand.name} has data in its header; on a stream, values go in the payload")
        if tensor.handle:
            kind, kept[operand] = handles.get(tensor.handle, (None, b""))
            if operand.is_cut or kind != plan.inputs[operand]:
                raise InvalidArgumentError(
                    f"{operand.name} is handle {tensor.handle}; only a whole input can be one, "
                    "and it must have been put on "
                    "this stream with the same dtype and shape, and not released"
                )
        elif operand not in shared:
            if order and order[-1].is_cut and not operand.is_cut:
                raise InvalidArgumentError(f"{operand.name} comes after {order[-1].name}; list it, and send it, first")
            order.append(operand)
    return Recipe(plan, span_of(call, plan), order, kept, shared)
