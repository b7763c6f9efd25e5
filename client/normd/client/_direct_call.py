"""A local call on torch or CuPy tensors that are already on the back end's device, by their addresses.

On a card it runs on the caller's stream and never waits for it, so it can be captured in a CUDA graph. On the CPU it
spares a small call the views as NumPy arrays, which take longer than its kernel.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from normd.client._arrays import Tensor, library_of, like, to_numpy
from normd.client._handles import Handle
from normd.client._host_call import check_out_shape, overlap_error
from normd.client._libraries import Library, library_for
from normd.client._transport import Request, extras_of
from normd.kernels import Backend
from normd.wire.dtypes import DTYPES, name_of
from normd.wire.errors import InvalidArgumentError
from normd.wire.ops import Operand, Role, Slot
from normd.wire.plans import Plan

_SLOTS = len(Slot)


class _Form(NamedTuple):
    """What all calls with the same op, parameters, shapes and dtypes have in common."""

    plan: Plan
    inputs: list[tuple[str, int]]  # each with its slot
    outputs: list[tuple[str, int, tuple[int, ...] | None, Any]]  # and its shape and dtype, if it is not like x
    folded: list[Operand]
    extras: dict[str, Any]


@lru_cache(maxsize=1024, typed=True)
def _form(library: Library, op: str, kinds: tuple[Any, ...], out_dtype: Any, *parameters: Any) -> _Form:
    types = tuple((name, shape, library.name_of(dtype)) for name, shape, dtype in kinds)
    plan = Request(op, {}, parameters).plan(types, None if out_dtype is None else library.name_of(out_dtype))
    x = next(tensor for operand, tensor in plan.inputs.items() if operand.slot is Slot.X)
    outputs, folded = [], []
    for operand, tensor in plan.outputs.items():
        shape = plan.affine_shape if operand.role is Role.ROW_SUM else tensor.shape
        outputs.append(
            (
                operand.name,
                int(operand.slot),
                None if (shape, tensor.dtype) == x else shape,
                library.dtypes[tensor.dtype],
            )
        )
        folded += [operand] * (shape != tensor.shape)
    return _Form(plan, [(operand.name, int(operand.slot)) for operand in plan.inputs], outputs, folded, extras_of(plan))


def run_directly(backend: Backend, request: Request) -> dict[str, Any] | None:
    """The op's outputs, or None if it must be a `HostCall`."""
    op, inputs, parameters, out = request
    x = inputs["x"]
    on_host, module = backend.in_host_memory, library_of(x)
    if module is None or (on_host and (out is not None or module.__name__ != "torch")):
        return None
    library, card = library_for(module, on_host), backend.index
    is_on, contiguous, address = library.is_on, library.contiguous, library.address
    if not is_on(card, "x", x) or not (out is None or is_on(card, "out", out)):
        return None

    tensors, kinds = {}, []  # the tensors are held until the launch; after it, memory is reused only in stream order
    for name, value in inputs.items():
        if value is not None:
            if value is not x and not is_on(card, name, value):
                if on_host:
                    return None
                value = _uploaded(name, value, x, library, card)
            tensors[name] = value
            kinds.append((name, value.shape, value.dtype))
    try:
        form = _form(library, op, tuple(kinds), None if out is None else out.dtype, *parameters)
    except TypeError:  # a parameter that cannot be hashed, which the call on the host explains
        return None
    plan = form.plan
    if not plan.size or (on_host and form.folded):
        return None
    if out is not None:
        _check_out(library, out, tensors)

    for operand in plan.broadcast:
        tensors[operand.name] = module.broadcast_to(tensors[operand.name], plan.affine_shape)
    addresses, outputs = [0] * _SLOTS, form.extras.copy()
    for name, slot in form.inputs:
        tensors[name] = tensor = contiguous(tensors[name])
        addresses[slot] = address(tensor)
    for name, slot, shape, dtype in form.outputs:
        if out is not None and contiguous(out) is out:
            tensor = out
        else:
            tensor = library.empty_like(tensors["x"]) if shape is None else library.empty(x, shape, dtype)
        outputs[name], addresses[slot] = tensor, address(tensor)

    def scratch(size: int) -> int:
        tensors["scratch"] = library.empty(x, (size,), library.dtypes["uint8"])
        return address(tensors["scratch"])

    backend.enqueue(plan.problem, addresses, plan.units, plan.scalar, library.stream(card), scratch)
    if out is not None and outputs["y"] is not out:
        out[...] = outputs["y"]
        outputs["y"] = out
    for operand in form.folded:
        outputs[operand.name] = plan.fold(operand, outputs[operand.name])
    return outputs


def _uploaded(name: str, value: Any, x: Tensor, library: Library, card: int) -> Tensor:
    if type(value) is not Handle:
        array = to_numpy(name, value)
        if name_of(array.dtype) not in DTYPES:
            raise InvalidArgumentError(f"{name} has dtype {array.dtype}; it must be a float")
        return like(x, array.astype(array.dtype.newbyteorder("="), order="C"))
    key = (library.module, card)
    if key not in value.on_cards:
        value.on_cards[key] = like(x, value.array.copy())
    return value.on_cards[key]


def _check_out(library: Library, out: Tensor, inputs: dict[str, Tensor]) -> None:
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
