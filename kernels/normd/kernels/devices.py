"""Opens a device by name."""

import re

from normd.kernels.backend import Backend
from normd.wire.errors import InvalidArgumentError, UnavailableError


def open_device(name: str) -> tuple[Backend, str]:
    """The device, and why it is that one. Raises `UnavailableError` if a card that was asked for cannot be had."""
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InvalidArgumentError(f"device is {name!r}; it must be auto, cpu, cuda or cuda:N")
    if name != "auto":
        return _cpu() if name == "cpu" else _cuda(int(name.partition(":")[2] or 0)), "it was asked for"
    try:
        return _cuda(0), "it is the first card"
    except UnavailableError as error:
        return _cpu(), str(error)


def _cpu() -> Backend:
    try:
        from normd.kernels.cpu.backend import CpuBackend
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is not installed; install normd with the 'server' extra") from error
    return CpuBackend()


def _cuda(index: int) -> Backend:
    try:
        from normd.kernels.cuda.backend import CudaBackend
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"{error.name} is not installed; for a GPU, install normd with the 'cuda12' or 'cuda13' extra"
        ) from error
    return CudaBackend(index)
