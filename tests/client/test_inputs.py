"""What the client takes, gives back and refuses."""

import subprocess
import sys

import numpy as np
import pytest

from normd.client import Client, InvalidArgumentError
from tests import reference as ref
from tests.reference import BFLOAT16, normal, same_bits


def misaligned(x):
    view = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
    view[...] = x
    return view


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


VIEWS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 0)[::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": misaligned,
}
each_size = pytest.mark.parametrize("shape", [(3, 5, 7), (37, 50, 1001)], ids=["small", "pieces"])


@each_size
@pytest.mark.parametrize(
    "view",
    [*VIEWS.values(), OnlyDLPack, memoryview, lambda x: np.broadcast_to(x, x.shape)],
    ids=[*VIEWS, "dlpack", "buffer", "read-only"],
)
def test_any_array_gives_the_bits_of_its_plain_copy(client, view, shape):
    x, weight = normal(shape), normal(shape[-1], seed=1)
    assert same_bits(client.layer_norm(view(x), view(weight)), client.layer_norm(x, weight))
    ref.check_channel_stats(client.channel_stats(view(x), layout="nchw"), x, "nchw")


@each_size
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_out_may_be_any_writable_array_or_x(client, view, shape):
    x = normal(shape)
    y, out = client.rms_norm(x), view(np.zeros_like(x))
    assert client.rms_norm(x, out=out) is out
    np.testing.assert_array_equal(out, y)
    x = view(x)
    np.testing.assert_array_equal(client.rms_norm(x, out=x), y)


def test_memory_maps(client, tmp_path):
    x = normal((3000, 500))
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    client.layer_norm(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out).flush()
    ref.check_norm(np.load(tmp_path / "y.npy"), x)


def test_lists_are_float64(client):
    ref.check_norm(
        client.layer_norm([[1.0, 2.0, 4.0]], [1.0, 2.0, 3.0], 0.5),
        np.array([[1.0, 2, 4]]),
        np.arange(1.0, 4),
        np.array(0.5),
    )


def test_results_are_the_callers_own(client):
    x = normal((4, 8))
    y, again = client.layer_norm(x), client.layer_norm(x)
    y += 1
    np.testing.assert_array_equal(y, again + 1)


def test_every_bfloat16_crosses_bit_for_bit(client):
    x = np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).reshape(-1, 1)
    x = x[np.isfinite(x.astype(np.float32))[:, 0]]
    assert same_bits(client.layer_norm_forward(x, residual=np.full_like(x, -0.0)).total, x)


@each_size
def test_handles_stand_for_a_copy(client, shape):
    x, weight = normal(shape), normal(shape[1:], seed=1)
    handle, original = client.put(weight), weight.copy()
    weight[:] = 0
    assert same_bits(
        client.layer_norm(x, handle, handle, begin_axis=1), client.layer_norm(x, original, original, begin_axis=1)
    )
    short = client.put(original[0])
    ref.check_norm(client.layer_norm(x, short, handle, begin_axis=1), x, original[0], original, begin_axis=1)


@each_size
def test_empty_arrays_as_input_and_output(client, shape):
    x, y = client.empty(shape, "float32"), client.empty(shape, np.float32)
    x[...] = values = normal(shape)
    ref.check_norm(client.layer_norm(x, out=y), values)
    ref.check_norm(client.layer_norm(values[1:], out=y[1:]), values[1:])
    ref.check_gradients(client.layer_norm_backward(y, x), y, values)
    ref.check_channel_stats(client.channel_stats(x, layout="nhwc"), values, "nhwc")
    ref.check_norm(client.layer_norm(x[1:], out=x[1:]), values[1:])
    assert same_bits(x[0], values[0])


def test_batches_may_differ_in_all_but_their_channels(client):
    batches = [normal((2, 3, 4, 5), "uint8"), normal((1, 3, 7), "float32"), normal((6, 3), "float64")]
    joined = np.concatenate([np.moveaxis(batch, 1, -1).reshape(-1, 3).astype(np.float64) for batch in batches])
    stats = client.channel_stats(iter(batches), layout="nchw")
    np.testing.assert_allclose([stats.mean, stats.var], [joined.mean(0), joined.var(0)], rtol=1e-9)


X, IMAGES = np.ones((2, 6), np.float32), np.ones((2, 6, 4, 5), np.float32)
BUFFER = np.ones((3, 6), np.float32)
REFUSALS = {
    "int64; it must be one of float16, bfloat16, float32, float64$": lambda c: c.layer_norm([1, 2, 3]),
    "must be one of .* int8, uint8, int32": lambda c: c.moments(X.astype(complex)),
    "weight has dtype int32": lambda c: c.rms_norm(X, np.ones(6, np.int32)),
    r"weight has shape \(5,\).* \(6,\)": lambda c: c.layer_norm(X, X[0, :5]),
    r"bias has shape \(2, 6\)": lambda c: c.layer_norm(X, None, X),
    "begin_axis is 2.* from -2 to 1": lambda c: c.layer_norm(X, begin_axis=2),
    "begin_axis is 1.0": lambda c: c.layer_norm(X, begin_axis=1.0),
    r"begin_axis is \[1\]": lambda c: c.layer_norm(X, begin_axis=[1]),
    "eps is -1.* at least 0": lambda c: c.layer_norm(X, eps=-1),
    "eps is nan": lambda c: c.rms_norm(X, eps=float("nan")),
    "eps is inf": lambda c: c.l2_normalize(X, eps=float("inf")),
    "eps is None": lambda c: c.rms_norm(X, eps=None),
    "x is a scalar": lambda c: c.layer_norm(1.0),
    "needs the input x": lambda c: c.layer_norm(None),
    "cannot be read as an array": lambda c: c.layer_norm([[1.0], [1.0, 2.0]]),
    "masked values": lambda c: c.layer_norm(np.ma.masked_equal(X, 1)),
    "ddof is 6.* from 0 to 5": lambda c: c.moments(X, ddof=6),
    "residual is float64": lambda c: c.layer_norm_forward(X, residual=X.astype(float)),
    r"dy is float32 of shape \(1, 6\)": lambda c: c.rms_norm_backward(X[:1], X),
    r"rstd has shape \(2, 1\); it must be \(2,\)": lambda c: c.rms_norm_backward(X, X, rstd=X[:, :1]),
    r"'nchw' \(6 channels.*'nhwc' \(5 channels": lambda c: c.channel_stats(IMAGES),
    "layout is 'NCHW'": lambda c: c.channel_stats(X, layout="NCHW"),
    "at least two axes": lambda c: c.channel_stats(X[0]),
    r"like \(images, labels\)": lambda c: c.channel_stats([(IMAGES, X[:, 0])], layout="nchw"),
    "no batches": lambda c: c.channel_stats(iter([])),
    "cannot merge": lambda c: c.channel_stats([X, X.T]),
    "must divide x's 6 channels": lambda c: c.group_norm(IMAGES, 4, layout="nchw"),
    r"weight has shape \(6, 1, 1\); it must be \(6,\)": lambda c: c.instance_norm(
        IMAGES, X[0, :, None, None], layout="nchw"
    ),
    r"out has shape \(6, 2\)": lambda c: c.layer_norm(X, out=X.T.copy()),
    "out must be float32": lambda c: c.layer_norm(X, out=X.astype(float)),
    "read-only": lambda c: c.layer_norm(X, out=np.broadcast_to(X.copy(), X.shape)),
    "out is a list": lambda c: c.layer_norm(X, out=X.tolist()),
    "out overlaps x": lambda c: c.layer_norm(BUFFER[:2], out=BUFFER[1:]),
    "out overlaps weight": lambda c: c.layer_norm(X, BUFFER[0], out=BUFFER[:2]),
}


@pytest.mark.parametrize(("message", "call"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusals_say_what_would_be_right(client, message, call):
    with pytest.raises(InvalidArgumentError, match=message):
        call(client)
    assert not client.layer_norm(X).any()


def test_an_unknown_device_is_refused():
    with pytest.raises(InvalidArgumentError, match="auto, cpu, cuda or cuda:N"):
        Client.local("gpu")


def test_importing_the_client_loads_nothing_heavy():
    heavy = {"numba", "cupy", "torch", "typer", "normd.kernels", "normd.server"}
    program = f"import sys, normd.client; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
