"""Short runs, as in channels-last data. A sample is seen as a matrix whose rows are whole repeats and, where the repeat
is short, whole vectors too. So a lane that walks down the matrix stays with one channel, whatever their number.

The processor does not foresee such a walk, so each band of rows prefetches the next, in the order of memory.
"""

import math

import numpy as np

from normd.kernels.cpu.centring import Centre, in_range
from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.simd import LANES, WITNESSES, Vec, Witness, fma, load, prefetch, splat, store
from normd.wire.dtypes import Array

_FLOAT64 = WITNESSES["float64"]
_ROWS = 16  # that are summed in registers
_WRITTEN_ROWS = 8
_BATCH = 64 * _ROWS  # rows in one sum; a float64 input cannot afford the roundings of many more


@inlined
def columns_for(repeat: int) -> int:
    return repeat if repeat >= 16 * LANES else repeat * LANES // math.gcd(repeat, LANES)


@called
def column_sums(stored: Witness, x: int, start: int, size: int, shifts: Array) -> Array:
    """The sums of d and d² down each column, where d is a value less its column's shift."""
    columns = shifts.size
    sums, batch = np.zeros((2, columns)), np.zeros((2, columns))
    firsts, seconds = np.int64(batch.ctypes.data), np.int64(batch.ctypes.data) + 8 * columns
    for top in range(0, size, _ROWS * columns):
        bottom = ahead = min(top + _ROWS * columns, size)
        for column in range(0, columns, LANES):
            count = min(columns - column, LANES)
            shift = load(_FLOAT64, _FLOAT64, shifts.ctypes.data, column, count)
            first = second = splat(_FLOAT64, 0.0)
            at = top + column
            # Lanes past the last column hold the next row's values, and are not stored.
            while at + LANES <= bottom:
                prefetch(stored, x, start + ahead)
                d = load(stored, _FLOAT64, x, start + at, LANES) - shift
                first, second, at, ahead = first + d, fma(d, d, second), at + columns, ahead + LANES
            if at < bottom:
                rest = bottom - at
                d = load(stored, _FLOAT64, x, start + at, rest) - load(
                    _FLOAT64, _FLOAT64, shifts.ctypes.data, column, min(rest, count)
                )
                first, second = first + d, fma(d, d, second)
            store(_FLOAT64, firsts, column, count, first + load(_FLOAT64, _FLOAT64, firsts, column, count))
            store(_FLOAT64, seconds, column, count, second + load(_FLOAT64, _FLOAT64, seconds, column, count))
        if bottom == size or bottom % (_BATCH * columns) == 0:
            for column in range(columns):
                sums[0, column] += batch[0, column]
                sums[1, column] += batch[1, column]
                batch[0, column] = batch[1, column] = 0.0
    return sums


@inlined
def new_terms(acc: Witness, repeat: int) -> Array:
    """A row each for scale, −shift, low, gain, weight and bias, which `describe` fills for each place in a repeat."""
    return np.zeros((6, columns_for(repeat) + LANES), type(acc))


@inlined
def describe(acc: Witness, terms: Array, place: int, centre: Centre, weight: float, bias: float) -> None:
    """Folds `low` and the gain into the weight and bias, where they stay in range.

    The shift must be the `acc` nearest the mean. No x is nearer, so the bias gains no more than x̂·weight.
    """
    slope = centre.gain * weight
    if centre.scale == 1 and (weight == 0 or in_range(acc, slope * slope)):
        centre, weight, bias = Centre(1.0, centre.shift, 0.0, 1.0), slope, bias - centre.low * slope
    terms[0, place], terms[1, place], terms[2, place] = centre.scale, -centre.shift, centre.low
    terms[3, place], terms[4, place], terms[5, place] = centre.gain, weight, bias


@inlined
def is_folded(terms: Array, place: int) -> bool:
    """Whether y = (x − shift)·weight + bias."""
    return bool((terms[0, place] == 1) & (terms[2, place] == 0) & (terms[3, place] == 1))


@inlined
def _write_vector(
    stored: Witness, out: Witness, acc: Witness, x: int, y: int, at: int, count: int, terms: tuple[Vec, ...]
) -> None:
    value = (fma(load(stored, acc, x, at, count), terms[0], terms[1]) - terms[2]) * terms[3]
    store(out, y, at, count, fma(value, terms[4], terms[5]))


@inlined
def _write_bands(
    stored: Witness,
    out: Witness,
    acc: Witness,
    x: int,
    y: int,
    start: int,
    size: int,
    terms: Array,
    columns: int,
    folded: bool,
) -> None:
    pitch, address = terms.shape[1], terms.ctypes.data
    for top in range(start, start + size, _WRITTEN_ROWS * columns):
        bottom = ahead = min(top + _WRITTEN_ROWS * columns, start + size)
        for column in range(0, columns, LANES):
            held = (
                splat(acc, 1.0) if folded else load(acc, acc, address, column, LANES),
                load(acc, acc, address, column + pitch, LANES),
                splat(acc, 0.0) if folded else load(acc, acc, address, column + 2 * pitch, LANES),
                splat(acc, 1.0) if folded else load(acc, acc, address, column + 3 * pitch, LANES),
                load(acc, acc, address, column + 4 * pitch, LANES),
                load(acc, acc, address, column + 5 * pitch, LANES),
            )
            at = top + column
            while column + LANES <= columns and at + LANES <= bottom:
                prefetch(stored, x, ahead)
                prefetch(out, y, ahead)
                _write_vector(stored, out, acc, x, y, at, LANES, held)
                at, ahead = at + columns, ahead + LANES
            while at < bottom:
                _write_vector(stored, out, acc, x, y, at, min(columns - column, bottom - at), held)
                at += columns


@called
def write_columns(
    stored: Witness, out: Witness, acc: Witness, x: int, y: int, start: int, size: int, terms: Array, repeat: int
) -> None:
    """Normalizes a sample, a few rows of the matrix at a time, so that a column's terms stay in registers."""
    columns = columns_for(repeat)
    for term in range(6):
        for column in range(repeat, columns):
            terms[term, column] = terms[term, column - repeat]
    folded = True
    for place in range(repeat):
        folded &= is_folded(terms, place)
    if folded:  # the same arithmetic, with constants that the compiler drops
        _write_bands(stored, out, acc, x, y, start, size, terms, columns, True)
    else:
        _write_bands(stored, out, acc, x, y, start, size, terms, columns, False)
