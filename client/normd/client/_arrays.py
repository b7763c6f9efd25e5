"""Takes the caller's tensors as NumPy arrays, and gives results back in the caller's kind."""

import math
import sys
from typing import Any

import numpy as np

from normd.wire.dtypes import ITEMSIZE, Array, address_of, name_of, numpy_dtype
from normd.wire.errors import InvalidArgumentError

type Tensor = Any  # whatever `np.asarray` or DLPack takes, a torch tensor or a CuPy array


def library_of(value: Tensor) -> Any:
    """torch or CuPy, if the value is one of theirs. Neither is imported here."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return torch
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return cupy
    return None


def refuse_gradient(name: str, tensor: Any, torch: Any) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidArgumentError(
            f"{name} requires grad, and this call records none; detach it, call under torch.no_grad(), "
            "or use normd.client.torch"
        )


def is_on_host(value: Tensor) -> bool:
    return library_of(value) is None or bool(getattr(value, "is_cpu", False))


def to_numpy(name: str, value: Tensor) -> Array:
    """A view of the value if it is in host memory, and otherwise a copy."""
    if type(value) is np.ndarray:
        return value
    library = library_of(value)
    try:
        if library is None:
            if isinstance(value, np.ndarray) and np.ma.is_masked(value):
                raise ValueError("it has masked values; fill or drop them first")
            only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            return np.from_dlpack(value) if only_dlpack else np.asarray(value)
        if library.__name__ == "cupy":
            return np.asarray(value.get())
        refuse_gradient(name, value, library)
        if value.dtype is library.bfloat16:
            return np.asarray(value.view(library.int16).numpy(force=True)).view(numpy_dtype("bfloat16"))
        return np.asarray(value.numpy(force=True))
    except InvalidArgumentError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"{name} cannot be read as an array: {error}") from error


def like(model: Tensor, array: Array) -> Tensor:
    """The array as a tensor of the model's kind, on its device."""
    library = None if type(model) is np.ndarray else library_of(model)
    if library is None:
        return array
    if library.__name__ == "cupy":
        with model.device:
            return library.asarray(array)
    if name_of(array.dtype) == "bfloat16":
        tensor = library.from_numpy(array.view(np.int16)).view(library.bfloat16)
    else:
        tensor = library.from_numpy(array)
    return tensor if model.is_cpu else tensor.to(model.device)


def new_array(shape: tuple[int, ...], dtype: str) -> Array:
    """A large one starts on a cache line, so that no vector that a kernel stores to it is split across two."""
    size = math.prod(shape) * ITEMSIZE[dtype]
    if size < 32 << 10:
        return np.empty(shape, numpy_dtype(dtype))
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, numpy_dtype(dtype), memory, -address_of(memory) % 64)
