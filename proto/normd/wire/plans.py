"""Checks a call against the table of ops, and works out what it computes. No tensor's values are looked at."""

import math
import numbers
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from normd.wire.dtypes import FLOATS, INTEGERS, Array, TensorType, statistic_dtype
from normd.wire.errors import InvalidArgumentError
from normd.wire.ops import OPS, Axes, Kind, Norm, Op, Operand, Role, Slot

MAX_RANK = 32
MAX_VALUES = 1 << 56
MAX_ROW_VALUES = 1 << 31


class Problem(NamedTuple):
    """All that a kernel needs to know apart from addresses and a count. Calls with equal problems can share a launch.

    x is any number of *units* (rows or samples), each of shape (repeats, groups, inner). The values of one group
    share their statistics: within a unit, or for the channel ops across all units. The weight of a unit's i-th value
    is `weight[i // run % period]`, and likewise its bias.
    """

    kind: Kind
    norm: Norm
    dtypes: tuple[str, ...]  # by slot; "" where there is no operand
    repeats: int
    groups: int
    inner: int
    run: int
    period: int

    @property
    def unit(self) -> int:
        return self.repeats * self.groups * self.inner

    @property
    def arithmetic(self) -> str:
        """The narrowest dtype in which a kernel can keep the promise of accuracy."""
        x, y = self.dtypes[Slot.X], self.dtypes[Slot.Y]
        return "float64" if x == "int32" or statistic_dtype(y or x) == "float64" else "float32"


@dataclass(frozen=True, eq=False)
class Plan:
    """A valid call."""

    op: Op
    parameters: Mapping[str, Any]  # with the defaults filled in
    inputs: Mapping[Operand, TensorType]  # those that are present, in the table's order
    outputs: Mapping[Operand, TensorType]
    problem: Problem
    units: int
    scalar: float  # eps, or ddof
    affine_shape: tuple[int, ...]  # the shape in which kernels take a weight or bias, and give their gradients

    @cached_property
    def size(self) -> int:
        """The number of values in x."""
        return self.units * self.problem.unit

    @cached_property
    def broadcast(self) -> frozenset[Operand]:
        """The inputs that are smaller than `affine_shape`."""
        whole = (operand for operand in self.inputs if operand.role is Role.WHOLE)
        return frozenset(operand for operand in whole if self.inputs[operand].size != self.problem.period)

    def spelt_out(self, operand: Operand, values: Array) -> Array:
        """A whole input's flat values as a kernel takes them."""
        if operand not in self.broadcast:
            return values
        return np.broadcast_to(values.reshape(self.inputs[operand].shape), self.affine_shape).flatten()

    def fold(self, operand: Operand, total: Array) -> Array:
        """Sums a gradient of `affine_shape` along the axes on which the weight was broadcast."""
        shape = self.outputs[operand].shape
        padded = _padded(shape, len(self.affine_shape))
        axes = tuple(axis for axis, extent in enumerate(self.affine_shape) if padded[axis] != extent)
        return (total.reshape(self.affine_shape).sum(axes) if axes else total).reshape(shape)


class _Geometry(NamedTuple):
    units: tuple[int, ...]  # the axes that count them
    repeats: int
    groups: int
    inner: int
    run: int
    affine_shape: tuple[int, ...]


def op_named(name: str) -> Op:
    if name not in OPS:
        raise InvalidArgumentError(f"there is no op {name[:64]!r}; the ops are {', '.join(OPS)}")
    return OPS[name]


def plan_call(
    name: str, inputs: Mapping[str, TensorType], parameters: Mapping[str, Any], output_dtype: str | None = None
) -> Plan:
    """Raises `InvalidArgumentError` unless the call is valid."""
    op = op_named(name)
    _refuse_unknown(op, "input", inputs, [operand.name for operand in op.inputs])
    _refuse_unknown(op, "parameter", parameters, list(op.parameters))
    parameters = {**op.parameters, **parameters}
    present = {
        operand: _checked(op, operand, inputs)
        for operand in op.inputs
        if not operand.optional or operand.name in inputs
    }
    x = inputs["x"]
    whole = {operand.name: tensor.shape for operand, tensor in present.items() if operand.role is Role.WHOLE}
    geometry = (_row_geometry if op.axes is Axes.ROWS else _channel_geometry)(op, x.shape, whole, parameters)
    _check_cut_inputs(present, x, geometry.units)

    statistic = statistic_dtype(x.dtype)
    by_role = {
        Role.VALUES: TensorType(x.shape, _output_dtype(op, x.dtype, output_dtype)),
        Role.PER_ROW: TensorType(geometry.units, statistic),
        Role.ROW_SUM: TensorType(whole.get("weight", geometry.affine_shape), statistic),
        Role.CHANNEL_MOMENT: TensorType(geometry.affine_shape, "float64"),
    }
    outputs = {operand: by_role[operand.role] for operand in op.outputs if not operand.needs or operand.needs in inputs}
    by_slot = {operand.slot: tensor.dtype for operand, tensor in (present | outputs).items()}
    problem = Problem(
        op.kind,
        op.norm,
        tuple(by_slot.get(slot, "") for slot in Slot),
        geometry.repeats,
        geometry.groups,
        geometry.inner,
        geometry.run,
        math.prod(geometry.affine_shape),
    )
    if op.axes is not Axes.CHANNELS and problem.unit >= MAX_ROW_VALUES:
        raise InvalidArgumentError(
            f"a row or sample of x, shape {x.shape}, has {problem.unit} values; the limit is {MAX_ROW_VALUES - 1}"
        )
    scalar = _ddof(parameters["ddof"], problem.unit) if "ddof" in parameters else _eps(parameters.get("eps", 0.0))
    return Plan(op, parameters, present, outputs, problem, math.prod(geometry.units), scalar, geometry.affine_shape)


def check_tensor(name: str, tensor: TensorType, dtypes: tuple[str, ...] = FLOATS) -> None:
    if tensor.dtype not in dtypes:
        raise InvalidArgumentError(f"{name} has dtype {tensor.dtype}; it must be one of {', '.join(dtypes)}")
    if len(tensor.shape) > MAX_RANK:
        raise InvalidArgumentError(f"{name} has {len(tensor.shape)} axes; the limit is {MAX_RANK}")
    if min(tensor.shape, default=0) < 0:
        raise InvalidArgumentError(f"{name} has shape {tensor.shape}; no extent can be negative")
    if math.prod(extent or 1 for extent in tensor.shape) > MAX_VALUES:
        raise InvalidArgumentError(f"{name} has shape {tensor.shape}; the limit is {MAX_VALUES} values")


def _refuse_unknown(op: Op, what: str, given: Mapping[str, Any], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArgumentError(f"{op.name} has no {what} {name[:64]!r}; it takes {', '.join(known)}")


def _checked(op: Op, operand: Operand, inputs: Mapping[str, TensorType]) -> TensorType:
    if operand.name not in inputs:
        raise InvalidArgumentError(f"{op.name} needs the input {operand.name}")
    check_tensor(operand.name, inputs[operand.name], op.dtypes if operand.slot is Slot.X else FLOATS)
    return inputs[operand.name]


def _check_cut_inputs(inputs: Mapping[Operand, TensorType], x: TensorType, rows: tuple[int, ...]) -> None:
    for operand, (shape, dtype) in inputs.items():
        if operand.role is Role.VALUES and (shape, dtype) != x:
            raise InvalidArgumentError(
                f"{operand.name} is {dtype} of shape {shape}; it must be like x, {x.dtype} of shape {x.shape}"
            )
        if operand.role is Role.PER_ROW and shape != rows:
            raise InvalidArgumentError(f"{operand.name} has shape {shape}; it must be {rows}, one value for each row")


def _output_dtype(op: Op, dtype: str, wanted: str | None) -> str:
    allowed = FLOATS if dtype in INTEGERS else (dtype,)
    if wanted is None:
        return "float32" if dtype in INTEGERS else dtype
    if wanted not in allowed:
        raise InvalidArgumentError(f"{op.name} of {dtype} cannot write {wanted}; out must be {' or '.join(allowed)}")
    return wanted


def _integer(name: str, value: Any, low: int, high: int, reason: str) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InvalidArgumentError(f"{name} is {value!r}; it must be an integer from {low} to {high}, {reason}")
    return int(value)


def _eps(eps: Any) -> float:
    if not isinstance(eps, numbers.Real) or not 0 <= float(eps) <= sys.float_info.max:
        raise InvalidArgumentError(f"eps is {eps!r}; it must be a finite number, at least 0")
    return float(eps)


def _ddof(ddof: Any, width: int) -> float:
    return float(_integer("ddof", ddof, 0, max(width - 1, 0), f"since a row has {width} values"))


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


def _row_geometry(
    op: Op, shape: tuple[int, ...], whole: Mapping[str, tuple[int, ...]], parameters: Mapping[str, Any]
) -> _Geometry:
    rank = len(shape)
    if not rank:
        raise InvalidArgumentError("x is a scalar; it must have at least one axis")
    axis = _integer("begin_axis", parameters["begin_axis"], -rank, rank - 1, f"since x has shape {shape}") % rank
    row = shape[axis:]
    varying: set[int] = set()
    for name, given in whole.items():
        padded = _padded(given, len(row))
        if len(padded) > len(row) or any(mine not in (1, extent) for mine, extent in zip(padded, row, strict=True)):
            raise InvalidArgumentError(
                f"{name} has shape {given}; it must broadcast to a row's shape, which is {row} for x of shape {shape} "
                f"and begin_axis {parameters['begin_axis']}"
            )
        varying.update(index for index, extent in enumerate(padded) if extent != 1)
    # A weight is spelt out only between the first and the last axis on which it or the bias varies.
    if op.kind == "gradient" or not whole:
        first, last = 0, len(row)
    else:
        first, last = min(varying, default=0), max(varying, default=-1) + 1
    affine_shape = tuple(extent if first <= index < last else 1 for index, extent in enumerate(row))
    return _Geometry(shape[:axis], 1, 1, math.prod(row), math.prod(row[last:]), affine_shape)


def _channel_geometry(
    op: Op, shape: tuple[int, ...], whole: Mapping[str, tuple[int, ...]], parameters: Mapping[str, Any]
) -> _Geometry:
    layout = parameters["layout"]
    if len(shape) < 2:
        raise InvalidArgumentError(f"x has shape {shape}; {op.name} needs at least two axes, samples and channels")
    if layout not in ("nchw", "nhwc") and (layout is not None or len(shape) > 2):
        raise InvalidArgumentError(
            f"layout is {layout!r}; for x of shape {shape} it must be 'nchw' ({shape[1]} channels, on axis 1) "
            f"or 'nhwc' ({shape[-1]} channels, last)"
        )
    axis = len(shape) - 1 if layout == "nhwc" else 1
    channels, plane = shape[axis], math.prod(shape[axis + 1 :])
    for name, given in whole.items():
        if given != (channels,):
            raise InvalidArgumentError(
                f"{name} has shape {given}; it must be ({channels},), one value for each channel of x, shape {shape}"
            )
    if op.axes is Axes.CHANNELS:
        return _Geometry(shape[:axis], 1, channels, plane, plane, (channels,))
    groups = parameters.get("groups", channels or 1)
    groups = _integer("groups", groups, 1, channels or MAX_VALUES, f"since x has {channels} channels")
    if channels % groups:
        raise InvalidArgumentError(f"groups is {groups}; it must divide x's {channels} channels")
    return _Geometry(shape[:1], math.prod(shape[1:axis]), groups, channels // groups * plane, plane, (channels,))
