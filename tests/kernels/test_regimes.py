"""Every op in every regime of width, on every dtype."""

import numpy as np
import pytest

from tests import reference as ref
from tests.reference import FLOATS, INTEGERS, normal

# From many rows in a warp, through one row in a block or a cluster, to rows that are read twice; each whole and odd.
WIDTHS = [1, 2, 3, 8, 13, 64, 75, 100, 129, 768, 1001, 4096, 4099, 12288, 20001, 65536, 131072, 300_001]
IMAGES = [
    (3, 6),
    (70, 3),
    (2, 4, 1, 1),
    (5, 6, 3),
    (40, 6, 7, 7),
    (2, 3, 64, 64),
    (3, 48, 9, 11),
    (2, 2, 401, 400),
    (150, 1002),
    (2, 520, 40),
]

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_number = pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
each_width = pytest.mark.parametrize("width", WIDTHS)
each_layout = pytest.mark.parametrize("layout", ["nchw", "nhwc"])


def rows_of(width, dtype, seed=0):
    """Half of the rows have a mean that takes a second sweep."""
    rows = min(max(40_000 // width, 3), 301)
    return normal((rows, width), dtype, seed, mean=np.arange(rows)[:, None] % 2 * 7)


def image(shape, layout, dtype):
    x = normal(shape, dtype, mean=2)
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if layout == "nhwc" else x


@each_float
@each_width
def test_forward(client, dtype, width):
    x, weight, bias = rows_of(width, dtype), normal(width, dtype, 1), normal(width, dtype, 2)
    y, mean, rstd, total = client.layer_norm_forward(x, weight, bias)
    ref.check_norm(y, x, weight, bias, mean=mean, rstd=rstd)
    assert total is None
    assert ref.same_bits(client.layer_norm(x, weight, bias), y)
    y, rstd, total = client.rms_norm_forward(x, weight)
    ref.check_norm(y, x, weight, centred=False, rstd=rstd)
    assert ref.same_bits(client.rms_norm(x, weight), y)
    ref.check_l2(client.l2_normalize(x), x)


@each_float
@pytest.mark.parametrize("width", [3, 768, 4099, 65536, 300_001])
def test_residual(client, dtype, width):
    x, residual, weight = rows_of(width, dtype), rows_of(width, dtype, 1), normal(width, dtype, 2)
    y, mean, rstd, total = client.layer_norm_forward(x, weight, residual=residual)
    assert ref.same_bits(total, x + residual)
    ref.check_norm(y, total, weight, mean=mean, rstd=rstd)
    ref.check_norm(client.rms_norm_forward(x, residual=residual).y, total, centred=False)


@each_float
@each_width
def test_backward(client, dtype, width):
    x, dy, weight = rows_of(width, dtype), rows_of(width, dtype, 1), normal(width, dtype, 2)
    _, mean, rstd, _ = client.layer_norm_forward(x, weight)
    ref.check_gradients(client.layer_norm_backward(dy, x, weight, mean=mean, rstd=rstd), dy, x, weight)
    ref.check_gradients(client.layer_norm_backward(dy, x), dy, x)
    ref.check_gradients(client.rms_norm_backward(dy, x, weight), dy, x, weight, centred=False)


def test_backward_uses_the_given_rstd(client):
    x, dy = normal((5, 40)), normal((5, 40), seed=1)
    _, mean, rstd, _ = client.layer_norm_forward(x, eps=0.5)
    ref.check_gradients(client.layer_norm_backward(dy, x, mean=mean, rstd=rstd.astype("float64")), dy, x, eps=0.5)


@each_number
@pytest.mark.parametrize("width", [1, 3, 64, 1001, 4096, 20001, 300_000])
def test_moments(client, dtype, width):
    x, ddof = rows_of(width, dtype), min(width - 1, 1)
    ref.check_moments(client.moments(x), x)
    ref.check_moments(client.moments(x, ddof=ddof), x, ddof=ddof)


@each_number
@each_layout
@pytest.mark.parametrize("shape", IMAGES, ids=str)
def test_channel_stats_and_batch_norm(client, dtype, layout, shape):
    x, weight, bias = image(shape, layout, dtype), normal(shape[1], seed=1), normal(shape[1], seed=2)
    stats = client.channel_stats(x, layout=layout)
    ref.check_channel_stats(stats, x, layout)
    y = client.batch_norm(x, stats.mean, stats.var, weight, bias, layout=layout)
    ref.check_batch_norm(y, x, stats.mean, stats.var, weight, bias, layout=layout)


@each_float
@each_layout
def test_batch_norm_of_integers_takes_the_dtype_of_out(client, dtype, layout):
    x, mean, var = image((3, 5, 9, 8), layout, "uint8"), normal(5, mean=120), normal(5, mean=3000)
    y = client.batch_norm(x, mean, var, layout=layout, out=np.empty(x.shape, dtype))
    ref.check_batch_norm(y, x, mean, var, layout=layout, dtype=dtype)


@each_float
@each_layout
@pytest.mark.parametrize("shape", IMAGES, ids=str)
def test_group_and_instance_norm(client, dtype, layout, shape):
    channels = shape[1]
    x, weight, bias = image(shape, layout, dtype), normal(channels, dtype, 1), normal(channels, dtype, 2)
    for groups in (1, 3 if channels % 3 == 0 else 2):
        ref.check_group_norm(
            client.group_norm(x, groups, weight, bias, layout=layout), x, groups, weight, bias, layout=layout
        )
    ref.check_group_norm(client.instance_norm(x, layout=layout), x, channels, layout=layout)


@pytest.mark.parametrize("row", [(3, 4, 5), (30, 70, 80)], ids=str)
@pytest.mark.parametrize("weight_axes", [(), (2,), (0,), (1,), (0, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("bias_axes", [(2,), (0,), None], ids=str)
def test_broadcast_weights(client, row, weight_axes, bias_axes):
    def along(axes, seed):
        return normal(
            [extent if axis in axes else 1 for axis, extent in enumerate(row)][min(axes, default=3) :], seed=seed
        )

    x, dy = normal((3, *row)), normal((3, *row), seed=1)
    weight, bias = along(weight_axes, 2), None if bias_axes is None else along(bias_axes, 3)
    ref.check_norm(client.layer_norm(x, weight, bias, begin_axis=1), x, weight, bias, begin_axis=1)
    ref.check_gradients(client.layer_norm_backward(dy, x, weight, begin_axis=1), dy, x, weight, begin_axis=1)


@each_float
@pytest.mark.parametrize("weight_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [200, 201])
def test_weights_of_another_dtype(client, dtype, weight_dtype, width):
    x, weight, bias = normal((5, width), dtype), normal(width, weight_dtype, 1), normal(width, "float32", 2)
    ref.check_norm(client.layer_norm(x, weight, bias), x, weight, bias)
    ref.check_gradients(client.layer_norm_backward(x[::-1], x, weight), x[::-1], x, weight)


@pytest.mark.parametrize("begin_axis", [0, 1, 2, -1, -3])
def test_begin_axis(client, begin_axis):
    x = normal((4, 5, 6))
    y, mean, rstd, _ = client.layer_norm_forward(x, begin_axis=begin_axis)
    ref.check_norm(y, x, begin_axis=begin_axis, mean=mean, rstd=rstd)
    ref.check_moments(client.moments(x, begin_axis=begin_axis), x, begin_axis=begin_axis)
