"""`Client` and `AsyncClient`. They differ only in how they wait."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from importlib.util import find_spec
from typing import Any, Self

from numpy.typing import DTypeLike
lazy from prometheus_client import CollectorRegistry

from normd.client._api import LayerNormBackward, LayerNormForward, Methods, Moments, RmsNormBackward, RmsNormForward
from normd.client._arrays import Tensor
from normd.client._channels import TLS, Endpoint
from normd.client._handles import Handle
from normd.client._transport import Info, Request, Transport
from normd.wire.addresses import DEFAULT_ADDRESS
from normd.wire.dtypes import Array
from normd.wire.errors import InvalidArgumentError, UnavailableError
from normd.wire.stats import ChannelStats
lazy from normd.client._local import Local
lazy from normd.client._measured import MeasuredRemote
lazy from normd.client._remote import Remote

type _Later[T] = Coroutine[Any, Any, T]
type _Metrics = CollectorRegistry | bool  # an alias, or reading a signature would import the extra

LIVE_CLIENTS: weakref.WeakValueDictionary[int, _Connected] = weakref.WeakValueDictionary()  # by id


class _Connected:
    _transport: Transport

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        client = super().__new__(cls)
        LIVE_CLIENTS[id(client)] = client
        return client

    def __init__(
        self,
        target: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: TLS | bool | None = None,
        metrics: _Metrics = False,
    ) -> None:
        """Connects on first use.

        `timeout` is the seconds for one whole call, retries included. `metrics` is a Prometheus registry in which to
        record calls, or True for the default one.
        """
        targets: Any = target if isinstance(target, list | tuple) else [target]
        if not targets:
            raise InvalidArgumentError("target is an empty list; it must have at least one replica")
        endpoints = tuple(Endpoint(each, token, TLS() if tls is True else tls or None) for each in targets)
        if metrics is False:
            self._transport = Remote(endpoints, timeout)
            return
        if not find_spec("prometheus_client"):
            raise UnavailableError("prometheus_client is not installed; install normd with the 'metrics' extra")
        self._transport = MeasuredRemote(endpoints, timeout, **({} if metrics is True else {"registry": metrics}))

    @classmethod
    def local(cls, device: str = "auto", *, threads: int | None = None) -> Self:
        """A client with no server, which runs the same kernels in this process, on up to `threads` cores."""
        client = cls.__new__(cls)
        client._transport = Local(device, threads)
        return client

    def without_secrets(self) -> Self:
        """A client with the same settings, but for a token or a key, for saving."""
        client = self.__new__(type(self))
        client._transport = self._transport.without_secrets()
        return client


class Client(
    _Connected,
    Methods[Tensor, LayerNormForward, RmsNormForward, LayerNormBackward, RmsNormBackward, Moments, ChannelStats],
):
    """Safe to share between threads. It pickles as its settings."""

    def put(self, array: Tensor) -> Handle:
        """A handle that stands for a copy of a weight or bias, so that it crosses the wire once."""
        return Handle(array)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """An array that a server on a `unix:` target reads and writes in place. Elsewhere it is a plain array."""
        return self._transport.empty(shape, dtype)

    def info(self) -> Info:
        return self._transport.info()

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, request: Request, result: Callable[..., Any]) -> Any:
        return result(**self._transport.run(request))

    def _sum_calls(self, requests: Iterable[Request], result: Callable[..., Any]) -> Any:
        return sum(self._call(request, result) for request in requests)


class AsyncClient(
    _Connected,
    Methods[
        _Later[Tensor],
        _Later[LayerNormForward],
        _Later[RmsNormForward],
        _Later[LayerNormBackward],
        _Later[RmsNormBackward],
        _Later[Moments],
        _Later[ChannelStats],
    ],
):
    """`Client`'s methods, awaited. Leave a call's inputs as they are until it returns."""

    async def put(self, array: Tensor) -> Handle:
        """A handle that stands for a copy of a weight or bias, so that it crosses the wire once."""
        return Handle(array)

    async def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """An array that a server on a `unix:` target reads and writes in place. Elsewhere it is a plain array."""
        return self._transport.empty(shape, dtype)

    async def info(self) -> Info:
        return await asyncio.to_thread(self._transport.info)

    async def close(self) -> None:
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, request: Request, result: Callable[..., Any]) -> Any:
        return result(**await self._transport.run_async(request))

    async def _sum_calls(self, requests: Iterable[Request], result: Callable[..., Any]) -> Any:
        total: Any = 0
        for request in requests:
            total += await self._call(request, result)
        return total
