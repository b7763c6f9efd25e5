"""Where a piece's operands lie in the arena, and the job that tells a kernel so."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from normd.kernels.backend import JOB
from normd.server.arena import aligned
from normd.wire.dtypes import ITEMSIZE, Array, TensorType
from normd.wire.framing import Buffer
from normd.wire.ops import Operand, Slot
from normd.wire.pieces import Piece
from normd.wire.plans import Plan

_NO_ADDRESSES = [0] * len(Slot)


class Wholes:
    """An area with some of a call's whole inputs. One that must be broadcast has a second place, spelt out."""

    def __init__(self, plan: Plan, operands: Iterable[Operand]) -> None:
        self._plan = plan
        self.given: dict[Operand, int] = {}
        self.ready: dict[Operand, int] = {}
        self.size = 0
        for operand in operands:
            self.given[operand] = self.ready[operand] = self.size
            self.size += aligned(plan.inputs[operand].nbytes)
            if operand in plan.broadcast:
                self.ready[operand] = self.size
                self.size += aligned(TensorType(plan.affine_shape, plan.inputs[operand].dtype).nbytes)

    def spell_out(self, arena: memoryview, start: int) -> None:
        for operand in self._plan.broadcast.intersection(self.given):
            given = self._plan.inputs[operand]
            spelt = TensorType(self._plan.affine_shape, given.dtype)
            spelt.view(arena, start + self.ready[operand])[...] = given.view(arena, start + self.given[operand])


class Layout:
    """A piece takes two areas: the *common* one, whose whole inputs other pieces can use too, and its *own*.

    `order` has the inputs that come in the piece's payload. The `shared` operands lie in a caller's shared memory.
    """

    def __init__(
        self, plan: Plan, piece: Piece, common: Wholes, order: Sequence[Operand], shared: Collection[Operand] = ()
    ) -> None:
        self.plan, self.piece, self.common = plan, piece, common
        self.wholes = Wholes(plan, (operand for operand in order if not operand.is_cut))
        self.size = self.wholes.size
        self.places = dict(self.wholes.given)
        sizes = {operand: plan.inputs[operand].nbytes for operand in self.places}
        for operand in (*(operand for operand in order if operand.is_cut), *plan.outputs):
            if operand in shared:
                continue
            sizes[operand] = piece.part(operand).nbytes
            under = next(
                (other for other in self.places if other.name == operand.over and sizes[other] == sizes[operand]), None
            )
            self.places[operand] = self.size if under is None else self.places[under]
            self.size += aligned(sizes[operand]) if under is None else 0

        self.inputs = [(self.places[operand], sizes[operand]) for operand in order]  # as (offset, size)
        self.payload_bytes = sum(size for _, size in self.inputs)
        self.cut_outputs = [operand for operand in plan.outputs if operand.is_cut and operand not in shared]
        self._cut_outputs = [(self.places[operand], sizes[operand]) for operand in self.cut_outputs]
        self.totals = [operand for operand in plan.outputs if not operand.is_cut]
        self._own = [
            (operand.slot, self._used(operand, self.wholes.ready.get(operand, place)))
            for operand, place in self.places.items()
        ]
        self._common = [(operand.slot, self._used(operand, place)) for operand, place in common.ready.items()]
        self.problem = tuple(piece.problem)

    def _used(self, operand: Operand, place: int) -> int:
        """Where the part of an operand begins that this piece uses."""
        whole_input = operand in self.plan.inputs and not operand.is_cut
        return place + whole_input * self.piece.first_channel * ITEMSIZE[self.piece.problem.dtypes[operand.slot]]

    def fill(self, arena: memoryview, start: int, payload: Buffer) -> None:
        """Copies a piece's whole payload into its own area."""
        position = 0
        for offset, size in self.inputs:
            arena[start + offset : start + offset + size] = payload[position : position + size]
            position += size
        if self.plan.broadcast:
            self.wholes.spell_out(arena, start)

    def job(self, common: int, own: int, shared: Mapping[Operand, int] | None) -> bytes:
        """Takes the device's addresses of the two areas, and of the shared operands."""
        addresses = _NO_ADDRESSES.copy()
        for slot, offset in self._own:
            addresses[slot] = own + offset
        for slot, offset in self._common:
            addresses[slot] = common + offset
        if shared:
            for operand, address in shared.items():
                addresses[operand.slot] = address
        return JOB.pack(*addresses, self.piece.units, self.plan.scalar)

    def cut_views(self, arena: memoryview, start: int) -> list[Buffer]:
        return [arena[start + offset : start + offset + size] for offset, size in self._cut_outputs]

    def total_parts(self, arena: memoryview, start: int) -> dict[Operand, Array]:
        return {operand: self.piece.part(operand).view(arena, start + self.places[operand]) for operand in self.totals}
