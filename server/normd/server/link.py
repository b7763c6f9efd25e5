"""The messages between a front end and the engine. Tensors are not in them: they lie in the arena.

A front end sends `(verb, ticket, *arguments)`. If the ticket is not 0, the engine answers `(ticket, value, error)`.
"""

import marshal
import struct
from typing import Any

RUN = 0  # (tables, bytes that they touch) -> when the launch began; a job whose deadline was before that is dropped
LEASE = 1  # (size) -> the start of a range of the arena
GIVE_BACK = 2  # (start, size)
REDEEM = 3  # (a ticket for a region of shared memory) -> (its address, its size)
UNSHARE = 4  # (its address)

# A problem's fields, its jobs, and their deadlines by `time.monotonic`, or None if none has one.
type Table = tuple[tuple[Any, ...], bytes, list[float] | None]

_LENGTH = struct.Struct("I")


def encode(*message: Any) -> bytes:
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[tuple[Any, ...]]:
        data, messages, position = self._rest + data, [], 0
        while (start := position + _LENGTH.size) <= len(data):
            stop = start + _LENGTH.unpack_from(data, position)[0]
            if stop > len(data):
                break
            messages.append(marshal.loads(data[start:stop]))
            position = stop
        self._rest = data[position:]
        return messages
