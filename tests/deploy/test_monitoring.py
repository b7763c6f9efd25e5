"""A real Prometheus with our configuration, dashboard and alerts."""

import json
import re
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import grpc
import pytest
import yaml
from cryptography import x509

from normd.cli.processes import ServerProcess
from normd.client import TLS, Client
from normd.client._channels import Endpoint
from normd.v1.normd_pb2_grpc import NormServiceStub
from tests.programs import DEPLOY, free_port, program, running
from tests.reference import normal
from tests.server.stubs import compute
from tests.servers import eventually, fetch, issue_secrets, metric

PANELS = json.loads((DEPLOY / "grafana/dashboards/normd.json").read_text())["panels"]
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


def test_the_alerts_fire_when_they_should():
    subprocess.run([program("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)


def test_every_query_reads_metrics_that_a_server_under_load_has(device, tmp_path):
    issue_secrets(tmp_path)
    configuration = Path(shutil.copytree(DEPLOY / "prometheus", tmp_path / "etc"), "prometheus.yml")
    address, x = f"127.0.0.1:{free_port()}", normal((64, 512))

    def api(path, **parameters):
        return json.loads(fetch(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def values(query):
        return [each["value"][1] for each in api("query", query=query.replace("$__rate_interval", "1m"))["result"]]

    secrets = (f"--tls-cert={tmp_path}/tls.crt", f"--tls-key={tmp_path}/tls.key", f"--token-file={tmp_path}/tokens")
    with ServerProcess("--device", device, "--workers", "1", *secrets) as server:
        target = urllib.parse.urlsplit(server.metrics_url).netloc
        configuration.write_text(configuration.read_text().replace("normd:9411", target))
        options = (f"--config.file={configuration}", f"--storage.tsdb.path={tmp_path}/data")
        channel = Endpoint(server.address, None, TLS(tmp_path / "ca.crt", server_name="normd")).channel()
        client = Client(server.address, token="secret", tls=TLS(tmp_path / "ca.crt", server_name="normd"))
        with running("prometheus", *options, f"--web.listen-address={address}"), client, channel:
            queries = [target["expr"] for panel in PANELS for target in panel["targets"]]

            def every_query_has_a_number():
                client.layer_norm(x)
                with pytest.raises(grpc.RpcError, match="token"):
                    compute(NormServiceStub(channel), "layer_norm", {"x": x})
                try:
                    return all(set(values(query)) - {"NaN"} for query in queries)
                except OSError:  # it is still starting
                    return False

            eventually(every_query_has_a_number, 60)
            named = set(re.findall(r"normd_\w+", " ".join(rule["expr"] for rule in RULES)))
            assert named <= set(api("label/__name__/values"))
            eventually(lambda: {rule["health"] for rule in api("rules")["groups"][0]["rules"]} == {"ok"})
            eventually(lambda: not api("alerts")["alerts"])

        certificate = x509.load_pem_x509_certificate((tmp_path / "tls.crt").read_bytes())
        assert (
            metric(server, "normd_certificate_expiry_timestamp_seconds") == certificate.not_valid_after_utc.timestamp()
        )
        used, total = (metric(server, f"normd_device_memory_{name}") for name in ("used_bytes", "bytes"))
        assert 0 < used < total if device == "cuda" else used == total == 0
