"""The dtypes that normd takes. They go by name everywhere but at the edges."""

import ctypes
import math
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int32")

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in FLOATS + INTEGERS
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}
_NAMES = {dtype: name for name, dtype in NUMPY.items()}


def name_of(dtype: np.dtype[Any]) -> str:
    # `dtype.name` takes microseconds, which a small call cannot spare.
    return _NAMES.get(dtype) or dtype.name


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
        return np.ndarray(self.shape, NUMPY[self.dtype], buffer, offset)


def address_of(array: Array) -> int:
    """Where an array's first value lies."""
    flags = array.flags
    if flags.writeable and flags.c_contiguous and array.size and array.dtype.isbuiltin == 1:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # in a third of the time
    return int(array.ctypes.data)


def as_bytes(array: Array) -> memoryview:
    """A contiguous array's memory. Going through uint8 lets bfloat16 pass, which the buffer protocol does not know."""
    return array.reshape(-1).view(np.uint8).data
