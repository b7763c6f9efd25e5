import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normd.wire.dtypes import TensorType
from normd.wire.errors import InvalidArgumentError
from normd.wire.pieces import cut, span, whole
from normd.wire.plans import plan_call
from normd.wire.totals import Totals

shapes = st.lists(st.integers(1, 9), min_size=2, max_size=4).map(tuple)


def plan(op, shape, **parameters):
    return plan_call(op, {"x": TensorType(shape, "float64")}, parameters)


@given(shapes, st.integers(1, 3000))
def test_rows_are_covered_in_order_and_never_split(shape, piece_bytes):
    pieces = list(cut(plan("layer_norm", shape), piece_bytes))
    assert [piece.start for piece in pieces] == [0] + [piece.stop for piece in pieces[:-1]]
    assert pieces[-1].stop == np.prod(shape)
    for piece in pieces:
        assert piece.stop - piece.start == piece.units * shape[-1]
        assert piece.units == 1 or piece.units * shape[-1] * 8 <= piece_bytes


@given(shapes, st.integers(8, 3000))
def test_channel_pieces_of_any_size_merge_to_the_whole(shape, piece_bytes):
    x, planned = np.random.default_rng(0).standard_normal(shape), plan("channel_stats", shape, layout="nchw")
    totals = Totals(planned, whole(planned))
    for piece in cut(planned, piece_bytes):
        assert (piece.stop - piece.start) * 8 <= piece_bytes
        values = x.reshape(-1)[piece.start : piece.stop].reshape(piece.units, piece.problem.groups, -1)
        mean, var = values.mean((0, 2)), values.var((0, 2))
        totals.add(piece, dict(zip(planned.outputs, (mean, 0 * mean, var, np.sqrt(var)), strict=True)))
    mean, _, var, _ = totals.result().values()
    axes = (0, *range(2, x.ndim))
    np.testing.assert_allclose([mean, var], [x.mean(axes), x.var(axes)], atol=1e-13)


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (1, 7), (0, 5), (6, 0), (0, 30)])
def test_a_span_must_be_whole_rows_of_x(start, stop):
    with pytest.raises(InvalidArgumentError, match="whole rows"):
        span(plan("layer_norm", (4, 6)), start, stop)


def test_offsets_are_not_32_bit():
    piece = span(plan("layer_norm", (1 << 30, 64)), (1 << 36) - 64, 1 << 36)
    assert (piece.units, piece.stop) == (1, 1 << 36)
