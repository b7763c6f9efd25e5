"""Vectors of 16 floats for Numba, as LLVM vectors, which become whatever the processor has.

A dtype is passed as a *witness*: any scalar of that type. Numba has no half types, so uint16 stands for float16 and
int16 for bfloat16. Memory is addressed by integers.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import models, overload, register_model

LANES = 16
AHEAD = 32 * LANES  # values between a prefetch and their use, at least
WITNESSES: dict[str, Any] = {
    "float16": np.uint16(0),
    "bfloat16": np.int16(0),
    **{name: np.dtype(name).type(0) for name in ("float32", "float64", "int8", "uint8", "int32")},
}

type Witness = Any
type Vec = Any

_CACHE_LINE, _PAGE = 64, 4096
_I16, _I32 = ir.IntType(16), ir.IntType(32)
# The order in which AVX2 narrows lanes. It is its own inverse.
_PACKED = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]
_FLOAT16, _BFLOAT16 = types.uint16, types.int16


class _VecType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vec({element})")


@register_model(_VecType)
class _VecModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vec: _VecType) -> None:
        super().__init__(manager, vec, _of(manager.lookup(vec.element).get_value_type()))


def _intrinsic(typer: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    defined: Callable[..., Any] = numba_intrinsic(typer)
    return defined


def _of(element: Any) -> Any:
    return ir.VectorType(element, LANES)


def _constant(element: Any, value: float) -> Any:
    return ir.Constant(_of(element), [value] * LANES)


def _spread(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.Constant(_of(scalar.type), ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(single, single, _constant(_I32, 0))


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", ir.Constant(_of(_I32), list(range(LANES))), _spread(builder, builder.trunc(count, _I32))
    )


def _llvm(builder: Any, name: str, vector: Any, result: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic, whose `name` has a {} for the type of `vector`."""
    function = ir.FunctionType(result, [argument.type for argument in arguments])
    name = name.format(f"v{LANES}{vector.element.intrinsic_name}")
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), arguments)


def _pointer(context: Any, builder: Any, stored: Any, address: Any, index: Any, pointee: Any) -> Any:
    offset = builder.mul(index, index.type(stored.bitwidth // 8))
    return builder.inttoptr(builder.add(address, offset), pointee.as_pointer())


def _resize(builder: Any, value: Any, target: Any) -> Any:
    if value.type == target:
        return value
    return builder.fpext(value, target) if target.element == ir.DoubleType() else builder.fptrunc(value, target)


def _widen(builder: Any, raw: Any, stored: Any, target: Any) -> Any:
    single = _of(ir.FloatType())
    if stored == _FLOAT16:
        raw = builder.fpext(builder.bitcast(raw, _of(ir.HalfType())), single)
    elif stored == _BFLOAT16:
        raw = builder.bitcast(builder.shl(builder.zext(raw, _of(_I32)), _constant(_I32, 16)), single)
    elif isinstance(stored, types.Integer):
        return (builder.sitofp if stored.signed else builder.uitofp)(raw, target)
    return _resize(builder, raw, target)


def _narrow(builder: Any, value: Any, stored: Any, target: Any) -> Any:
    if stored not in (_FLOAT16, _BFLOAT16):
        return _resize(builder, value, target)
    value = _resize(builder, value, _of(ir.FloatType()))
    if stored == _FLOAT16:
        return builder.bitcast(builder.fptrunc(value, _of(ir.HalfType())), target)
    return _to_bfloat16(builder, value)


def _to_bfloat16(builder: Any, value: Any) -> Any:
    """Rounds to even in 16-bit lanes, which take half the registers. A NaN must be quiet, as arithmetic leaves it."""
    halves, result = builder.bitcast(value, ir.VectorType(_I16, 2 * LANES)), _of(_I16)

    def pick(vector: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(vector, vector, ir.Constant(_of(_I32), lanes))

    low, high = (pick(halves, [2 * lane + half for lane in _PACKED]) for half in (0, 1))
    tipped = builder.or_(low, builder.and_(high, _constant(_I16, 1)))
    carry = builder.zext(builder.icmp_unsigned(">", tipped, _constant(_I16, 0x8000)), result)
    # Only a NaN can carry into the sign, or out of it. The first call stops the one, and the second the other.
    nearest = _llvm(builder, "llvm.sadd.sat.{}", result, result, high, carry)
    return pick(_llvm(builder, "llvm.umax.{}", result, result, nearest, high), _PACKED)


def _copy_first(builder: Any, target: Any, source: Any, count: Any, itemsize: int) -> None:
    """Copies fewer than LANES values, in a move for each bit of `count`. Masked moves are slower without AVX-512."""
    for bit in range(LANES.bit_length() - 1):
        with builder.if_then(builder.trunc(builder.lshr(count, count.type(bit)), ir.IntType(1))):
            offset = builder.mul(builder.and_(count, count.type(-2 << bit)), count.type(itemsize))
            there, here = (cgutils.pointer_add(builder, end, offset) for end in (target, source))
            cgutils.raw_memcpy(builder, there, here, count.type(1 << bit), itemsize)


def _load_first(builder: Any, pointer: Any, count: Any, itemsize: int) -> Any:
    """Reads a whole vector, unless its unwanted lanes might lie in a page that is not mapped."""
    vector = pointer.type.pointee
    within = builder.and_(builder.ptrtoint(pointer, count.type), count.type(_PAGE - 1))
    safe = builder.icmp_signed("<=", within, count.type(_PAGE - LANES * itemsize))
    raw, room = (cgutils.alloca_once(builder, vector) for _ in range(2))
    with builder.if_else(builder.or_(safe, builder.icmp_signed(">=", count, count.type(LANES))), True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=1), raw)
        with part:
            _copy_first(builder, room, pointer, count, itemsize)
            builder.store(builder.load(room), raw)
    return builder.select(_first_lanes(builder, count), builder.load(raw), ir.Constant(vector, None))


def _store_first(builder: Any, pointer: Any, count: Any, itemsize: int, raw: Any) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, part):
        with whole:
            builder.store(raw, pointer, align=1)
        with part:
            _copy_first(builder, pointer, cgutils.alloca_once_value(builder, raw), count, itemsize)


@_intrinsic
def load(typing: Any, stored: Any, acc: Any, address: Any, index: Any, count: Any) -> Any:
    """`count` values (1 to LANES) from `index` on, as a vector of `acc`. The other lanes are zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _of(context.get_value_type(stored))
        pointer = _pointer(context, builder, stored, arguments[2], arguments[3], vector)
        raw = _load_first(builder, pointer, arguments[4], stored.bitwidth // 8)
        return _widen(builder, raw, stored, _of(context.get_value_type(acc)))

    return _VecType(acc)(stored, acc, types.int64, types.int64, types.int64), generate


@_intrinsic
def store(typing: Any, stored: Any, address: Any, index: Any, count: Any, vec: Any) -> Any:
    """Rounds the first `count` lanes to `stored`, and writes them from `index` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _of(context.get_value_type(stored))
        pointer = _pointer(context, builder, stored, arguments[1], arguments[2], vector)
        _store_first(
            builder, pointer, arguments[3], stored.bitwidth // 8, _narrow(builder, arguments[4], stored, vector)
        )
        return context.get_dummy_value()

    return types.none(stored, types.int64, types.int64, types.int64, vec), generate


@_intrinsic
def prefetch(typing: Any, stored: Any, address: Any, index: Any) -> Any:
    """Calls a vector into the cache. Any address will do, since this never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _pointer(context, builder, stored, arguments[1], arguments[2], ir.IntType(8))
        function = ir.FunctionType(ir.VoidType(), [start.type, _I32, _I32, _I32])
        for line in range(0, LANES * stored.bitwidth // 8, _CACHE_LINE):
            builder.call(
                cgutils.get_or_insert_function(builder.module, function, "llvm.prefetch.p0"),
                [builder.gep(start, [_I32(line)]), _I32(0), _I32(3), _I32(1)],  # to read, for long, as data
            )
        return context.get_dummy_value()

    return types.none(stored, types.int64, types.int64), generate


@_intrinsic
def read(typing: Any, stored: Any, address: Any, index: Any) -> Any:
    """One value, as a float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        raw = builder.load(
            _pointer(context, builder, stored, arguments[1], arguments[2], context.get_value_type(stored))
        )
        return builder.extract_element(_widen(builder, _spread(builder, raw), stored, _of(ir.DoubleType())), _I32(0))

    return types.float64(stored, types.int64, types.int64), generate


@_intrinsic
def write(typing: Any, stored: Any, address: Any, index: Any, value: Any) -> Any:
    """Writes one value as a float32 or float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _pointer(context, builder, stored, arguments[1], arguments[2], arguments[3].type))
        return context.get_dummy_value()

    return types.none(stored, types.int64, types.int64, stored), generate


@_intrinsic
def size_of(typing: Any, stored: Any) -> Any:
    return types.int64(stored), lambda context, *_: context.get_constant(types.int64, stored.bitwidth // 8)


@_intrinsic
def rounded(typing: Any, acc: Any, value: Any) -> Any:
    """The float64 nearest to `value` that an `acc` can hold."""
    return types.float64(acc, acc), lambda context, builder, _, arguments: context.cast(
        builder, arguments[1], acc, types.float64
    )


@_intrinsic
def splat(typing: Any, acc: Any, value: Any) -> Any:
    return _VecType(acc)(acc, acc), lambda context, builder, signature, arguments: _spread(builder, arguments[1])


@_intrinsic
def keep(typing: Any, vec: Any, count: Any) -> Any:
    """Zeroes the lanes from `count` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(_first_lanes(builder, arguments[1]), arguments[0], ir.Constant(arguments[0].type, None))

    return vec(vec, types.int64), generate


@_intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _llvm(builder, "llvm.fma.{}", arguments[0].type, arguments[0].type, *arguments)

    return a(a, a, a), generate


@_intrinsic
def magnitude(typing: Any, vec: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _llvm(builder, "llvm.fabs.{}", arguments[0].type, arguments[0].type, *arguments)

    return vec(vec), generate


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _lanewise(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    def typer(typing: Any, a: Any, b: Any) -> Any:
        return a(a, a), lambda context, builder, signature, arguments: combine(builder, *arguments)

    return _intrinsic(typer)


def _across_lanes(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Folds a vector in halves, to a float64."""

    def typer(typing: Any, vec: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = arguments[0]
            while half := value.type.count // 2:
                lanes = (
                    ir.Constant(ir.VectorType(_I32, half), list(range(start, start + half))) for start in (0, half)
                )
                value = combine(builder, *[builder.shuffle_vector(value, value, chosen) for chosen in lanes])
            return context.cast(builder, builder.extract_element(value, _I32(0)), vec.element, types.float64)

        return types.float64(vec), generate

    return _intrinsic(typer)


def _define_operator(symbol: Callable[..., Any], combine: Callable[[Any, Any, Any], Any]) -> None:
    operation = _lanewise(combine)
    overload(symbol)(lambda a, b: (lambda a, b: operation(a, b)) if isinstance(a, _VecType) and a == b else None)


larger = _lanewise(_larger)  # ignores a NaN in its second argument
largest = _across_lanes(_larger)
total = _across_lanes(ir.IRBuilder.fadd)
_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
