"""Times float32 layer norm through a server over loopback, beside the peers in the same run.

python -m tests.benchmarks.serving --device cuda --output serving.json
"""

import argparse
import contextlib
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil

from normd.cli.load import Load, generators
from normd.cli.processes import ServerProcess
from normd.client import Client
from normd.server.settings import usable_cores
from tests import reference
from tests.benchmarks.serving_peers import WIDTH, FlightEcho, Obvious, weight_and_bias
from tests.benchmarks.triton_peer import PipelinedTriton, Triton, triton_server
from tests.servers import allocated_bytes

SPAWN = multiprocessing.get_context("spawn")
LARGE = 4096  # rows in 64 MiB


class Blocking:
    """normd through the plain `Client`, timed as the peers are."""

    def __init__(self, address):
        self._client, self._out = Client(address), None
        self._handles = [self._client.put(array) for array in weight_and_bias()]

    def __call__(self, x):
        self._out = self._client.layer_norm(x, *self._handles, out=self._out if len(x) > 1 else None)
        return self._out


def closed_loop(peer, address, rows, threads, start, seconds):
    call, x = peer(address), reference.normal((rows, WIDTH))
    y = call(x)
    if peer is FlightEcho:
        assert (y == x).all()
    else:
        np.testing.assert_allclose(y[-1], reference_row(x[-1]), atol=1e-4)
    start.wait()
    began = time.monotonic()

    def loop(_):
        times = []
        while (now := time.monotonic()) < began + seconds:
            call(x)
            times.append(time.monotonic() - now)
        return times

    with ThreadPoolExecutor(threads - 1 or 1) as pool:
        others = pool.map(loop, range(threads - 1))
        times = np.concatenate([loop(0), *others])
    return times, len(times) * getattr(peer, "CALLS", 1) / (time.monotonic() - began)


def reference_row(x):
    weight, bias = weight_and_bias()
    return (x - x.mean(dtype=np.float64)) / np.sqrt(x.var(dtype=np.float64) + 1e-5) * weight + bias


@contextlib.contextmanager
def peer_server(peer, device):
    mine, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=peer.serve, args=(device, theirs.send))
    process.start()
    theirs.close()
    try:
        yield mine.recv()
    finally:
        process.terminate()
        process.join()


class Benchmark(contextlib.ExitStack):
    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.results = seconds, {}
        self._manager = self.enter_context(SPAWN.Manager())
        self._pool = self.enter_context(ProcessPoolExecutor(6, SPAWN))
        self._generators = {count: self.enter_context(generators(count)) for count in (1, 6)}

    def record(self, name, report):
        self.results[name] = report
        latency = report["latency_ms"]
        print(
            f"{name:52}{report['calls_per_second']:10,.0f} calls/s{report['input_gb_per_second']:7.2f} GB/s"
            f"   p50 {latency['p50']:.2f} ms, p99 {latency['p99']:.2f} ms",
            flush=True,
        )

    def blocking(self, name, peer, address, rows, processes=1, threads=1):
        start = self._manager.Barrier(processes)
        futures = [
            self._pool.submit(closed_loop, peer, address, rows, threads, start, self.seconds) for _ in range(processes)
        ]
        times, rates = zip(*(future.result() for future in futures), strict=True)
        latency = dict(zip(("p50", "p99"), np.percentile(np.concatenate(times) * 1000, [50, 99]), strict=True))
        self.record(
            name,
            {
                "calls_per_second": sum(rates),
                "input_gb_per_second": sum(rates) * rows * WIDTH * 4e-9,
                "latency_ms": latency,
            },
        )

    def load(self, name, address, rows, processes=1, concurrency=1):
        """As `normd loadtest` does: with handles and `out=`, and then as the plain call."""
        load = Load(
            {"target": address},
            (("layer_norm", (rows, WIDTH), "float32"),),
            concurrency,
            None,
            processes,
            self.seconds,
            0.3,
        )
        for label, each in ((name, load), (f"{name}, plain", replace(load, plain=True))):
            report = self._generators[processes](each, lambda share: None)
            assert report["errors"] == report["wrong"] == 0, report
            self.record(label, report)

    def beside_a_large_client(self, name, address):
        start = self._manager.Barrier(2)
        large = self._pool.submit(closed_loop, Blocking, address, LARGE, 1, start, self.seconds)
        times, rate = closed_loop(Blocking, address, 1, 1, start, self.seconds)
        latency = dict(zip(("p50", "p99"), np.percentile(times * 1000, [50, 99]), strict=True))
        gigabytes = large.result()[1] * LARGE * WIDTH * 4e-9
        self.record(name, {"calls_per_second": rate, "input_gb_per_second": gigabytes, "latency_ms": latency})

    def overload(self, name, address):
        """An open loop that offers twice what the server completed in a closed one."""
        load = Load({"target": address}, (("layer_norm", (1, WIDTH), "float32"),), 6 * 256, None, 6, self.seconds, 0.3)
        self.record(f"{name}, its peak", peak := self._generators[6](load, lambda share: None))
        offered = replace(load, rate=2 * peak["calls_per_second"], warm_up=0)
        self.record(f"{name}, offered twice that", self._generators[6](offered, lambda share: None))

    def memory_map(self, name, server, path):
        x = np.memmap(path, np.float32, "w+", shape=(64, LARGE, WIDTH))
        x[:] = reference.normal((LARGE, WIDTH))
        ends = [[psutil.Process()], psutil.Process(server.process.pid).children()]

        def allocated():
            return np.array([allocated_bytes(end) for end in ends])

        with Client(server.address) as client, ThreadPoolExecutor(1) as pool:
            before = most = allocated()
            began, call = time.monotonic(), pool.submit(client.layer_norm, x, *weight_and_bias(), out=x)
            while not wait([call], 0.1).done:
                most = np.maximum(most, allocated())
            seconds = time.monotonic() - began
        print("MiB allocated by the client, and by the server:", *(most - before) >> 20)
        np.testing.assert_allclose(x[-1, -1], reference_row(reference.normal((LARGE, WIDTH))[-1]), atol=1e-4)
        latency = {"p50": seconds * 1000, "p99": seconds * 1000}
        self.record(
            name,
            {"calls_per_second": 1 / seconds, "input_gb_per_second": x.nbytes / seconds / 1e9, "latency_ms": latency},
        )


def time_normd(benchmark, server, folder):
    tcp, unix = server.addresses
    benchmark.blocking("normd 16 KiB, one at a time", Blocking, tcp, 1)
    benchmark.load("normd 16 KiB, one at a time, async", tcp, 1)
    benchmark.load("normd 16 KiB, one process", tcp, 1, concurrency=256)
    benchmark.load("normd 16 KiB, six processes", tcp, 1, 6, 6 * 256)
    benchmark.load("normd 64 MiB, one client", tcp, LARGE)
    benchmark.load("normd 64 MiB, six clients", tcp, LARGE, 6, 6)
    benchmark.load("normd 256 MiB, unix", unix, 4 * LARGE)
    benchmark.beside_a_large_client("normd 16 KiB beside 64 MiB", tcp)
    benchmark.memory_map("normd 4 GiB memory map", server, f"{folder}/x")


def time_peer(benchmark, name, address, peer, many, threads):
    benchmark.blocking(f"{name} 16 KiB, one at a time", peer, address, 1)
    benchmark.blocking(f"{name} 16 KiB, one process", many, address, 1, threads=threads)
    benchmark.blocking(f"{name} 16 KiB, six processes", many, address, 1, 6, threads)
    benchmark.blocking(f"{name} 64 MiB, one client", peer, address, LARGE)
    benchmark.blocking(f"{name} 64 MiB, six clients", peer, address, LARGE, 6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--triton", type=Path, help="the Python of an environment with nvidia-pytriton and torch")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    with Benchmark(arguments.seconds) as benchmark, tempfile.TemporaryDirectory() as folder:
        with ServerProcess("--device", arguments.device, "--listen", f"unix:{folder}/normd") as server:
            time_normd(benchmark, server, folder)
        with ServerProcess("--device", arguments.device, "--workers", "1") as small:
            benchmark.overload("normd 16 KiB, one front end", small.address)
        with peer_server(Obvious, arguments.device) as address:
            time_peer(benchmark, "obvious", address, Obvious, Obvious, 8)
        if arguments.triton:
            with triton_server(arguments.triton, arguments.device) as address:
                time_peer(benchmark, "Triton", address, Triton, PipelinedTriton, 2)
        if find_spec("pyarrow"):
            with peer_server(FlightEcho, arguments.device) as address:
                benchmark.blocking("Flight echo 64 MiB, one client", FlightEcho, address, LARGE)
    report = {"device": server.device, "cores": usable_cores(), "cases": benchmark.results}
    arguments.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
