"""`normd info`"""

from typing import Any

import typer

from normd.cli.connecting import connects
from normd.client import Client


@connects
def info(connection: dict[str, Any]) -> None:
    """Describe a server. Exits 0 only if it is ready."""
    found = Client(**connection).info()
    typer.echo(f"normd {found.version} on {found.device}, fingerprint {found.fingerprint}")
    typer.echo("ops, with the most bytes in a row or sample:")
    for name, limit in found.ops.items():
        typer.echo(f"  {name:22}{f'{limit:,}' if limit else 'any':>16}")
    typer.echo("limits:")
    for name, limit in found.limits.items():
        typer.echo(f"  {name:22}{limit:>16,}")
