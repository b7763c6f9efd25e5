"""The forward ops on contiguous rows, which stay in the cache between the passes."""

from normd.kernels.cpu.centring import Centre, Span, centre_of, inverse_spread, normalized, settle_row
from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.operands import (
    BIAS,
    FIRST,
    GROUPS,
    INNER,
    LAYER,
    MEAN,
    NORM,
    OTHER,
    PERIOD,
    RUN,
    SPREAD,
    UNITS,
    WEIGHT,
    Shape,
    X,
    Y,
    keep_alive,
    room_to_widen,
    scalar_of,
    widened,
)
from normd.kernels.cpu.simd import AHEAD, LANES, Vec, Witness, fma, load, prefetch, read, size_of, splat, store, write
from normd.wire.dtypes import Array


@inlined
def _affine(acc: Witness, values: int, index: int, count: int, otherwise: float) -> Vec:
    return load(acc, acc, values, index, count) if values else splat(acc, otherwise)


@inlined
def write_run(
    stored: Witness,
    out: Witness,
    acc: Witness,
    x: int,
    y: int,
    at: int,
    length: int,
    centre: Centre,
    weights: int,
    biases: int,
    weight: float,
    bias: float,
) -> None:
    """Normalizes `length` values.

    Each has its own weight if `weights` is an address, or else `weight`; so too the bias.
    """
    index = 0
    while index + LANES <= length:
        prefetch(stored, x, at + index + max(length, AHEAD))  # the next row, which the sums then need not wait for
        prefetch(out, y, at + index + AHEAD)
        value = normalized(acc, centre, load(stored, acc, x, at + index, LANES))
        w, b = _affine(acc, weights, index, LANES, weight), _affine(acc, biases, index, LANES, bias)
        store(out, y, at + index, LANES, fma(value, w, b))
        index += LANES
    count = length - index
    if count:
        value = normalized(acc, centre, load(stored, acc, x, at + index, count))
        w, b = _affine(acc, weights, index, count, weight), _affine(acc, biases, index, count, bias)
        store(out, y, at + index, count, fma(value, w, b))


@inlined
def _add(stored: Witness, acc: Witness, x: int, residual: int, sums: int, start: int, stop: int) -> None:
    count = (stop - start) % LANES
    last = stop - count
    for at in range(start, last, LANES):
        store(stored, sums, at, LANES, load(stored, acc, x, at, LANES) + load(stored, acc, residual, at, LANES))
    if count:
        store(stored, sums, last, count, load(stored, acc, x, last, count) + load(stored, acc, residual, last, count))


@called
def _write_row(
    stored: Witness,
    acc: Witness,
    x: int,
    y: int,
    at: int,
    stop: int,
    centre: Centre,
    affine: tuple[int, int, int, int],
    index: int,
) -> int:
    """`index` is that of the row's first weight. Returns the next row's, since it runs on through a sample's groups."""
    weights, biases, run, period = affine
    while at < stop:
        ws = bs = 0
        w, b = 1.0, 0.0
        if run == 1:
            length = min(stop - at, period - index)
            ws, bs = weights and weights + index * size_of(acc), biases and biases + index * size_of(acc)
            index += length
        else:
            length = run
            w, b = read(acc, weights, index) if weights else w, read(acc, biases, index) if biases else b
            index += 1
        write_run(stored, stored, acc, x, y, at, length, centre, ws, bs, w, b)
        at, index = at + length, index if index < period else 0
    return index


def normalize_rows(stored: Witness, acc: Witness, table: Array, shape: Shape) -> None:
    norm, width = shape[NORM], shape[INNER]
    weight_room, bias_room = room_to_widen(acc, shape, WEIGHT), room_to_widen(acc, shape, BIAS)
    for job in table:
        weights, biases = widened(acc, job, shape, WEIGHT, weight_room), widened(acc, job, shape, BIAS, bias_room)
        given, residual, y, means, rstds, eps = job[X], job[OTHER], job[Y], job[MEAN], job[SPREAD], scalar_of(job)
        x, affine, index = job[FIRST] if residual else given, (weights, biases, shape[RUN], shape[PERIOD]), 0
        elementwise = shape[RUN] == 1 and shape[PERIOD] == width
        only_scales = norm != LAYER and not (weights or biases)
        for row in range(job[UNITS] * shape[GROUPS]):
            at = row * width
            if residual:
                _add(stored, acc, given, residual, x, at, at + width)
            if norm == LAYER:
                moments = settle_row(stored, acc, Span(x, at, 1, 0, width), None, 0.0, True, 1.0)
            else:  # apart, so that the compiler drops the mean's sum
                moments = settle_row(stored, acc, Span(x, at, 1, 0, width), None, 0.0, False, 1.0)
            root, outer = inverse_spread(moments, norm, eps, width)
            centre = centre_of(acc, moments.frame, moments.low, root, outer, eps)
            if means:
                write(acc, means, row, (moments.frame.shift + moments.low) / moments.frame.scale)
            if rstds:
                write(acc, rstds, row, root * outer)
            if only_scales and centre.scale == 1:
                # The same arithmetic, with constants that let the compiler drop the centring.
                write_run(stored, stored, acc, x, y, at, width, Centre(1.0, 0.0, 0.0, centre.gain), 0, 0, 1.0, 0.0)
            elif elementwise:
                write_run(stored, stored, acc, x, y, at, width, centre, weights, biases, 1.0, 0.0)
            else:
                index = _write_row(stored, acc, x, y, at, at + width, centre, affine, index)
    keep_alive(weight_room)
    keep_alive(bias_room)


def row_moments(stored: Witness, acc: Witness, table: Array, shape: Shape) -> None:
    width = shape[INNER]
    for job in table:
        x, means, variances, correction = job[X], job[MEAN], job[SPREAD], width / (width - scalar_of(job))
        for row in range(job[UNITS]):
            frame, low, var, _, _ = settle_row(stored, acc, Span(x, row * width, 1, 0, width), None, 0.0, True, 4.0)
            mean, var = frame.shift + low, var * correction
            if frame.scale != 1:
                mean, var = mean / frame.scale, var / frame.scale / frame.scale
            write(acc, means, row, mean)
            write(acc, variances, row, var)
