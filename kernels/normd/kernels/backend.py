"""What the engine and `Client.local` need of a device."""

import hashlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import NamedTuple

from normd.wire.dtypes import Array, TensorType
from normd.wire.ops import Operand, Slot
from normd.wire.pieces import Piece
from normd.wire.plans import Plan, Problem, plan_call

# One piece of work: an address for each slot (0 if absent), the number of units, and eps or ddof. Operands are
# contiguous, and aligned for their dtype. A table of jobs is these records end to end.
JOB = struct.Struct(f"{len(Slot)}Qqd")


class Work(NamedTuple):
    compiled: bool  # if not, `run` first waits for a compiler
    run: Callable[[], None]  # returns when the outputs are written


class Backend(ABC):
    """One device. Its methods may be called from several threads at once."""

    name: str  # as `--device` takes it
    model: str
    index = 0  # among the machine's cards
    in_host_memory: bool  # whether `compute` works on its arrays where they lie, rather than on copies

    @property
    def description(self) -> str:
        return f"{self.name} ({self.model})"

    @property
    def fingerprint(self) -> str:
        """Equal for devices that give a row the same bits."""
        return hashlib.sha256(f"{version('normd')} {self.model} {self._features()}".encode()).hexdigest()[:16]

    @abstractmethod
    def _features(self) -> str:
        """What besides the model decides a result's bits."""

    @abstractmethod
    def attach(self, address: int, size: int) -> int:
        """Lets the device work in place on a range of host memory. Returns the address by which jobs refer to it."""

    @abstractmethod
    def detach(self, address: int) -> None:
        """Undoes `attach`, once no job uses the range."""

    @abstractmethod
    def is_sound(self) -> bool:
        """Whether the device still works, after a failure. If not, only a new process can use it."""

    def memory(self) -> tuple[int, int]:
        """The bytes of the device's own memory that are in use, by any process, and all that it has."""
        return 0, 0

    @abstractmethod
    def warm_up(self) -> None:
        """Compiles the kernels of the common calls, or loads them from the cache on disk."""

    @abstractmethod
    def schedule(self, tables: Mapping[Problem, bytes]) -> Work:
        """Turns tables of jobs on attached memory into as few launches as it can."""

    @abstractmethod
    def compute(
        self, piece: Piece, scalar: float, inputs: Mapping[Operand, Array], outputs: Mapping[Operand, Array]
    ) -> None:
        """Runs one piece on contiguous, aligned arrays in ordinary host memory, and waits for it."""

    @abstractmethod
    def enqueue(
        self,
        problem: Problem,
        addresses: list[int],
        units: int,
        scalar: float,
        stream: int,
        allocate: Callable[[int], int],
    ) -> None:
        """Runs one job on the device's own memory. A card only queues it; `allocate` gives scratch in stream order."""


def common_plans(widths: list[int]) -> Iterator[Plan]:
    """The calls that a server is ready for before it takes any."""
    for dtype in ("float32", "bfloat16", "float16"):
        for width in widths:
            x, weight = TensorType((64, width), dtype), TensorType((width,), dtype)
            yield plan_call("layer_norm", {"x": x, "weight": weight, "bias": weight}, {})
        yield plan_call("channel_stats", {"x": TensorType((8, 3, 224, 224), dtype)}, {"layout": "nchw"})
        yield plan_call("channel_stats", {"x": TensorType((8, 224, 224, 3), dtype)}, {"layout": "nhwc"})
