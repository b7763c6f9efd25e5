"""Reads and writes a piece's range of an array of any strides, byte order or alignment, in flat memory."""

import math
from collections.abc import Iterator

import numpy as np

from normd.wire.dtypes import Array


def is_plain(array: Array) -> bool:
    """Whether a kernel or a message can take the array's memory as it is."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def as_plain(array: Array) -> Array:
    return array if is_plain(array) else array.astype(array.dtype.newbyteorder("="), order="C")


def read_span(array: Array, start: int, stop: int) -> Array:
    """The values from `start` to `stop` in C order, flat and plain. Only those are ever copied."""
    if is_plain(array):
        return array.reshape(-1)[start:stop]
    flat = np.empty(stop - start, array.dtype.newbyteorder("="))
    for box, part in _boxes(array, flat, start):
        part[...] = box
    return flat


def write_span(array: Array, start: int, flat: Array) -> None:
    if array.flags.c_contiguous:
        array.reshape(-1)[start : start + flat.size] = flat
    else:
        for box, part in _boxes(array, flat, start):
            box[...] = part


def _boxes(array: Array, flat: Array, start: int) -> Iterator[tuple[Array, Array]]:
    """Pairs of equal views, of `array` and of `flat`, that cover `flat.size` values of the former from `start` on."""
    array = np.atleast_1d(array)
    step = math.prod(array.shape[1:])
    while flat.size:
        index, within = divmod(start, step)
        if within or flat.size < step:
            length = min(step - within, flat.size)
            yield from _boxes(array[index], flat[:length], within)
        else:
            length = flat.size // step * step
            box = array[index : index + length // step]
            yield box, flat[:length].reshape(box.shape)
        flat, start = flat[length:], start + length
