"""How the CPU kernels are compiled. There is no fast-math: every sum's order is in the source."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from normd.kernels.cache import cache_directory

F = TypeVar("F", bound=Callable[..., Any])

# Numba checks only a kernel's own file for changes, not the files that it calls into.
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def inlined(function: F) -> F:
    return cast(F, numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS))


def called(function: F) -> F:
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def kernel(function: Callable[..., None]) -> Any:
    """An entry point: it releases the GIL, and is cached on disk."""
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_directory() / "cpu" / _DIGEST[:16])
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = usual
