"""The Open Inference Protocol, through Triton's own client, imported beside normd."""

import queue

import grpc
import numpy as np
import pytest

from normd.cli.load import plan_for
from normd.wire.ops import OPS
from tests import reference as ref
from tests.reference import normal, same_bits

triton = pytest.importorskip("tritonclient.grpc")
X = normal((6, 8))


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def wrapped(arrays):
    datatypes = {"float32": "FP32", "float16": "FP16", "uint8": "UINT8"}
    return [
        triton.InferInput(name, array.shape, datatypes[array.dtype.name]).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def test_every_op_unary_and_streaming(stock, remote):
    replies, wanted = queue.SimpleQueue(), []
    stock.start_stream(lambda result, error: replies.put(error or result))
    for op in OPS:
        plan = plan_for(op, X.shape, "float32")
        inputs = {operand.name: abs(normal(shape, seed=operand.slot)) for operand, (shape, _) in plan.inputs.items()}
        parameters = {
            name: value
            for name, value in {"groups": 2, "eps": 0.25, "layout": "nhwc"}.items()
            if name in plan.parameters
        }
        result = getattr(remote, op)(**inputs, **parameters)
        outputs = {
            operand.name: result if isinstance(result, np.ndarray) else getattr(result, operand.name)
            for operand in plan.outputs
        }
        unary = stock.infer(op, wrapped(inputs), request_id=op, parameters=parameters)
        stock.async_stream_infer(
            op,
            wrapped(inputs),
            request_id=op,
            parameters={name: str(value) for name, value in parameters.items()} | {"other": 1},
        )
        wanted.append((op, outputs, unary))
    stock.async_stream_infer("softmax", wrapped({"x": X}))
    stock.stop_stream()
    for op, outputs, unary in wanted:
        for reply in (unary, replies.get_nowait()):
            assert reply.get_response().id == op
            assert all(same_bits(reply.as_numpy(name), output) for name, output in outputs.items())
    assert "there is no op 'softmax'" in str(replies.get_nowait())


def test_metadata_and_readiness(stock):
    assert stock.is_server_live()
    assert stock.is_server_ready()
    assert [stock.is_model_ready(*model) for model in (("moments",), ("moments", "2"), ("softmax",))] == [
        True,
        False,
        False,
    ]
    assert stock.get_server_metadata().name == "normd"
    metadata = stock.get_model_metadata("layer_norm_forward")
    assert [tensor.name for tensor in metadata.outputs] == ["y", "mean", "rstd", "total"]
    assert stock.get_model_config("rms_norm", as_json=True)["config"]["input"] == [
        {"name": "x", "data_type": "TYPE_FP32", "dims": ["-1", "-1"]},
        {"name": "weight", "data_type": "TYPE_FP32", "dims": ["-1"], "optional": True},
    ]


def test_chosen_outputs_and_other_dtypes(stock):
    x = normal((3, 50), "uint8")
    reply = stock.infer("moments", wrapped({"x": x}), outputs=[triton.InferRequestedOutput("var")])
    assert reply.as_numpy("mean") is None
    np.testing.assert_allclose(reply.as_numpy("var"), x.var(1), rtol=1e-12)
    half = X.astype(np.float16)
    ref.check_norm(stock.infer("layer_norm", wrapped({"x": half})).as_numpy("y"), half)
    with pytest.raises(triton.InferenceServerException, match="outputs of this call are y"):
        stock.infer("layer_norm", wrapped({"x": X}), outputs=[triton.InferRequestedOutput("z")])


def test_typed_contents(channel):
    stub = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)

    def infer(**tensor):
        return stub.ModelInfer(
            triton.service_pb2.ModelInferRequest(model_name="moments", inputs=[{"name": "x", **tensor}])
        )

    reply = infer(datatype="FP32", shape=[4], contents={"fp32_contents": [1, 2, 3, 6]})
    assert [np.frombuffer(raw, np.float32).item() for raw in reply.raw_output_contents] == [3, 3.5]
    for message, tensor in {
        "cannot hold": {"datatype": "INT8", "shape": [1], "contents": {"int_contents": [300]}},
        "negative": {"datatype": "FP32", "shape": [-1, -1], "contents": {"fp32_contents": [1]}},
        "4 bytes of data": {"datatype": "FP32", "shape": [2], "contents": {"fp32_contents": [1]}},
        "dtype BYTES": {"datatype": "BYTES", "shape": [1]},
    }.items():
        with pytest.raises(grpc.RpcError, match=message):
            infer(**tensor)
