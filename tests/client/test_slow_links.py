"""A slow link is not taken for a dead one, nor a dead one for slow."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from normd.cli.processes import ServerProcess
from normd.client import Client
from tests import reference as ref
from tests.servers import arena_filler, eventually, is_idle, metric


class Link(contextlib.ExitStack):
    """A relay to a server. Each connection carries `rates["up"]` and `rates["down"]` bytes a second, or none if cut."""

    def __init__(self, server, **rates):
        super().__init__()
        self.rates, self._ends, self._cut = rates, [], set()
        self._server = ("127.0.0.1", int(server.address.rpartition(":")[2]))
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.client = self.enter_context(Client(f"127.0.0.1:{self._listener.getsockname()[1]}"))
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def connections(self):
        return len(self._ends) // 2

    def cut(self):
        self._cut.update(self._ends)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(self._server)]
                self._ends += map(self.enter_context, ends)
                for way in (("up", *ends), ("down", *ends[::-1])):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, way, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14):
                if rate := self.rates.get(way):
                    time.sleep(len(data) / rate)
                if source not in self._cut:
                    target.sendall(data)
        with contextlib.suppress(OSError):
            if source not in self._cut:
                target.shutdown(socket.SHUT_RDWR)


PIECE = ref.normal((512, 1024))
SLOW = PIECE.nbytes / 23  # bytes a second: longer for one piece than any limit on silence


def stays_on_its_connection(server, x, **rates):
    with Link(server, **rates) as link:
        link.client.layer_norm(PIECE[:33])  # opens a stream for large calls
        connections = link.connections
        threading.Timer(24, link.rates.clear).start()
        ref.check_norm(link.client.layer_norm(x), x)
        assert link.connections == connections


def outlives(server, mishap):
    with Link(server) as link:
        y = link.client.layer_norm(PIECE)
        mishap(link)
        x = PIECE.copy()
        assert ref.same_bits(link.client.layer_norm(x, out=x), y)


def test_calls_finish_over_links_that_are_slow_or_turn_so():
    row = ref.normal((1, 2 << 20))  # it spans messages, and so holds a part of the arena meanwhile
    with ServerProcess("--device", "cpu", "--workers", "1") as server, ThreadPoolExecutor(6) as side_by_side:
        futures = [
            side_by_side.submit(stays_on_its_connection, server, PIECE, up=SLOW),
            side_by_side.submit(stays_on_its_connection, server, PIECE, down=SLOW),
            side_by_side.submit(stays_on_its_connection, server, row, up=SLOW),
            side_by_side.submit(stays_on_its_connection, server, row, down=SLOW),
            side_by_side.submit(outlives, server, lambda link: link.rates.update(down=PIECE.nbytes / 15)),
            side_by_side.submit(outlives, server, Link.cut),
        ]
        for future in futures:
            future.result()
        eventually(lambda: is_idle(server))


def test_a_stalled_link_gives_up_the_arena_to_a_call_that_waits_for_it():
    # Broadcast, the weight and the bias take over half of the arena.
    x, weight, bias = arena_filler(21 << 20)
    with (
        ServerProcess("--device", "cpu", "--workers", "1") as server,
        ThreadPoolExecutor(1) as pool,
        Link(server, up=PIECE.nbytes) as link,
        Client(server.address) as client,
    ):
        slow = pool.submit(link.client.layer_norm, x, weight, bias, begin_axis=1, eps=0)
        eventually(lambda: metric(server, "normd_arena_used_bytes"))
        link.rates.update(up=SLOW / 4)
        assert client.layer_norm(x, weight, bias, begin_axis=1, eps=0)[0, :, 0].tolist() == [-1, 1]
        link.rates.clear()
        assert "stalled" in str(slow.exception())
