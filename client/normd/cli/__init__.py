"""The `normd` command."""

import sys

import typer

from normd.cli import demo, info, loadtest, run, serve, stats
from normd.wire.errors import NormdError

app = typer.Typer(
    help="Normalization and tensor statistics, served over gRPC.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, run.run, stats.stats, info.info, loadtest.loadtest, demo.demo):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="normd")
    except NormdError as error:
        sys.exit(f"normd: {error}")
