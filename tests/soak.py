"""Mixed calls from several clients, every answer checked, while processes are killed and bad input is sent.

python -m tests.soak --seconds 600 --device cuda
"""

import argparse
import collections
import contextlib
import queue
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

from normd.cli.load import plan_for
from normd.cli.processes import ServerProcess
from normd.client import Client, UnavailableError
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import numpy_dtype
from normd.wire.ops import OPS
from tests.reference import normal, same_bits
from tests.server.stubs import header
from tests.servers import allocated_bytes, eventually, is_idle, is_ready, metric

SHAPES = [(1, 8, 33), (40, 16, 257), (300, 32, 300)]
SOUND_SECONDS = 11  # from a start to the next kill; under 10 is a crash loop, which ends the server


def outputs_of(client, op, inputs, parameters):
    result = getattr(client, op)(**inputs, **parameters)
    parts = (result.mean, result.var) if op == "channel_stats" else result if isinstance(result, tuple) else [result]
    return [part for part in parts if part is not None]


def known_calls(client):
    """Each op at each size, with its answer from a quiet server. The other tests hold those to the reference."""
    calls = []
    for seed, (op, shape) in enumerate((op, shape) for op in OPS for shape in SHAPES):
        plan = plan_for(op, shape, "float32")
        inputs = {
            operand.name: abs(normal(size, numpy_dtype(dtype), seed + operand.slot))
            for operand, (size, dtype) in plan.inputs.items()
        }
        calls.append((op, inputs, plan.parameters, outputs_of(client, op, inputs, plan.parameters)))
    return calls


def call_until(stop, target, calls, seed):
    counts, draw = collections.Counter(), random.Random(seed)
    with Client(target) as client:
        handles = [
            {name: client.put(inputs[name]) for name in ("weight", "bias") if name in inputs}
            for _, inputs, _, _ in calls
        ]
        while not stop.is_set():
            index = draw.randrange(len(calls))
            op, inputs, parameters, wanted = calls[index]
            inputs = inputs | handles[index] if draw.random() < 0.5 else inputs
            if op in ("layer_norm", "batch_norm"):  # in place, where a careless retry would normalize twice
                inputs = inputs | dict.fromkeys(("x", "out"), inputs["x"].copy())
            try:
                got = outputs_of(client, op, inputs, parameters)
            except UnavailableError:
                counts["unavailable"] += 1
            else:
                counts["right" if all(map(same_bits, got, wanted, strict=True)) else "wrong"] += 1
    return counts


def misbehave_until(stop, target):
    draw, x = random.Random(0), normal((2000, 500))
    start = pb.StreamRequest(
        calls=[header(1, "layer_norm", {"x": x})], data=x.tobytes()[:3_000_000]
    ).SerializeToString()
    while not stop.wait(0.05):
        with grpc.insecure_channel(target) as channel, contextlib.suppress(grpc.RpcError):
            stream, feed = channel.stream_stream("/normd.v1.NormService/Stream"), queue.SimpleQueue()
            feed.put(start)
            abandoned = stream(iter(feed.get, None))
            try:
                list(stream(iter([start[:200] + draw.randbytes(50), start, start]), timeout=10))
            finally:
                abandoned.cancel()
                feed.put(None)
    return collections.Counter()


def footprint(server):
    family = [parent := psutil.Process(server.process.pid), *parent.children()]
    return sum(each.num_fds() for each in family), allocated_bytes(family)


def soak(device, seconds):
    stop, draw = threading.Event(), random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess("--device", device, "--workers", "2", "--listen", f"unix:{folder}/s") as server,
        ThreadPoolExecutor(5) as pool,
    ):
        with Client(server.address) as client:
            calls = known_calls(client)
        eventually(lambda: metric(server, "normd_streams") == 0)
        descriptors, memory = footprint(server)
        futures = [pool.submit(call_until, stop, server.addresses[seed == 0], calls, seed) for seed in range(4)]
        futures.append(pool.submit(misbehave_until, stop, server.address))
        try:
            # The last third is quiet, so that a leak has time to show in the processes that are left.
            began, kills = time.monotonic(), 0
            time.sleep(2)
            while time.monotonic() - began < seconds * 2 / 3:
                draw.choice(psutil.Process(server.process.pid).children()).kill()
                kills += 1
                eventually(lambda kills=kills: metric(server, "normd_restarts_total") == kills and is_ready(server))
                time.sleep(SOUND_SECONDS)
            time.sleep(max(began + seconds - time.monotonic(), 0))
        finally:
            stop.set()
        counts = sum((future.result(60) for future in futures), collections.Counter())
        eventually(
            lambda: is_idle(server) and metric(server, "normd_streams") == metric(server, "normd_handle_bytes") == 0
        )
        eventually(lambda: footprint(server)[0] <= descriptors + 4)
        eventually(lambda: footprint(server)[1] < memory + (150 << 20))
        assert metric(server, "normd_restarts_total") == kills
        return {"kills": kills, **counts, "memory_growth_mib": (footprint(server)[1] - memory) >> 20}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    print(report := soak(arguments.device, arguments.seconds))
    raise SystemExit("wrong" in report)
