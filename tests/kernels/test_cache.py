"""The cache on disk, which processes share."""

import os
import subprocess
import sys

MOMENTS = """
import sys, numpy
from normd.client import Client
for dtype in sys.argv[1:]:
    print(*Client.local("cpu").moments(numpy.array([1, 5], dtype)))
"""


def test_processes_that_compile_different_kernels_share_no_file(tmp_path):
    def run(*dtypes):
        environment = os.environ | {"NORMD_CACHE_DIR": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", MOMENTS, *dtypes], env=environment, text=True)
        assert printed == "3.0 4.0\n" * len(dtypes)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}

    first, both = run("float32"), run("float16")
    assert first.items() < both.items()
    assert run("float16", "float32") == both
