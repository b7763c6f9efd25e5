"""Opens gRPC channels, and translates their errors."""

from typing import Any

import grpc

from normd.wire.errors import BY_STATUS, NormdError, UnavailableError
from normd.wire.messages import TRANSPORT_OPTIONS

_OPTIONS = [
    *TRANSPORT_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # or all channels would share one connection
    ("grpc.enable_retries", 0),  # they would keep a copy of what is sent; pieces are retried here instead
    ("grpc.min_reconnect_backoff_ms", 10_000),  # which is also the time allowed for connecting
]


def open_channel(target: str) -> grpc.Channel:
    return grpc.insecure_channel(target, _OPTIONS)


def translated(failure: Any, target: str) -> NormdError:
    status, details = failure.code().name, failure.details()
    # A stream also ends so when its server's process does, or is cut off by a proxy.
    if status in ("UNAVAILABLE", "CANCELLED", "INTERNAL"):
        return UnavailableError(f"cannot reach a server at {target}; is `normd serve` running there? ({details})")
    if status == "UNIMPLEMENTED":
        return NormdError(f"the server at {target} is not normd ({details})")
    return BY_STATUS.get(status, NormdError)(details)
