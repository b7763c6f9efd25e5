"""The dtypes that normd takes. They go by name everywhere but at the edges."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np
lazy import ml_dtypes  # it can take half a second, and most programs have no use for it

type Array = np.ndarray[Any, np.dtype[Any]]

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int32")
DTYPES = FLOATS + INTEGERS
ITEMSIZE = {name: 2 if name == "bfloat16" else np.dtype(name).itemsize for name in DTYPES}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.lru_cache  # `dtype.name` takes microseconds, which a small call cannot spare
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def statistic_dtype(dtype: str) -> str:
    """The dtype of a mean, variance or weight gradient of `dtype` values."""
    return "float64" if dtype == "float64" or dtype in INTEGERS else "float32"


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    def view(self, buffer: Any, offset: int = 0) -> Array:
        """The bytes of `buffer` from `offset` on, as an array of this type."""
        return np.ndarray(self.shape, numpy_dtype(self.dtype), buffer, offset)


def address_of(array: Array) -> int:
    """Where an array's first value lies."""
    flags = array.flags
    if flags.writeable and flags.c_contiguous and array.size and array.dtype.isbuiltin == 1:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # in a third of the time
    return int(array.ctypes.data)


def as_bytes(array: Array) -> memoryview:
    """A contiguous array's memory. Going through uint8 lets bfloat16 pass, which the buffer protocol does not know."""
    return array.reshape(-1).view(np.uint8).data
