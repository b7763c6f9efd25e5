"""Shared launches, and the metrics that show them."""

import contextlib
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from normd.client import Client
from normd.v1 import normd_pb2 as pb
from tests import reference as ref
from tests.reference import normal
from tests.server.stubs import chunked, compute, converse, header
from tests.servers import engine_paused, eventually, http_get, is_idle, metric


@contextlib.contextmanager
def growth(server, *names, **labels):
    """Gives a list, which afterwards holds how much each metric grew."""
    grown, before = [], [metric(server, name, **labels) for name in names]
    yield grown
    grown += [metric(server, name, **labels) - old for name, old in zip(names, before, strict=True)]


def test_clients_with_different_weights_share_a_launch(server):
    inputs = [(normal((1, 256), seed=seed), normal(256, seed=seed + 9)) for seed in range(6)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        clients = [stack.enter_context(Client(server.address)) for _ in inputs]
        clients[0].layer_norm(*inputs[0])
        with growth(server, "normd_batch_requests_count", "normd_batch_requests_sum") as grown:
            with engine_paused(server):
                futures = [pool.submit(client.layer_norm, *each) for client, each in zip(clients, inputs, strict=True)]
                eventually(lambda: metric(server, "normd_inflight_requests") == 6)
                assert metric(server, "normd_arena_used_bytes") > 0
            for future, each in zip(futures, inputs, strict=True):
                ref.check_norm(future.result(), *each)
    assert grown == [1, 6]


def test_calls_behind_unanswered_ones_are_still_sent(server, remote):
    x = normal((12, 256))
    with ThreadPoolExecutor(len(x)) as pool:
        with engine_paused(server):
            futures = []
            for row in x:
                futures.append(pool.submit(remote.layer_norm, row))
                eventually(lambda: metric(server, "normd_inflight_requests") == len(futures))
        ref.check_norm(np.stack([future.result() for future in futures]), x)


def test_a_call_that_expires_in_the_queue_is_not_computed(server, stub):
    x = normal((1, 256))
    request = pb.StreamRequest(
        calls=[header(1, "rms_norm", {"x": x}, timeout=0.05), header(2, "rms_norm", {"x": x})], data=x.tobytes() * 2
    )
    with ThreadPoolExecutor(1) as pool, growth(server, "normd_batch_requests_sum") as grown:
        with engine_paused(server):
            future = pool.submit(converse, stub, [request])
            eventually(lambda: metric(server, "normd_inflight_requests") == 2)
            time.sleep(0.06)
        answers = future.result()
    assert answers[1].code == grpc.StatusCode.DEADLINE_EXCEEDED.value[0]
    ref.check_norm(answers[2]["y"], x[0], centred=False)
    assert grown == [1]


def test_a_call_is_counted_once_however_it_is_carried(server, remote, stub):
    x = normal((5000, 1000))
    with (
        growth(server, "normd_requests_total", op="l2_normalize", code="OK") as calls,
        growth(server, "normd_request_duration_seconds_count") as timed,
        growth(server, "normd_received_bytes_total", "normd_sent_bytes_total") as moved,
        growth(server, "normd_queue_duration_seconds_count", "normd_compute_duration_seconds_count") as pieces,
    ):
        remote.l2_normalize(x)
        converse(stub, chunked(header(1, "l2_normalize", {"x": x}), x.tobytes()))
        compute(stub, "l2_normalize", {"x": x[0]})
    assert calls == timed == [3]
    assert moved == pytest.approx([2 * x.nbytes] * 2, rel=0.001)
    assert pieces[0] == pieces[1] > 3
    eventually(lambda: is_idle(server))


def test_no_label_takes_a_clients_text(server, stub):
    with (
        growth(server, "normd_requests_total", op="unknown", code="INVALID_ARGUMENT") as grown,
        pytest.raises(grpc.RpcError),
    ):
        compute(stub, 'chosen"} 1\n', {"x": normal(2)})
    assert grown == [1]
    assert "chosen" not in http_get(server, "/metrics")


def test_abandoned_uploads_give_everything_back(server, stub):
    x = normal((64, 256))
    half = pb.StreamRequest(calls=[header(1, "layer_norm", {"x": x})], data=x.tobytes()[: x.nbytes // 2])
    streams = metric(server, "normd_streams")
    for _ in range(40):
        feeds = [queue.SimpleQueue() for _ in range(50)]
        calls = [stub.Stream(iter(feed.get, None)) for feed in feeds]
        for feed in feeds:
            feed.put(half)
        eventually(lambda: metric(server, "normd_inflight_requests") == 50)
        for call, feed in zip(calls, feeds, strict=True):
            call.cancel()
            feed.put(None)
        eventually(lambda: is_idle(server))
    eventually(lambda: metric(server, "normd_streams") <= streams)
