"""What tests need to know of real servers."""

import contextlib
import functools
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import trustme
from prometheus_client.parser import text_string_to_metric_families

from normd.cli.processes import ServerProcess
from normd.client import Client
from normd.kernels import open_device
from tests.reference import normal, same_bits


@functools.cache
def devices():
    return ["cpu"] if open_device("auto")[0].name == "cpu" else ["cpu", "cuda"]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5) as response:
        return response.read().decode()


def http_get(server, path):
    return fetch(server.metrics_url.replace("/metrics", path))


def issue_secrets(folder):
    """The files that the deployments expect, for a server named normd."""
    authority = trustme.CA()
    certificate = authority.issue_cert("normd")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    (folder / "tokens").write_text("secret\n")


def metric(server, name, **labels):
    """The sum of the samples with this name and these labels."""
    samples = [
        sample for family in text_string_to_metric_families(http_get(server, "/metrics")) for sample in family.samples
    ]
    assert any(sample.name == name for sample in samples), name
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def children(server, module):
    return [
        child for child in psutil.Process(server.process.pid).children() if f"normd.server.{module}" in child.cmdline()
    ]


def allocated_bytes(processes):
    """What they hold of their own, without shared memory and files."""
    return sum((held := process.memory_info()).rss - held.shared for process in processes)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def is_ready(server):
    with contextlib.suppress(OSError):
        return bool(http_get(server, "/readyz"))


def is_idle(server):
    return metric(server, "normd_arena_used_bytes") == metric(server, "normd_inflight_requests") == 0


def arena_filler(width):
    """x, weight and bias for `begin_axis=1`. Broadcast, they take 44 bytes of the arena for each unit of `width`."""
    return np.broadcast_to(np.array([[1], [3]], np.float16), (1, 2, width)), np.ones((2, 1)), np.zeros(width)


def refusal(*arguments):
    command = [sys.executable, "-m", "normd.cli", "serve", "--metrics", "127.0.0.1:0", *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert finished.returncode == 1
    assert "Traceback" not in finished.stderr
    return finished.stderr


@contextlib.contextmanager
def engine_paused(server):
    (engine,) = children(server, "engine")
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


@contextlib.contextmanager
def replicas(count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(ServerProcess("--device", "cpu", "--workers", "1")) for _ in range(count)]


def load_with_kill(target, servers):
    """Two clients with different handles call until well after the busiest server is killed. No call may fail."""
    x, stop, counts = normal((1500, 1000)), threading.Event(), [0] * 4
    clients = [Client(target) for _ in range(2)]

    def call(index):
        client, weight, rows = clients[index % 2], normal(1000, seed=index % 2 + 1), x[: 1500 if index < 2 else 2]
        handle, wanted = client.put(weight), Client.local("cpu").layer_norm(rows, weight)
        while not stop.is_set():
            assert same_bits(client.layer_norm(rows, handle), wanted)
            counts[index] += 1

    with clients[0], clients[1], ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(call, index) for index in range(4)]
        try:
            eventually(lambda: min(counts) > 20)
            max(servers, key=lambda server: metric(server, "normd_streams")).process.kill()
            counts[:] = [0] * 4
            eventually(lambda: min(counts) > 50 or any(future.done() for future in futures))
        finally:
            stop.set()
        for future in futures:
            future.result()
