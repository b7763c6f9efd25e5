"""`Client.local("cuda")` on tensors that are already on the card."""

import numpy as np
import pytest

from normd.client import Client, InvalidArgumentError
from tests import reference as ref
from tests.reference import normal, same_bits
from tests.servers import devices

if "cuda" not in devices():
    pytest.skip("there is no card", allow_module_level=True)
cupy = pytest.importorskip("cupy")
torch = pytest.importorskip("torch")

LIBRARIES = {
    "torch": (lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()),
    "cupy": (cupy.asarray, cupy.asnumpy),
}
each_library = pytest.mark.parametrize(("up", "down"), LIBRARIES.values(), ids=LIBRARIES)


@pytest.fixture
def card():
    return Client.local("cuda")


@each_library
def test_results_stay_on_the_card(card, up, down):
    x, weight = normal((5, 6, 40)), normal((6, 1), seed=1)
    on_card = up(x)
    for given in (up(weight), weight, card.put(weight)):
        y = card.layer_norm(on_card, given, up(x[0]), begin_axis=1)
        assert type(y) is type(on_card)
        ref.check_norm(down(y), x, weight, x[0], begin_axis=1)
    gradients = card.layer_norm_backward(on_card * 2, on_card, up(weight), begin_axis=1)
    ref.check_gradients(gradients._make(map(down, gradients)), x * 2, x, weight, begin_axis=1)
    stats = card.channel_stats([on_card[:2], on_card[2:]], layout="nchw")
    assert type(stats.var) is type(stats.sum) is type(on_card)
    np.testing.assert_allclose(down(stats.var), x.var((0, 2), dtype=np.float64), rtol=1e-12)
    assert card.layer_norm(on_card[:0]).shape == (0, 6, 40)


@each_library
def test_strides_and_overlap(card, up, down):
    x = normal((8, 8))
    on_card, out = up(x), up(x * 0)
    card.rms_norm(on_card.T, out=out.T)
    assert same_bits(down(out).T.copy(), card.rms_norm(x.T))
    with pytest.raises(InvalidArgumentError, match="out overlaps x"):
        card.rms_norm(on_card[:4], out=on_card[1:5])


@each_library
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("width", [1, 5, 24, 768, 1001, 4099, 40_000, 140_001])
def test_any_address_gives_the_same_bits_and_nothing_beside_it_is_written(card, up, down, dtype, width):
    x, weight = normal((5, width), dtype, mean=2), normal(width, dtype, 1)
    y, dx = card.layer_norm(x, weight), card.layer_norm_backward(x, x, weight).dx

    def at(offset, values):
        buffer = up(np.concatenate([np.full(offset, np.nan), values.ravel(), np.full(9, np.nan)]).astype(dtype))
        return buffer, buffer[offset:-9].reshape(values.shape)

    for offset in range(8):
        (_, shifted), (_, shifted_weight), (buffer, out) = at(offset, x), at(offset // 2, weight), at(7 - offset, x * 0)
        card.layer_norm(shifted, shifted_weight, out=out)
        assert same_bits(down(out), y)
        assert np.isnan(down(buffer)).sum() == 16 - offset
        assert same_bits(down(card.layer_norm_backward(shifted, shifted, shifted_weight).dx), dx)


def test_runs_on_the_callers_stream_and_in_a_graph(card):
    x, images = torch.zeros(3, 300_000, device="cuda"), torch.zeros(4, 8, 50, 32, device="cuda")

    def calls():
        return card.layer_norm(x), card.rms_norm_backward(x, x).dweight, card.channel_stats(images, layout="nhwc").var

    calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # this fails on another stream, or on any wait
        captured = calls()
    x.normal_()
    images.normal_()
    graph.replay()
    for replayed, direct in zip(captured, calls(), strict=True):
        assert replayed.any()
        assert torch.equal(replayed, direct)


@pytest.mark.parametrize("rows", [524289, 1048641])
def test_offsets_past_32_bits(card, rows):
    if torch.cuda.mem_get_info()[0] < 3 * rows * 4096 * 2:
        pytest.skip("the card is too small")
    x = torch.randn(rows, 4096, device="cuda", dtype=torch.float16)
    last = x[-3:].cpu().numpy()
    assert same_bits(card.layer_norm_backward(x, x).dx[-3:].cpu().numpy(), card.layer_norm_backward(last, last).dx)
    assert same_bits(card.moments(x).var[-3:].cpu().numpy(), card.moments(last).var)
    x[-1] = 60000
    stats = card.channel_stats(x)
    assert abs(stats.mean.mean().item() - 60000 / rows) < 1e-3
    x[-1] = torch.from_numpy(last[-1])
    ref.check_norm(card.layer_norm(x, out=x)[-3:].cpu().numpy(), last)
    del x
    torch.cuda.empty_cache()
