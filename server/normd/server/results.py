"""The headers and payloads with which calls are answered."""

import struct
from collections.abc import Iterable, Mapping

from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import Array, TensorType, as_bytes, name_of
from normd.wire.errors import NormdError
from normd.wire.framing import Buffer, Frame, header_field
from normd.wire.messages import type_fields, write_error
from normd.wire.ops import Operand

_ID = struct.Struct("<Q")
_ID_FIELD = pb.Result(id=1).SerializeToString()


class ResultHeader:
    """A serialized `Result` that ends with its id, so that calls of one kind can share the rest."""

    def __init__(
        self, outputs: Iterable[tuple[Operand, TensorType]], last: bool, error: NormdError | None = None
    ) -> None:
        self.outputs = dict(outputs)
        self.size = sum(tensor.nbytes for tensor in self.outputs.values())
        tensors = [pb.Tensor(name=operand.name, **type_fields(tensor)) for operand, tensor in self.outputs.items()]
        result = pb.Result(size=self.size, outputs=tensors, last=last, error=write_error(error) if error else None)
        self._start = header_field(result.SerializeToString() + _ID_FIELD)[: -_ID.size]

    def frame(self, call_id: int, payload: list[Buffer]) -> Frame:
        return self._start + _ID.pack(call_id), self.size, payload


def failure(call_id: int, error: NormdError) -> Frame:
    return ResultHeader((), True, error).frame(call_id, [])


def last_part(call_id: int, arrays: Mapping[Operand, Array]) -> Frame:
    types = ((operand, TensorType(array.shape, name_of(array.dtype))) for operand, array in arrays.items())
    return ResultHeader(types, True).frame(call_id, [as_bytes(array) for array in arrays.values()])
