"""Who may call: certificates and tokens, from files that are read again when they change."""

import hashlib
import hmac
import logging
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from normd.wire.errors import InvalidArgumentError, UnauthenticatedError
from normd.wire.tokens import METADATA_KEY, PREFIX, parse_tokens

log = logging.getLogger("normd")


class AccessFiles(NamedTuple):
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    tokens: Path | None = None

    @property
    def guard_a_network(self) -> bool:
        return bool(self.cert and (self.tokens or self.client_ca))


class Certificates(NamedTuple):
    cert: bytes
    key: bytes
    client_ca: bytes | None


class Watched[T]:
    """The last good reading of some files. One that is half replaced, or broken, changes nothing."""

    def __init__(self, paths: Iterable[Path | None], read: Callable[[], T]) -> None:
        self._paths, self._read = [path for path in paths if path], read
        try:
            self._seen, self.value = self._contents(), read()
        except OSError as error:
            raise InvalidArgumentError(f"cannot use {' with '.join(map(str, self._paths))}: {error}") from None

    def _contents(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths]

    def refresh(self) -> None:
        seen, contents = self._seen, []
        try:
            if (contents := self._contents()) != seen:
                self.value = self._read()
        except (OSError, InvalidArgumentError) as error:
            if contents != seen:
                log.error("keeping what %s held before: %s", self._paths[0], error)
        self._seen = contents


class Access:
    """Raises `InvalidArgumentError` if the files are not usable."""

    def __init__(self, files: AccessFiles) -> None:
        cert, key, client_ca, tokens = files
        if bool(cert) != bool(key) or (client_ca and not cert):
            raise InvalidArgumentError("--tls-cert and --tls-key go together, and --tls-client-ca needs both")
        self.certificates = (
            Watched(files[:3], lambda: _read_certificates(cert, key, client_ca)) if cert and key else None
        )
        self._tokens = Watched([tokens], lambda: _read_digests(tokens)) if tokens else None

    def refresh_tokens(self) -> None:
        if self._tokens:
            self._tokens.refresh()

    def check(self, context: Any) -> None:
        """Raises `UnauthenticatedError` unless the RPC has a valid token, or none is needed."""
        if self._tokens is None:
            return
        given = _digest(next((value for name, value in context.invocation_metadata() if name == METADATA_KEY), ""))
        for fresh in (False, True):
            if fresh:
                self._tokens.refresh()  # a token works as soon as it is in the file
            if sum(hmac.compare_digest(given, digest) for digest in self._tokens.value):
                return
        raise UnauthenticatedError("the server needs a valid token; pass token= or --token-file")


def _digest(header: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of a token's."""
    return hashlib.sha256(header.encode()).digest()


def _read_digests(path: Path) -> list[bytes]:
    return [_digest(PREFIX + token) for token in parse_tokens(path.read_bytes(), str(path))]


def _read_certificates(cert: Path, key: Path, client_ca: Path | None) -> Certificates:
    # gRPC would only log that it cannot use them, and then fail every handshake.
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trial.load_cert_chain(cert, key, password="")
    if client_ca:
        trial.load_verify_locations(client_ca)
    return Certificates(cert.read_bytes(), key.read_bytes(), client_ca.read_bytes() if client_ca else None)
