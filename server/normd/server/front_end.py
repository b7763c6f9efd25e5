"""A front-end process: a gRPC server on an event loop, which shares its ports with the others."""

import asyncio
import ctypes
import gc
import os
import signal
import socket
from multiprocessing.connection import Connection

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from normd.server import board
from normd.server.access import Access, Certificates, Watched
from normd.server.children import EngineReport, FrontEndOrders, exit_with_supervisor, join_supervisor
from normd.server.engine_client import EngineClient
from normd.server.inference import service as inference
from normd.server.service import Service
from normd.server.settings import DRAIN_SECONDS, RPCS, SLOW_LINK_SECONDS
from normd.wire.dtypes import numpy_dtype
from normd.wire.messages import SERVICE, TRANSPORT_OPTIONS

_OPTIONS = [
    *TRANSPORT_OPTIONS,
    ("grpc.so_reuseport", 1),
    # The keepalive's timeout becomes TCP_USER_TIMEOUT, with which the kernel finds a caller that has vanished. The
    # pings' own timeout cannot be short, since on a slow link they wait behind the data.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", SLOW_LINK_SECONDS * 1000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # lets callers' keepalive pings pass
]


async def _serve(line: Connection, orders: FrontEndOrders, report: EngineReport) -> None:
    loop, engine, stopping = asyncio.get_running_loop(), EngineClient(orders, report), asyncio.Event()
    await loop.create_unix_connection(lambda: engine, sock=socket.socket(fileno=orders.link))
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    access = Access(orders.access)

    server, service, healthy = (
        grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=RPCS),
        Service(engine, report, access),
        health.aio.HealthServicer(),
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, service.handlers())])
    models = inference.InferenceService(engine, access, lambda: not stopping.is_set())
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(inference.NAME, models.handlers())])
    health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
    await healthy.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    os.umask(0o177)  # a Unix socket is its owner's alone
    for address in orders.addresses:
        if access.certificates and not address.startswith("unix:"):
            server.add_secure_port(address, _credentials(access.certificates))
        else:
            server.add_insecure_port(address)
    await server.start()
    gc.freeze()
    gc.set_threshold(20_000)
    line.send("ready")

    watching = asyncio.create_task(_watch(engine, service))
    await stopping.wait()
    await healthy.enter_graceful_shutdown()
    for session in service.sessions:
        session.drain()
    await server.stop(DRAIN_SECONDS)
    watching.cancel()


def _credentials(certificates: Watched[Certificates]) -> grpc.ServerCredentials:
    def configuration() -> grpc.ServerCertificateConfiguration:
        cert, key, client_ca = certificates.value
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)

    served = certificates.value

    def if_renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake."""
        nonlocal served
        certificates.refresh()
        last, served = served, certificates.value
        return None if last == served else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed, served.client_ca is not None)  # type: ignore[arg-type]


async def _watch(engine: EngineClient, service: Service) -> None:
    received = 0.0
    while True:
        engine.row.cells[board.HEARTBEATS] += 1
        service.inspect_streams()
        gc.collect()  # a stream that ends in an error leaves a few objects in cycles, with whole messages in them
        received, earlier = engine.row.cells[board.RECEIVED_BYTES], received
        if received == earlier and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # idle, so glibc may as well return what it keeps for messages
        await asyncio.sleep(1)


def main() -> None:
    numpy_dtype("bfloat16")  # loaded now, so that no call waits for it
    line, orders = join_supervisor()
    try:
        report = line.recv()
    except EOFError:
        return
    exit_with_supervisor(line)
    uvloop.run(_serve(line, orders, report))


if __name__ == "__main__":
    main()
