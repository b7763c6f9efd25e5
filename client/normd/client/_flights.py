"""One piece of a call as frames, and its answer as arrays."""

import itertools
import math
import struct
import time
from functools import lru_cache
from typing import Protocol

import numpy as np

from normd.client._handles import Handle
from normd.client._host_call import HostCall
from normd.client._kept import Kept
from normd.client._shared import Region, Staging
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import ITEMSIZE, Array, as_bytes, numpy_dtype
from normd.wire.errors import NormdError
from normd.wire.framing import Buffer, Frame, header_field
from normd.wire.messages import write_operation
from normd.wire.ops import Operand, Role
from normd.wire.pieces import Piece
from normd.wire.plans import Plan

new_id = itertools.count(1).__next__
_TAIL = struct.Struct("<BQBd")  # a `Call`'s id and timeout, as protobuf encodes them
_ID_TAG, _TIMEOUT_TAG = 1 << 3 | 1, 3 << 3 | 1


class Owner(Protocol):
    """The call that a flight is a piece of."""

    host: HostCall | None  # None once the call has ended
    handles: dict[str, Handle]
    shared: dict[Operand, tuple[Region, int]]  # the operands that lie in shared memory
    stages: bool  # whether the others should pass through it
    deadline: float

    def bind(self, fingerprint: str | None) -> None: ...

    def land(self, flight: PieceFlight, parts: dict[Operand, Array]) -> None: ...

    def lose(self, flight: PieceFlight, error: NormdError) -> None: ...


@lru_cache(maxsize=1024)
def _operation(plan: Plan, handles: tuple[tuple[Operand, int], ...]) -> bytes:
    return pb.Call(operation=write_operation(plan, dict(handles))).SerializeToString()


@lru_cache(maxsize=1024)
def whole_header(plan: Plan, handles: tuple[tuple[Operand, int], ...], size: int) -> bytes:
    """A header but for its tail."""
    return header_field(_operation(plan, handles) + pb.Call(size=size).SerializeToString() + bytes(_TAIL.size))[
        : -_TAIL.size
    ]


def tail_of(call_id: int, deadline: float) -> bytes:
    timeout = 0.0 if deadline == math.inf else max(deadline - time.monotonic(), 1e-9)
    return _TAIL.pack(_ID_TAG, call_id, _TIMEOUT_TAG, timeout)


def check_answer(data: Buffer, size: int) -> None:
    if len(data) != size:
        raise NormdError(f"the server answered with {len(data)} bytes, not {size}")


class PieceFlight:
    __slots__ = ("_parts", "_slot", "_staged", "attempts", "id", "index", "owner", "piece", "sent")

    def __init__(self, owner: Owner, piece: Piece, index: int, attempts: int = 0) -> None:
        self.id, self.owner, self.piece, self.index, self.attempts = new_id(), owner, piece, index, attempts
        self.sent = False
        self._parts: list[Buffer] = []
        self._slot: tuple[Staging, Region, int] | None = None
        self._staged: dict[Operand, int] | None = None

    def write(self, kept: Kept, fingerprint: str | None, frames: list[Frame]) -> bool:
        owner, piece, host = self.owner, self.piece, self.owner.host
        if host is None:
            return False
        owner.bind(fingerprint)
        plan = host.plan
        places = self._place(host, kept, frames) if owner.stages else None
        handles, payload, size = [], [], 0
        for operand in plan.inputs:
            handle = owner.handles.get(operand.name)
            if handle and not operand.is_cut and kept.has(handle, frames):
                handles.append((operand, handle.number))
            elif not (places and operand in places):
                payload.append(values := as_bytes(host.read(operand, piece)))
                size += len(values)
        tail = tail_of(self.id, owner.deadline)
        if places or piece.stop - piece.start < plan.size:
            placements = [
                pb.Placement(name=operand.name, handle=region.number, offset=offset)
                for operand, (region, offset) in (places or {}).items()
            ]
            rest = pb.Call(
                size=size,
                span=pb.Span(start=piece.start, stop=piece.stop),
                continuation=self.index > 0,
                placements=placements,
            )
            header = header_field(_operation(plan, tuple(handles)) + rest.SerializeToString() + tail)
        else:
            header = whole_header(plan, tuple(handles), size) + tail
        self.sent = True
        frames.append((header, size, payload))
        return True

    def _place(self, host: HostCall, kept: Kept, frames: list[Frame]) -> dict[Operand, tuple[Region, int]]:
        """Where the piece's large operands lie in shared memory.

        Those of ordinary arrays are given a slot, if one is free.
        """
        piece, plan = self.piece, host.plan
        places = {
            operand: (region, offset + piece.start * ITEMSIZE[piece.problem.dtypes[operand.slot]])
            for operand, (region, offset) in self.owner.shared.items()
        }
        others = [
            operand
            for operand in (*plan.inputs, *plan.outputs)
            if operand.role is Role.VALUES and operand not in places
        ]
        sizes = [-(-piece.part(operand).nbytes // 256) * 256 for operand in others]
        if others and (slot := kept.staging.take(sum(sizes))):
            self._slot = (kept.staging, *slot)
            self._staged = dict(zip(others, itertools.accumulate(sizes, initial=slot[1]), strict=False))
            for operand, offset in self._staged.items():
                places[operand] = (slot[0], offset)
                if operand in plan.inputs:
                    piece.part(operand).view(slot[0], offset)[...] = host.read(operand, piece)
        for region, _ in places.values():
            kept.share(region, frames)
        return places

    def receive(self, payload: list[Buffer], last: bool) -> None:
        # Nothing is written until all has arrived, so that a piece can be sent again even if `out` is x.
        self._parts += payload
        if not last:
            return
        if (host := self.owner.host) is not None:
            self.owner.land(
                self, self._outputs(host.plan, self._parts[0] if len(self._parts) == 1 else b"".join(self._parts))
            )
        self._free_slot()

    def _outputs(self, plan: Plan, data: Buffer) -> dict[Operand, Array]:
        parts, position = {}, 0
        for operand, declared in plan.outputs.items():
            if self._slot and self._staged and operand in self._staged:
                parts[operand] = self.piece.part(operand).view(self._slot[1], self._staged[operand])
            elif operand not in self.owner.shared:
                count = declared.size if operand.role is Role.ROW_SUM else self.piece.size_of(operand)
                parts[operand] = part = np.frombuffer(data, numpy_dtype(declared.dtype), count, position)
                position += part.nbytes
        check_answer(data, position)
        return parts

    def fail(self, error: NormdError) -> None:
        self._free_slot()  # a stream that has ended never uses its slots again
        self.owner.lose(self, error)

    def _free_slot(self) -> None:
        if self._slot:
            self._slot[0].give_back(self._slot[2])
            self._slot = None
