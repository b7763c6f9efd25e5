"""Installs normd as users do, into empty environments outside the checkout. It needs the network.

make check-installs
"""

import subprocess
import sys
import tomllib
import venv

import pytest

from tests.programs import ROOT

HEAVY = {"numba", "torch", "cupy-cuda12x", "cupy-cuda13x", "dask", "uvloop", "matplotlib", "cryptography"}
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new environment."""
    venv.create(tmp_path / "env", with_pip=True)

    def run(name, *arguments, cwd=tmp_path, check=True):
        command = [tmp_path / "env/bin" / name, *arguments]
        finished = subprocess.run(command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert (finished.returncode == 0) == check, finished.stdout
        return finished.stdout

    return run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_is_thin_and_the_server_extra_runs_the_demo(run, tmp_path, source):
    url = f"git+file://localhost{ROOT}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
        )
        url = next(tmp_path.glob("*.whl")).as_uri()
    run("pip", "install", f"normd @ {url}")
    assert not HEAVY & {line.partition("==")[0] for line in run("pip", "freeze").splitlines()}
    assert "'server' extra" in run("normd", "serve", check=False)
    run("pip", "install", f"normd[server] @ {url}")
    run("normd", "demo")


def test_the_oldest_declared_versions_pass_the_tests(run):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [
        *project["dependencies"],
        *(each for name in ("server", "chart", "dask", "metrics") for each in extras[name]),
    ]
    run("pip", "install", "-q", f"{ROOT}[test]", *(each.replace(">=", "==") for each in declared if ">=" in each))
    run("pytest", "-q", "-x", cwd=ROOT)
