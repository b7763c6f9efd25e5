"""Builds the image, and has compose and a real Kubernetes API server check their files. It needs root, but no Docker.

make check-deployment    # BASE=localhost/base, for a base image with python3 and venv that buildah already has
"""

import json
import os
import signal
import subprocess

import psutil
import pytest
import yaml

from normd.client import TLS, Client
from tests import reference as ref
from tests.programs import DEPLOY, ROOT, free_port, program, running
from tests.servers import eventually, issue_secrets


def output(name, *arguments, **options):
    return subprocess.check_output([program(name), *map(str, arguments)], text=True, **options)


@pytest.mark.parametrize("overlays", [(), ("gpu",), ("network",), ("gpu", "network")], ids=str)
def test_compose_accepts_the_files_and_publishes_only_what_is_guarded(overlays, tmp_path):
    files = [f"--file=compose{suffix}.yaml" for suffix in ("", *(f".{name}" for name in overlays))]
    environment = os.environ | {"NORMD_SECRETS": str(tmp_path)}
    merged = output("docker-compose", *files, "--profile=loadtest", "config", cwd=DEPLOY, env=environment)
    services = yaml.safe_load(merged)["services"]
    open_ports = [
        port["target"] for each in services.values() for port in each.get("ports", ()) if "host_ip" not in port
    ]
    assert open_ports == [7411] * ("network" in overlays)
    assert services["normd"]["environment"]["NORMD_INSECURE"] == str(int(not open_ports))
    assert ("deploy" in services["normd"]) == ("gpu" in overlays)


def test_an_api_server_accepts_the_manifests(tmp_path):
    issue_secrets(tmp_path)
    (tmp_path / "users").write_text("secret,admin,1,system:masters\n")
    store, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    urls = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peer}
    settings = {
        "etcd-servers": f"http://{store}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port.rpartition(":")[2],
        "tls-cert-file": "tls.crt",
        "tls-private-key-file": "tls.key",
        "token-auth-file": "users",
        "service-account-issuer": "normd",
        "service-account-key-file": "tls.key",
        "service-account-signing-key-file": "tls.key",
    }
    connection = [
        f"--server=https://{port}",
        "--token=secret",
        "--tls-server-name=normd",
        "--certificate-authority=ca.crt",
    ]

    def kubectl(*arguments):
        command = [program("kubectl"), *connection, "--cache-dir=cache", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    with (
        running("etcd", *(f"--{name}=http://{url}" for name, url in urls.items()), cwd=tmp_path),
        running("kube-apiserver", *(f"--{name}={value}" for name, value in settings.items()), cwd=tmp_path),
    ):
        restrict = ("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
        eventually(lambda: kubectl(*restrict).returncode == 0, 90)
        applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", DEPLOY / "kubernetes")
    assert applied.returncode == 0, applied.stderr
    assert applied.stdout.count(" created") == 4


@pytest.mark.timeout(900)
@pytest.mark.parametrize("extra", ["server", "cuda12", "cuda13"])
def test_the_image_serves_a_call_and_stops_cleanly(extra, tmp_path_factory):
    folder, secrets = tmp_path_factory.mktemp("image"), tmp_path_factory.mktemp("secrets")
    issue_secrets(secrets)
    secrets.chmod(0o755)
    storage = ["--storage-driver=vfs"]
    arguments = [
        f"--build-arg=EXTRA={extra}",
        *(f"--build-arg=BASE={base}" for base in [os.environ.get("BASE")] if base),
    ]
    build = ["bud", "--isolation=chroot", "--format=docker", "--file=deploy/Dockerfile", f"--iidfile={folder}/id"]
    output("buildah", *storage, *build, *arguments, ".", cwd=ROOT)
    image = (folder / "id").read_text()
    container = output("buildah", *storage, "from", image).strip()
    try:
        configuration = json.loads(output("buildah", *storage, "inspect", image))["Docker"]["config"]
        serve, check = configuration["Entrypoint"] + configuration["Cmd"], configuration["Healthcheck"]["Test"][1:]
        run = [*storage, "run", "--isolation=chroot", f"--volume={secrets}:/run/normd:ro"]

        def inside(*command):
            return subprocess.run([program("buildah"), *run, container, *command], capture_output=True, text=True)

        assert inside("id", "-u").stdout == "10001\n"
        assert "open to the network" in inside(*serve).stderr
        assert (inside("python", "-c", "import normd.kernels.cuda.backend").returncode == 0) == (extra != "server")
        address = f"127.0.0.1:{free_port()}"
        guarded = ["--tls-cert=/run/normd/tls.crt", "--tls-key=/run/normd/tls.key", "--token-file=/run/normd/tokens"]
        with running(
            "buildah", *run, container, *serve, *guarded, f"--listen={address}", "--metrics=127.0.0.1:9411"
        ) as host:
            eventually(lambda: inside(*check).returncode == 0, 180)
            x = ref.normal((3000, 1000))
            with Client(address, token="secret", tls=TLS(secrets / "ca.crt", server_name="normd")) as client:
                ref.check_norm(client.layer_norm(x), x)
            (server,) = (child for child in psutil.Process(host.pid).children(True) if child.name() == "normd")
            server.send_signal(signal.SIGTERM)
            assert host.wait(40) == 0
        assert inside(*check).returncode != 0
    finally:
        output("buildah", *storage, "rm", container)
        output("buildah", *storage, "rmi", image)
