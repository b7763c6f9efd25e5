"""Clients that have only the .proto, or only reflection."""

import json
import shutil
import subprocess

import pytest

from tests.programs import ROOT, program


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
def test_node_streams_100_megabytes(server):
    folder = ROOT / "examples" / "node"
    subprocess.run(["npm", "install", "--silent", "--no-audit", "--no-package-lock"], cwd=folder, check=True)
    assert "normalized 100 MB" in subprocess.check_output(
        ["node", "layer_norm.js", server.address], cwd=folder, text=True
    )


def test_grpcurl_lists_the_services_and_makes_a_call_typed_by_hand(server):
    def grpcurl(*arguments, body=()):
        return subprocess.check_output([program("grpcurl"), "-plaintext", *body, server.address, *arguments], text=True)

    assert "normd.v1.NormService" in grpcurl("list").split()
    x = {"name": "x", "dtype": "DATA_TYPE_FLOAT32", "shape": [3], "values": [10, 11, 12]}
    reply = grpcurl(
        "normd.v1.NormService/Compute", body=("-d", json.dumps({"operation": {"op": "layer_norm", "inputs": [x]}}))
    )
    assert json.loads(reply)["outputs"][0]["values"] == pytest.approx([-1.224736, 0, 1.224736], abs=1e-6)
