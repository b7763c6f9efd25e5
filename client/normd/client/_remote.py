"""The transport to a server. Sync and async calls differ only in how they wait for a `RemoteCall` to end."""

import asyncio
import math
import numbers
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
import numpy as np

from normd.client._channels import Endpoint
from normd.client._fleet import Fleet
from normd.client._forks import in_grpc, inherited
from normd.client._host_call import HostCall
from normd.client._remote_call import RemoteCall
from normd.client._shared import Region
from normd.client._transport import Info, Request, Transport
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import Array
from normd.wire.errors import DeadlineExceededError, InvalidArgumentError, NormdError, UnavailableError
from normd.wire.messages import SERVICE

_INFO_SECONDS = 10


class Remote(Transport):
    def __init__(self, endpoints: tuple[Endpoint, ...], timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise InvalidArgumentError(f"timeout is {timeout!r}; it must be a number of seconds above 0, or None")
        self._endpoints, self._target = endpoints, ", ".join(endpoint.target for endpoint in endpoints)
        self._timeout = None if timeout is None or timeout > threading.TIMEOUT_MAX else float(timeout)
        self._close: weakref.finalize[[], Remote] | None = None
        self.forget_connections()
        inherited.add(self)

    def forget_connections(self) -> None:
        """Also what a forked child does with its parent's."""
        if self._close:
            self._close.detach()
        self._lock = threading.Lock()
        self._fleet: Fleet | None = None
        self._waker: _Waker | None = None

    def __reduce__(self) -> tuple[type["Remote"], tuple[Any, ...]]:
        return type(self), (self._endpoints, self._timeout)

    def without_secrets(self) -> "Remote":
        tls = self._endpoints[0].tls
        tls = replace(tls, cert=None, key=None) if tls and isinstance(tls.key, bytes) else tls
        return type(self)(tuple(Endpoint(endpoint.target, None, tls) for endpoint in self._endpoints), self._timeout)

    def run(self, request: Request) -> dict[str, Any]:
        host = HostCall(request)
        if host.plan.size:
            ended = threading.Lock()
            ended.acquire()
            call = self._call(host, ended.release)
            try:
                call.start(host)
                if not ended.acquire(timeout=-1 if self._timeout is None else max(call.deadline - time.monotonic(), 0)):
                    call.end(self._late())
            except BaseException as interruption:
                call.end(interruption)
                raise
            if call.error:
                raise call.error
        return host.result()

    async def run_async(self, request: Request) -> dict[str, Any]:
        host = HostCall(request)
        if host.plan.size:
            loop, waker = asyncio.get_running_loop(), self._waker
            if waker is None or waker.loop is not loop:
                waker = self._waker = _Waker(loop)
            ended = loop.create_future()
            call = self._call(host, partial(waker.wake, ended))
            timer = self._timeout and loop.call_later(self._timeout, lambda: call.end(self._late()))
            try:
                call.start(host)
                await ended
            except BaseException as interruption:
                call.end(interruption)
                raise
            finally:
                if timer:
                    timer.cancel()
            if call.error:
                raise call.error
        return host.result()

    def empty(self, shape: Any, dtype: Any) -> Array:
        model = np.broadcast_to(np.empty((), dtype), shape)
        if (
            not (self._endpoints[0].is_unix and hasattr(os, "memfd_create"))
            or not model.nbytes
            or model.dtype.hasobject
        ):
            return super().empty(shape, dtype)
        return np.ndarray(model.shape, model.dtype, Region.create(model.nbytes))

    def info(self) -> Info:
        for endpoint in self._endpoints:
            with ThreadPoolExecutor(1) as alone:  # `in_grpc` needs a thread that ends
                info = alone.submit(self._ask_for_info, endpoint).result()
            if not isinstance(info, UnavailableError):
                break
        if isinstance(info, NormdError):
            raise info
        ops = {op.name: op.max_row_bytes or None for op in info.ops}
        limits, usage = (
            {field.name: getattr(part, field.name) for field in part.DESCRIPTOR.fields}
            for part in (info.limits, info.usage)
        )
        return Info(info.version, info.device, info.fingerprint, ops, limits, usage)

    def close(self) -> None:
        with self._lock:
            self._fleet, close = None, self._close
        if close:
            close()

    def _ask_for_info(self, endpoint: Endpoint) -> pb.InfoResponse | NormdError:
        try:
            with in_grpc(lambda: None), endpoint.channel() as channel:
                ask: Any = channel.unary_unary(f"/{SERVICE}/Info")
                return pb.InfoResponse.FromString(ask(b"", self._timeout or _INFO_SECONDS, endpoint.metadata))
        except grpc.RpcError as failure:
            return endpoint.translated(failure)

    def _call(self, host: HostCall, ended: Callable[[], None]) -> RemoteCall:
        fleet = self._fleet
        if fleet is None:
            with self._lock:
                if self._fleet is None:
                    self._fleet = Fleet(self._endpoints)
                    self._close = weakref.finalize(self, self._fleet.close)
                fleet = self._fleet
        return RemoteCall(fleet, host, math.inf if self._timeout is None else time.monotonic() + self._timeout, ended)

    def _late(self) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"the server at {self._target} did not answer within the timeout of {self._timeout} s"
        )


class _Waker:
    """Completes an event loop's futures from other threads, with one wake-up for all that end together."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._ready: deque[asyncio.Future[None]] = deque()
        self._scheduled = False

    def wake(self, future: asyncio.Future[None]) -> None:
        self._ready.append(future)
        if not self._scheduled and not self.loop.is_closed():
            self._scheduled = True
            self.loop.call_soon_threadsafe(self._complete)

    def _complete(self) -> None:
        self._scheduled = False
        while self._ready:
            future = self._ready.popleft()
            if not future.done():
                future.set_result(None)
