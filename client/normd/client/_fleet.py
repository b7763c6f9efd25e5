"""The servers behind a client's target, and which of their streams takes the next piece."""

import itertools
import random
import sched
import threading
import time
from collections.abc import Callable, Sequence

from normd.client._channels import Endpoint
from normd.client._replica import BULK_STREAMS, QUICK, Replica
from normd.client._stream import Stream
from normd.wire.errors import UnavailableError

_RESOLVE_SECONDS = 5


class Fleet:
    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.is_closed = False
        self.shares_memory = all(endpoint.shares_memory for endpoint in endpoints)
        self._endpoints = endpoints
        self._replicas = [Replica(endpoint) for endpoint in endpoints]
        self._retired: list[Replica] = []  # whose name no longer leads to them
        self._turns = itertools.count(random.randrange(1 << 16))  # so that clients do not all begin with the first
        self._lock = threading.Lock()
        self._timers = sched.scheduler(time.monotonic, lambda seconds: time.sleep(min(seconds, 0.01)))
        self._timing = False
        self._has_names, self._resolving, self._next_resolution = any(each.dns_name for each in endpoints), False, 0.0
        self._is_alone = len(endpoints) == 1 and not self._has_names

    @property
    def size(self) -> int:
        return len(self._replicas)

    def quick(self) -> Stream:
        replicas = self._replicas if self._is_alone else self._up() or self._in_turn()
        return self._unless_closed(replicas[0].stream(QUICK))

    def bulk(self, fingerprint: str | None, continues: bool, lanes: int = BULK_STREAMS) -> Stream:
        """The least busy stream of a server with this fingerprint.

        A call that `continues` may use one that is draining.
        """
        replicas = [replica for replica in self._up() if replica.may_be(fingerprint)]
        if not replicas:
            replicas = [replica for replica in self._in_turn() if replica.may_be(fingerprint)] or self._in_turn()
            draining = [
                stream for replica in replicas for stream in replica.streams if not (stream.takes_calls or stream.error)
            ]
            if continues and draining:
                return min(draining, key=lambda stream: len(stream.flights))
        index, replica = min(itertools.product(range(lanes), replicas), key=lambda lane: lane[1].load(lane[0]))
        return self._unless_closed(replica.stream(index))

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        with self._lock:
            self._timers.enter(seconds, 0, action)
            if not self._timing:
                self._timing = True
                threading.Thread(target=self._run_timers, name="normd-retries", daemon=True).start()

    def close(self) -> None:
        self.is_closed = True
        streams = [
            self._unless_closed(stream) for replica in self._replicas + self._retired for stream in replica.streams
        ]
        for stream in streams:
            if stream.reader is not threading.current_thread():
                stream.reader.join(1)

    def _unless_closed(self, stream: Stream) -> Stream:
        if self.is_closed:
            stream.close(UnavailableError("the client was closed"))
        return stream

    def _in_turn(self) -> list[Replica]:
        replicas = self._replicas
        first = next(self._turns) % len(replicas)
        return replicas[first:] + replicas[:first]

    def _up(self) -> list[Replica]:
        if self._has_names and not self._resolving and time.monotonic() > self._next_resolution:
            self._resolving = True
            threading.Thread(target=self._resolve, name="normd-names", daemon=True).start()
        return [replica for replica in self._in_turn() if replica.is_up()]

    def _resolve(self) -> None:
        """Gives each address of a name a replica of its own. Until this has run once, gRPC picks one."""
        known = {replica.endpoint: replica for replica in self._replicas}
        endpoints = dict.fromkeys(found for endpoint in self._endpoints for found in endpoint.resolved())
        self._replicas = [known.pop(each) if each in known else Replica(each) for each in endpoints]
        for stream in (stream for replica in self._retired for stream in replica.streams if not stream.flights):
            stream.close(UnavailableError("the server's name no longer leads to it"))
        self._retired = [each for each in self._retired if not all(stream.error for stream in each.streams)] + list(
            known.values()
        )
        self._resolving, self._next_resolution = False, time.monotonic() + _RESOLVE_SECONDS

    def _run_timers(self) -> None:
        while True:
            self._timers.run()
            with self._lock:
                if self._timers.empty():
                    self._timing = False
                    return
