"""`normd.v1`, as a client in any language sees it."""

import queue
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from normd.cli.load import plan_for
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import numpy_dtype
from normd.wire.ops import OPS
from tests import reference as ref
from tests.reference import normal, same_bits
from tests.server.stubs import chunked, compute, converse, header


@pytest.mark.parametrize("op", OPS)
def test_a_request_with_only_its_tensors_has_the_python_defaults(stub, remote, op):
    plan = plan_for(op, (6, 8), "float32")
    inputs = {
        operand.name: abs(normal(shape, numpy_dtype(dtype), operand.slot)) / 100
        for operand, (shape, dtype) in plan.inputs.items()
    }
    parameters = {"groups": 2} if op == "group_norm" else {}
    result = getattr(remote, op)(**inputs, **parameters)
    outputs = compute(stub, op, inputs, **parameters)
    assert list(outputs) == [operand.name for operand in plan.outputs]
    for name, output in outputs.items():
        assert same_bits(output, result if isinstance(result, np.ndarray) else getattr(result, name))


def test_zero_parameters_are_not_taken_for_unset(stub):
    x = normal((3, 4), scale=1e-3)
    ref.check_norm(compute(stub, "layer_norm", {"x": x}, begin_axis=0, eps=0)["y"], x, begin_axis=0, eps=0)


def test_an_empty_tensor(stub):
    x = np.zeros((0, 5), np.float32)
    assert compute(stub, "layer_norm_backward", {"x": x, "dy": x})["dbias"].tolist() == [0] * 5
    assert converse(stub, chunked(header(1, "layer_norm", {"x": x}), b""))[1]["y"].size == 0


@pytest.mark.parametrize(("rows", "chunk"), [(3, 7), (9000, 1_000_003)])
def test_chunks_may_end_at_any_byte(stub, remote, rows, chunk):
    x, weight = normal((rows, 3, 333)), normal((3, 1), "float16", 1)
    call = header(7, "layer_norm_forward", {"weight": weight, "bias": x[0], "x": x}, {"begin_axis": 1})
    outputs = converse(stub, chunked(call, weight.tobytes() + x[0].tobytes() + x.tobytes(), chunk))[7]
    y, mean, rstd, _ = remote.layer_norm_forward(x, weight, x[0], begin_axis=1)
    assert all(same_bits(outputs[name], want.ravel()) for name, want in {"y": y, "mean": mean, "rstd": rstd}.items())


def test_the_server_merges_a_streamed_tensors_statistics(stub, remote):
    x = normal((3, 5, 400_001), mean=100)
    outputs = converse(stub, chunked(header(1, "channel_stats", {"x": x}, {"layout": pb.LAYOUT_NCHW}), x.tobytes()))[1]
    stats = remote.channel_stats(x, layout="nchw")
    assert all(same_bits(outputs[name], getattr(stats, name)) for name in ("mean", "mean_low", "var", "std"))


@pytest.mark.parametrize(("rows", "block_rows"), [(10, 3), (5000, 999), (5000, 0)])
def test_two_cut_inputs_go_up_in_blocks(stub, rows, block_rows):
    x, dy, step = normal((rows, 700)), normal((rows, 700), seed=1), block_rows or rows
    payload = b"".join(dy[at : at + step].tobytes() + x[at : at + step].tobytes() for at in range(0, rows, step))
    call = header(1, "layer_norm_backward", {"dy": dy, "x": x}, block_rows=block_rows)
    outputs = converse(stub, [pb.StreamRequest(calls=[call], data=payload)] if rows == 10 else chunked(call, payload))[
        1
    ]
    ref.check_gradients(SimpleNamespace(**outputs | {"dx": outputs["dx"].reshape(x.shape)}), dy, x)


def test_results_come_back_while_the_input_is_going_up(stub):
    x, requests = normal((4096, 1024)), queue.SimpleQueue()
    first, *chunks = chunked(header(1, "rms_norm", {"x": x}), x.tobytes())
    responses = stub.Stream(iter(requests.get, None))
    for request in (first, *chunks[:4]):
        requests.put(request)
    response = next(responses)
    y = np.frombuffer(response.data, np.float32).reshape(-1, 1024)
    ref.check_norm(y, x[: len(y)], centred=False)

    requests.put(pb.StreamRequest(cancel=[1]))
    requests.put(None)
    assert [response.results[0].error.code for response in responses][-1] == grpc.StatusCode.CANCELLED.value[0]


def test_handles_belong_to_their_stream_until_released(stub):
    x, weight = normal((2, 5)), normal(5, seed=1)
    put = pb.StreamRequest(
        calls=[pb.Call(id=9, size=20, put=pb.Put(handle=4, dtype=pb.DATA_TYPE_FLOAT32, shape=[5]))],
        data=weight.tobytes(),
    )

    def use(call_id, **fields):
        call = header(call_id, "rms_norm", {"weight": weight, "x": x}, size=x.nbytes)
        call.operation.inputs[0].handle = 4
        return pb.StreamRequest(calls=[call], data=x.tobytes(), **fields)

    answers = converse(stub, [put, use(1), use(2, release=[4])])
    ref.check_norm(answers[1]["y"].reshape(2, 5), x, weight, centred=False)
    assert "handle 4" in answers[2].message
    assert "handle 4" in converse(stub, [use(1)])[1].message


def test_health_reflection_and_info(channel, stub, device):
    for service in ("", "normd.v1.NormService"):
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service)).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert "normd.v1.NormService" in reflection.get_services()
    assert reflection.FindFileContainingSymbol("normd.v1.NormService").name == "normd/v1/normd.proto"
    info = stub.Info(pb.InfoRequest())
    assert info.device.startswith(device)
    assert [op.name for op in info.ops] == list(OPS)
