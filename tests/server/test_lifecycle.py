"""Starting, stopping and losing processes."""

import contextlib
import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from normd.cli.processes import ServerProcess
from normd.client import Client, UnavailableError
from tests import reference as ref
from tests.reference import normal, same_bits
from tests.servers import children, devices, eventually, http_get, is_ready, metric, refusal
from tests.soak import soak


def test_a_taken_address_is_refused(server, remote):
    for address in server.addresses:
        assert f"cannot listen on {address}" in refusal("--listen", address)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        assert "in use" in refusal("--listen", f"127.0.0.1:{other.getsockname()[1]}")
    assert Client(server.addresses[1]).info().fingerprint == remote.info().fingerprint


def test_a_file_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "data").write_text("precious")
    assert "not a socket" in refusal("--listen", f"unix:{tmp_path}/data")
    assert (tmp_path / "data").read_text() == "precious"


def test_a_unix_socket_is_its_owners_alone(server):
    path = server.addresses[1].removeprefix("unix:")
    assert [stat.S_IMODE(Path(file).stat().st_mode) & 0o077 for file in (path, path + ".shm")] == [0, 0]


def test_a_card_that_cannot_be_had_is_an_error():
    message = refusal("--listen", "127.0.0.1:0", "--workers", "1", "--device", "cuda:99")
    assert (
        "there is no cuda:99" in message
        if "cuda" in devices()
        else "no card can be used" in message or "extra" in message
    )


def test_probes(server):
    assert http_get(server, "/livez") == http_get(server, "/readyz") == "200 OK\n"


@pytest.mark.parametrize("module", ["engine", "front_end"])
def test_a_killed_process_is_replaced_and_handles_are_sent_again(device, module):
    x, weight = normal((4, 64)), normal(64, seed=1)
    with ServerProcess("--device", device, "--workers", "1") as server, Client(server.address) as client:
        handle = client.put(weight)
        y = client.layer_norm(x, handle)
        children(server, module)[0].kill()
        eventually(lambda: not is_ready(server))
        eventually(lambda: is_ready(server))
        assert same_bits(client.layer_norm(x, handle), y)
        assert metric(server, "normd_restarts_total") == 1
        assert metric(server, "normd_requests_total", op="layer_norm", code="OK") == 2


def test_a_silent_engine_is_replaced_and_a_silent_server_is_an_error(device):
    x = normal((4, 64))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        servers = [stack.enter_context(ServerProcess("--device", device, "--workers", "1")) for _ in range(2)]
        clients = [stack.enter_context(Client(server.address)) for server in servers]
        y, _ = (client.layer_norm(x) for client in clients)
        children(servers[0], "engine")[0].suspend()
        for process in (parent := psutil.Process(servers[1].process.pid), *parent.children()):
            process.suspend()
            stack.callback(process.resume)
        healed, lost = (pool.submit(client.layer_norm, x) for client in clients)
        assert same_bits(healed.result(), y)
        assert metric(servers[0], "normd_restarts_total") == 1
        assert isinstance(lost.exception(), UnavailableError)


TRAP = """
import signal
def trap(*_):
    import cupy
    cupy.RawKernel('extern "C" __global__ void trap() { __trap(); }', "trap")((1,), (1,), ())
signal.signal(signal.SIGUSR1, trap)
"""


@pytest.mark.skipif("cuda" not in devices(), reason="there is no card")
def test_a_lost_cuda_context_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(TRAP)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    x = normal((4, 64))
    with ServerProcess("--device", "cuda", "--workers", "1") as server, Client(server.address) as client:
        y = client.layer_norm(x)
        children(server, "engine")[0].send_signal(signal.SIGUSR1)
        eventually(lambda: same_bits(client.layer_norm(x), y) and metric(server, "normd_restarts_total") == 1)


def test_sigterm_lets_a_call_in_flight_finish(device):
    x = np.broadcast_to(normal(1024), (100_000, 1024))
    out = np.zeros(x.shape, np.float32)
    with (
        ServerProcess("--device", device, "--workers", "1") as server,
        Client(server.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        future = pool.submit(client.layer_norm, x, out=out)
        eventually(lambda: out[10_000, 0])
        assert server.stop() == 0
        assert (future.result() == out[0]).all()
    ref.check_norm(out[0], x[0])


def test_sigkill_leaves_nothing_that_stops_the_next_start(tmp_path):
    arguments = ("--device", "cpu", "--workers", "1", "--listen", f"unix:{tmp_path}/s")
    with ServerProcess(*arguments) as first, Client(first.address) as client:
        client.layer_norm(normal(4))
        family = psutil.Process(first.process.pid).children()
        first.process.kill()

        def is_gone(child):
            try:
                return child.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        eventually(lambda: all(map(is_gone, family)))
    with ServerProcess(*arguments, listen=first.address) as second:
        assert second.addresses == first.addresses
        ref.check_norm(Client(second.addresses[1]).layer_norm(normal(4)), normal(4))
    assert not list(tmp_path.iterdir())


def test_a_crash_loop_ends_the_server():
    with ServerProcess("--device", "cpu", "--workers", "1") as server:

        def has_given_up():
            with contextlib.suppress(psutil.NoSuchProcess):
                for engine in children(server, "engine"):
                    engine.kill()
            return server.process.poll() is not None

        eventually(has_given_up)
        assert server.process.returncode == 1


def test_a_short_soak(device):
    report = soak(device, 12)
    assert report["kills"] == 1
    assert report["right"] > 0
    assert "wrong" not in report
