"""Other people's programs, installed if they are missing, and run for as long as a test needs them."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
TOOLS = ROOT / ".tools"
DEBIAN = {"prometheus": "prometheus", "promtool": "prometheus", "buildah": "buildah"}
CONDA = {"kube-apiserver": "kubernetes-server", "kubectl": "kubernetes-client"}  # where the package has another name


def program(name):
    """Its path. If it is missing and cannot be installed, the test is skipped, or in CI fails."""

    def find():
        return shutil.which(name) or shutil.which(name, path=TOOLS / name / "bin")

    if not find() and name in DEBIAN and shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-qq", "--no-install-recommends", DEBIAN[name]], check=True)
    elif not find() and name not in DEBIAN and shutil.which("micromamba"):
        command = ["micromamba", "create", "-qy", "-p", TOOLS / name, "-c", "conda-forge", CONDA.get(name, name)]
        subprocess.run(command, check=True)
    return find() or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(name, *arguments, **options):
    with subprocess.Popen([program(name), *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
