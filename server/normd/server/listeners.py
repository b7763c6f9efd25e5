"""Claims the server's addresses, so that it fails at once if one is taken, or is open to a network by mistake."""

import fcntl
import ipaddress
import os
import socket
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

from normd.wire.addresses import sharing_path, socket_path
from normd.wire.errors import InvalidArgumentError, UnavailableError


class Listeners(ExitStack):
    """gRPC shares a taken port, and replaces a Unix socket, without a word.

    This holds each address while the server lives.
    """

    def __init__(self) -> None:
        super().__init__()
        self.addresses: list[str] = []  # as gRPC takes them, with the real port in place of 0
        self.sharing: list[socket.socket] = []

    def claim(self, address: str, may_be_open: bool) -> None:
        if address.startswith("unix:"):
            self._claim_path(Path(socket_path(address)).absolute())
            return
        held = self.bind(address)
        if not may_be_open and not ipaddress.ip_address(held.getsockname()[0]).is_loopback:
            raise InvalidArgumentError(
                f"{address} is open to the network, so it needs --tls-cert and --tls-key with --token-file or "
                "--tls-client-ca; or listen on 127.0.0.1, or pass --insecure"
            )
        # The front ends join this socket. The abstract one keeps out another normd that starts before they listen.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            self.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0normd {address_of(held)}")
        except OSError:
            raise UnavailableError(f"cannot listen on {address}: another normd has it") from None
        self.addresses.append(address_of(held))

    def bind(self, address: str) -> socket.socket:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise InvalidArgumentError(f"the address {address!r} must be HOST:PORT, such as 127.0.0.1:7411")
        try:
            family, *_, place = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
            held = self.enter_context(socket.socket(family))
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(place)
        except OSError as error:
            raise UnavailableError(f"cannot listen on {address}: {error.strerror}") from None
        return held

    def _claim_path(self, path: Path) -> None:
        side = Path(sharing_path(str(path)))
        try:
            lock = os.open(path.parent, os.O_RDONLY)
            with ExitStack() as alone:
                alone.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
                _remove_if_stale(side, socket.SOCK_SEQPACKET)
                _remove_if_stale(path, socket.SOCK_STREAM)
                listener = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                os.fchmod(listener.fileno(), 0o600)
                listener.bind(str(side))
                listener.listen()
        except OSError as error:
            raise UnavailableError(f"cannot listen on unix:{path}: {error.strerror or error}") from None
        for file in (path, side):
            self.callback(file.unlink, missing_ok=True)
        self.sharing.append(listener)
        self.addresses.append(f"unix:{path}")


def _remove_if_stale(path: Path, kind: int) -> None:
    """Removes a socket that a killed server left. Raises `OSError` if anything else is there."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX, kind) as probe:
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise OSError(f"{path} exists, and is not a socket")
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise OSError("another server has it")


def address_of(held: socket.socket) -> str:
    host, port = held.getsockname()[:2]
    return f"[{host}]:{port}" if held.family == socket.AF_INET6 else f"{host}:{port}"
