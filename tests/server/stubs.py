"""A client made from the generated stubs alone, with default channel options."""

import numpy as np

from normd.v1 import normd_pb2 as pb
from tests.reference import BFLOAT16


def tensor(name, array, with_data=False):
    data = array.tobytes() if with_data else b""
    return pb.Tensor(name=name, dtype=f"DATA_TYPE_{array.dtype.name.upper()}", shape=array.shape, data=data)


def dtype_of(output):
    name = pb.DataType.Name(output.dtype).removeprefix("DATA_TYPE_").lower()
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def header(call_id, op, inputs, parameters=None, **fields):
    operation = pb.Operation(
        op=op, inputs=[tensor(name, array) for name, array in inputs.items()], **(parameters or {})
    )
    return pb.Call(
        id=call_id, operation=operation, **{"size": sum(array.nbytes for array in inputs.values()), **fields}
    )


def chunked(call, payload, size=1_000_003):
    yield pb.StreamRequest(calls=[call])
    for start in range(0, len(payload), size):
        yield pb.StreamRequest(data=payload[start : start + size])


def compute(stub, op, inputs, **parameters):
    operation = pb.Operation(op=op, inputs=[tensor(name, array, True) for name, array in inputs.items()], **parameters)
    outputs = stub.Compute(pb.ComputeRequest(operation=operation)).outputs
    return {output.name: np.frombuffer(output.data, dtype_of(output)).reshape(output.shape) for output in outputs}


def converse(stub, requests):
    """Each call's flat outputs by name, or its `Error`, by id."""
    results, data = [], bytearray()
    for response in stub.Stream(iter(requests)):
        results += response.results
        data += response.data
    answers, position = {}, 0
    for result in results:
        parts = answers.setdefault(result.id, {})
        for output in result.outputs:
            part = np.frombuffer(data, dtype_of(output), int(np.prod(output.shape)), position)
            parts[output.name] = np.concatenate([parts.get(output.name, part[:0]), part])
            position += part.nbytes
        if result.HasField("error"):
            answers[result.id] = result.error
    assert position == len(data)
    assert sorted(result.id for result in results if result.last) == sorted(answers)
    return answers
