"""A local call on torch or CuPy tensors that are already on the card.

It runs on the caller's stream and never waits for it, so it can be captured in a CUDA graph.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

from normd.client._arrays import Tensor, library_of, like, refuse_gradient, to_numpy
from normd.client._handles import Handle
from normd.client._host_call import check_out_shape, overlap_error
from normd.client._transport import Request, named_outputs
from normd.wire.dtypes import NUMPY, name_of
from normd.wire.errors import InvalidArgumentError
from normd.wire.ops import Role, Slot
from normd.wire.plans import Plan

_SLOTS = len(Slot)


class _Library(ABC):
    """The few things that torch and CuPy spell differently."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def card_of(self, value: Any) -> int:
        """The index of the value's card, or -1 if it is not a tensor of this library on one."""

    @abstractmethod
    def dtype_of(self, name: str, tensor: Tensor) -> str: ...

    @abstractmethod
    def contiguous(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def address(self, tensor: Tensor) -> int: ...

    @abstractmethod
    def empty(self, model: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor: ...

    @abstractmethod
    def stream(self, card: int) -> int: ...

    @abstractmethod
    def reach(self, tensor: Tensor) -> tuple[int, int]:
        """The range of addresses in which the tensor's values lie."""


class _Torch(_Library):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._dtypes = {name: getattr(module, name) for name in NUMPY}
        self._names = {dtype: name for name, dtype in self._dtypes.items()}

    def card_of(self, value: Any) -> int:
        return int(value.get_device()) if isinstance(value, self.module.Tensor) and value.is_cuda else -1

    def dtype_of(self, name: str, tensor: Tensor) -> str:
        refuse_gradient(name, tensor, self.module)
        return self._names.get(tensor.dtype) or str(tensor.dtype)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def address(self, tensor: Tensor) -> int:
        return int(tensor.data_ptr())

    def empty(self, model: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return model.new_empty(shape, dtype=self._dtypes[dtype])

    def stream(self, card: int) -> int:
        # What torch's own compiled code calls. `torch.cuda.current_stream` takes a sixth of our host time.
        return int(self.module._C._cuda_getCurrentRawStream(card))

    def reach(self, tensor: Tensor) -> tuple[int, int]:
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class _CuPy(_Library):
    def card_of(self, value: Any) -> int:
        return int(value.data.device_id) if isinstance(value, self.module.ndarray) else -1

    def dtype_of(self, name: str, tensor: Tensor) -> str:
        return name_of(tensor.dtype)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.flags.c_contiguous else tensor.copy(order="C")

    def address(self, tensor: Tensor) -> int:
        return int(tensor.data.ptr)

    def empty(self, model: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        with model.device:
            return self.module.empty(shape, NUMPY[dtype])

    def stream(self, card: int) -> int:
        return int(self.module.cuda.get_current_stream(card).ptr)

    def reach(self, tensor: Tensor) -> tuple[int, int]:
        spans = [(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.strides, strict=True)]
        low, high = sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)
        return tensor.data.ptr + low, tensor.data.ptr + high + tensor.itemsize


@cache
def _adapter(module: Any) -> _Library:
    return _Torch(module) if module.__name__ == "torch" else _CuPy(module)


def run_on_card(backend: Any, request: Request) -> dict[str, Any] | None:
    """The op's outputs, or None if x, or `out`, is not on this back end's card."""
    x, out = request.inputs["x"], request.out
    if backend.in_host_memory or (module := library_of(x)) is None:
        return None
    library, card = _adapter(module), backend.index
    if library.card_of(x) != card or (out is not None and library.card_of(out) != card):
        return None

    tensors: dict[str, Tensor] = {}
    for name, value in request.inputs.items():
        if value is not None:
            tensors[name] = (
                value if value is x or library.card_of(value) == card else _uploaded(name, value, x, library)
            )
    types = tuple([(name, tensor.shape, library.dtype_of(name, tensor)) for name, tensor in tensors.items()])
    plan = request.plan(types, None if out is None else library.dtype_of("out", out))
    if not plan.size:
        return None
    if out is not None:
        _check_out(library, out, tensors)

    addresses = [0] * _SLOTS
    held = []  # until the launch; after it, the allocators reuse memory only in stream order
    for operand in plan.inputs:
        tensor = tensors[operand.name]
        if operand in plan.broadcast:
            tensor = module.broadcast_to(tensor, plan.affine_shape)
        held.append(tensor := library.contiguous(tensor))
        addresses[operand.slot] = library.address(tensor)
    outputs = {}
    for operand, (shape, dtype) in plan.outputs.items():
        if out is not None and library.contiguous(out) is out:
            tensor = out
        else:
            tensor = library.empty(x, plan.affine_shape if operand.role is Role.ROW_SUM else shape, dtype)
        outputs[operand.name], addresses[operand.slot] = tensor, library.address(tensor)

    def scratch(size: int) -> int:
        held.append(library.empty(x, (size,), "uint8"))
        return library.address(held[-1])

    backend.enqueue(plan.problem, addresses, plan.units, plan.scalar, library.stream(card), scratch)
    return _finished(plan, outputs, out)


def _finished(plan: Plan, outputs: dict[str, Tensor], out: Tensor | None) -> dict[str, Any]:
    if out is not None and outputs["y"] is not out:
        out[...] = outputs["y"]
        return {"y": out}
    for operand, (shape, _) in plan.outputs.items():
        if operand.role is Role.ROW_SUM and shape != plan.affine_shape:
            outputs[operand.name] = plan.fold(operand, outputs[operand.name])
    return named_outputs(plan, outputs)


def _uploaded(name: str, value: Any, x: Tensor, library: _Library) -> Tensor:
    if type(value) is not Handle:
        array = to_numpy(name, value)
        if name_of(array.dtype) not in NUMPY:
            raise InvalidArgumentError(f"{name} has dtype {array.dtype}; it must be a float")
        return like(x, array.astype(array.dtype.newbyteorder("="), order="C"))
    key = (library.module, library.card_of(x))
    if key not in value.on_cards:
        value.on_cards[key] = like(x, value.array.copy())
    return value.on_cards[key]


def _check_out(library: _Library, out: Tensor, inputs: dict[str, Tensor]) -> None:
    x = inputs["x"]
    check_out_shape(out.shape, x.shape)
    low, high = library.reach(out)
    for name, tensor in inputs.items():
        if name == "x" and out is x:
            continue
        start, stop = library.reach(tensor)
        same = (
            name == "x"
            and (start, stop) == (low, high)
            and library.contiguous(x) is x
            and library.contiguous(out) is out
        )
        if start < high and low < stop and not same:
            raise overlap_error(name)
