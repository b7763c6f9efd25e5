"""A client's streams to one server: one for small calls, and a few over which large ones are striped."""

import threading
import time

from normd.client._channels import Endpoint
from normd.client._stream import Stream

BULK_STREAMS = QUICK = 4  # their number, and the index of the one after them
_PROBE_SECONDS = 0.5


class Replica:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.streams: list[Stream] = []  # those that are draining too
        self._slots: list[Stream | None] = [None] * (BULK_STREAMS + 1)
        self._lock = threading.Lock()
        self._doubted, self._next_probe = False, 0.0

    def stream(self, index: int) -> Stream:
        stream = self._slots[index]
        if stream and stream.takes_calls:
            return stream
        with self._lock:
            if self._slots[index] is stream:
                self._doubted |= stream is not None
                self._slots[index] = fresh = Stream(self.endpoint)
                self.streams = [*(each for each in self.streams if not each.error), fresh]
            return self._slots[index] or fresh

    def load(self, index: int) -> float:
        """The pieces in flight on a stream. One that is not open yet counts as half of one."""
        stream = self._slots[index]
        return len(stream.flights) if stream and stream.takes_calls else 0.5

    def is_up(self) -> bool:
        """False from when it drops its streams until it accepts another, which this opens from time to time."""
        streams = [stream for stream in self._slots if stream]
        if any(stream.fingerprint and stream.takes_calls for stream in streams):
            self._doubted = False
        elif self._doubted or not all(stream.takes_calls for stream in streams):
            self._doubted = True
            if time.monotonic() > self._next_probe:
                self._next_probe = time.monotonic() + _PROBE_SECONDS
                self.stream(QUICK)
        return not self._doubted

    def may_be(self, fingerprint: str | None) -> bool:
        known = {stream.fingerprint for stream in self._slots if stream and stream.fingerprint}
        return not fingerprint or not known or fingerprint in known
