"""Weights that cross the wire once."""

import itertools

import numpy as np

from normd.client._arrays import Tensor, to_numpy
from normd.wire.dtypes import Array, TensorType, name_of
from normd.wire.plans import check_tensor

new_number = itertools.count(1).__next__  # for whatever a stream keeps


class Handle:
    """Stands for a copy of a weight or bias. A server keeps it until the handle is garbage-collected."""

    def __init__(self, value: Tensor) -> None:
        given = to_numpy("the array", value)
        check_tensor("the array", TensorType(given.shape, name_of(given.dtype)))
        self.array: Array = np.array(given, given.dtype.newbyteorder("="), order="C")
        self.array.flags.writeable = False
        self.number = new_number()
        self.on_cards: dict[object, Tensor] = {}  # copies that a local client made

    def __reduce__(self) -> tuple[type[Handle], tuple[Array]]:
        return Handle, (self.array,)

    def __repr__(self) -> str:
        return f"Handle(shape={self.array.shape}, dtype={self.array.dtype})"
