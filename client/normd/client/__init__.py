"""normd's Python client."""

from normd.client._api import LayerNormBackward, LayerNormForward, Moments, RmsNormBackward, RmsNormForward
from normd.client._channels import TLS
from normd.client._clients import AsyncClient, Client
from normd.client._handles import Handle
from normd.client._transport import Info
from normd.wire.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    NormdError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
)
from normd.wire.stats import ChannelStats

__all__ = [
    "TLS",
    "AsyncClient",
    "ChannelStats",
    "Client",
    "DeadlineExceededError",
    "Handle",
    "Info",
    "InvalidArgumentError",
    "LayerNormBackward",
    "LayerNormForward",
    "Moments",
    "NormdError",
    "OverloadedError",
    "RmsNormBackward",
    "RmsNormForward",
    "UnauthenticatedError",
    "UnavailableError",
]
