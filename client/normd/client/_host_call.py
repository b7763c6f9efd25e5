"""A checked call on arrays in host memory: where each piece's inputs come from, and where its outputs go."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from normd.client._arrays import Tensor, is_on_host, library_of, like, new_array, to_numpy
from normd.client._handles import Handle
from normd.client._transport import Request, extras_of
from normd.wire.dtypes import Array, name_of
from normd.wire.errors import InvalidArgumentError, NormdError
from normd.wire.ops import Operand
from normd.wire.pieces import Piece, whole
from normd.wire.spans import read_span, write_span
from normd.wire.totals import Totals, empty_outputs


class HostCall:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.handles: dict[str, Handle] = {}
        arrays: dict[str, Array] = {}
        for name, value in request.inputs.items():
            if type(value) is Handle:
                self.handles[name], arrays[name] = value, value.array
            elif value is not None:
                arrays[name] = to_numpy(name, value)
        out = None if request.out is None else _writable(request.out)
        types = tuple([(name, array.shape, name_of(array.dtype)) for name, array in arrays.items()])
        self.plan = plan = request.plan(types, None if out is None else name_of(out.dtype))
        self.arrays = arrays
        self.in_place = out is not None and _check_out(out, arrays)

        self.outputs = {  # those that are cut
            operand: new_array(shape, dtype) if out is None else out
            for operand, (shape, dtype) in plan.outputs.items()
            if operand.is_cut
        }
        self._totals = Totals(plan, whole(plan)) if len(self.outputs) < len(plan.outputs) else None

    def read(self, operand: Operand, piece: Piece) -> Array:
        """A piece's part of an input that is cut, or all of one that is not: flat, contiguous and aligned."""
        array = self.arrays[operand.name]
        return read_span(array, *piece.bounds(operand)) if operand.is_cut else read_span(array, 0, array.size)

    def write(self, operand: Operand, piece: Piece, part: Array) -> None:
        write_span(self.outputs[operand], piece.bounds(operand)[0], part)

    def merge(self, piece: Piece, parts: Mapping[Operand, Array]) -> None:
        """Takes the outputs that are not cut. Pieces must come in order."""
        if self._totals:
            self._totals.add(piece, parts)

    def result(self) -> dict[str, Any]:
        outputs = self.outputs
        if not self.plan.size:
            outputs = empty_outputs(self.plan)
        elif self._totals:
            outputs = outputs | self._totals.result()
        x, out = self._request.inputs["x"], self._request.out
        if out is None:
            return extras_of(self.plan) | {operand.name: like(x, array) for operand, array in outputs.items()}
        if not is_on_host(out):
            out[...] = like(out, *outputs.values())
        return {"y": out}

    def explained(self, error: NormdError) -> NormdError:
        """The error with which to end this call, once it has begun."""
        return type(error)(f"{error}; out is x, so the values of x are now undefined") if self.in_place else error


def _writable(out: Tensor) -> Array:
    if not isinstance(out, np.ndarray) and library_of(out) is None:
        raise InvalidArgumentError(f"out is a {type(out).__name__}; it must be a NumPy, torch or CuPy array")
    array = to_numpy("out", out)
    if not array.flags.writeable:
        raise InvalidArgumentError("out is read-only; it must be writable")
    return array


def check_out_shape(shape: tuple[int, ...], plan_shape: tuple[int, ...]) -> None:
    if shape != plan_shape:
        raise InvalidArgumentError(f"out has shape {tuple(shape)}; it must be x's, {tuple(plan_shape)}")


def overlap_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"out overlaps {name}; it must be x itself, or share no memory with an input")


def _check_out(out: Array, inputs: Mapping[str, Array]) -> bool:
    """Returns whether `out` is x."""
    x = inputs["x"]
    check_out_shape(out.shape, x.shape)
    if out.size and any(stride == 0 and extent > 1 for stride, extent in zip(out.strides, out.shape, strict=True)):
        raise InvalidArgumentError("out is a broadcast view; each of its values must have a place of its own")
    in_place = out is x or (out.ctypes.data, out.strides, out.dtype) == (x.ctypes.data, x.strides, x.dtype)
    for name, array in inputs.items():
        if not (in_place and name == "x") and np.shares_memory(out, array):
            raise overlap_error(name)
    return in_place
