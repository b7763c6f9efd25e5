"""The ops in plain NumPy at a higher precision, and the promised bounds on an answer's error.

It imports nothing of normd.
"""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype("int8"), np.dtype("uint8"), np.dtype("int32")]


def exact(array, like=None):
    """As float64, or with more range and digits if `like` is float64 or an integer itself."""
    array = np.asarray(array)
    precise = tolerance(array if like is None else like) < 1e-5
    return array.astype(np.float64).astype(np.longdouble if precise else np.float64)


def tolerance(x):
    return 1e-12 if x.dtype.name == "float64" or x.dtype.kind in "iu" else 1e-5


def statistic_dtype(x):
    return np.dtype("float64" if tolerance(x) < 1e-5 else "float32")


def assert_within(name, got, want, bound, dtype):
    """`got` is `want` within `bound`, plus one unit in the last place of a half. Beyond its range, it is infinite."""
    assert got.dtype == dtype, name
    assert got.shape == want.shape, name
    info = ml_dtypes.finfo(dtype)
    got = got.astype(np.float64).astype(want.dtype)
    with np.errstate(all="ignore"):
        bound = bound + float(info.smallest_subnormal) + (float(info.eps) * abs(want) if dtype.itemsize == 2 else 0)
        good = (abs(got - want) <= bound) | (np.isnan(want) & np.isnan(got)) | (got == want)
        good |= np.isinf(got) & (want * np.sign(got) + bound > float(info.max))
    if not good.all():
        at = np.unravel_index(np.argmin(good), good.shape)
        limit = np.broadcast_to(bound, good.shape)[at]
        raise AssertionError(
            f"{name}{list(map(int, at))} is {got[at]}, not {want[at]} ± {limit}; {(~good).sum()} of {good.size} are off"
        )


def _centre(values, axes, centred=True):
    """(deviations, mean, variance), the last two with their axes kept."""
    mean = values.mean(axes, keepdims=True) if centred else np.zeros((), values.dtype)
    deviations = values - mean
    if centred:
        deviations -= deviations.mean(axes, keepdims=True)
    return deviations, mean, (deviations * deviations).mean(axes, keepdims=True)


def _row_axes(x, begin_axis):
    return tuple(range(begin_axis % x.ndim, x.ndim))


def _check_y(y, x, normalized, weight, bias, dtype=None):
    dtype = dtype or x.dtype.newbyteorder("=")
    weight = 1.0 if weight is None else exact(weight, x)
    bias = 0.0 if bias is None else exact(bias, x)
    want = normalized * weight + bias
    floor = np.maximum(1, np.maximum(abs(weight), abs(bias)) / 10)
    assert_within("y", y, want, (1e-12 if dtype == "float64" else 1e-5) * (floor + abs(want)), dtype)


def _check_mean(got, x, mean, var, dtype):
    mean, var = mean.reshape(got.shape), var.reshape(got.shape)
    assert_within("mean", got, mean, tolerance(x) * (abs(mean) + np.sqrt(var)), dtype)


def _check_relative(name, got, x, want, shape, dtype):
    assert_within(name, got, want.reshape(shape), tolerance(x) * want.reshape(shape), dtype)


@np.errstate(all="ignore")
def check_norm(y, x, weight=None, bias=None, *, centred=True, begin_axis=-1, eps=1e-5, mean=None, rstd=None):
    deviations, true_mean, var = _centre(exact(x), _row_axes(x, begin_axis), centred)
    true_rstd = 1 / np.sqrt(var + eps)
    _check_y(y, x, deviations * true_rstd, weight, bias)
    if mean is not None:
        assert mean.shape == x.shape[:begin_axis]
        _check_mean(mean, x, true_mean, var, statistic_dtype(x))
    if rstd is not None:
        _check_relative("rstd", rstd, x, true_rstd, x.shape[:begin_axis], statistic_dtype(x))


@np.errstate(all="ignore")
def check_l2(y, x, *, begin_axis=-1, eps=1e-12):
    values = exact(x)
    norm = np.sqrt((values * values).sum(_row_axes(x, begin_axis), keepdims=True))
    _check_y(y, x, values / np.maximum(norm, eps), None, None)


@np.errstate(all="ignore")
def check_moments(result, x, *, begin_axis=-1, ddof=0):
    _, mean, var = _centre(exact(x), _row_axes(x, begin_axis))
    width = np.longdouble(np.prod(x.shape[begin_axis:]))
    _check_mean(result.mean, x, mean, var, statistic_dtype(x))
    _check_relative("var", result.var, x, var * (width / (width - ddof)), x.shape[:begin_axis], statistic_dtype(x))


@np.errstate(all="ignore")
def check_gradients(result, dy, x, weight=None, *, centred=True, begin_axis=-1, eps=1e-5):
    axes, t, dy = _row_axes(x, begin_axis), tolerance(x), exact(dy)
    deviations, _, var = _centre(exact(x), axes, centred)
    rstd = 1 / np.sqrt(var + eps)
    normalized, g = deviations * rstd, dy * (1 if weight is None else exact(weight, x))
    dx = rstd * (g - centred * g.mean(axes, keepdims=True) - normalized * (g * normalized).mean(axes, keepdims=True))
    assert_within(
        "dx", result.dx, dx, t * (abs(dx) + rstd * abs(g).max(axes, keepdims=True)), x.dtype.newbyteorder("=")
    )

    shape = x.shape[begin_axis:] if weight is None else weight.shape
    padded = (1,) * (x.ndim - len(shape)) + shape

    def summed(terms):
        return terms.sum(tuple(axis for axis, extent in enumerate(padded) if extent == 1)).reshape(shape)

    # Each term of a subnormal sum is rounded as well.
    grain = float(np.finfo(statistic_dtype(x)).smallest_subnormal) * x.size
    bound = t * summed(abs(dy) * (1 + abs(normalized))) + grain
    assert_within("dweight", result.dweight, summed(dy * normalized), bound, statistic_dtype(x))
    if centred:
        assert_within("dbias", result.dbias, summed(dy), bound, statistic_dtype(x))


def _channels_last(array, layout):
    return array if layout == "nhwc" else np.moveaxis(array, 1, -1)


@np.errstate(all="ignore")
def check_channel_stats(stats, x, layout=None):
    values = np.ascontiguousarray(np.moveaxis(_channels_last(exact(x), layout), -1, 0)).reshape(
        x.shape[-1 if layout == "nhwc" else 1], -1
    )
    _, mean, var = _centre(values, 1)
    count, wide = values.shape[1], np.dtype("float64")
    assert stats.count == count
    _check_mean(stats.mean, x, mean, var, wide)
    _check_relative("var", stats.var, x, var, -1, wide)
    _check_relative("std", stats.std, x, np.sqrt(var), -1, wide)
    grain = count * 5e-324
    assert_within(
        "sum", stats.sum, values.sum(1), tolerance(x) * count * (abs(mean) + np.sqrt(var))[:, 0] + grain, wide
    )
    squares = (values * values).sum(1)
    assert_within("sumsq", stats.sumsq, squares, 3 * tolerance(x) * squares + grain, wide)


@np.errstate(all="ignore")
def check_group_norm(y, x, groups, weight=None, bias=None, *, layout=None, eps=1e-5):
    assert y.shape == x.shape
    values = _channels_last(exact(x), layout)
    grouped = values.reshape(len(x), -1, groups, values.shape[-1] // groups).swapaxes(1, 2)
    deviations, _, var = _centre(np.ascontiguousarray(grouped), (2, 3))
    normalized = (deviations / np.sqrt(var + eps)).swapaxes(1, 2).reshape(values.shape)
    _check_y(_channels_last(y, layout), x, normalized, weight, bias)


@np.errstate(all="ignore")
def check_batch_norm(y, x, mean, var, weight=None, bias=None, *, layout=None, eps=1e-5, dtype=None):
    assert y.shape == x.shape
    normalized = (_channels_last(exact(x), layout) - exact(mean)) / np.sqrt(exact(var) + eps)
    dtype = dtype or (np.dtype("float32") if x.dtype.kind in "iu" else None)
    _check_y(_channels_last(y, layout), x, normalized, weight, bias, dtype)


def normal(shape, dtype="float32", seed=0, mean=0.0, scale=1.0):
    dtype = np.dtype(dtype)
    random = np.random.default_rng(seed)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray((random.standard_normal(shape) + mean) * scale).astype(dtype)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
