"""Prometheus metrics of calls as the caller sees them."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram

from normd.client._remote import Remote
from normd.client._transport import Request

_SECONDS = [float(f"{digits}e{exponent}") for exponent in range(-4, 2) for digits in (1, 2.5, 5)]


class _Families:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.calls = Counter("normd_client_requests", "Op calls, by outcome.", ("op", "code"), registry=registry)
        self.seconds = Histogram(
            "normd_client_request_duration_seconds",
            "Whole calls, retries included.",
            ("op",),
            registry=registry,
            buckets=_SECONDS,
        )
        self.bytes = Counter(
            "normd_client_input_bytes", "Bytes of x in calls that succeeded.", ("op",), registry=registry
        )


_families: weakref.WeakKeyDictionary[CollectorRegistry, _Families] = weakref.WeakKeyDictionary()


class MeasuredRemote(Remote):
    """Clients that share a registry share its metrics. An unpickled one reports to its process's default registry."""

    def __init__(self, *settings: Any, registry: CollectorRegistry = REGISTRY) -> None:
        super().__init__(*settings)
        self._families = _families[registry] = _families.get(registry) or _Families(registry)

    def run(self, request: Request) -> dict[str, Any]:
        with self._measured(request):
            return super().run(request)

    async def run_async(self, request: Request) -> dict[str, Any]:
        with self._measured(request):
            return await super().run_async(request)

    @contextmanager
    def _measured(self, request: Request) -> Iterator[None]:
        started, code = time.perf_counter(), "OK"
        try:
            yield
            self._families.bytes.labels(request.op).inc(getattr(request.inputs["x"], "nbytes", 0))
        except BaseException as error:
            code = getattr(error, "status", "CANCELLED")
            raise
        finally:
            self._families.calls.labels(request.op, code).inc()
            self._families.seconds.labels(request.op).observe(time.perf_counter() - started)
