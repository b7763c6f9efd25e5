"""The few things that torch and CuPy spell differently."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

from normd.client._arrays import Tensor, refuse_gradient
from normd.wire.dtypes import DTYPES, name_of, numpy_dtype
from normd.wire.pieces import PIECE_BYTES


class Library(ABC):
    address: Callable[[Tensor], int]
    contiguous: Callable[[Tensor], Tensor]  # the tensor itself, if it is
    empty_like: Callable[[Tensor], Tensor]  # of a contiguous one
    stream: Callable[[int], int]  # the caller's, on a card
    dtypes: dict[str, Any]

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def is_on(self, card: int, name: str, value: Any) -> bool:
        """Whether the value is this library's, with its values on that device. One that needs a gradient is refused."""

    @abstractmethod
    def name_of(self, dtype: Any) -> str: ...

    @abstractmethod
    def empty(self, model: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor: ...

    @abstractmethod
    def reach(self, tensor: Tensor) -> tuple[int, int]:
        """The range of addresses in which the tensor's values lie."""


class _Torch(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._tensor = tensor = module.Tensor
        self.address, self.contiguous, self.empty_like = tensor.data_ptr, tensor.contiguous, module.empty_like
        self.dtypes = {name: getattr(module, name) for name in DTYPES}
        # What torch's own compiled code calls. `torch.cuda.current_stream` takes a sixth of our host time.
        self.stream = lambda card: module._C._cuda_getCurrentRawStream(card)

    def is_on(self, card: int, name: str, value: Any) -> bool:
        try:
            if not (isinstance(value, self._tensor) and self._lies_on(card, value) and value.data_ptr()):
                return False
        except RuntimeError:  # it has no storage
            return False
        if value.requires_grad:
            refuse_gradient(name, value, self.module)
        return not value.is_neg()

    def _lies_on(self, card: int, tensor: Tensor) -> bool:
        return bool(tensor.is_cuda and tensor.get_device() == card)

    def name_of(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def empty(self, model: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return model.new_empty(shape, dtype=dtype)

    def reach(self, tensor: Tensor) -> tuple[int, int]:
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class _TorchOnHost(_Torch):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.stream = lambda card: 0

    def _lies_on(self, card: int, tensor: Tensor) -> bool:
        """A larger one is better shared between threads."""
        return bool(tensor.is_cpu and tensor.nbytes <= PIECE_BYTES)


class _CuPy(Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.address, self.dtypes = attrgetter("data.ptr"), {name: numpy_dtype(name) for name in DTYPES}
        self.contiguous = lambda tensor: tensor if tensor.flags.c_contiguous else tensor.copy(order="C")
        self.empty_like = lambda tensor: self.empty(tensor, tensor.shape, tensor.dtype)
        self.stream = lambda card: module.cuda.get_current_stream(card).ptr

    def is_on(self, card: int, name: str, value: Any) -> bool:
        return isinstance(value, self.module.ndarray) and value.data.device_id == card

    def name_of(self, dtype: Any) -> str:
        return name_of(dtype)

    def empty(self, model: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
        with model.device:
            return self.module.empty(shape, dtype)

    def reach(self, tensor: Tensor) -> tuple[int, int]:
        spans = [(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True)]
        low, high = sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)
        return tensor.data.ptr + low, tensor.data.ptr + high + tensor.itemsize


@cache
def library_for(module: Any, on_host: bool) -> Library:
    return (_TorchOnHost if on_host else _Torch if module.__name__ == "torch" else _CuPy)(module)
