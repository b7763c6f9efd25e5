"""Translates between the protocol's messages and the table of ops."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from normd.server.recipes import within_limits
from normd.server.unary import typed_values
from normd.wire.dtypes import DTYPES, Array, TensorType, name_of
from normd.wire.errors import InvalidArgumentError
from normd.wire.ops import OPS, Op, Operand, Role, Slot
from normd.wire.plans import Plan, op_named, plan_call

# A pool of its own, because tritonclient registers the same package in the default one.
(_FILE,) = descriptor_pb2.FileDescriptorSet.FromString(files(__package__).joinpath("inference.binpb").read_bytes()).file
MESSAGES: Mapping[str, Any] = message_factory.GetMessages([_FILE], descriptor_pool.DescriptorPool())
(SERVICE,) = _FILE.service

VERSION = "1"
_DTYPES = dict(zip(("FP16", "BF16", "FP32", "FP64", "INT8", "UINT8", "INT32"), DTYPES, strict=True))
_DATATYPES = {name: datatype for datatype, name in _DTYPES.items()}
_CONFIG_TYPES = {"FP32": 11, "FP64": 12}  # of Triton's DataType


def op_of(name: str, version: str) -> Op:
    if version not in ("", VERSION):
        raise InvalidArgumentError(f"a model's only version is {VERSION}")
    return op_named(name)


def is_model(name: str, version: str) -> bool:
    return name in OPS and version in ("", VERSION)


def _described(operand: Operand) -> dict[str, Any]:
    """The protocol has one dtype and rank for each tensor, so this is the usual case. Calls may bring others."""
    datatype = "FP64" if operand.role is Role.CHANNEL_MOMENT else "FP32"
    return {"name": operand.name, "datatype": datatype, "shape": [-1] * (1 + (operand.role is Role.VALUES))}


def metadata(op: Op) -> dict[str, Any]:
    inputs, outputs = (list(map(_described, operands)) for operands in (_x_first(op), op.outputs))
    return {"name": op.name, "versions": [VERSION], "platform": "normd", "inputs": inputs, "outputs": outputs}


def config(op: Op) -> dict[str, Any]:
    def entry(operand: Operand) -> dict[str, Any]:
        described = _described(operand)
        return {"name": operand.name, "data_type": _CONFIG_TYPES[described["datatype"]], "dims": described["shape"]}

    inputs = [entry(operand) | {"optional": operand.optional} for operand in _x_first(op)]
    return {"config": {"name": op.name, "platform": "normd", "input": inputs, "output": list(map(entry, op.outputs))}}


def _x_first(op: Op) -> list[Operand]:
    return sorted(op.inputs, key=lambda operand: operand.slot is not Slot.X)


@lru_cache(maxsize=256)
def _plan(op: str, inputs: tuple[tuple[str, TensorType], ...], parameters: tuple[tuple[str, Any], ...]) -> Plan:
    if len(dict(inputs)) != len(inputs):
        raise InvalidArgumentError("two inputs have the same name; each must be given once")
    return within_limits(plan_call(op, dict(inputs), dict(parameters)))


def _parameter(name: str, parameter: Any) -> Any:
    value = getattr(parameter, parameter.WhichOneof("value") or "string_param")
    if isinstance(value, str) and name != "layout":  # some clients have no other way to send a number
        with suppress(ValueError):
            return float(value) if name == "eps" else int(value)
    return value


def read_request(request: Any) -> tuple[Plan, dict[str, bytes]]:
    """The call, and each input's values. Parameters that the op does not have are ignored, as the protocol says."""
    op = op_of(request.model_name, request.model_version)
    parameters = tuple(
        (name, _parameter(name, request.parameters[name])) for name in op.parameters if name in request.parameters
    )
    types = tuple(
        (tensor.name, TensorType(tuple(tensor.shape), _DTYPES.get(tensor.datatype, tensor.datatype[:16])))
        for tensor in request.inputs
    )
    plan = _plan(op.name, types, parameters)
    names = [operand.name for operand in plan.outputs]
    if any(output.name not in names for output in request.outputs):
        raise InvalidArgumentError(f"the outputs of this call are {', '.join(names)}")
    if any("shared_memory_region" in tensor.parameters for tensor in (*request.inputs, *request.outputs)):
        raise InvalidArgumentError(
            "normd has no named shared memory; send the values, or use its own client on a unix: target"
        )
    if not request.raw_input_contents:
        return plan, {name: _contents(tensor, kind) for tensor, (name, kind) in zip(request.inputs, types, strict=True)}
    if len(request.raw_input_contents) != len(types):
        raise InvalidArgumentError(f"there are {len(types)} inputs, and {len(request.raw_input_contents)} raw contents")
    return plan, {name: raw for (name, _), raw in zip(types, request.raw_input_contents, strict=True)}


def _contents(tensor: Any, kind: TensorType) -> bytes:
    field = {"float64": "fp64", "int8": "int", "int32": "int", "uint8": "uint"}.get(kind.dtype, "fp32")
    return typed_values(tensor.name, np.array(getattr(tensor.contents, f"{field}_contents"), np.float64), kind.dtype)


def write_response(request: Any, outputs: Mapping[str, Array]) -> dict[str, Any]:
    chosen = {output.name: outputs[output.name] for output in request.outputs} or outputs
    return {
        "model_name": request.model_name,
        "model_version": VERSION,
        "id": request.id,
        "outputs": [
            {"name": name, "datatype": _DATATYPES[name_of(array.dtype)], "shape": array.shape}
            for name, array in chosen.items()
        ],
        "raw_output_contents": [array.tobytes() for array in chosen.values()],
    }
