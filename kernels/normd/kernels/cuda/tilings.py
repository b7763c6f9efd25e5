"""How threads share a row that stays on the chip. These tables are the tuning.

`lanes`, `vectors` and `cluster` fix the order of a row's sums, so they depend on its length and the card alone.
"""

from typing import Any, NamedTuple

APPLY_STEPS = 16  # vectors for each thread of a last pass over columns


class Card(NamedTuple):
    arch: int  # 90 for sm_90
    multiprocessors: int

    @property
    def has_clusters(self) -> bool:
        return self.arch // 10 in (9, 10)


class Tiling(NamedTuple):
    lanes: int  # threads of a block on one row
    vectors: int  # 16-byte vectors in each
    cluster: int  # blocks on one row
    threads: int  # in a block
    max_threads: int
    min_blocks: int
    turns: int = 1  # rows that a team takes in a forward op
    prefetch: bool = False
    early: bool = False
    staged: bool = False


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def lanes_for(length: int, vectors: int) -> int:
    lanes = ceil_div(length, vectors)
    return power_of_two(lanes) if lanes <= 32 else ceil_div(lanes, 32) * 32


def forward_tiling(length: int, whole: bool, moments: bool, crowded: bool, card: Card) -> Tiling | None:
    """For a row of `length` vectors, the last of them `whole` or not. None if it is too long.

    If `crowded`, a thread loads each vector twice over: with a residual, or from an address that is not aligned.
    """
    cluster = power_of_two(ceil_div(length, 2048))
    if cluster > (8 if card.has_clusters and not moments else 1):
        return None
    if length <= 8:
        vectors = min(length, 2)
    elif whole:
        vectors = 8 if cluster > 1 or (moments and length > 64) else 4
    else:
        vectors = 6 if moments or lanes_for(length, 6) < min(lanes_for(length, 4), 32) else 4
    lanes = lanes_for(ceil_div(length, cluster), vectors)
    if vectors == 6:
        bounds = (384, 2)
    elif vectors == 8 and (crowded or not moments):
        bounds = (256, 2 if crowded else 3)
    else:
        bounds = (512, 2) if lanes > 256 else (256, 4)
    return Tiling(lanes, vectors, cluster, 128 if lanes <= 32 else lanes, *bounds)


def gradient_tiling(length: int, whole: bool, vector: int, card: Card) -> Tiling | None:
    """The tiling in which a multiprocessor holds most values.

    A thread keeps two sums for each of its `vector` values, so halves leave room for fewer threads.
    """

    def tiling(vectors: int, most: int) -> Tiling:
        cluster = power_of_two(ceil_div(length, most * vectors))
        lanes = lanes_for(ceil_div(length, cluster), vectors)
        return Tiling(lanes, vectors, cluster, lanes if cluster > 1 else most // lanes * lanes, most, 1, staged=True)

    if length <= 8:
        return tiling(min(length, 2), 512)
    choices = (tiling(3, 512), tiling(4, 512 if whole and vector < 8 else 384))
    return max(
        (each for each in choices if each.cluster <= (8 if card.has_clusters else 1)),
        key=lambda each: each.max_threads // each.lanes / each.cluster,
        default=None,
    )


def tile_tiling(length: int) -> Tiling:
    """For the last pass over a row, whose statistics are known. A longer row is cut into tiles."""
    vectors = 1 if length == 1 else 2 if length <= 16 else 4
    lanes = min(lanes_for(length, vectors), 256)
    return Tiling(lanes, vectors, 1, 128 if lanes <= 32 else lanes, 512, 2)


def gradient_tile_tiling() -> Tiling:
    return Tiling(256, 2, 1, 256, 256, 2)


def resident_rows(tiling: Tiling, tiles: int, card: Card) -> int:
    """How many sets of `tiles` blocks run at once."""
    blocks = card.multiprocessors * (tiling.min_blocks * tiling.max_threads // tiling.threads)
    # A cluster must lie within one of the card's partitions, which leaves some multiprocessors over.
    return max(blocks * (9 if tiling.cluster > 2 else 10) // (10 * tiles), 1)


def run_tiling(length: int, channels: int, card: Card) -> tuple[int, int]:
    """(tiles, lanes) for a statistic of `length` vectors. `channels` is their number, or 0 if it must not matter."""
    lanes = min(power_of_two(ceil_div(length, 8)), 256)
    if not channels:
        return ceil_div(length, 4096), lanes
    resident = card.multiprocessors * 1024  # threads
    if channels >= card.multiprocessors * 3 // 2:
        return 1, min(power_of_two(ceil_div(length, 8)), max(power_of_two(resident // channels + 1) // 2, 32), 512)
    return min(resident // (256 * channels), ceil_div(length, 2048)), lanes


def is_short(length: int) -> bool:
    """Whether runs of `length` vectors are better read as columns."""
    return length < 4


def run_settings(gradient: bool, whole: bool) -> dict[str, int]:
    return {"vectors": 2 if gradient or not whole else 4, "max_threads": 512, "min_blocks": 2}


def column_settings(aligned: bool, vector: int) -> dict[str, Any]:
    return {"vectors": 8 if aligned and vector <= 8 else 4, "min_blocks": 2}


def column_steps(length: int, alone: bool, card: Card) -> int:
    """Vectors for each thread to sum, of a sample of `length`. If `alone`, no other sample helps to fill the card."""
    if not alone:
        return 64
    wave = card.multiprocessors * 2 * 256
    return max(ceil_div(length, wave * ceil_div(length, wave * 128)) * 21 // 20, 8)
