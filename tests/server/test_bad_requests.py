"""A bad call gets a clear status, and spoils no other."""

import ctypes
import fcntl
import os
import socket

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normd.v1 import normd_pb2 as pb
from normd.v1.normd_pb2_grpc import NormServiceStub
from tests import reference as ref
from tests.reference import normal
from tests.server.stubs import compute, converse, header
from tests.servers import eventually, is_idle

X = normal((2, 6))
INVALID = grpc.StatusCode.INVALID_ARGUMENT


def good(call_id):
    return header(call_id, "layer_norm", {"x": X})


def with_x(**fields):
    return pb.Call(id=2, size=X.nbytes, operation=pb.Operation(op="layer_norm", inputs=[pb.Tensor(name="x", **fields)]))


def with_unknown_parameter():
    call = good(2)
    call.operation.MergeFromString(b"\xf8\x07\x01")
    return call


BAD_HEADERS = {
    "there is no op 'softmax'": header(2, "softmax", {"x": X}),
    "has no input 'gamma'": header(2, "layer_norm", {"gamma": X}),
    "has no parameter 'ddof'": header(2, "layer_norm", {"x": X}, {"ddof": 1}),
    "does not know": with_unknown_parameter(),
    "eps is -1": header(2, "layer_norm", {"x": X}, {"eps": -1}),
    "begin_axis is 5": header(2, "layer_norm", {"x": X}, {"begin_axis": 5}),
    "layout is 9": header(2, "channel_stats", {"x": X}, {"layout": 9}),
    "the limit is 8192": with_x(shape=[12], dtype=pb.DATA_TYPE_FLOAT32, data=bytes(9000)),
    "dtype unspecified": with_x(shape=[12]),
    "dtype number 99": with_x(shape=[12], dtype=99),
    "the limit is 72057594037927936 values": with_x(shape=[2**63, 2**63], dtype=pb.DATA_TYPE_FLOAT32),
    "33 axes": with_x(shape=[1] * 33, dtype=pb.DATA_TYPE_FLOAT32),
    "declares 48 bytes": with_x(shape=[2**40, 6], dtype=pb.DATA_TYPE_FLOAT32),
    "only a whole input": with_x(shape=[2, 6], dtype=pb.DATA_TYPE_FLOAT32, handle=1),
    "x is empty": header(2, "moments", {"x": np.empty((2**40, 0), np.float32)}, size=X.nbytes),
    "list it, and send it, first": header(2, "rms_norm", {"x": X[0], "weight": X[1]}),
    "whole rows": header(2, "layer_norm", {"x": X}, span=pb.Span(start=1, stop=13)),
    "timeout is nan": header(2, "layer_norm", {"x": X}, timeout=float("nan")),
    "does not have": header(2, "layer_norm", {"x": X}, placements=[pb.Placement(name="y", handle=3)]),
    "must have an operation": pb.Call(id=2, size=X.nbytes),
    "a put declares": pb.Call(id=2, size=X.nbytes, put=pb.Put(handle=1, dtype=pb.DATA_TYPE_FLOAT32, shape=[3])),
}


def assert_only_call_two_failed(answers, message):
    assert answers[2].code == INVALID.value[0]
    assert message in answers[2].message
    for other in (1, 3):
        ref.check_norm(answers[other]["y"].reshape(X.shape), X)


@pytest.mark.parametrize(("message", "call"), BAD_HEADERS.items(), ids=list(BAD_HEADERS))
def test_a_bad_header_between_good_ones(stub, message, call):
    assert_only_call_two_failed(
        converse(stub, [pb.StreamRequest(calls=[good(1), call, good(3)], data=X.tobytes() * 3)]), message
    )


@pytest.mark.parametrize(
    ("message", "chunks"), [("8 bytes shorter", [40]), ("2 bytes longer", [40, 10]), ("carries 50", [50])]
)
def test_a_payload_of_the_wrong_size(stub, message, chunks):
    wrong = [
        pb.StreamRequest(calls=[good(2)], data=bytes(chunks[0])),
        *(pb.StreamRequest(data=bytes(size)) for size in chunks[1:]),
    ]
    before, after = (pb.StreamRequest(calls=[good(call_id)], data=X.tobytes()) for call_id in (1, 3))
    assert_only_call_two_failed(converse(stub, [before, *wrong, after]), message)


def test_a_stream_that_ends_early_gets_no_answer_from_old_bytes(stub):
    assert "48 bytes shorter" in converse(stub, [pb.StreamRequest(calls=[good(2)])])[2].message


@pytest.mark.parametrize(
    "raw",
    [b"\xff\xff\xff", pb.StreamRequest(data=b"stray").SerializeToString(), b"\x1a\x00" * 20_000],
    ids=["garbage", "stray", "crowded"],
)
def test_a_message_that_makes_no_sense_ends_its_stream(channel, raw):
    with pytest.raises(grpc.RpcError) as raised:
        list(channel.stream_stream("/normd.v1.NormService/Stream")(iter([raw])))
    assert raised.value.code() == INVALID


def test_unary_refusals(stub):
    with pytest.raises(grpc.RpcError, match="use Stream"):
        compute(stub, "moments", {"x": np.zeros((1 << 20, 1), np.uint8)})
    with pytest.raises(grpc.RpcError, match="0 bytes of data") as raised:
        stub.Compute(pb.ComputeRequest(operation=good(1).operation))
    assert raised.value.code() == INVALID


def test_mutated_requests_end_in_an_answer_or_a_clear_status(server, channel, stub):
    inputs = {"weight": X[0], "x": X, "dy": X}
    call = header(
        1, "layer_norm_backward", inputs, {"eps": 1, "begin_axis": 1}, span=pb.Span(stop=12), block_rows=1, timeout=9
    )
    valid = pb.StreamRequest(
        calls=[call], data=b"".join(array.tobytes() for array in inputs.values())
    ).SerializeToString()
    stream = channel.stream_stream("/normd.v1.NormService/Stream")

    @settings(max_examples=400)
    @given(
        st.dictionaries(
            st.integers(0, call.ByteSize() + 4), st.integers(0, 12) | st.integers(0, 255), min_size=1, max_size=3
        )
    )
    def mutate(changes):
        responses = stream(iter([bytes(changes.get(at, byte) for at, byte in enumerate(valid))]), timeout=60)
        try:
            codes = {result.error.code for raw in responses for result in pb.StreamResponse.FromString(raw).results}
        except grpc.RpcError as error:
            codes = {error.code().value[0]}
        assert codes <= {0, INVALID.value[0], grpc.StatusCode.DEADLINE_EXCEEDED.value[0]}

    mutate()
    ref.check_norm(compute(stub, "layer_norm", {"x": X})["y"], X)
    eventually(lambda: is_idle(server))


MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2  # of Linux


def offer(server, seals):
    descriptor = ctypes.CDLL(None).memfd_create(b"test", MFD_ALLOW_SEALING)
    os.write(descriptor, X.tobytes())
    fcntl.fcntl(descriptor, F_ADD_SEALS, seals)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
        side.connect(server.addresses[1].removeprefix("unix:") + ".shm")
        socket.send_fds(side, [b"\0"], [descriptor])
        os.close(descriptor)
        return side.recv(4096)


def test_shared_regions_are_sealed_ticketed_and_bounded(server):
    assert "F_SEAL_SHRINK" in pb.Error.FromString(offer(server, 0)).message
    ticket = offer(server, F_SEAL_SHRINK)[1:]
    shares = [pb.Call(id=100 + handle, share=pb.Share(handle=handle, ticket=ticket)) for handle in (1, 2)]
    calls = [
        header(
            call_id, "layer_norm", {"x": X[:1]}, size=0, placements=[pb.Placement(name="x", handle=1, offset=offset)]
        )
        for call_id, offset in enumerate([24, 28, 2, 2**64 - 4])
    ]
    with grpc.insecure_channel(server.addresses[1]) as channel:
        answers = converse(NormServiceStub(channel), [pb.StreamRequest(calls=shares + calls)])
    ref.check_norm(answers[0]["y"], X[1])
    assert all("within its region's 48 bytes" in answers[call_id].message for call_id in (1, 2, 3))
    assert "fresh and unused" in answers[102].message
