"""Opens gRPC channels, and translates their errors."""

import ipaddress
import os
import re
import socket
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import grpc

from normd.wire.addresses import sharing_path
from normd.wire.errors import BY_STATUS, InvalidArgumentError, NormdError, UnavailableError
from normd.wire.memory import CAN_SHARE
from normd.wire.tokens import METADATA_KEY, PREFIX, check_token
lazy from normd.wire.messages import TRANSPORT_OPTIONS

type _Pem = str | os.PathLike[str] | bytes | None
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # or all channels would share one connection
    ("grpc.enable_retries", 0),  # they would keep a copy of what is sent; pieces are retried here instead
    ("grpc.min_reconnect_backoff_ms", 8_000),  # which is also the time allowed for connecting
]


@dataclass(frozen=True)
class TLS:
    """`ca`, `cert` and `key` are PEM: a file's path, or bytes. Without `ca`, the system's roots are trusted."""

    ca: _Pem = None
    cert: _Pem = None
    key: _Pem = field(default=None, repr=False)
    server_name: str | None = None  # to expect in the server's certificate, if not the target's host


@dataclass(frozen=True)
class Endpoint:
    target: str
    token: str | None = field(repr=False)
    tls: TLS | None

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) or not self.target or self.target.startswith(("http://", "https://")):
            raise InvalidArgumentError(
                f"target is {self.target!r}; it must be like 127.0.0.1:7411, dns:///name:7411 or unix:/path"
            )
        if self.tls is not None:
            if not isinstance(self.tls, TLS) or (self.tls.cert is None) != (self.tls.key is None):
                raise InvalidArgumentError("tls must be True, or a TLS with both or neither of cert and key")
            self._pems()
        if self.token is not None:
            check_token(self.token, "token")
            if not (self.tls or self._is_on_this_host):
                raise InvalidArgumentError(
                    f"the token would cross the network to {self.target} in clear; pass tls as well"
                )

    @property
    def is_unix(self) -> bool:
        return self.target.startswith("unix:")

    @property
    def shares_memory(self) -> bool:
        """Not so if only the server's main socket is to be seen from here, or a proxy's."""
        return self.is_unix and CAN_SHARE and os.path.exists(sharing_path(self.target))

    @property
    def dns_name(self) -> tuple[str, str] | None:
        found = re.fullmatch(r"dns:///([^/:]+):(\d+)", self.target)
        return (found[1], found[2]) if found else None

    def resolved(self) -> list[Endpoint]:
        """One for each address of a `dns:///` name. If it has none now, gRPC says why on connecting."""
        if not self.dns_name:
            return [self]
        name, port = self.dns_name
        tls = self.tls and replace(self.tls, server_name=self.tls.server_name or name)
        try:
            hosts = [str(entry[4][0]) for entry in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)]
            return [
                Endpoint(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", self.token, tls) for host in hosts
            ]
        except OSError, ValueError:
            return [self]

    @property
    def metadata(self) -> list[tuple[str, str]]:
        return [(METADATA_KEY, PREFIX + self.token)] if self.token else []

    @property
    def _is_on_this_host(self) -> bool:
        host = re.sub(r"^dns:(///)?|:\d+$", "", self.target).strip("[]")
        try:
            return self.is_unix or host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False

    def channel(self) -> grpc.Channel:
        """To be opened, used and closed `in_grpc`."""
        options: list[tuple[str, Any]] = [
            *TRANSPORT_OPTIONS,
            *_OPTIONS,
            ("grpc.enable_http_proxy", int(not self._is_on_this_host)),
        ]
        if self.tls and self.tls.server_name:
            options.append(("grpc.ssl_target_name_override", self.tls.server_name))
        if self.tls and not self.is_unix:
            return grpc.secure_channel(self.target, grpc.ssl_channel_credentials(*self._pems()), options)
        return grpc.insecure_channel(self.target, options)

    def _pems(self) -> list[bytes | None]:
        """Read for each connection, so that renewed files are picked up."""
        assert self.tls
        try:
            pems = [
                pem if pem is None or isinstance(pem, bytes) else Path(pem).read_bytes()
                for pem in (self.tls.ca, self.tls.key, self.tls.cert)
            ]
        except OSError as error:
            # Its own text would quote a key that was passed as a string.
            raise InvalidArgumentError(
                f"tls needs the paths of files that can be read, or bytes: {error.strerror}"
            ) from None
        if pems[0] is None:
            system = ssl.get_default_verify_paths().cafile  # gRPC would trust only the roots that it ships
            pems[0] = Path(system).read_bytes() if system else None
        return pems

    def translated(self, failure: Any) -> NormdError:
        status, details = failure.code().name, failure.details()
        # A stream also ends so when its server's process does, or is cut off by a proxy.
        if status in ("UNAVAILABLE", "CANCELLED", "INTERNAL"):
            hint = "and does it accept these TLS settings" if self.tls else "without TLS"
            return UnavailableError(
                f"cannot reach a server at {self.target}; is `normd serve` running there, {hint}? ({details})"
            )
        if status == "UNIMPLEMENTED":
            return NormdError(f"the server at {self.target} is not normd ({details})")
        return BY_STATUS.get(status, NormdError)(details)
