"""Short runs, as in channels-last data. A sample is seen as a matrix whose rows are whole repeats and, where the repeat
is short, whole vectors too. So a lane that walks down the matrix stays with one channel, whatever their number.
"""

import math

import numpy as np

from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.simd import LANES, WITNESSES, Witness, fma, load, splat, store
from normd.wire.dtypes import Array

_FLOAT64 = WITNESSES["float64"]
_ROWS = 16  # that are summed in registers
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
        bottom = min(top + _ROWS * columns, size)
        for column in range(0, columns, LANES):
            count = min(columns - column, LANES)
            shift = load(_FLOAT64, _FLOAT64, shifts.ctypes.data, column, count)
            first = second = splat(_FLOAT64, 0.0)
            at = top + column
            # Lanes past the last column hold the next row's values, and are not stored.
            while at + LANES <= bottom:
                d = load(stored, _FLOAT64, x, start + at, LANES) - shift
                first, second, at = first + d, fma(d, d, second), at + columns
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
def _write_vector(
    stored: Witness, out: Witness, acc: Witness, x: int, y: int, at: int, count: int, terms: int, column: int
) -> None:
    index = column * 6
    deviation = fma(
        load(stored, acc, x, at, count),
        load(acc, acc, terms, index, LANES),
        load(acc, acc, terms, index + LANES, LANES),
    )
    value = (deviation - load(acc, acc, terms, index + 2 * LANES, LANES)) * load(
        acc, acc, terms, index + 3 * LANES, LANES
    )
    w, b = load(acc, acc, terms, index + 4 * LANES, LANES), load(acc, acc, terms, index + 5 * LANES, LANES)
    store(out, y, at, count, fma(value, w, b))


@called
def write_columns(
    stored: Witness, out: Witness, acc: Witness, x: int, y: int, start: int, size: int, places: Array
) -> None:
    """Normalizes a sample. `places` has a row (scale, shift, low, gain, weight, bias) for each place in a repeat."""
    columns = columns_for(len(places))
    terms = np.zeros(((columns + LANES - 1) // LANES, 6, LANES), type(acc))
    for column in range(min(columns, size)):
        for term in range(6):
            value = places[column % len(places), term]
            terms[column // LANES, term, column % LANES] = -value if term == 1 else value
    for top in range(start, start + size, columns):
        length, column = min(columns, start + size - top), 0
        while column + LANES <= length:
            _write_vector(stored, out, acc, x, y, top + column, LANES, terms.ctypes.data, column)
            column += LANES
        if column < length:
            _write_vector(stored, out, acc, x, y, top + column, length - column, terms.ctypes.data, column)
