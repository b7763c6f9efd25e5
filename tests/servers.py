"""What tests need to know of real servers."""

import contextlib
import functools
import subprocess
import sys
import time
import urllib.request

import psutil
from prometheus_client.parser import text_string_to_metric_families

from normd.kernels import open_device


@functools.cache
def devices():
    return ["cpu"] if open_device("auto")[0].name == "cpu" else ["cpu", "cuda"]


def http_get(server, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(server.metrics_url.replace("/metrics", path), timeout=5) as response:
        return response.read().decode()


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


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def is_idle(server):
    return metric(server, "normd_arena_used_bytes") == metric(server, "normd_inflight_requests") == 0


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
