"""Inputs of the kinds that have broken other normalization kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference as ref
from tests.reference import BFLOAT16, normal

# One width for each way of reading a row: within a warp, within a block, across a cluster, and twice.
each_width = pytest.mark.parametrize("width", [4, 1001, 32768, 200_000])
wide_floats = pytest.mark.parametrize("dtype", ["float32", "float64"])


def single(values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("x", "eps", "y"),
    [
        ([40000, 40001, 40002, 40003], 1e-5, [-1.341635, -0.447212, 0.447212, 1.341635]),
        ([3e38, -3e38, 3e38, 3e38], 1e-5, [0.577350, -1.732051, 0.577350, 0.577350]),
        ([1e-25, 2e-25, 3e-25, 4e-25], 0, [-1.341641, -0.447214, 0.447214, 1.341641]),
        ([10, 11, 12], 1e-5, [-1.224736, 0, 1.224736]),
    ],
)
def test_layer_norm_by_hand(client, x, eps, y):
    assert_allclose(client.layer_norm(single(x), eps=eps), y, atol=2e-6)


@each_width
@pytest.mark.parametrize(
    ("dtype", "mean"), [("float32", 2000), ("float32", 40000), ("float32", 1e7), ("float64", 1e15)]
)
def test_large_mean(client, width, dtype, mean):
    x, dy = normal((5, width), dtype, mean=mean), normal((5, width), dtype, 1)
    y, row_mean, rstd, _ = client.layer_norm_forward(x)
    ref.check_norm(y, x, mean=row_mean, rstd=rstd)
    ref.check_moments(client.moments(x), x)
    ref.check_gradients(client.layer_norm_backward(dy, x, mean=row_mean, rstd=rstd), dy, x)


@each_width
@wide_floats
def test_one_value_differs_in_its_last_place(client, width, dtype):
    x = np.full((2, width), 1234.567, dtype)
    x[:, 1] = np.nextafter(x[:, 1], np.inf)
    ref.check_norm(client.layer_norm(x, eps=0), x, eps=0)
    ref.check_moments(client.moments(x), x)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_batch_norm_of_a_large_mean_with_its_own_statistics(client, layout):
    x = normal((16, 20, 20, 20), mean=1e6)
    stats = client.channel_stats(x, layout=layout)
    y = client.batch_norm(x, stats.mean, stats.var, layout=layout)
    axes = (0, 2, 3) if layout == "nchw" else (0, 1, 2)
    wide = x.astype(np.float64)
    assert_allclose(
        y, (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5), atol=1e-5
    )


def test_a_thousand_merges_of_a_large_mean(client):
    x = normal((1000, 20, 3), "float64", mean=1e9)
    ref.check_channel_stats(sum(client.channel_stats(batch) for batch in x), x.reshape(-1, 3))


@each_width
@wide_floats
def test_outliers_where_a_first_guess_is_taken(client, width, dtype):
    x = normal((2, width), dtype)
    x[0, 0] = x[1, [width // 4, width // 2, width * 3 // 4]] = 1e6
    ref.check_norm(client.layer_norm(x), x)
    ref.check_moments(client.moments(x), x)
    ref.check_channel_stats(client.channel_stats(x.T), x.T)
    ref.check_channel_stats(client.channel_stats(x[None], layout="nchw"), x[None], "nchw")


@each_width
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("float32", 5e37),
        ("float32", 1e19),
        ("float32", 1e-22),
        ("float32", 1e-42),
        ("float64", 3e307),
        ("float64", 1e-170),
        ("float64", 1e-318),
    ],
)
@pytest.mark.parametrize("eps", [0, 1e-5])
def test_magnitudes_whose_squares_are_out_of_range(client, width, dtype, scale, eps):
    x = normal((2, width), dtype, scale=scale)
    y, mean, rstd, _ = client.layer_norm_forward(x, eps=eps)
    ref.check_norm(y, x, eps=eps, mean=mean, rstd=rstd)
    ref.check_norm(client.rms_norm(x, eps=eps), x, centred=False, eps=eps)
    ref.check_l2(client.l2_normalize(x, eps=eps), x, eps=eps)
    ref.check_moments(client.moments(x), x)
    ref.check_channel_stats(client.channel_stats(x.T), x.T)
    ref.check_group_norm(client.instance_norm(x.T[None], layout="nhwc", eps=eps), x.T[None], 2, layout="nhwc", eps=eps)


@each_width
@pytest.mark.parametrize(
    ("dtype", "x_scale", "dy_scale", "w_scale"),
    [
        ("float32", 1e30, 1e30, 1e30),
        ("float32", 1e-30, 1e-30, 1e-30),
        ("float32", 1, 1e36, 1),
        ("float32", 1e-40, 1e-20, 1),
        ("float64", 1e300, 1e300, 1e200),
        ("float64", 1e-300, 1e-300, 1e-200),
    ],
)
def test_gradients_whose_products_are_out_of_range(client, width, dtype, x_scale, dy_scale, w_scale):
    x, dy = normal((2, width), dtype, scale=x_scale), normal((2, width), dtype, 1, scale=dy_scale)
    weight = normal(width, dtype, 2, scale=w_scale)
    _, mean, rstd, _ = client.layer_norm_forward(x, eps=0)
    ref.check_gradients(client.layer_norm_backward(dy, x, weight, mean=mean, rstd=rstd, eps=0), dy, x, weight, eps=0)


@pytest.mark.parametrize("width", [1, 256, 1001, 200_000])
@pytest.mark.parametrize(
    ("dtype", "value"), [("float32", 1234), ("float32", 0.1), ("float32", 3e38), ("float64", 1e308), ("float64", 0)]
)
def test_constant_rows(client, width, dtype, value):
    x = np.full((2, width), value, dtype)
    y, mean, rstd, _ = client.layer_norm_forward(x)
    assert not y.any()
    assert_array_equal(mean, x[:, 0])
    assert_allclose(rstd, 1e-5**-0.5, rtol=1e-6)
    assert not client.moments(x).var.any()
    assert np.isnan(client.layer_norm(x, eps=0)).all()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_constant_channels(client, layout):
    levels = single([1e10, 1.1e10, 0.7e10])
    x = np.broadcast_to(
        levels if layout == "nhwc" else levels[:, None], (50, 40, 3) if layout == "nhwc" else (50, 3, 40)
    )
    stats = client.channel_stats(x, layout=layout)
    assert_array_equal(stats.var, 0)
    assert not client.batch_norm(x, stats.mean, stats.var, layout=layout).any()


@pytest.mark.parametrize(
    ("dtype", "value", "mean", "var", "eps"),
    [
        ("float32", 3e38, -3e38, 1e76, 1e-5),
        ("float32", 3e-40, 1e-40, 1e-80, 0),
        ("float64", 1.5e308, -1.5e308, 1e308, 1e308),
    ],
)
def test_batch_norm_at_the_ends_of_the_range(client, dtype, value, mean, var, eps):
    x, mean, var = np.full((4, 2), value, dtype), np.full(2, mean), np.full(2, var)
    ref.check_batch_norm(client.batch_norm(x, mean, var, eps=eps), x, mean, var, eps=eps)


@pytest.mark.parametrize("shape", [(40, 5), (2, 5, 100)])
def test_batch_norm_whose_weight_over_the_spread_is_out_of_range(client, shape):
    std, weight = np.array([1e-10, 1e10, 1, 1e-10, 1]), single([1e35, 1e-38, 0, 0, -3])
    x, mean = np.moveaxis(np.moveaxis(normal(shape), 1, -1) * single(std), -1, 1), std / 3
    y = client.batch_norm(x, mean, std**2, weight, layout="nchw", eps=0)
    ref.check_batch_norm(y, x, mean, std**2, weight, layout="nchw", eps=0)
    alone = client.batch_norm(x[:, 4:], mean[4:], std[4:] ** 2, weight[4:], layout="nchw", eps=0)
    assert ref.same_bits(y[:, 4:], alone)


def test_every_bfloat16_is_rounded_to_even_and_no_nan_is_lost(client):
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bias = bits.ravel().view(np.float32)
    y = client.layer_norm(np.zeros(bias.size, BFLOAT16), None, bias)
    with np.errstate(invalid="ignore"):
        assert_array_equal(y.astype(np.float32), bias.astype(BFLOAT16).astype(np.float32))


def test_overflowing_squares(client):
    assert_allclose(client.rms_norm(np.full(512, 1e18, np.float32)), 1, rtol=1e-6)


def test_half_precision_squares(client):
    x = np.zeros(1024, np.float16)
    x[5] = 10000
    assert_array_equal(client.rms_norm(x), (x != 0) * 32)


def test_eps_is_not_lost_in_half_precision(client):
    y, _, rstd, _ = client.layer_norm_forward(np.zeros((1, 64), np.float16), eps=1e-12)
    assert not y.any()
    assert_allclose(rstd, 1e6, rtol=1e-6)


@pytest.mark.parametrize("eps", [1e-60, 1e40, 1e300])
def test_eps_beyond_float32(client, eps):
    x = np.stack([np.zeros(8, np.float32), normal(8), normal(8, scale=1e-30), normal(8, scale=1e20)])
    y, _, rstd, _ = client.layer_norm_forward(x, eps=eps)
    ref.check_norm(y, x, eps=eps, rstd=rstd)
    ref.check_l2(client.l2_normalize(x, eps=eps), x, eps=eps)


def test_width_one(client):
    x, weight = single([[1e6]]), single([2])
    assert client.layer_norm(x, weight, single([3])) == 3
    dx, dweight, _ = client.layer_norm_backward(single([[0.3]]), x, weight)
    assert (dx, dweight) == (0, 0)


@pytest.mark.parametrize(("shape", "dtype"), [((8192, 768), BFLOAT16), ((1025, 32), "float32")])
def test_dbias_counts_every_row(client, shape, dtype):
    assert_array_equal(client.layer_norm_backward(np.ones(shape, dtype), normal(shape, dtype)).dbias, shape[0])


def test_long_sums_of_a_value_that_always_rounds_one_way(client):
    x, dy = normal((400_000, 4)), np.full((400_000, 4), 0.1, np.float32)
    ref.check_gradients(client.layer_norm_backward(dy, x), dy, x)


def test_rms_backward_of_zeros(client):
    dx, dweight = client.rms_norm_backward(-np.ones((1, 4), np.float32), np.zeros((1, 4), np.float32), single([1] * 4))
    assert_allclose(dx, -316.228, rtol=1e-6)
    assert not dweight.any()


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_group_of_37_million_values(client, layout):
    x = np.random.default_rng(0).random((1, 4, 3072, 3072) if layout == "nchw" else (1, 3072, 3072, 4), np.float32)
    y = client.group_norm(x, 1, layout=layout)
    mean, var = x.mean(dtype=np.float64), x.var(dtype=np.float64)
    assert abs(y - (x - mean) / np.sqrt(var + 1e-5)).max() < 1e-5


def test_channels_not_a_power_of_two(client):
    x = normal((1, 48, 32, 32))
    ref.check_group_norm(client.group_norm(x, 16, layout="nchw"), x, 16, layout="nchw")


@pytest.mark.parametrize("shape", [(65536, 32), (1048576, 8)])
def test_more_rows_than_a_grid_axis_holds(client, shape):
    x = normal(shape)
    ref.check_norm(client.layer_norm(x, out=np.full_like(x, np.nan)), x)


@each_width
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_nan_spoils_only_its_own_row_or_channel(client, width, spoiler):
    clean = normal((3, width))
    x = clean.copy()
    x[1, 2] = spoiler
    for op in (client.layer_norm, lambda x: client.layer_norm_backward(clean, x).dx, lambda x: client.moments(x).var):
        assert np.isnan(op(x)[1]).all()
        assert ref.same_bits(op(x)[::2], op(clean)[::2])
    assert np.isnan(client.l2_normalize(x)[1, 2])
    assert_array_equal(np.isnan(client.channel_stats(x.T).var), [False, True, False])


def test_a_result_beyond_its_dtype_is_infinite(client):
    y = client.layer_norm(np.array([-1, 1], np.float16), single([1e6, 1e6]))
    assert_array_equal(y, [-np.inf, np.inf])
    assert client.moments(single([-3e38, 3e38])).var == np.inf


def test_empty(client):
    x = np.zeros((0, 768), np.float32)
    assert client.layer_norm(x).shape == (0, 768)
    assert client.layer_norm(x.T).shape == (768, 0)
    dx, dweight, dbias = client.layer_norm_backward(x, x)
    assert dx.shape == (0, 768)
    assert_array_equal([dweight, dbias], np.zeros((2, 768)))
    stats = client.channel_stats(x)
    assert stats.count == 0
    assert_array_equal([stats.sum, stats.sumsq], np.zeros((2, 768)))
    ref.check_channel_stats(client.channel_stats([x, normal((3, 768)), x]), normal((3, 768)))


@pytest.mark.parametrize("scale", [1, 1e30])
def test_no_weight_gives_the_bits_of_a_weight_of_ones(client, scale):
    x = np.float32([[-0.0, scale, 2 * scale]])
    assert client.rms_norm(x).tobytes() == client.rms_norm(x, np.ones(3, "float32")).tobytes()
