"""What the server keeps for one stream: handles, and regions of shared memory. Only the stream's writer uses this."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from normd.client._handles import Handle
from normd.client._shared import Region, Staging, ticket_for
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import TensorType, as_bytes, name_of
from normd.wire.framing import Frame, header_field
from normd.wire.messages import HANDLE_BYTES, HANDLES, type_fields


class Kept:
    def __init__(self, target: str, wake: Callable[[], Callable[[], None] | None]) -> None:
        self._target, self._wake = target, wake
        self._known: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by handle: its bytes, and a watch on its owner
        self._bytes = 0
        self.released: deque[int] = deque()
        self.staging = Staging()

    def has(self, handle: Handle, frames: list[Frame]) -> bool:
        """Whether the server keeps the handle, once `frames` are sent.

        If it has no room, the values go with each call.
        """
        if handle.number in self._known:
            return True
        array = handle.array
        if self._bytes + array.nbytes > HANDLE_BYTES or len(self._known) >= HANDLES // 2:
            return False
        put = pb.Put(handle=handle.number, **type_fields(TensorType(array.shape, name_of(array.dtype))))
        header = header_field(pb.Call(size=array.nbytes, put=put).SerializeToString())
        frames.append((header, array.nbytes, [as_bytes(array)]))
        self._watch(handle, array.nbytes)
        return True

    def share(self, region: Region, frames: list[Frame]) -> None:
        if region.number not in self._known:
            share = pb.Share(handle=region.number, ticket=ticket_for(region, self._target))
            frames.append((header_field(pb.Call(share=share).SerializeToString()), 0, []))
            self._watch(region, 0)

    def take_released(self) -> list[int]:
        numbers = [self.released.popleft() for _ in range(len(self.released))]
        for number in numbers:
            self._bytes -= self._known.pop(number)[0]
        return numbers

    def _watch(self, owner: Handle | Region, size: int) -> None:
        number, released, wake = owner.number, self.released, self._wake

        def collected(_: object) -> None:
            released.append(number)
            if wake_writer := wake():
                wake_writer()

        self._known[number] = (size, weakref.ref(owner, collected))
        self._bytes += size
