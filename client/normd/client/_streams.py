"""A client's streams to one server: one for small calls, and a few over which large ones are striped."""

import sched
import threading
import time
from collections.abc import Callable

from normd.client._channels import Endpoint
from normd.client._stream import Stream
from normd.wire.errors import UnavailableError

_BULK_STREAMS = 4


class Streams:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.is_closed = endpoint, False
        self._open: list[Stream | None] = [None] * (_BULK_STREAMS + 1)
        self._all: list[Stream] = []  # those that are draining too
        self._lock = threading.Lock()
        self._timers = sched.scheduler(time.monotonic, lambda seconds: time.sleep(min(seconds, 0.01)))
        self._timing = False

    def quick(self) -> Stream:
        return self._stream(_BULK_STREAMS)

    def lanes(self, count: int | None) -> list[Stream | None]:
        """The streams of one large call, filled in by `least_busy`.

        It keeps one that is draining, in order to finish.
        """
        return [None if not stream or stream.draining else stream for stream in self._open[: count or _BULK_STREAMS]]

    def least_busy(self, lanes: list[Stream | None]) -> Stream:
        loads = [len(stream.flights) if stream and not stream.error else 0.5 for stream in lanes]
        index = loads.index(min(loads))
        stream = lanes[index]
        if not stream or stream.error:
            stream = lanes[index] = self._stream(index)
        return stream

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        with self._lock:
            self._timers.enter(seconds, 0, action)
            if not self._timing:
                self._timing = True
                threading.Thread(target=self._run_timers, name="normd-retries", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        for stream in self._all:
            stream.close(UnavailableError("the client was closed"))
        for stream in self._all:
            if stream.reader is not threading.current_thread():
                stream.reader.join(1)

    def _stream(self, index: int) -> Stream:
        stream = self._open[index]
        if stream and not (stream.error or stream.draining):
            return stream
        with self._lock:
            if stream and self.is_closed:
                return stream
            if self._open[index] is stream:
                self._open[index] = fresh = Stream(self.endpoint)
                self._all = [*(each for each in self._all if not each.error), fresh]
                if self.is_closed:
                    fresh.close(UnavailableError("the client was closed"))
            return self._open[index] or fresh

    def _run_timers(self) -> None:
        while True:
            self._timers.run()
            with self._lock:
                if self._timers.empty():
                    self._timing = False
                    return
