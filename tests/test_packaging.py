"""The built wheel, and the direction of imports."""

import ast
import subprocess
import sys
import zipfile

from tests.programs import ROOT

MAY_IMPORT = {
    "v1": set(),
    "wire": {"v1"},
    "kernels": {"wire"},
    "server": {"kernels", "wire", "v1"},
    "client": {"wire", "v1"},
    "cli": {"client", "server", "wire"},
}


def sources():
    """Each file of the distribution, by its path in the wheel."""
    folders = [ROOT / part for part in ("client", "kernels", "proto", "server")]
    return {
        path.relative_to(folder): path
        for folder in folders
        for path in folder.rglob("*.*")
        if "__pycache__" not in path.parts
    }


def test_imports_run_one_way():
    for name, path in sources().items():
        if name.suffix == ".py":
            package = name.parts[1]
            is_local = name.name in ("_local.py", "_direct_call.py")
            allowed = MAY_IMPORT[package] | {package} | ({"kernels"} if is_local else set())
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("normd."):
                    assert node.module.split(".")[1] in allowed, f"{name} imports {node.module}"


def test_the_client_imports_nothing_slow():
    script = "import inspect, sys, normd.client; inspect.signature(normd.client.Client.__init__); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "normd.client" in loaded
    assert not {"google.protobuf", "ml_dtypes", "numba", "prometheus_client", "rich", "torch"} & set(loaded)


def test_bfloat16_may_be_named_before_its_library_is_imported():
    script = "from normd.client import Client; assert Client.local('cpu').empty(3, 'bfloat16').nbytes == 6"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_wheel_has_every_file(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.iterdir()
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {
        "normd/v1/normd.proto",
        "normd/kernels/cuda/source/rows.cu",
        "normd/client/py.typed",
        *map(str, sources()),
    } <= names
