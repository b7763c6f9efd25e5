"""The ops whose statistics are spread through x: channel statistics, batch norm, and group norm with channels last."""

import math

import numpy as np

from normd.kernels.cpu.centring import (
    Centre,
    Frame,
    Span,
    averaged,
    centre_of,
    finite_limit,
    in_range,
    inverse_spread,
    scale_for,
    settle,
)
from normd.kernels.cpu.columns import column_sums, columns_for, describe, is_folded, new_terms, write_columns
from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.operands import (
    BIAS,
    FIRST,
    GROUPS,
    INNER,
    LAYER,
    MEAN,
    REPEATS,
    SECOND,
    SPREAD,
    UNITS,
    WEIGHT,
    Job,
    Shape,
    X,
    Y,
    read_any,
    scalar_of,
)
from normd.kernels.cpu.rows import write_run
from normd.kernels.cpu.simd import LANES, WITNESSES, Witness, read, rounded, size_of, write
from normd.wire.dtypes import Array

_FLOAT64 = WITNESSES["float64"]
_LONG_RUN = 2 * LANES
_SLACK = 16.0


@inlined
def _median_of_three(stored: Witness, span: Span) -> float:
    """A first guess at the mean, which an outlier seldom is."""
    a = read(stored, span.address, span.start + span.repeats // 4 * span.gap + span.inner // 4)
    b = read(stored, span.address, span.start + span.repeats // 2 * span.gap + span.inner // 2)
    c = read(stored, span.address, span.start + span.repeats * 3 // 4 * span.gap + span.inner * 3 // 4)
    return float(max(min(a, b), min(max(a, b), c)))


@called
def _group_moments(
    stored: Witness, x: int, start: int, repeats: int, groups: int, inner: int, by_columns: bool
) -> Array:
    """A row (shift, scale, low, var) for each group of a sample."""
    repeat, found = groups * inner, np.empty((groups, 4))
    for group in range(groups):
        found[group, 0] = _median_of_three(stored, Span(x, start + group * inner, repeats, repeat, inner))
    shifts = np.empty(columns_for(repeat) if by_columns else 0)
    for column in range(shifts.size):
        shifts[column] = found[column % repeat // inner, 0]
    sums = column_sums(stored, x, start, repeats * repeat, shifts) if by_columns else np.empty((2, 0))

    for group in range(groups):
        first = second = 0.0
        for base in range(group * inner, shifts.size, repeat):
            for column in range(base, base + inner):
                first, second = first + sums[0, column], second + sums[1, column]
        per_value = 1.0 / (repeats * inner)
        moments = averaged(Frame(found[group, 0], 1.0, 1.0, 1.0), (first, second, 0.0, 0.0, 0.0), per_value, True)
        # Below float64, a sum of zero means a constant: no square underflows.
        tame = in_range(_FLOAT64, second * per_value) or (second == 0 and size_of(stored) < 8)
        if not (by_columns and tame and moments.low * moments.low <= moments.var * _SLACK):
            span = Span(x, start + group * inner, repeats, repeat, inner)
            moments = settle(stored, _FLOAT64, span, None, found[group, 0], True, _SLACK)
        found[group, 0], found[group, 1] = moments.frame.shift, moments.frame.scale
        found[group, 2], found[group, 3] = moments.low, moments.var
    return found


def channel_moments(stored: Witness, table: Array, shape: Shape) -> None:
    for job in table:
        found = _group_moments(stored, job[X], 0, job[UNITS], shape[GROUPS], shape[INNER], shape[INNER] < _LONG_RUN)
        for channel in range(shape[GROUPS]):
            shift, scale, low, var = found[channel, 0], found[channel, 1], found[channel, 2], found[channel, 3]
            mean = shift + low
            taken = mean - shift
            write(_FLOAT64, job[MEAN], channel, mean / scale)
            write(_FLOAT64, job[FIRST], channel, ((shift - (mean - taken)) + (low - taken)) / scale)
            write(_FLOAT64, job[SPREAD], channel, var / scale / scale)
            write(_FLOAT64, job[SECOND], channel, math.sqrt(var) / scale)


@inlined
def _fitted(acc: Witness, wide: Centre, bounded: bool) -> Centre:
    """A float64 centre in terms that `acc` can hold, scaled so that neither x − mean nor the gain leaves its range."""
    size = max(abs(wide.shift), 1 / wide.gain)
    scale = 1.0 if in_range(acc, size * size) or wide.scale != 1 else scale_for(acc, size)
    shift, gain = rounded(acc, (wide.shift + wide.low) * scale), wide.gain / scale
    gain = finite_limit(acc) if gain > finite_limit(acc) and bounded else gain
    return Centre(wide.scale * scale, shift, (wide.shift * scale - shift) + wide.low * scale, gain)


@inlined
def _given(job: Job, shape: Shape, slot: int, channel: int, otherwise: float) -> float:
    return read_any(shape[slot], job[slot], channel) if job[slot] else otherwise


def normalize_groups_last(stored: Witness, acc: Witness, table: Array, shape: Shape) -> None:
    repeats, groups, inner = shape[REPEATS], shape[GROUPS], shape[INNER]
    size, terms = repeats * groups * inner, new_terms(acc, groups * inner)
    for job in table:
        eps = scalar_of(job)
        for start in range(0, job[UNITS] * size, size):
            found = _group_moments(stored, job[X], start, repeats, groups, inner, True)
            for group in range(groups):
                frame = Frame(found[group, 0], found[group, 1], 1.0, 1.0)
                spread = averaged(frame, (0.0, found[group, 3], 0.0, 0.0, 0.0), 1.0, False)
                root, outer = inverse_spread(spread, LAYER, eps, repeats * inner)
                centre = _fitted(acc, centre_of(_FLOAT64, frame, found[group, 2], root, outer, eps), eps > 0)
                for channel in range(group * inner, (group + 1) * inner):
                    describe(
                        acc,
                        terms,
                        channel,
                        centre,
                        _given(job, shape, WEIGHT, channel, 1.0),
                        _given(job, shape, BIAS, channel, 0.0),
                    )
            write_columns(stored, stored, acc, job[X], job[Y], start, size, terms, groups * inner)


def normalize_given(stored: Witness, out: Witness, acc: Witness, table: Array, shape: Shape) -> None:
    channels, plane = shape[GROUPS], shape[INNER]
    copies = plane if plane < _LONG_RUN else 1
    terms = new_terms(acc, channels * copies)
    for job in table:
        x, y, eps = job[X], job[Y], scalar_of(job)
        for channel in range(channels):
            mean, var = read_any(shape[MEAN], job[MEAN], channel), read_any(shape[SPREAD], job[SPREAD], channel)
            rstd = 1 / math.sqrt(var + eps) if var + eps < math.inf else 0.5 / math.sqrt(var / 4 + eps / 4)
            centre = _fitted(acc, Centre(1.0, mean, 0.0, rstd), var + eps > 0)
            weight, bias = _given(job, shape, WEIGHT, channel, 1.0), _given(job, shape, BIAS, channel, 0.0)
            for place in range(channel * copies, (channel + 1) * copies):
                describe(acc, terms, place, centre, weight, bias)
        if plane < _LONG_RUN:
            write_columns(stored, out, acc, x, y, 0, job[UNITS] * channels * plane, terms, channels * plane)
            continue
        for row in range(job[UNITS] * channels):
            at = row % channels
            shift, weight, bias = -terms[1, at], terms[4, at], terms[5, at]
            if is_folded(terms, at):  # the same arithmetic, with constants that the compiler drops
                write_run(stored, out, acc, x, y, row * plane, plane, Centre(1.0, shift, 0.0, 1.0), 0, 0, weight, bias)
            else:
                centre = Centre(terms[0, at], shift, terms[2, at], terms[3, at])
                write_run(stored, out, acc, x, y, row * plane, plane, centre, 0, 0, weight, bias)
