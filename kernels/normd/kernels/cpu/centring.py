"""From values to their mean and spread, accurately at any mean and magnitude. docs/numerics.md gives the reasons.

`stored` is the witness of x's dtype, and `acc` that of the vectors' arithmetic. Scalars are float64.
"""

import math
from typing import NamedTuple

from normd.kernels.cpu.jit import called, inlined
from normd.kernels.cpu.operands import L2
from normd.kernels.cpu.simd import (
    LANES,
    Vec,
    Witness,
    fma,
    keep,
    larger,
    largest,
    load,
    magnitude,
    rounded,
    size_of,
    splat,
    total,
)

_BLOCK = 32 * LANES  # values that are summed in `acc`
_BATCH = 256  # blocks in one float64 sum

type Sums = tuple[float, float, float, float, float]  # of d, d², g, g·d and |g|
type _VecSums = tuple[Vec, Vec, Vec, Vec, Vec]
type Upstream = tuple[int, int] | None  # in a gradient, the addresses of dy and of the widened weight (or 0)


class Span(NamedTuple):
    """The values of one statistic: `repeats` runs of `inner`, each `gap` after the last."""

    address: int
    start: int
    repeats: int
    gap: int
    inner: int


class Frame(NamedTuple):
    """The terms in which sums are taken: d = x·scale − shift and, in a gradient, g = dy·dy_scale·w·w_scale."""

    shift: float
    scale: float
    dy_scale: float
    w_scale: float


class Moments(NamedTuple):
    """Averages in a frame: the mean is (shift + low) / scale."""

    frame: Frame
    low: float
    var: float
    g_mean: float
    covariance: float


class Centre(NamedTuple):
    """x̂ = ((x·scale − shift) − low)·gain"""

    scale: float
    shift: float
    low: float
    gain: float


@inlined
def exponent_limit(acc: Witness) -> int:
    return 126 if size_of(acc) == 4 else 1022


@inlined
def finite_limit(acc: Witness) -> float:
    return 3.4028234663852886e38 if size_of(acc) == 4 else 1.7976931348623157e308


@inlined
def in_range(acc: Witness, squares: float) -> bool:
    """Whether sums of squares of this size neither overflow nor lose digits to underflow."""
    return 2.0**-80 <= squares <= 2.0**80 if size_of(acc) == 4 else 2.0**-800 <= squares <= 2.0**800


@called
def scale_for(acc: Witness, size: float) -> float:
    """The power of two that brings a magnitude near 1."""
    if not 0 < size < math.inf:
        return 1.0
    return math.ldexp(1.0, min(max(1 - math.frexp(size)[1], -exponent_limit(acc)), exponent_limit(acc)))


@inlined
def scaled_gradient(acc: Witness, frame: Frame, dy: Vec, weight: int, index: int, count: int) -> Vec:
    w = load(acc, acc, weight, index, count) if weight else splat(acc, 1.0)
    return (dy * splat(acc, frame.dy_scale)) * (w * splat(acc, frame.w_scale))


@inlined
def _add_vector(
    stored: Witness,
    acc: Witness,
    x: int,
    upstream: Upstream,
    frame: Frame,
    at: int,
    index: int,
    count: int,
    sums: _VecSums,
) -> _VecSums:
    d = keep(fma(load(stored, acc, x, at + index, count), splat(acc, frame.scale), splat(acc, -frame.shift)), count)
    if upstream is None:
        return sums[0] + d, fma(d, d, sums[1]), sums[2], sums[3], sums[4]
    g = scaled_gradient(acc, frame, load(stored, acc, upstream[0], at + index, count), upstream[1], index, count)
    return sums[0] + d, fma(d, d, sums[1]), sums[2] + g, fma(g, d, sums[3]), sums[4] + magnitude(g)


@inlined
def _plus(a: Sums, b: Sums) -> Sums:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4]


@inlined
def _sum_block(
    stored: Witness, acc: Witness, x: int, upstream: Upstream, frame: Frame, at: int, index: int, stop: int
) -> Sums:
    zero = splat(acc, 0.0)
    even = odd = (zero, zero, zero, zero, zero)
    # A second set of sums hides the additions' latency, where AVX2 has the registers for it.
    while upstream is None and size_of(acc) == 4 and index + 2 * LANES <= stop:
        even = _add_vector(stored, acc, x, upstream, frame, at, index, LANES, even)
        odd = _add_vector(stored, acc, x, upstream, frame, at, index + LANES, LANES, odd)
        index += 2 * LANES
    while index + LANES <= stop:
        even = _add_vector(stored, acc, x, upstream, frame, at, index, LANES, even)
        index += LANES
    if index < stop:
        odd = _add_vector(stored, acc, x, upstream, frame, at, index, stop - index, odd)
    both = _plus(even, odd)
    return total(both[0]), total(both[1]), total(both[2]), total(both[3]), total(both[4])


@inlined
def _sum(stored: Witness, acc: Witness, span: Span, upstream: Upstream, frame: Frame) -> Sums:
    if span.repeats == 1 and span.inner <= _BLOCK:
        return _sum_block(stored, acc, span.address, upstream, frame, span.start, 0, span.inner)
    sums = batch = nothing = (0.0, 0.0, 0.0, 0.0, 0.0)
    blocks = 0
    for repeat in range(span.repeats):
        for index in range(0, span.inner, _BLOCK):
            at, stop = span.start + repeat * span.gap, min(index + _BLOCK, span.inner)
            batch, blocks = (
                _plus(batch, _sum_block(stored, acc, span.address, upstream, frame, at, index, stop)),
                blocks + 1,
            )
            if blocks == _BATCH:
                sums, batch, blocks = _plus(sums, batch), nothing, 0
    return _plus(sums, batch)


@called
def _rescaled(stored: Witness, acc: Witness, span: Span, upstream: Upstream, shift: float) -> Frame:
    xs = dys = ws = splat(acc, 0.0)
    for repeat in range(span.repeats):
        for index in range(0, span.inner, LANES):
            at, count = span.start + repeat * span.gap + index, min(span.inner - index, LANES)
            xs = larger(xs, magnitude(load(stored, acc, span.address, at, count)))
            if upstream is not None:
                dys = larger(dys, magnitude(load(stored, acc, upstream[0], at, count)))
                if upstream[1]:
                    ws = larger(ws, magnitude(load(acc, acc, upstream[1], index, count)))
    scale = scale_for(acc, largest(xs))
    shift = rounded(acc, shift * scale) if abs(shift) <= largest(xs) else 0.0
    return Frame(shift, scale, scale_for(acc, largest(dys)), scale_for(acc, largest(ws)))


@inlined
def averaged(frame: Frame, sums: Sums, per_value: float, centred: bool) -> Moments:
    low, g_mean = (sums[0] * per_value, sums[2] * per_value) if centred else (0.0, 0.0)
    var = sums[1] * per_value - low * low
    return Moments(frame, low, 0.0 if var < 0 else var, g_mean, sums[3] * per_value - low * g_mean)


@inlined
def _is_tame(acc: Witness, sums: Sums, per_value: float, upstream: Upstream) -> bool:
    return in_range(acc, sums[1] * per_value) and (upstream is None or in_range(acc, (sums[4] * per_value) ** 2))


@called
def settle(
    stored: Witness, acc: Witness, span: Span, upstream: Upstream, shift: float, centred: bool, slack: float
) -> Moments:
    """Sums over a span until the frame suits it. Most need one sweep.

    If the sums are out of range, it rescales, once. If the shift is so far from the mean that the variance would cancel
    (low² > slack·var), it moves the shift there.
    """
    frame, per_value = Frame(shift, 1.0, 1.0, 1.0), 1.0 / (span.repeats * span.inner)
    rescaled, moves = False, 0
    while True:
        sums = _sum(stored, acc, span, upstream, frame)
        moments = averaged(frame, sums, per_value, centred)
        if not rescaled and not _is_tame(acc, sums, per_value, upstream):
            frame, rescaled, moves = _rescaled(stored, acc, span, upstream, frame.shift), True, 0
        elif moves < 3 and moments.low * moments.low > moments.var * slack:
            frame = Frame(rounded(acc, frame.shift + moments.low), frame.scale, frame.dy_scale, frame.w_scale)
            moves += 1
        else:
            return moments


@inlined
def settle_row(
    stored: Witness, acc: Witness, span: Span, upstream: Upstream, shift: float, centred: bool, slack: float
) -> Moments:
    """`settle`, with its first sweep in line, where the compiler drops the scales."""
    frame, per_value = Frame(shift, 1.0, 1.0, 1.0), 1.0 / span.inner
    sums = _sum(stored, acc, span, upstream, frame)
    moments = averaged(frame, sums, per_value, centred)
    if _is_tame(acc, sums, per_value, upstream):
        if moments.low * moments.low <= moments.var * slack:
            return moments
        shift = rounded(acc, shift + moments.low)
    return settle(stored, acc, span, upstream, shift, centred, slack)


@inlined
def inverse_spread(moments: Moments, norm: int, eps: float, values: int) -> tuple[float, float]:
    """rstd as two factors, since their product may be out of range. The second is a power of two."""
    scale = moments.frame.scale
    var = moments.var * values if norm == L2 else moments.var
    floor = (eps * scale) ** 2 if norm == L2 else eps * scale * scale
    # Scaled, eps may be out of range, but only where it or the variance does not matter.
    if var == 0 or floor > var * 2.0**100:
        return 1 / (eps if norm == L2 else math.sqrt(eps)), 1.0
    return 1 / math.sqrt(var + floor if norm != L2 else floor if floor > var else var), scale


@inlined
def centre_of(acc: Witness, frame: Frame, low: float, root: float, outer: float, eps: float) -> Centre:
    gain = root if outer == frame.scale else root * (outer / frame.scale)
    return Centre(frame.scale, frame.shift, low, finite_limit(acc) if gain > finite_limit(acc) and eps > 0 else gain)


@inlined
def normalized(acc: Witness, centre: Centre, x: Vec) -> Vec:
    deviation = fma(x, splat(acc, centre.scale), splat(acc, -centre.shift))
    return (deviation - splat(acc, centre.low)) * splat(acc, centre.gain)
