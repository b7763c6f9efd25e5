"""The compile-time settings of a kernel. Each field has a few values, so there is a bounded number of variants."""

from typing import NamedTuple

_TYPES = {"x": "T", "y": "Y", "weight": "Weight", "bias": "Bias", "mean": "Mean", "spread": "Spread", "acc": "Acc"}


class Variant(NamedTuple):
    kernel: str  # a .cu file
    x: str
    y: str
    weight: str
    bias: str
    mean: str
    spread: str
    acc: str
    aligned: bool = False  # every vector is whole, and starts on a multiple of 16 bytes
    weights_aligned: bool = False
    lanes: int = 0  # see team.cuh
    vectors: int = 1  # that a thread holds, or has in flight
    cluster: int = 1
    max_threads: int = 256
    min_blocks: int = 1  # that must fit a multiprocessor, which caps the registers
    prefetch: bool = False  # the next turn's row is called into the L2 cache
    staged: bool = False  # or into shared memory
    early: bool = False  # weights are loaded before the statistics are taken
    shared_block: bool = False
    batched: bool = False
    indexed: bool = False
    residual: bool = False
    given: bool = False
    moments: bool = False
    gradient: bool = False
    fused: bool = False

    def shared_bytes(self, threads: int) -> int:
        """For the trays of trays.cuh."""
        if self.kernel not in ("rows", "gradient"):
            return 0
        trays = self.staged * (1 + (self.gradient or self.residual)) + (not self.aligned and not self.moments)
        return threads // 32 * trays * (32 * self.vectors + 2) * 16

    def header(self) -> str:
        """The text of "variant.cuh"."""
        settings = self._asdict()
        del settings["kernel"]
        lines = [f"using {alias} = {settings.pop(field)};" for field, alias in _TYPES.items()]
        lines += [f"constexpr auto {name.upper()} = {str(value).lower()};" for name, value in settings.items()]
        lines.append(f"#define CLUSTER_DIMS {'__cluster_dims__(CLUSTER)' if self.cluster > 1 else ''}")
        return "\n".join(lines) + "\n"
