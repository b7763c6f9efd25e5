import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normd.v1 import normd_pb2 as pb
from normd.wire.errors import InvalidArgumentError
from normd.wire.framing import MESSAGE_BYTES, Deframer, header_field, pack, unpack

fields = st.one_of(
    st.binary(max_size=200).map(lambda data: pb.StreamRequest(data=data).SerializeToString()),
    st.integers(0, 2**64 - 1).map(
        lambda n: pb.StreamRequest(cancel=[n], release=[n], calls=[pb.Call(id=n)]).SerializeToString()
    ),
    # Unpacked repeats, unknown fields of each wire type, and a data field with padded varints.
    st.sampled_from([b"\x10\x05", b"\x09" + bytes(8), b"\x4d" + bytes(4), b"\x53\x54", b"\xfa\x00\x82\x00ab"]),
)


@given(st.lists(fields, max_size=6).map(b"".join))
def test_any_legal_encoding_reads_as_protobuf_reads_it(raw):
    message, data = unpack(pb.StreamRequest, raw)
    wanted = pb.StreamRequest.FromString(raw)
    assert data == wanted.data
    message.data = wanted.data = b""
    assert message == wanted


@settings(max_examples=1000)
@given(st.lists(fields | st.binary(max_size=6), max_size=5).map(b"".join))
def test_damaged_messages_are_refused_or_read_as_protobuf_reads_them(raw):
    with contextlib.suppress(InvalidArgumentError):
        assert unpack(pb.StreamRequest, raw)[1] == pb.StreamRequest.FromString(raw).data


@settings(max_examples=20)
@given(
    st.lists(
        st.integers(0, 50) | st.integers(MESSAGE_BYTES - 200, MESSAGE_BYTES + 200) | st.integers(0, 9 << 20), max_size=5
    ),
    st.sampled_from([MESSAGE_BYTES, 1 << 18]),
)
def test_frames_of_any_size_come_back(sizes, message_bytes):
    payloads = {index: bytes([index]) * size for index, size in enumerate(sizes)}
    frames = [
        (header_field(pb.Call(id=index, size=len(data)).SerializeToString()), len(data), [data[:7], data[7:]])
        for index, data in payloads.items()
    ]
    deframer, received = Deframer(), {}
    for raw in pack(frames, message_bytes):
        assert len(raw) <= message_bytes
        message, data = unpack(pb.StreamRequest, raw)
        for call, chunk, first, fault in deframer.feed(message.calls, data):
            assert (first, fault) == (call.id not in received, None)
            received[call.id] = received.get(call.id, b"") + chunk
    assert received == payloads
    assert deframer.open is None


def test_bytes_of_no_call_are_refused():
    with pytest.raises(InvalidArgumentError, match="no call declared"):
        Deframer().feed([], memoryview(b"stray"))
