"""A row's result has the same bits however it is batched, aligned or transported."""

import numpy as np
import pytest

from normd.client import Client
from tests.reference import BFLOAT16, normal, same_bits

OPS = {
    "layer_norm": lambda client, x: client.layer_norm(x, normal(x.shape[1], x.dtype, 1)),
    "rms_norm": lambda client, x: client.rms_norm(x),
    "moments": lambda client, x: np.stack(client.moments(x), 1),
    "backward": lambda client, x: client.layer_norm_backward(x[:, ::-1], x).dx,
}
pytestmark = pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=str)
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def mixed_rows(rows, width, dtype):
    """Neighbours that need one sweep, several, and rescaling."""
    row = np.arange(rows)[:, None]
    return normal((rows, width), dtype, mean=row % 3 * 50, scale=np.where(row % 5 == 1, 1e30, 1))


def shifted(x):
    view = np.empty(x.size + 1, x.dtype)[1:].reshape(x.shape)
    view[...] = x
    return view


@each_op
@pytest.mark.parametrize(
    ("rows", "width", "step"), [(4096, 96, 255), (70, 5, 1), (20, 4099, 3), (4, 40_001, 1), (3, 140_001, 1)]
)
def test_in_any_batch(client, dtype, op, rows, width, step):
    x = mixed_rows(rows, width, dtype)
    assert same_bits(op(client, x), np.concatenate([op(client, x[at : at + step]) for at in range(0, rows, step)]))


@each_op
def test_at_any_address_and_in_process(client, device, dtype, op):
    x = mixed_rows(9, 768, dtype)
    assert same_bits(op(client, x), op(client, shifted(x)))
    assert same_bits(op(client, x), op(Client.local(device), x))


@pytest.mark.parametrize("width", [7, 768, 4099, 140_001])
def test_in_place(client, dtype, width):
    x = mixed_rows(5, width, dtype)
    y = client.layer_norm(x)
    assert client.layer_norm(x, out=x) is x
    assert same_bits(x, y)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_sample_in_any_batch(client, dtype, layout):
    x = normal((5, 6, 31, 31, 6), dtype, mean=3)
    alone = [client.group_norm(sample[None], 3, layout=layout) for sample in x]
    assert same_bits(client.group_norm(x, 3, layout=layout), np.concatenate(alone))


def test_sums_across_rows_repeat(client, dtype):
    x = normal((9000, 300), dtype)
    assert same_bits(client.layer_norm_backward(x, x).dweight, client.layer_norm_backward(x, x).dweight)
    assert same_bits(client.channel_stats(x).var, client.channel_stats(x).var)
