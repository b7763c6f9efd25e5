"""How headers and their payloads share the messages of a stream. Requests and responses are framed alike.

Protobuf reads and writes the headers. The `data` field is joined and sliced by hand, which saves two copies each way.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from normd.wire.errors import InvalidArgumentError

MESSAGE_BYTES = 4 << 20
_FILL = MESSAGE_BYTES - 64  # leaves room for the data field's own tag and length
_VARINT, _BYTES = 0, 2
_HEADERS_TAG, _DATA_TAG = 3 << 3 | _BYTES, 15 << 3 | _BYTES
_NOTHING = memoryview(b"")

Buffer: TypeAlias = bytes | memoryview
M = TypeVar("M", bound=Message)


class Frame(NamedTuple):
    """A call or a result, ready to be sent."""

    header: bytes  # from `header_field`
    size: int
    payload: Sequence[Buffer]


def header_field(header: bytes) -> bytes:
    """A serialized `Call` or `Result` as a field of its message."""
    return _prefix(_HEADERS_TAG, len(header)) + header


def pack(frames: Iterable[Frame]) -> Iterator[bytes]:
    """Messages that carry the frames in order. Small frames share one, and a large frame takes several."""
    headers: list[bytes] = []
    data: list[Buffer] = []
    used = size = 0
    for frame in frames:
        length = len(frame.header) + frame.size
        if used and used + length > _FILL:
            yield _message(headers, data, size)
            headers, data, used, size = [], [], 0, 0
        if length > _FILL:
            yield from _spread(frame)
        else:
            headers.append(frame.header)
            data += frame.payload
            used += length
            size += frame.size
    if used:
        yield _message(headers, data, size)


def _spread(frame: Frame) -> Iterator[bytes]:
    headers, step = [frame.header], MESSAGE_BYTES // 2
    for buffer in frame.payload:
        for start in range(0, len(buffer), step):
            chunk = memoryview(buffer)[start : start + step]
            yield _message(headers, [chunk], len(chunk))
            headers = []


def _message(headers: list[bytes], data: list[Buffer], size: int) -> bytes:
    return b"".join([*headers, _prefix(_DATA_TAG, size), *data])


def _prefix(tag: int, length: int) -> bytes:
    encoded = [tag]
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def parse(kind: type[M], raw: bytes) -> M:
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.__name__}") from None


def unpack(kind: type[M], raw: bytes) -> tuple[M, memoryview]:
    """A message's other fields, and its `data`: a view of `raw` if it comes last. Any legal encoding is accepted."""
    position = 0
    with suppress(IndexError):
        while True:
            start = position
            tag, position = _varint(raw, position)
            if tag & 7 == _BYTES:
                length, position = _varint(raw, position)
                if tag == _DATA_TAG and position + length == len(raw):
                    return parse(kind, raw[:start]), memoryview(raw)[position:]
                position += length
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


H = TypeVar("H", bound=_Sized)


class Deframer(Generic[H]):
    """Gives each payload byte of a stream to the header that declared it."""

    def __init__(self) -> None:
        self._open: H | None = None
        self._missing = 0

    @property
    def expecting(self) -> bool:
        """Whether a payload is under way."""
        return self._open is not None

    def feed(self, headers: Sequence[H], data: memoryview) -> list[tuple[H, memoryview, bool, str | None]]:
        """A message's chunks, each as (header, bytes, whether they are its first, what is wrong with the payload)."""
        chunks: list[tuple[H, memoryview, bool, str | None]] = []
        if not headers:
            if not data:
                return chunks
            if self._open is None:
                raise InvalidArgumentError(f"a message carries {len(data)} bytes that no call declared")
            header, self._missing = self._open, self._missing - len(data)
            if self._missing <= 0:
                self._open = None
            return [(header, data, False, _too_long(header, -self._missing) if self._missing < 0 else None)]

        if self._open is not None:
            chunks.append((self._open, _NOTHING, False, _too_short(self._open, self._missing)))
            self._open = None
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
            self._open, self._missing = headers[-1], missing
        return chunks

    def fault_at_end(self) -> str | None:
        """What is wrong if the stream ends here."""
        return None if self._open is None else _too_short(self._open, self._missing)


def _too_short(header: _Sized, missing: int) -> str:
    return f"the payload is {missing} bytes shorter than the {header.size} declared"


def _too_long(header: _Sized, surplus: int) -> str:
    return f"the payload is {surplus} bytes longer than the {header.size} declared"
