"""`normd demo`"""

import asyncio
import time
from typing import Annotated

import numpy as np
import typer

from normd.cli.answers import error_of
from normd.cli.processes import ServerProcess
from normd.client import AsyncClient, Client
from normd.wire.dtypes import Array
from normd.wire.errors import NormdError

_ROWS, _WIDTH = 4096, 4096
_LONE_CALLS, _BURST_CALLS, _IN_FLIGHT = 500, 10_000, 128


def demo(device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto") -> None:
    """Start a server, use it, check its answers against float64, and stop it."""
    random = np.random.default_rng(0)
    x = random.standard_normal((_ROWS, _WIDTH), np.float32) + 2000  # a mean at which float32 sums usually go wrong
    weight, bias = random.standard_normal((2, _WIDTH), np.float32)
    typer.echo("Starting a server. The first start compiles its kernels.")
    with ServerProcess("--device", device) as server, Client(server.address) as client:
        typer.echo(f"It listens on {server.address}, and computes on {server.device}.\n")
        inputs = {"x": x, "weight": weight, "bias": bias}

        y = client.layer_norm(x, weight, bias)
        started = time.perf_counter()
        client.layer_norm(x, weight, bias, out=y)
        _report("layer norm of 64 MiB", _throughput(x, started), error_of("layer_norm", inputs, y))

        client.channel_stats(x)
        started = time.perf_counter()
        stats = client.channel_stats(x)
        _report("channel statistics of 64 MiB", _throughput(x, started), error_of("channel_stats", {"x": x}, stats))

        handles, seconds = (client.put(weight), client.put(bias)), []
        for index in range(_LONE_CALLS):
            started = time.perf_counter()
            client.layer_norm(x[index], *handles, out=y[index])
            seconds.append(time.perf_counter() - started)
        p50, p99 = np.percentile(seconds, [50, 99]) * 1000
        error = error_of("layer_norm", inputs | {"x": x[:_LONE_CALLS]}, y[:_LONE_CALLS])
        _report("16 KiB calls, one at a time", f"p50 {p50:.2f} ms, p99 {p99:.2f} ms", error)

        y[:], before = np.nan, client.info().usage
        rate = asyncio.run(_burst(server.address, x, weight, bias, y))
        after = client.info().usage
        batch = (after["pieces"] - before["pieces"]) / (after["launches"] - before["launches"])
        _report(
            f"16 KiB calls, {_IN_FLIGHT} at a time",
            f"{rate:,.0f} calls/s, {batch:.1f} to a batch",
            error_of("layer_norm", inputs, y),
        )
    typer.echo("\nEvery answer was right, and the server has stopped.")


async def _burst(address: str, x: Array, weight: Array, bias: Array, y: Array) -> float:
    async with AsyncClient(address) as client:
        handles = await client.put(weight), await client.put(bias)

        async def worker(first: int) -> None:
            for index in range(first, _BURST_CALLS, _IN_FLIGHT):
                y[index % _ROWS] = await client.layer_norm(x[index % _ROWS], *handles)

        started = time.perf_counter()
        await asyncio.gather(*map(worker, range(_IN_FLIGHT)))
        return _BURST_CALLS / (time.perf_counter() - started)


def _throughput(x: Array, started: float) -> str:
    seconds = time.perf_counter() - started
    return f"{seconds * 1000:.0f} ms, {x.nbytes / seconds / 1e9:.2f} GB/s"


def _report(what: str, speed: str, error: float) -> None:
    typer.echo(f"{what:32}{speed:36}error {error:.1e}")
    if not error <= 1e-5:
        raise NormdError(f"{what}: the error of {error:.1e} is beyond the promised 1e-5")
