"""Memory that a server on the same host reads and writes in place."""

import mmap
import os
import socket
import weakref

import numpy as np

from normd.client._handles import new_number
from normd.v1 import normd_pb2 as pb
from normd.wire.addresses import sharing_path
from normd.wire.dtypes import Array
from normd.wire.errors import UnavailableError
from normd.wire.memory import create_memory
from normd.wire.messages import read_error
from normd.wire.pieces import PIECE_BYTES

_PINNING_SECONDS = 120
_USUAL_SLOT_BYTES = 2 * PIECE_BYTES + 4096
_STAGING_BYTES = 64 << 20  # at most, for one stream


class Region(mmap.mmap):
    """A memfd. Arrays on it keep it alive, as their base."""

    number: int
    descriptor: int
    address: int

    @staticmethod
    def create(size: int) -> Region:
        descriptor = create_memory("normd", size)
        try:
            region = Region(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(region, os.close, descriptor)
        region.number, region.descriptor = new_number(), descriptor
        region.address = np.frombuffer(region, np.uint8).ctypes.data
        return region


def locate(array: Array) -> tuple[Region, int] | None:
    """The region and the offset of a plain array, if it lies in one."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return (base, array.ctypes.data - base.address) if isinstance(base, Region) else None


def ticket_for(region: Region, target: str) -> bytes:
    path = sharing_path(target)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
            side.settimeout(_PINNING_SECONDS)
            side.connect(path)
            socket.send_fds(side, [b"\0"], [region.descriptor])
            reply = side.recv(4096)
    except OSError as error:
        raise UnavailableError(f"cannot share memory through {path}: {error}") from None
    if not reply.startswith(b"\0"):
        raise read_error(pb.Error.FromString(reply)) if reply else UnavailableError(f"{path} closed without an answer")
    return reply[1:]


class Staging:
    """Slots through which the pieces of ordinary arrays pass.

    A slot is reused only once the server has answered for it.
    """

    def __init__(self) -> None:
        self._region: Region | None = None
        self._slot_bytes = 0
        self._taken: set[int] = set()

    def take(self, size: int) -> tuple[Region, int] | None:
        """None if no free slot is that large. Slots are sized anew whenever all are free."""
        if not self._taken and size <= _STAGING_BYTES:
            self._slot_bytes = max(size, _USUAL_SLOT_BYTES)
            wanted = min(4 * self._slot_bytes, _STAGING_BYTES)
            if self._region is None or len(self._region) < wanted:
                self._region = Region.create(wanted)
        if self._region and size <= self._slot_bytes:
            for offset in range(0, len(self._region) - self._slot_bytes + 1, self._slot_bytes):
                if offset not in self._taken:
                    self._taken.add(offset)
                    return self._region, offset
        return None

    def give_back(self, offset: int) -> None:
        self._taken.remove(offset)
