"""Turns plans, tensor types and errors into protobuf messages, and back."""

from collections.abc import Mapping
from typing import Any

import grpc

from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import DTYPES, TensorType
from normd.wire.errors import BY_STATUS, InvalidArgumentError, NormdError
from normd.wire.framing import MESSAGE_BYTES
from normd.wire.ops import Operand, Slot
from normd.wire.plans import Plan, plan_call

SERVICE = pb.DESCRIPTOR.services_by_name["NormService"].full_name
CROWDED, FINGERPRINT = "normd-crowded", "normd-fingerprint"  # in a stream's initial metadata
HANDLE_BYTES = 64 << 20  # on one stream
HANDLES = 4096

TRANSPORT_OPTIONS = [
    # A fixed window, which bounds what a stream that is not being read can buffer.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", MESSAGE_BYTES),
]

_DTYPES = {pb.DataType.Value(f"DATA_TYPE_{name.upper()}"): name for name in DTYPES}
_LAYOUTS = {pb.LAYOUT_NCHW: "nchw", pb.LAYOUT_NHWC: "nhwc"}
_STATUSES = {code.value[0]: code.name for code in grpc.StatusCode}


def type_fields(tensor: TensorType) -> dict[str, Any]:
    """The fields with which a `Tensor` or a `Put` declares its type."""
    return {"dtype": f"DATA_TYPE_{tensor.dtype.upper()}", "shape": tensor.shape}


def read_type(message: pb.Tensor | pb.Put) -> TensorType:
    return TensorType(tuple(message.shape), _dtype(message.dtype))


def _dtype(number: int) -> str:
    return _DTYPES.get(number, f"number {number}" if number else "unspecified")


def write_operation(plan: Plan, handles: Mapping[Operand, int]) -> pb.Operation:
    parameters = {name: value for name, value in plan.parameters.items() if value is not None}
    if "layout" in parameters:
        parameters["layout"] = f"LAYOUT_{parameters['layout'].upper()}"
    if y := plan.problem.dtypes[Slot.Y]:
        parameters["output_dtype"] = f"DATA_TYPE_{y.upper()}"
    inputs = [
        pb.Tensor(name=operand.name, handle=handles.get(operand), **type_fields(tensor))
        for operand, tensor in plan.inputs.items()
    ]
    return pb.Operation(op=plan.op.name, inputs=inputs, **parameters)


def read_operation(operation: pb.Operation) -> Plan:
    """Raises `InvalidArgumentError` unless the operation is valid."""
    refuse_unknown_fields(operation)
    inputs = {tensor.name: read_type(tensor) for tensor in operation.inputs}
    if len(inputs) != len(operation.inputs):
        raise InvalidArgumentError("two inputs have the same name; each must be given once")
    parameters = {field.name: value for field, value in operation.ListFields() if field.name not in ("op", "inputs")}
    if "layout" in parameters:
        parameters["layout"] = _LAYOUTS.get(operation.layout, operation.layout)
    output_dtype = parameters.pop("output_dtype", None)
    return plan_call(operation.op, inputs, parameters, output_dtype and _dtype(output_dtype))


def refuse_unknown_fields(message: pb.Operation) -> None:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidArgumentError(
            "the operation has a field that this server does not know; it may be older than the client"
        )


def write_error(error: NormdError) -> pb.Error:
    return pb.Error(code=grpc.StatusCode[error.status].value[0], message=str(error))


def read_error(error: pb.Error) -> NormdError:
    return BY_STATUS.get(_STATUSES.get(error.code, ""), NormdError)(error.message)
