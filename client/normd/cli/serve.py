"""`normd serve`"""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from normd.cli.connecting import file_option
from normd.wire.addresses import DEFAULT_ADDRESS
from normd.wire.errors import UnavailableError
lazy from normd.server import access, settings, supervisor

_NEEDED = ("numba", "uvloop", "prometheus_client", "grpc_health", "grpc_reflection", "cryptography")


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
    tls_cert: Annotated[Path | None, file_option("The server's certificate chain.", "NORMD_TLS_CERT")] = None,
    tls_key: Annotated[Path | None, file_option("Its key.", "NORMD_TLS_KEY")] = None,
    tls_client_ca: Annotated[
        Path | None, file_option("Require client certificates from this authority.", "NORMD_TLS_CLIENT_CA")
    ] = None,
    token_file: Annotated[
        Path | None, file_option("Require one of these tokens, one to a line.", "NORMD_TOKEN_FILE")
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure", envvar="NORMD_INSECURE", help="Listen beyond loopback without TLS and authentication."
        ),
    ] = False,
) -> None:
    """Run the server until SIGTERM or Ctrl-C."""
    if sys.platform != "linux":
        raise UnavailableError("the server runs on Linux; elsewhere, use Client.local() or a remote server")
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise UnavailableError(f"{missing[0]} is not installed; install normd with the 'server' extra")
    files = access.AccessFiles(tls_cert, tls_key, tls_client_ca, token_file)
    addresses = tuple(listen or [DEFAULT_ADDRESS])
    supervisor.serve(
        settings.Settings(addresses, metrics, device, workers or settings.default_workers(), files, insecure),
        typer.echo,
    )
