"""One client, several servers."""

import contextlib
import os
import platform
import socket
import subprocess
import sys

import numpy as np
import pytest

from normd.cli.processes import ServerProcess
from normd.client import Client, InvalidArgumentError
from tests import reference as ref
from tests.reference import normal, same_bits
from tests.servers import eventually, load_with_kill, metric, replicas

X = normal((8000, 1000))


def pieces_of(servers):
    return [metric(server, "normd_batch_requests_sum") for server in servers]


def test_calls_and_pieces_are_spread_and_the_loss_of_a_replica_loses_none():
    with replicas(3) as servers, Client([server.address for server in servers]) as client:
        y = Client(servers[0].address).layer_norm(X)
        for call in (lambda: client.layer_norm(X), lambda: [client.layer_norm(row) for row in X[:9]]):
            before = pieces_of(servers)
            assert same_bits(np.asarray(result := call()), y[: len(result)])
            assert all(new > old for new, old in zip(pieces_of(servers), before, strict=True))
        load_with_kill([server.address for server in servers], servers)
        assert client.info().version


def test_a_name_stands_for_all_its_addresses(monkeypatch):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(ServerProcess("--device", "cpu", "--workers", "1"))
        port = first.address.rpartition(":")[2]
        second = stack.enter_context(ServerProcess("--device", "cpu", "--workers", "1", listen=f"127.0.0.2:{port}"))
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, int(port))) for host in ("127.0.0.1", "127.0.0.2")]
        real = socket.getaddrinfo
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *rest, **keywords: found if host == "localhost" else real(host, *rest, **keywords),
        )
        client = stack.enter_context(Client(f"dns:///localhost:{port}"))

        def both_have_served():
            ref.check_norm(client.layer_norm(X[0]), X[0])
            return min(pieces_of([first, second])) > 1

        eventually(both_have_served)


def test_a_processors_features_are_part_of_its_fingerprint(monkeypatch):
    usual = Client.local("cpu").info().fingerprint
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+sse2,+avx,+f16c,+fma" if platform.machine() == "x86_64" else "+neon")
    script = "from normd.client import Client; print(Client.local('cpu').info().fingerprint)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() != usual


def test_one_tensor_is_never_striped_across_fingerprints(monkeypatch, tmp_path):
    (newer := tmp_path / "normd-99.dist-info").mkdir()
    (newer / "METADATA").write_text("Name: normd\nVersion: 99\n")
    with replicas(1) as (usual,):
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with replicas(1) as (other,), Client([usual.address, other.address]) as client:
            assert Client(usual.address).info().fingerprint != Client(other.address).info().fingerprint
            for _ in range(4):
                before = pieces_of([usual, other])
                ref.check_norm(client.layer_norm(X), X)
                assert sorted(new > old for new, old in zip(pieces_of([usual, other]), before, strict=True)) == [
                    False,
                    True,
                ]


def test_no_targets():
    with pytest.raises(InvalidArgumentError, match="at least one"):
        Client([])
