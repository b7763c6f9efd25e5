"""The options of every command that talks to a server."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from normd.client import TLS, Client, InvalidArgumentError
from normd.wire.tokens import parse_tokens


def file_option(description: str, envvar: str | None = None) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=description, envvar=envvar)


def _settings(
    server: Annotated[str | None, typer.Option(help="HOST:PORT or unix:PATH.")] = None,
    token_file: Annotated[Path | None, file_option("A file whose first line is the token.")] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS. The options below imply it.")] = False,
    tls_ca: Annotated[Path | None, file_option("Trust this authority, not the system's.")] = None,
    tls_cert: Annotated[Path | None, file_option("This client's certificate.")] = None,
    tls_key: Annotated[Path | None, file_option("Its key.")] = None,
    tls_server_name: Annotated[str | None, typer.Option(help="The name to expect in the server's certificate.")] = None,
) -> dict[str, Any]:
    details = (tls_ca, tls_cert, tls_key, tls_server_name)
    return {
        **({} if server is None else {"target": server}),
        "token": parse_tokens(token_file.read_bytes(), str(token_file))[0] if token_file else None,
        "tls": TLS(*details) if tls or any(details) else None,
    }


def client_for(connection: dict[str, Any]) -> Client:
    """For a command that computes in this process unless it is given a server."""
    if "target" in connection:
        return Client(**connection)
    if any(connection.values()):
        raise InvalidArgumentError("a token or TLS needs --server; without it, the command computes in this process")
    return Client.local()


def connects(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, the arguments for a `Client`, with the options that make them."""
    options, own = inspect.signature(_settings).parameters, list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(_settings(**{name: arguments.pop(name) for name in options}), **arguments)

    wrapper.__signature__ = inspect.Signature([*own, *options.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options.values())}
    return wrapper
