"""The first attempt at a small call on NumPy arrays, with as little Python as it can take.

All that does not depend on the values is worked out once, as a `_Form`. After a failure a `RemoteCall` takes over.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from normd.client._flights import check_answer, new_id, tail_of, whole_header
from normd.client._handles import Handle
from normd.client._kept import Kept
from normd.client._remote_call import SMALL_BYTES
from normd.client._transport import Request, extras_of
from normd.wire.dtypes import name_of, numpy_dtype
from normd.wire.errors import NormdError
from normd.wire.framing import Buffer, Frame
from normd.wire.pieces import PIECE_BYTES


class NoRoom(NormdError):
    """The stream cannot keep one of the call's handles, so its values must go with the call."""


class _Form(NamedTuple):
    header: bytes  # but for its tail
    payload: tuple[str, ...]  # the inputs in it
    payload_bytes: int
    outputs: tuple[tuple[str, tuple[int, ...], np.dtype[Any], int], ...]  # each with its offset in the answer
    answer_bytes: int
    extras: dict[str, Any]


@lru_cache(maxsize=1024, typed=True)
def _form(
    op: str, kinds: tuple[tuple[str, tuple[int, ...], np.dtype[Any], int], ...], *parameters: Any
) -> _Form | None:
    """`kinds` has each input's name, shape and dtype, and its handle's number or 0."""
    plan = Request(op, {}, parameters).plan(
        tuple((name, shape, name_of(dtype)) for name, shape, dtype, _ in kinds), None
    )
    numbers = {name: number for name, _, _, number in kinds}
    handles = tuple((operand, numbers[operand.name]) for operand in plan.inputs if numbers[operand.name])
    sent = {operand.name: tensor.nbytes for operand, tensor in plan.inputs.items() if not numbers[operand.name]}
    size = sum(sent.values())
    if not (plan.size and sent.get("x", 0) <= SMALL_BYTES and size <= PIECE_BYTES):
        return None
    if any(operand.is_cut for operand, _ in handles) or not all(dtype.isnative for _, _, dtype, _ in kinds):
        return None
    outputs, offset = [], 0
    for operand, tensor in plan.outputs.items():
        outputs.append((operand.name, tensor.shape, numpy_dtype(tensor.dtype), offset))
        offset += tensor.nbytes
    return _Form(whole_header(plan, handles, size), tuple(sent), size, tuple(outputs), offset, extras_of(plan))


def small_call(request: Request, deadline: float) -> SmallCall | None:
    """None unless the call is a small one on plain arrays and handles."""
    if request.out is not None:
        return None
    kinds, handles = [], []
    for name, value in request.inputs.items():
        if type(value) is np.ndarray:
            kinds.append((name, value.shape, value.dtype, 0))
        elif type(value) is Handle:
            kinds.append((name, value.array.shape, value.array.dtype, value.number))
            handles.append(value)
        elif value is not None:
            return None
    try:
        form = _form(request.op, tuple(kinds), *request.parameters)
    except TypeError:  # a parameter that cannot be hashed
        return None
    return form and SmallCall(form, request.inputs, handles, deadline)


class SmallCall:
    """A `Flight` that is a whole call. Set `ended` before sending it."""

    __slots__ = ("_answer", "_deadline", "_form", "_handles", "_inputs", "ended", "error", "id", "is_wanted", "sent")
    ended: Callable[[], None]

    def __init__(self, form: _Form, inputs: dict[str, Any], handles: list[Handle], deadline: float) -> None:
        self.id, self._form, self._inputs, self._handles, self._deadline = new_id(), form, inputs, handles, deadline
        self.is_wanted, self.sent = True, False
        self.error: NormdError | None = None
        self._answer: list[Buffer] = []

    def write(self, kept: Kept, fingerprint: str | None, frames: list[Frame]) -> bool:
        if not self.is_wanted:
            return False
        for handle in self._handles:
            if not kept.has(handle, frames):
                raise NoRoom
        form, inputs, self.sent = self._form, self._inputs, True
        payload: Any = [np.ascontiguousarray(inputs[name]) for name in form.payload]
        frames.append((form.header + tail_of(self.id, self._deadline), form.payload_bytes, payload))
        return True

    def receive(self, payload: list[Buffer], last: bool) -> None:
        self._answer += payload
        if last:
            self.ended()

    def fail(self, error: NormdError) -> None:
        self.error = error
        self.ended()

    def outputs(self) -> dict[str, Any]:
        form, parts = self._form, self._answer
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        check_answer(data, form.answer_bytes)
        outputs = form.extras.copy()
        for name, shape, dtype, offset in form.outputs:
            outputs[name] = np.ndarray(shape, dtype, data, offset).copy()
        return outputs
