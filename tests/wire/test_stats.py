import pickle

import numpy as np
import pytest

from normd.client import Client, InvalidArgumentError
from tests import reference as ref


@pytest.fixture
def stats_of():
    return Client.local("cpu").channel_stats


@pytest.mark.parametrize(
    "values",
    [[1.7e308, -1.7e308], [1e155, *[0] * 999], [1e-200, 3e-200], [1e15, *[0.1] * 999]],
    ids=["gap", "outlier", "tiny", "light"],
)
def test_merging_single_values_at_the_ends_of_the_range(stats_of, values):
    x = np.array(values)[:, None]
    ref.check_channel_stats(sum(stats_of(row[None]) for row in x), x)


def test_pickles_with_its_low_part(stats_of):
    x = ref.normal((40, 3), "float64", mean=1e12)
    ref.check_channel_stats(pickle.loads(pickle.dumps(stats_of(x[:25]))) + stats_of(x[25:]), x)


def test_other_channels_do_not_merge(stats_of):
    with pytest.raises(InvalidArgumentError, match="3 channels cannot merge with statistics of 4"):
        stats_of(np.ones((2, 3))) + stats_of(np.ones((2, 4)))
