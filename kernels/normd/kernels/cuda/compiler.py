"""Compiles a variant with NVRTC, through a cache on disk. No card is needed.

CuPy's own front end is not used, since it forces `-ftz=true`, which would flush subnormal inputs to zero.
"""

import hashlib
import logging
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

from cupy.cuda import nvrtc

from normd.kernels.cache import cache_directory
from normd.kernels.cuda.variants import Variant
from normd.wire.errors import NormdError

# Without contraction every rounding is in the source, so that all variants give a row the same bits.
_OPTIONS = ("--std=c++17", "--fmad=false")


@cache
def _sources() -> dict[str, str]:
    return {file.name: file.read_text() for file in sorted(files(__package__).joinpath("source").iterdir(), key=str)}


def cubin(variant: Variant, arch: int) -> bytes:
    key = repr((variant.kernel, variant.header(), arch, _OPTIONS, nvrtc.getVersion(), _sources()))
    path = cache_directory() / "cuda" / f"{variant.kernel}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    try:
        return path.read_bytes()
    except OSError:
        binary = compile_variant(variant, arch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(binary)
        Path(file.name).replace(path)
    except OSError as error:
        logging.getLogger("normd").warning(
            "kernels are not cached; set NORMD_CACHE_DIR to a writable folder: %s", error
        )
    return binary


def compile_variant(variant: Variant, arch: int) -> bytes:
    headers = {**_sources(), "variant.cuh": variant.header()}
    name = f"{variant.kernel}.cu"
    source = headers.pop(name)
    program = nvrtc.createProgram(
        source, name, [text.encode() for text in headers.values()], [n.encode() for n in headers]
    )
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture=sm_{arch}"))
        return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy drops the last byte, taking it for a string's end
    except nvrtc.NVRTCError as error:
        raise NormdError(f"{variant} does not compile for sm_{arch}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
