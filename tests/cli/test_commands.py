import json
import socket
import subprocess
import sys

import pytest

from normd.cli.answers import error_of
from normd.wire.ops import OPS
from tests.reference import normal


def normd(*arguments, status=0):
    finished = subprocess.run(
        [sys.executable, "-m", "normd.cli", *map(str, arguments)], capture_output=True, text=True, timeout=250
    )
    assert finished.returncode == status, finished.stderr
    assert "Traceback" not in finished.stderr
    return finished.stderr if status else finished.stdout


def test_demo(device):
    output = normd("demo", "--device", device)
    assert f"computes on {device}" in output
    assert "Every answer was right" in output


def test_info_exits_zero_only_for_a_ready_server(server):
    assert "layer_norm_backward" in normd("info", "--server", server.address)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "cannot reach" in normd("info", "--server", f"127.0.0.1:{unused.getsockname()[1]}", status=1)


def loadtest(address, *arguments, status=0):
    return normd("loadtest", "--server", address, "--duration", 0.5, "--warm-up", 0.1, *arguments, status=status)


@pytest.mark.parametrize("transport", [0, 1], ids=["tcp", "unix"])
def test_loadtest_checks_a_mix_of_every_op(server, transport):
    ops = ",".join(OPS).replace("_", "-")
    arguments = (
        "--op",
        ops,
        "--shape",
        "2x64x9,9x64x600",
        "--dtype",
        "bfloat16",
        "--concurrency",
        48,
        "--processes",
        2,
        "--json",
    )
    report = json.loads(loadtest(server.addresses[transport], *arguments, "--warm-up", 0))
    assert report["calls"] >= report["checked"] >= 2 * len(OPS)
    assert report["errors"] == report["wrong"] == 0
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p99"] <= report["latency_ms"]["max"]
    assert min(report[name] for name in ("calls_per_second", "input_gb_per_second", "queue_ms", "compute_ms")) > 0


def test_loadtest_sweeps_an_open_loop_and_draws_it(server, tmp_path):
    table = loadtest(server.address, "--rate", "100,400", "--plain", "--chart", tmp_path / "chart.svg").splitlines()
    assert [line.split()[0] for line in table[:3]] == ["rate", "100", "400"]
    assert "<svg" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "softmax"], "there is no op"),
        (["--shape", "4,x"], "like 1x4096"),
        (["--dtype", "int8"], "must be one of"),
        (["--rate", "0"], "above 0"),
        (["--rate", "1", "--concurrency", "1"], "not both"),
        (["--shape", "67108865", "--plain", "--duration", "0.01"], "calls failed; most with InvalidArgumentError"),
    ],
)
def test_loadtest_failures(server, arguments, message):
    assert message in loadtest(server.address, *arguments, status=1)


def test_the_check_tells_a_wrong_answer(remote):
    x = normal((3, 50))
    y = remote.layer_norm(x)
    assert error_of("layer_norm", {"x": x}, y) < 1e-6
    assert error_of("rms_norm", {"x": x}, y) > 1e-3
