"""The transport to a server. Sync and async calls differ only in how they wait for a `RemoteCall` to end."""

import asyncio
import math
import numbers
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
from normd.client._small_call import NoRoom, SmallCall, small_call
from normd.client._transport import Info, Request, Transport
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import Array
from normd.wire.errors import DeadlineExceededError, InvalidArgumentError, NormdError, UnavailableError
from normd.wire.memory import CAN_SHARE
from normd.wire.messages import SERVICE

_INFO_SECONDS = 10
_KEPT_BLOCK_BYTES = 24 << 20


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

    def __reduce__(self) -> tuple[type[Remote], tuple[Any, ...]]:
        return type(self), (self._endpoints, self._timeout)

    def without_secrets(self) -> Remote:
        tls = self._endpoints[0].tls
        tls = replace(tls, cert=None, key=None) if tls and isinstance(tls.key, bytes) else tls
        return type(self)(tuple(Endpoint(endpoint.target, None, tls) for endpoint in self._endpoints), self._timeout)

    def run(self, request: Request) -> dict[str, Any]:
        deadline = math.inf if self._timeout is None else time.monotonic() + self._timeout
        ended = threading.Lock()
        ended.acquire()
        if small := small_call(request, deadline):
            try:
                self._send(small, ended.release)
                if not _wait(ended, deadline):
                    raise self._late()
            finally:
                small.is_wanted = False
            if not small.error:
                return small.outputs()
        host = HostCall(request)
        if host.plan.size:
            call = RemoteCall(self._fleet or self._connect(), host, deadline, ended.release)
            try:
                _start(call, host, small)
                if not _wait(ended, deadline):
                    call.end(self._late())
            except BaseException as interruption:
                call.end(interruption)
                raise
            if call.error:
                raise call.error
        return host.result()

    async def run_async(self, request: Request) -> dict[str, Any]:
        deadline = math.inf if self._timeout is None else time.monotonic() + self._timeout
        loop, waker = asyncio.get_running_loop(), self._waker
        if waker is None or waker.loop is not loop:
            waker = self._waker = _Waker(loop)
        if small := small_call(request, deadline):
            ended: asyncio.Future[bool] = asyncio.Future(loop=loop)
            try:
                self._send(small, partial(waker.wake, ended))
                if not await (_by(ended, deadline) if self._timeout else ended):
                    raise self._late()
            finally:
                small.is_wanted = False
            if not small.error:
                return small.outputs()
        host = HostCall(request)
        if host.plan.size:
            ended = asyncio.Future(loop=loop)
            call = RemoteCall(self._fleet or self._connect(), host, deadline, partial(waker.wake, ended))
            try:
                _start(call, host, small)
                if not await (_by(ended, deadline) if self._timeout else ended):
                    call.end(self._late())
            except BaseException as interruption:
                call.end(interruption)
                raise
            if call.error:
                raise call.error
        return host.result()

    def empty(self, shape: Any, dtype: Any) -> Array:
        model = np.broadcast_to(super().empty((), dtype), shape)
        if not (self._endpoints[0].is_unix and CAN_SHARE) or not model.nbytes or model.dtype.hasobject:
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

    def _connect(self) -> Fleet:
        with self._lock:
            if self._fleet is None:
                # Once glibc has freed a block this large, it keeps the memory of messages for the next ones.
                np.empty(_KEPT_BLOCK_BYTES, np.uint8)
                self._fleet = Fleet(self._endpoints)
                self._close = weakref.finalize(self, self._fleet.close)
            return self._fleet

    def _send(self, small: SmallCall, ended: Callable[[], None]) -> None:
        small.ended = ended
        (self._fleet or self._connect()).quick().send(small)

    def _late(self) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"the server at {self._target} did not answer within the timeout of {self._timeout} s"
        )


def _start(call: RemoteCall, host: HostCall, attempt: SmallCall | None) -> None:
    if attempt is None or isinstance(attempt.error, NoRoom):
        call.start(host)
    else:
        call.start(host, attempt.error, attempt.sent)


def _wait(ended: threading.Lock, deadline: float) -> bool:
    """False if the deadline comes first."""
    return ended.acquire(timeout=-1 if deadline == math.inf else max(deadline - time.monotonic(), 0))


async def _by(ended: asyncio.Future[bool], deadline: float) -> bool:
    timer = ended.get_loop().call_later(deadline - time.monotonic(), _complete, ended, False)
    try:
        return await ended
    finally:
        timer.cancel()


def _complete(ended: asyncio.Future[bool], in_time: bool) -> None:
    if not ended.done():
        ended.set_result(in_time)


class _Waker:
    """Completes an event loop's futures from other threads, with one wake-up for all that end together."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._ready: deque[asyncio.Future[bool]] = deque()
        self._scheduled = False

    def wake(self, future: asyncio.Future[bool]) -> None:
        self._ready.append(future)
        if not self._scheduled and not self.loop.is_closed():
            self._scheduled = True
            self.loop.call_soon_threadsafe(self._complete_all)

    def _complete_all(self) -> None:
        self._scheduled = False
        while self._ready:
            _complete(self._ready.popleft(), True)
