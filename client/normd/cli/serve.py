"""`normd serve`"""

import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from normd.wire.errors import UnavailableError

DEFAULT_ADDRESS = "127.0.0.1:7411"


def serve(
    listen: Annotated[
        list[str] | None,
        typer.Option(
            envvar="NORMD_LISTEN", show_default=DEFAULT_ADDRESS, help="HOST:PORT or unix:PATH. It may be repeated."
        ),
    ] = None,
    metrics: Annotated[
        str, typer.Option(envvar="NORMD_METRICS", help="HOST:PORT for /metrics, /livez and /readyz.")
    ] = "127.0.0.1:9411",
    device: Annotated[str, typer.Option(envvar="NORMD_DEVICE", help="auto, cpu, cuda or cuda:N.")] = "auto",
    workers: Annotated[
        int | None,
        typer.Option(
            envvar="NORMD_WORKERS", min=1, max=256, show_default="by cores and memory", help="Front-end processes."
        ),
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure", envvar="NORMD_INSECURE", help="Listen beyond loopback, open to anyone who can connect."
        ),
    ] = False,
) -> None:
    """Run the server until SIGTERM or Ctrl-C."""
    if sys.platform != "linux":
        raise UnavailableError("the server runs on Linux; elsewhere, use Client.local() or a remote server")
    if missing := [
        name
        for name in ("numba", "uvloop", "prometheus_client", "grpc_health", "grpc_reflection")
        if not find_spec(name)
    ]:
        raise UnavailableError(f"{missing[0]} is not installed; install normd with the 'server' extra")
    from normd.server import settings, supervisor

    chosen = settings.Settings(
        tuple(listen or [DEFAULT_ADDRESS]), metrics, device, workers or settings.default_workers(), insecure
    )
    supervisor.serve(chosen, typer.echo)
