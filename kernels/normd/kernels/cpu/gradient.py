"""The backward ops: dx, dweight and dbias from one trip of each row through the cache."""

import math

import numpy as np

from normd.kernels.cpu.centring import (
    Centre,
    Frame,
    Moments,
    Span,
    centre_of,
    exponent_limit,
    finite_limit,
    inverse_spread,
    normalized,
    scaled_gradient,
    settle_row,
)
from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.operands import (
    FIRST,
    INNER,
    LAYER,
    MEAN,
    NORM,
    OTHER,
    SECOND,
    SPREAD,
    UNITS,
    WEIGHT,
    Shape,
    X,
    Y,
    keep_alive,
    read_any,
    room_to_widen,
    scalar_of,
    widened,
)
from normd.kernels.cpu.simd import AHEAD, LANES, WITNESSES, Witness, fma, load, prefetch, rounded, size_of, splat, store
from normd.wire.dtypes import Array

_FLOAT64 = WITNESSES["float64"]
_MOST_ROWS = 128  # in one `acc` sum of dweight: their roundings must stay within the promise


@called
def _split_factor(acc: Witness, frame: Frame, root: float, outer: float) -> tuple[float, float]:
    """rstd / (dy_scale·w_scale), as two factors that are both in range."""
    fraction, exponent = math.frexp(root)
    exponent += math.frexp(outer)[1] - math.frexp(frame.dy_scale)[1] - math.frexp(frame.w_scale)[1] + 1
    exponent = min(max(exponent, -2 * exponent_limit(acc)), 2 * exponent_limit(acc))
    return math.ldexp(fraction, exponent // 2), math.ldexp(1.0, exponent - exponent // 2)


@inlined
def _write_vector(
    stored: Witness,
    acc: Witness,
    addresses: tuple[int, int, int, int, int, int],
    at: int,
    index: int,
    count: int,
    moments: Moments,
    centre: Centre,
    factors: tuple[float, float],
) -> None:
    x, dys, weight, dx, dweight, dbias = addresses
    dy, value = (
        load(stored, acc, dys, at + index, count),
        normalized(acc, centre, load(stored, acc, x, at + index, count)),
    )
    g = scaled_gradient(acc, moments.frame, dy, weight, index, count) - splat(acc, moments.g_mean)
    across = fma(value, splat(acc, -moments.covariance * centre.gain), g)
    store(stored, dx, at + index, count, across * splat(acc, factors[0]) * splat(acc, factors[1]))
    store(acc, dweight, index, count, fma(dy, value, load(acc, acc, dweight, index, count)))
    if dbias:
        store(acc, dbias, index, count, dy + load(acc, acc, dbias, index, count))


@called
def _carry(acc: Witness, recent: int, totals: Array, last: bool) -> None:
    """Moves the recent rows' sums into `totals`, or if they are the `last`, `totals` into them."""
    address = totals.ctypes.data
    for index in range(0, totals.size if recent else 0, LANES):
        count = min(totals.size - index, LANES)
        both = load(acc, _FLOAT64, recent, index, count) + load(_FLOAT64, _FLOAT64, address, index, count)
        store(_FLOAT64, address, index, count, both)
        store(acc, recent, index, count, both if last else splat(_FLOAT64, 0.0))


@called
def _clear(acc: Witness, address: int, length: int) -> None:
    for index in range(0, length if address else 0, LANES):
        store(acc, address, index, min(length - index, LANES), splat(acc, 0.0))


def row_gradients(stored: Witness, acc: Witness, table: Array, shape: Shape) -> None:
    norm, width = shape[NORM], shape[INNER]
    weight_room = room_to_widen(acc, shape, WEIGHT)
    for job in table:
        weight, rows, eps = widened(acc, job, shape, WEIGHT, weight_room), job[UNITS], scalar_of(job)
        x, dy, means, rstds, dweight, dbias = job[X], job[OTHER], job[MEAN], job[SPREAD], job[FIRST], job[SECOND]
        dx = job[Y]
        addresses = (x, dy, weight, dx, dweight, dbias)
        totals = np.zeros((2, width if rows > _MOST_ROWS else 0))
        _clear(acc, dweight, width)
        _clear(acc, dbias, width)
        for row in range(rows):
            at = row * width
            guess = rounded(acc, read_any(shape[MEAN], means, row)) if means else 0.0
            guess = guess if math.isfinite(guess) else 0.0
            moments = settle_row(stored, acc, Span(x, at, 1, 0, width), (dy, weight), guess, norm == LAYER, 1.0)
            root, outer = read_any(shape[SPREAD], rstds, row) if rstds else 0.0, 1.0
            if not 0 < root <= finite_limit(acc):
                root, outer = inverse_spread(moments, norm, eps, width)
            frame = moments.frame
            centre, factors = centre_of(acc, frame, moments.low, root, outer, eps), (root, 1.0)
            index = 0
            if frame.scale == frame.dy_scale == frame.w_scale == 1 and (size_of(acc) == 8 or 1e-30 < root < 1e30):
                # With constants for the scales, the compiler drops them.
                plain = Moments(Frame(frame.shift, 1.0, 1.0, 1.0), *moments[1:])
                unscaled = Centre(1.0, centre.shift, centre.low, centre.gain)
                while index + LANES <= width:
                    prefetch(stored, x, at + index + max(width, AHEAD))
                    prefetch(stored, dy, at + index + max(width, AHEAD))
                    prefetch(stored, dx, at + index + AHEAD)
                    _write_vector(stored, acc, addresses, at, index, LANES, plain, unscaled, factors)
                    index += LANES
            else:
                factors = _split_factor(acc, frame, root, outer)
            while index < width:
                _write_vector(stored, acc, addresses, at, index, min(width - index, LANES), moments, centre, factors)
                index += LANES
            if (row + 1) % _MOST_ROWS == 0 or row + 1 == rows:
                _carry(acc, dweight, totals[0], row + 1 == rows)
                _carry(acc, dbias, totals[1], row + 1 == rows)
    keep_alive(weight_room)
