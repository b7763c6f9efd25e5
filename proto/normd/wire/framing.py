"""How headers and their payloads share the messages of a stream. Requests and responses are framed alike.

Protobuf reads and writes the headers. The `data` field is joined and sliced by hand, which saves two copies each way.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from google.protobuf.message import DecodeError, Message

from normd.wire.errors import InvalidArgumentError

MESSAGE_BYTES = 4 << 20
_VARINT, _BYTES = 0, 2
_HEADERS_TAG, _DATA_TAG = 3 << 3 | _BYTES, 15 << 3 | _BYTES
_NOTHING = memoryview(b"")

type Buffer = bytes | memoryview
# A call or a result, ready to be sent: its `header_field`, the size of its payload, and that payload.
type Frame = tuple[bytes, int, Sequence[Buffer]]


def header_field(header: bytes) -> bytes:
    """A serialized `Call` or `Result` as a field of its message."""
    return _prefix(_HEADERS_TAG, len(header)) + header


def pack(frames: Iterable[Frame], message_bytes: int = MESSAGE_BYTES) -> Iterator[bytes]:
    """Messages that carry the frames in order. Small frames share one, and a large frame takes several."""
    headers: list[bytes] = []
    data: list[Buffer] = []
    used = size = 0
    fill = message_bytes - 64  # leaves room for the data field's own tag and length
    for header, payload_bytes, payload in frames:
        length = len(header) + payload_bytes
        if used and used + length > fill:
            yield _message(headers, data, size)
            headers, data, used, size = [], [], 0, 0
        if length > fill:
            yield from _spread(header, payload, min(fill, MESSAGE_BYTES // 2))
        else:
            headers.append(header)
            data += payload
            used += length
            size += payload_bytes
    if used:
        yield _message(headers, data, size)


def _spread(header: bytes, payload: Sequence[Buffer], step: int) -> Iterator[bytes]:
    headers = [header]
    for buffer in payload:
        for start in range(0, len(buffer), step):
            chunk = memoryview(buffer)[start : start + step]
            yield _message(headers, [chunk], len(chunk))
            headers = []


def _message(headers: list[bytes], data: list[Buffer], size: int) -> bytes:
    """The data comes first, so that the reader finds it without walking over the headers."""
    return b"".join([_prefix(_DATA_TAG, size), *data, *headers])


def _prefix(tag: int, length: int) -> bytes:
    encoded = [tag]
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def parse[M: Message](kind: type[M], raw: bytes) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.__name__}") from None


def unpack[M: Message](kind: type[M], raw: bytes) -> tuple[M, memoryview]:
    """A message's other fields, and its `data`: a view of `raw` if it is there once. Any legal encoding is accepted."""
    position = 0
    with suppress(IndexError):
        while True:
            start = position
            tag, position = _varint(raw, position)
            if tag & 7 == _BYTES:
                length, position = _varint(raw, position)
                stop = position + length
                if tag == _DATA_TAG:
                    message = parse(kind, raw[:start] + raw[stop:])
                    if stop > len(raw) or message.HasField("data"):
                        break
                    return message, memoryview(raw)[position:stop]
                position = stop
            elif tag & 7 == _VARINT:
                position = _varint(raw, position)[1]
            else:
                break
    message = parse(kind, raw)
    return message, memoryview(message.data)  # type: ignore[attr-defined]


def _varint(raw: bytes, position: int) -> tuple[int, int]:
    value = raw[position]
    if value < 0x80:
        return value, position + 1
    value = 0
    for shift in range(0, 70, 7):
        byte = raw[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise IndexError


class _Sized(Protocol):
    size: int


class Deframer[H: _Sized]:
    """Gives each payload byte of a stream to the header that declared it."""

    def __init__(self) -> None:
        self.open: H | None = None  # the header whose payload is under way
        self._missing = 0

    def feed(self, headers: Sequence[H], data: memoryview) -> list[tuple[H, memoryview, bool, str | None]]:
        """A message's chunks, each as (header, bytes, whether they are its first, what is wrong with the payload)."""
        chunks: list[tuple[H, memoryview, bool, str | None]] = []
        if not headers:
            if not data:
                return chunks
            if self.open is None:
                raise InvalidArgumentError(f"a message carries {len(data)} bytes that no call declared")
            header, self._missing = self.open, self._missing - len(data)
            if self._missing <= 0:
                self.open = None
            return [(header, data, False, _too_long(header, -self._missing) if self._missing < 0 else None)]

        if self.open is not None:
            chunks.append((self.open, _NOTHING, False, _too_short(self.open, self._missing)))
            self.open = None
        sizes = [header.size for header in headers]
        missing = sum(sizes) - len(data)
        if not 0 <= missing <= sizes[-1]:
            # Nothing tells whose bytes are astray, so none of them can be trusted.
            fault = f"the {len(headers)} calls of a message declare {sum(sizes)} bytes, and it carries {len(data)}"
            return chunks + [(header, _NOTHING, True, fault) for header in headers]
        start = 0
        for header, size in zip(headers, sizes, strict=True):
            chunks.append((header, data[start : start + size], True, None))
            start += size
        if missing:
            self.open, self._missing = headers[-1], missing
        return chunks

    def fault_at_end(self) -> str | None:
        """What is wrong if the stream ends here."""
        return None if self.open is None else _too_short(self.open, self._missing)


def _too_short(header: _Sized, missing: int) -> str:
    return f"the payload is {missing} bytes shorter than the {header.size} declared"


def _too_long(header: _Sized, surplus: int) -> str:
    return f"the payload is {surplus} bytes longer than the {header.size} declared"
