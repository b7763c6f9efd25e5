"""Drawn shapes, dtypes, strides, means and magnitudes, against the reference."""

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests import reference as ref

epsilons = st.sampled_from([1e-5, 1e-12, 1.0])
layouts = st.sampled_from(["nchw", "nhwc"])
row_shapes = st.tuples(st.integers(1, 9), st.integers(1, 40) | st.integers(1, 3000) | st.integers(1, 40_000))
image_shapes = st.tuples(st.integers(1, 20), st.integers(1, 12), st.integers(1, 40), st.integers(1, 12))


@st.composite
def tensors(draw, shapes):
    shape, dtype = draw(shapes), draw(st.sampled_from(ref.FLOATS))
    info = ml_dtypes.finfo(dtype)
    mean = draw(st.sampled_from([0, 0.9, -3, 2.0 ** (info.nmant // 2), 2.0**info.nmant]))
    exponent = draw(st.just(0) | st.integers(info.minexp - 3, info.maxexp - 4))
    x = ref.normal(shape, dtype, draw(st.integers(0, 1000)), mean, 2.0**exponent / max(abs(mean), 1))
    return draw(
        st.sampled_from([lambda x: x, np.asfortranarray, lambda x: x[::-1], lambda x: np.repeat(x, 2, -1)[..., ::2]])
    )(x)


@given(tensors(row_shapes), epsilons, st.sampled_from([1, 1000]))
def test_forward(client, x, eps, scale):
    weight, bias = (ref.normal(x.shape[1], x.dtype, seed, scale=scale) for seed in (1, 2))
    y, mean, rstd, _ = client.layer_norm_forward(x, weight, bias, eps=eps)
    ref.check_norm(y, x, weight, bias, eps=eps, mean=mean, rstd=rstd)
    ref.check_norm(client.rms_norm(x, weight, eps=eps), x, weight, centred=False, eps=eps)
    ref.check_l2(client.l2_normalize(x, eps=eps), x, eps=eps)
    ref.check_moments(client.moments(x), x)


@given(tensors(row_shapes), epsilons, st.sampled_from([0, 5]))
def test_backward(client, x, eps, dy_mean):
    dy, weight = ref.normal(x.shape, x.dtype, 1, dy_mean), ref.normal(x.shape[1], x.dtype, 2)
    ref.check_gradients(client.layer_norm_backward(dy, x, weight, eps=eps), dy, x, weight, eps=eps)
    ref.check_gradients(client.rms_norm_backward(dy, x, weight, eps=eps), dy, x, weight, centred=False, eps=eps)


@given(tensors(image_shapes), layouts, st.data())
def test_channels(client, x, layout, data):
    channels = x.shape[1 if layout == "nchw" else -1]
    groups = data.draw(st.sampled_from([count for count in range(1, channels + 1) if channels % count == 0]))
    weight = ref.normal(channels, x.dtype, 1)
    ref.check_group_norm(client.group_norm(x, groups, weight, layout=layout), x, groups, weight, layout=layout)
    batches = np.split(x, sorted(data.draw(st.lists(st.integers(0, len(x)), max_size=3))))
    stats = client.channel_stats(batches, layout=layout)
    ref.check_channel_stats(stats, x, layout)
    if np.isfinite(stats.var).all():
        y = client.batch_norm(x, stats.mean, stats.var, weight, layout=layout)
        ref.check_batch_norm(y, x, stats.mean, stats.var, weight, layout=layout)
