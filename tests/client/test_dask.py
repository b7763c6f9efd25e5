"""Dask arrays, on a real cluster over two replicas."""

import dask
import dask.array as da
import distributed
import numpy as np
import pytest

from normd.client import Client, InvalidArgumentError
from normd.client.dask import DaskClient
from tests import reference as ref
from tests.reference import normal, same_bits
from tests.servers import metric, replicas

X, DY, WEIGHT = normal((90, 12, 40), mean=1000), normal((90, 12, 40), seed=1), normal(40, seed=2)
CHUNKS = [(7, 12, 40), (50, 5, 16)]  # the second cuts through rows and channels


@pytest.fixture(scope="module")
def cluster():
    with (
        replicas(2) as servers,
        distributed.LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as workers,
        distributed.Client(workers),
    ):
        yield DaskClient(Client([server.address for server in servers]))
        assert all(metric(server, "normd_requests_total", code="OK") for server in servers)


@pytest.mark.parametrize("chunks", CHUNKS, ids=str)
@pytest.mark.parametrize("begin_axis", [-1, 1, 0])
def test_row_ops(cluster, chunks, begin_axis):
    x, local, axis = da.from_array(X, chunks), Client.local("cpu"), {"begin_axis": begin_axis}
    ref.check_norm(cluster.layer_norm(x, WEIGHT, local.put(WEIGHT), **axis).compute(), X, WEIGHT, WEIGHT, **axis)
    forward = cluster.layer_norm_forward(x, WEIGHT, **axis)
    gradients = cluster.layer_norm_backward(DY, x, WEIGHT, mean=forward.mean, rstd=forward.rstd, **axis)
    computed = gradients._make(map(np.asarray, dask.compute(*gradients)))
    assert [(part.shape, part.dtype) for part in gradients] == [(part.shape, part.dtype) for part in computed]
    ref.check_gradients(computed, DY, X, WEIGHT, **axis)
    for op, keywords in (("moments", {"ddof": 1}), ("rms_norm_forward", {"residual": DY})):
        lazy, wanted = getattr(cluster, op)(x, **keywords, **axis), getattr(local, op)(X, **keywords, **axis)
        assert all(map(same_bits, map(np.asarray, dask.compute(*lazy)), wanted, strict=True))


@pytest.mark.parametrize("chunks", CHUNKS, ids=str)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_channel_ops(cluster, chunks, layout):
    x = da.from_array(X, chunks)
    stats = cluster.channel_stats([x[:80], x[80:], x[:0]], layout=layout).compute()
    ref.check_channel_stats(stats, X, layout)
    y = cluster.batch_norm(x, stats.mean, stats.var, layout=layout).compute()
    ref.check_batch_norm(y, X, stats.mean, stats.var, layout=layout)
    wanted = Client.local("cpu").group_norm(X, 4, layout=layout)
    assert same_bits(cluster.group_norm(x, 4, layout=layout).compute(), wanted)


def test_a_wrong_call_is_refused_before_anything_is_computed():
    x, lazy = da.from_array(X, 10), DaskClient(Client("unix:/nowhere"))
    with pytest.raises(InvalidArgumentError, match="weight has shape"):
        lazy.layer_norm(x, WEIGHT[1:])
    with pytest.raises(InvalidArgumentError, match="compute_chunk_sizes"):
        lazy.layer_norm(x[x[:, 0, 0] > 0])
    with pytest.raises(InvalidArgumentError, match="no out"):
        lazy.layer_norm(x, out=X)
