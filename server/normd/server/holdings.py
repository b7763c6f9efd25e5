"""What one stream has asked the server to keep: weights, and regions of shared memory."""

import weakref
from collections.abc import Hashable, Iterable

from normd.server import board, link
from normd.server.engine_client import EngineClient
from normd.server.recipes import Recipe, plan_of, span_of, stream_recipe
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import ITEMSIZE, TensorType
from normd.wire.errors import InvalidArgumentError
from normd.wire.messages import HANDLE_BYTES, HANDLES, read_type
from normd.wire.ops import Operand
from normd.wire.plans import check_tensor

_MOST_RECIPES = 256


class _Region:
    """The engine unmaps it when the stream and every job in flight have let go of this."""

    def __init__(self, engine: EngineClient, address: int, size: int) -> None:
        self.address, self.size = address, size
        weakref.finalize(self, engine.tell, link.UNSHARE, address).atexit = False


class Holdings:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._tensors: dict[int, tuple[TensorType, bytes]] = {}
        self._regions: dict[int, _Region] = {}
        self._bytes = 0
        self._recipes: dict[Hashable, Recipe] = {}

    def recipe(self, call: pb.Call) -> Recipe:
        key: Hashable
        key = operation = call.operation.SerializeToString()
        if call.HasField("span") or call.placements:
            # Spans that differ only in where they lie share a recipe.
            span = span_of(call, plan_of(operation))
            key = (operation, span.units, span.problem, span.first_channel, *(each.name for each in call.placements))
        recipe = self._recipes.get(key)
        if recipe is None:
            if len(self._recipes) == _MOST_RECIPES:
                self._recipes.clear()
            recipe = self._recipes[key] = stream_recipe(call, operation, self._tensors)
        return recipe

    def check_put(self, call: pb.Call) -> TensorType:
        self._check_new(call.put.handle)
        tensor = read_type(call.put)
        check_tensor("a put", tensor)
        if tensor.nbytes != call.size:
            raise InvalidArgumentError(f"a put declares {call.size} bytes; its shape and dtype make {tensor.nbytes}")
        if self._bytes + call.size > HANDLE_BYTES:
            raise InvalidArgumentError(
                f"a stream keeps at most {HANDLE_BYTES} bytes as handles; release some, or send the values"
            )
        return tensor

    def put(self, handle: int, tensor: TensorType, values: bytes) -> None:
        self._tensors[handle] = (tensor, values)
        self._count(len(values))

    async def share(self, call: pb.Call) -> None:
        self._check_new(call.share.handle)
        region = None if call.size else await self._engine.redeem(call.share.ticket[:64])
        if region is None:
            raise InvalidArgumentError("a share must have no payload, and a ticket that is fresh and unused")
        self._regions[call.share.handle] = _Region(self._engine, *region)

    def place(self, call: pb.Call, recipe: Recipe) -> tuple[dict[Operand, int], object]:
        """The addresses of a call's shared operands, and what keeps them mapped."""
        addresses, regions = {}, []
        for operand, placement in zip(recipe.shared, call.placements, strict=True):
            region, part = self._regions.get(placement.handle), recipe.span.part(operand)
            if region is None:
                raise InvalidArgumentError(
                    f"{operand.name} is in region {placement.handle}, which this stream does not have"
                )
            if placement.offset + part.nbytes > region.size or placement.offset % ITEMSIZE[part.dtype]:
                raise InvalidArgumentError(
                    f"{operand.name} is {part.nbytes} bytes at offset {placement.offset}; "
                    f"it must be aligned for {part.dtype}, "
                    f"and lie within its region's {region.size} bytes"
                )
            addresses[operand] = region.address + placement.offset
            regions.append(region)
        return addresses, regions

    def release(self, handles: Iterable[int]) -> None:
        for handle in handles:
            self._regions.pop(handle, None)
            if kept := self._tensors.pop(handle, None):
                self._count(-len(kept[1]))
                self._recipes.clear()

    def release_all(self) -> None:
        self.release([*self._tensors, *self._regions])

    def _count(self, size: int) -> None:
        self._bytes += size
        self._engine.row.cells[board.KEPT_BYTES] += size

    def _check_new(self, handle: int) -> None:
        if not handle or handle in self._tensors or handle in self._regions:
            raise InvalidArgumentError(f"handle {handle} must be a number other than 0 that this stream is not using")
        if len(self._tensors) + len(self._regions) >= HANDLES:
            raise InvalidArgumentError(f"a stream keeps at most {HANDLES} handles; release some")
