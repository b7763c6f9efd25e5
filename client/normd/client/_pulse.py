"""Tells a slow server from a silent one.

gRPC's pings cannot, since they wait behind the data and stop at a proxy. So the server fills silences with empty
messages, and keeps the others small enough to arrive within about two seconds.
"""

import threading

from normd.wire.framing import MESSAGE_BYTES

SILENT_SECONDS = 12
_FIRST_MESSAGE_BYTES = 64 << 10


class Pulse:
    def __init__(self) -> None:
        # It only grows. If the link then slows too much, the stream falls silent and a new one starts small.
        self.message_bytes = _FIRST_MESSAGE_BYTES
        self._bytes_this_second = self._quiet_seconds = 0
        self._stopped = threading.Event()

    def hear(self, size: int) -> bool:
        """Notes a message. True if the server should be told of a larger `message_bytes`."""
        self._quiet_seconds = 0
        self._bytes_this_second += size
        grows = self.message_bytes < min(2 * self._bytes_this_second, MESSAGE_BYTES)
        if grows:
            self.message_bytes *= 2
        return grows

    def falls_silent(self) -> bool:
        """Waits for that, or for `stop`. It counts ticks, so time in which this process was suspended is no silence."""
        while not self._stopped.wait(1):
            self._bytes_this_second = 0
            self._quiet_seconds += 1
            if self._quiet_seconds > SILENT_SECONDS:
                return True
        return False

    def stop(self) -> None:
        self._stopped.set()
