"""The HTTP port: `/metrics`, `/livez` and `/readyz`."""

import itertools
import socket
import threading
from collections.abc import Iterable, Iterator
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from cryptography import x509
from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from normd.server import board
from normd.server.access import Certificates, Watched
from normd.server.arena import arena_bytes
from normd.wire.dtypes import Array

_HISTOGRAMS = {
    "normd_request_duration_seconds": (board.REQUEST_SECONDS, "From a call's header to its answer."),
    "normd_queue_duration_seconds": (board.QUEUE_SECONDS, "From a piece's last byte to the start of its launch."),
    "normd_compute_duration_seconds": (board.COMPUTE_SECONDS, "The launches that a piece was part of."),
    "normd_batch_requests": (board.BATCH_REQUESTS, "Calls, or pieces of calls, in one launch."),
}
_SCALARS: dict[str, tuple[Any, int, str]] = {
    "normd_received_bytes": (CounterMetricFamily, board.RECEIVED_BYTES, "Bytes of messages from callers."),
    "normd_sent_bytes": (CounterMetricFamily, board.SENT_BYTES, "Bytes of messages to callers."),
    "normd_inflight_requests": (GaugeMetricFamily, board.INFLIGHT, "Calls, or pieces of calls, not yet answered."),
    "normd_arena_used_bytes": (GaugeMetricFamily, board.ARENA_BYTES, "Bytes of the arena in use."),
    "normd_handle_bytes": (GaugeMetricFamily, board.KEPT_BYTES, "Bytes that streams keep as handles."),
    "normd_streams": (GaugeMetricFamily, board.STREAMS, "Open streams."),
    "normd_device_memory_used_bytes": (GaugeMetricFamily, board.DEVICE_USED, "Bytes of the card that are in use."),
    "normd_device_memory_bytes": (GaugeMetricFamily, board.DEVICE_TOTAL, "Bytes that the card has; 0 on the CPU."),
}


class Monitor(Collector):
    def __init__(self, rows: Array, certificates: Watched[Certificates] | None) -> None:
        self._rows, self._certificates = rows, certificates
        self.ready = False
        self.restarts = 0
        registry = CollectorRegistry()
        registry.register(self)
        self._metrics = make_wsgi_app(registry)

    def collect(self) -> Iterator[Metric]:
        cells = self._rows.sum(0).tolist()
        requests = CounterMetricFamily("normd_requests", "Op calls, by outcome.", labels=("op", "code"))
        for (op, code), cell in board.REQUESTS.items():
            if cells[cell] or (code == "OK" and op != board.UNKNOWN_OP):
                requests.add_metric((op, code), cells[cell])
        yield requests
        for name, (histogram, description) in _HISTOGRAMS.items():
            *counts, total = (cells[cell] for cell in histogram.cells)
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            yield HistogramMetricFamily(
                name, description, list(zip(bounds, itertools.accumulate(counts), strict=True)), total
            )
        for name, (family, cell, description) in _SCALARS.items():
            yield family(name, description, cells[cell])
        yield CounterMetricFamily(
            "normd_restarts", "Times that the engine and front ends were replaced.", self.restarts
        )
        yield GaugeMetricFamily("normd_ready", "1 while calls can be served.", self.ready)
        yield GaugeMetricFamily("normd_arena_bytes", "The arena's size.", arena_bytes(len(self._rows) - 1))
        expiry = GaugeMetricFamily(
            "normd_certificate_expiry_timestamp_seconds", "The earliest expiry in the server's chain."
        )
        if self._certificates:
            self._certificates.refresh()
            chain = x509.load_pem_x509_certificates(self._certificates.value.cert)
            expiry.add_metric((), min(each.not_valid_after_utc for each in chain).timestamp())
        yield expiry

    def serve(self, listener: socket.socket) -> None:
        """Answers on a bound socket, from other threads."""
        server = _Server(listener.getsockname()[:2], _QuietHandler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        server.server_name, server.server_port = listener.getsockname()[:2]
        server.setup_environ()
        server.server_activate()
        server.set_app(self._respond)
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def _respond(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            return self._metrics(environ, start_response)  # type: ignore[no-any-return]
        readiness = "200 OK" if self.ready else "503 Service Unavailable"
        status = {"/livez": "200 OK", "/readyz": readiness}.get(path, "404 Not Found")
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """A scrape is not news."""
