"""Where a row ends in part of a vector, a kernel neither faults on what follows, nor uses or changes it."""

import ctypes
import mmap

import numpy as np
import pytest

from normd.client import Client
from tests import reference as ref
from tests.reference import normal


def fenced(array):
    """Copies an array to the very end of a page, after which any access faults."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[mmap.PAGESIZE :].ctypes.data), mmap.PAGESIZE, 0) == 0
    placed = memory[mmap.PAGESIZE - array.nbytes : mmap.PAGESIZE].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_arrays_that_end_where_memory_does(dtype):
    client = Client.local("cpu")
    for width in range(1, 36):
        x, dy, weight = (fenced(normal(shape, dtype, seed)) for seed, shape in enumerate([(3, width)] * 2 + [width]))
        ref.check_norm(client.layer_norm(x, weight, weight, out=fenced(x)), x, weight, weight)
        ref.check_gradients(client.layer_norm_backward(dy, x, weight), dy, x, weight)
        ref.check_channel_stats(client.channel_stats(x), x)
        ref.check_batch_norm(client.batch_norm(x, weight, abs(weight), out=fenced(x)), x, weight, abs(weight))


@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_the_values_around_a_row_neither_count_nor_change(device, dtype):
    client = Client.local(device)
    for width in range(1, 36):
        memory, x = np.full(width + 32, np.nan, dtype), normal(width, dtype)
        memory[16:-16] = x
        ref.check_norm(client.layer_norm(row := memory[16:-16], out=row), x)
        assert np.isnan(memory).sum() == 32
