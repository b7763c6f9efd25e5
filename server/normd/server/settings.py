"""What `normd serve` is told, and the limits that it keeps."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from normd.server.access import AccessFiles

MiB = 1 << 20

# The arena: a part for each front end, which it holds only while the device works, and a part that they lease from.
OWN_ARENA_BYTES = 24 * MiB
LEASED_ARENA_BYTES = 1281 * MiB  # a 256 MiB row of halves, with a float32 weight and bias
BATCH_BYTES = 8 * MiB  # the most that a call may take of a front end's own part

MESSAGE_CALLS = 16_384
OPERATION_BYTES = 8192  # of its header; the largest valid one takes a third of that
STREAMS = 128  # of each protocol, on one front end
RPCS = 1024  # of any kind, likewise
STREAM_BYTES = 16 * MiB  # of calls and answers, beyond which a stream is not read
QUEUED_BYTES = 64 * MiB  # that may wait for a front end's own part
KEPT_BYTES = 512 * MiB  # of handles, on all of a front end's streams
UPLOADS = 2  # that one stream may hold leases for
MAX_CHANNELS = 1 << 24
STALL_SECONDS = 20
SLOW_LINK_SECONDS = 600  # in its place, for a caller that has set `message_bytes` and holds up nobody
DRAIN_SECONDS = 25
SHARED_REGIONS = 1024


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, ...]
    metrics: str
    device: str
    workers: int
    access: AccessFiles
    insecure: bool


def _cgroup_limit(name: str) -> float:
    """A container's limit, such as "200000 100000" for cpu.max, or infinity."""
    try:
        limit, *period = Path("/sys/fs/cgroup", name).read_text().split()
        return int(limit) / int(period[0] if period else 1)
    except OSError, ValueError:
        return math.inf


def usable_cores() -> int:
    return math.ceil(min(os.process_cpu_count() or 1, _cgroup_limit("cpu.max")))


def spin_seconds() -> float:
    """How long a process polls after a small call, since waking a sleeping core takes longer than the call."""
    return 0.001 if usable_cores() >= 4 else 0.0


def usable_memory() -> int:
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _cgroup_limit("memory.max")))


def shared_bytes_limit() -> int:
    return usable_memory() // 2


def default_workers() -> int:
    """Half the cores, since gRPC's own threads and the engine need the rest, and no more than memory allows."""
    by_memory = (usable_memory() - 2048 * MiB) // (512 * MiB)
    return max(min(usable_cores() // 2, by_memory, 16), 1)
