"""More than the server has room for, and callers that stall."""

import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from normd.client import Client, InvalidArgumentError
from normd.server.settings import LEASED_ARENA_BYTES, QUEUED_BYTES, STREAMS
from normd.v1 import normd_pb2 as pb
from normd.v1.normd_pb2_grpc import NormServiceStub
from tests import reference as ref
from tests.server.stubs import chunked, compute, converse, header
from tests.servers import arena_filler, engine_paused, eventually, is_idle, metric


def test_calls_beyond_the_queue_are_shed_and_the_client_sends_them_again(server):
    x = ref.normal((500, 1000))

    def shed_count():
        return metric(server, "normd_requests_total", code="RESOURCE_EXHAUSTED")

    # The Unix socket has one front end, so all of these wait in one queue.
    with (
        grpc.insecure_channel(server.addresses[1]) as channel,
        ThreadPoolExecutor(64) as pool,
        Client(server.addresses[1]) as client,
    ):
        with engine_paused(server):
            shed = shed_count()
            futures = [
                pool.submit(compute, NormServiceStub(channel), "layer_norm", {"x": x})
                for _ in range(QUEUED_BYTES // x.nbytes + 25)
            ]
            eventually(lambda: shed_count() >= shed + 12)
            shed = shed_count()
            patient = pool.submit(client.layer_norm, x[0])
            eventually(lambda: shed_count() > shed + 1)
        ref.check_norm(patient.result(), x[0])
        codes = {future.exception() and future.exception().code() for future in futures}
        assert codes == {None, grpc.StatusCode.RESOURCE_EXHAUSTED}
        y = client.layer_norm(x)
        assert all(ref.same_bits(future.result()["y"], y) for future in futures if not future.exception())
    eventually(lambda: is_idle(server))


def test_eight_pieces_that_each_need_most_of_the_arena_all_finish(server):
    # Broadcast, the weight and the bias take far more of the arena than of the wire.
    x, weight, bias = arena_filler(21 << 20)
    assert 2 * x.size * 8 > LEASED_ARENA_BYTES / 2

    def call(_):
        with Client(server.address) as client:
            y = client.layer_norm(x, weight, bias, begin_axis=1, eps=0)
        return y[0, :, :: 1 << 20].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8))) == [[[-1] * 21, [1] * 21]] * 8
    eventually(lambda: is_idle(server))


@pytest.mark.parametrize("method", ["normd.v1.NormService/Stream", "inference.GRPCInferenceService/ModelStreamInfer"])
def test_streams_past_the_limit_are_refused(server, method):
    feed = queue.SimpleQueue()
    with grpc.insecure_channel(server.addresses[1]) as channel:
        calls = [channel.stream_stream(f"/{method}")(iter(feed.get, None)) for _ in range(STREAMS + 1)]
        eventually(lambda: any(call.done() for call in calls))
        for _ in calls:
            feed.put(None)
        assert {call.code() for call in calls} == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert any(f"{STREAMS} streams" in call.details() for call in calls)


def test_too_many_channels_are_refused(remote):
    channels = remote.info().limits["channels"]
    with pytest.raises(InvalidArgumentError, match=f"the limit is {channels}"):
        remote.channel_stats(np.broadcast_to(np.uint8(1), (1, channels + 1)))


def test_callers_that_stall_hold_up_nobody_and_are_cut_off(server, remote):
    x = ref.normal((20_000, 1000))
    messages = list(chunked(header(1, "layer_norm", {"x": x}), x.tobytes()))
    with contextlib.ExitStack() as stack:
        calls = {}
        for reason, sent in (("payload stalled", messages[:2]), ("read the stream while writing", messages)):
            feed = queue.SimpleQueue()
            stack.callback(feed.put, None)
            for message in sent:
                feed.put(message)
            channel = stack.enter_context(
                grpc.insecure_channel(
                    server.address, [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
                )
            )
            calls[reason] = NormServiceStub(channel).Stream(iter(feed.get, None))
        eventually(lambda: metric(server, "normd_inflight_requests") == 2)
        ref.check_norm(remote.layer_norm(x), x)
        eventually(lambda: is_idle(server), 60)
        for reason, call in calls.items():
            with pytest.raises(grpc.RpcError, match=reason) as raised:
                list(call)
            assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize("op", ["layer_norm", "channel_stats"])
def test_a_long_stream_lets_a_call_that_waits_for_its_arena_go_first(server, remote, op):
    x = ref.normal((12_000, 1000))
    inputs = {"x": x} | ({"weight": x[0], "bias": x[1, :1]} if op == "layer_norm" else {})
    call = header(1, op, dict(reversed(inputs.items())))
    payload = b"".join(array.tobytes() for array in reversed(inputs.values()))
    hurry = threading.Event()

    def slowly():
        for message in chunked(call, payload, 100_000):
            hurry.wait(0.05)
            yield message
        assert hurry.is_set(), "the other call had to wait for all of this one"

    # Broadcast, the weight and the bias leave the arena no room for anything else.
    wide = arena_filler((LEASED_ARENA_BYTES - (1 << 20)) // 44)
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(1) as pool:
        stub = NormServiceStub(channel)
        streamed = pool.submit(converse, stub, slowly())
        eventually(lambda: metric(server, "normd_arena_used_bytes"))
        y = remote.layer_norm(*wide, begin_axis=1, eps=0)
        hurry.set()
        assert y[0, :, -1].tolist() == [-1, 1]
        got, wanted = streamed.result()[1], converse(stub, chunked(call, payload))[1]
    assert got.keys() == wanted.keys()
    assert all(ref.same_bits(got[name], wanted[name]) for name in wanted)
    eventually(lambda: is_idle(server))


def test_a_stream_that_has_failed_does_not_queue_for_the_arena_again(server):
    x = ref.normal((12_000, 1000))
    expiring = chunked(header(1, "layer_norm", {"x": x}, timeout=0.1), x.tobytes())
    row, weight, bias = arena_filler((LEASED_ARENA_BYTES - (1 << 20)) // 44)
    wide = header(1, "layer_norm", {"weight": weight, "bias": bias, "x": row}, {"begin_axis": 1})
    feed = queue.SimpleQueue()

    def late():
        yield next(expiring)
        eventually(lambda: metric(server, "normd_arena_used_bytes"))
        feed.put(pb.StreamRequest(calls=[wide]))
        eventually(lambda: metric(server, "normd_inflight_requests") == 2)
        time.sleep(1.1)  # its turn is over
        yield from expiring

    with grpc.insecure_channel(server.address) as channel:
        stub = NormServiceStub(channel)
        holder = stub.Stream(iter(feed.get, None))  # keeps the whole arena until it is cut off for stalling
        try:
            assert converse(stub, late())[1].code == grpc.StatusCode.DEADLINE_EXCEEDED.value[0]
            eventually(lambda: metric(server, "normd_arena_used_bytes") > LEASED_ARENA_BYTES // 2, 5)
        finally:
            holder.cancel()
            feed.put(None)
    eventually(lambda: is_idle(server))
