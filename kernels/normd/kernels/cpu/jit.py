"""How the CPU kernels are compiled. There is no fast-math: every sum's order is in the source."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite.binding as llvm
import numba

from normd.kernels.cache import cache_directory

MODEL = llvm.get_host_cpu_name()
FEATURES = f"{numba.config.CPU_FEATURES or llvm.get_host_cpu_features().flatten()} {numba.__version__}"

_choosing_folder = threading.Lock()
# Numba checks only a kernel's own file for changes, not the files that it calls into.
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def inlined[F: Callable[..., Any]](function: F) -> F:
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def called[F: Callable[..., Any]](function: F) -> F:
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


@cache
def kernel(function: Callable[..., None], dtypes: tuple[str, ...]) -> Any:
    """An entry point, to be called with these dtypes alone. It releases the GIL, and is cached on disk.

    Each has a folder of its own. Numba numbers the files in one without a lock, so two processes that saved different
    code there at once could each be given the other's from then on.
    """
    key = hashlib.sha256(f"{_DIGEST} {MODEL} {FEATURES} {dtypes}".encode()).hexdigest()
    with _choosing_folder:
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_directory() / "cpu" / key[:16])
        try:
            return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
        finally:
            numba.config.CACHE_DIR = usual
