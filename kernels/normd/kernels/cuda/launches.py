"""Works out the launches for a problem. It is a pure function of shapes, dtypes and the card's kind."""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

from normd.kernels.cuda import tilings
from normd.kernels.cuda.tilings import Card, Tiling, ceil_div, power_of_two
from normd.kernels.cuda.variants import Variant
from normd.wire.dtypes import ITEMSIZE
from normd.wire.ops import Slot
from normd.wire.plans import Problem

_GEOMETRY = struct.Struct("11qd")  # `Launch` from `norm` on
_NORMS = ("layer", "rms", "l2")
_SETTLED_BYTES = 80  # the largest `Settled`
_MOST_TURNS = 192  # rows in one float32 sum of dweight: their roundings must stay within the promise
_MOST_TERMS = 256  # vectors in one thread's float64 sum, likewise


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    geometry: bytes
    on_total: bool = False  # x is the sum that an earlier launch wrote


class Program(NamedTuple):
    launches: tuple[Launch, ...]
    partial_bytes: int = 0  # the first part of the scratch memory; settled statistics follow
    scratch_bytes: int = 0


@lru_cache(maxsize=4096)
def program(problem: Problem, units: int, aligned: bool, batched: bool, card: Card) -> Program:
    """`aligned` is whether every address is a multiple of 16. If `batched`, a lone launch of `rows` takes a table."""
    return _Planner(problem, units, aligned, card).plan(batched)


class _Planner:
    def __init__(self, problem: Problem, units: int, aligned: bool, card: Card) -> None:
        self.problem, self.units, self.aligned, self.card = problem, units, aligned, card
        dtypes, kind = problem.dtypes, problem.kind
        x = dtypes[Slot.X]
        y = dtypes[Slot.Y] or x
        self.statistics_only = kind in ("moments", "channel_stats")
        acc = problem.arithmetic
        # An absent operand takes the likeliest type, so that it needs no variant of its own.
        weight = dtypes[Slot.WEIGHT] or dtypes[Slot.BIAS] or y
        mean, spread = dtypes[Slot.MEAN] or acc, dtypes[Slot.SPREAD] or acc
        self.base = Variant(
            "", x, y, weight, dtypes[Slot.BIAS] or weight, mean, spread, acc, gradient=kind == "gradient"
        )
        self.vector = 16 // max(ITEMSIZE[x], ITEMSIZE[y])
        self.length = ceil_div(problem.inner, self.vector)  # of a run, in vectors
        self.whole = problem.inner % self.vector == 0
        self.short_runs = tilings.is_short(self.length)
        self.across_units = kind in ("channel_stats", "batch_norm")
        self.samples, self.repeats = (1, units) if self.across_units else (units, problem.repeats)
        self.statistics = self.samples * problem.groups
        self.residual = kind == "normalize" and bool(dtypes[Slot.OTHER])
        self.launches: list[Launch] = []
        self.partial_bytes = 0

    def plan(self, batched: bool) -> Program:
        problem = self.problem
        if problem.kind == "gradient":
            self._gradient()
        elif problem.kind == "batch_norm":
            self._launch(self.base._replace(kernel="given_centres"), ceil_div(problem.groups, 256), 256)
            self._last_pass(by_columns=self.short_runs or (not self.whole and self._columns()[0] >= 8))
        elif tiling := self._resident_tiling():
            variant = self.base._replace(batched=batched, residual=self.residual, moments=self.statistics_only)
            self._rows(variant, tiling, tiling.cluster)
            return Program(tuple(self.launches))
        else:
            if self.residual:
                self._tiled_rows(self.base._replace(given=True, residual=True))
            self._statistics()
            if not self.statistics_only:
                self._last_pass(by_columns=problem.repeats > 1)
            if self.residual:
                self.launches[1:] = [launch._replace(on_total=True) for launch in self.launches[1:]]
        settles = any(launch.variant.given or launch.variant.kernel == "column_apply" for launch in self.launches)
        partial_bytes = ceil_div(self.partial_bytes, 256) * 256
        return Program(tuple(self.launches), partial_bytes, partial_bytes + settles * self.statistics * _SETTLED_BYTES)

    def _resident_tiling(self) -> Tiling | None:
        if self.across_units or self.repeats > 1:
            return None
        crowded = self.residual or not self.aligned
        return tilings.forward_tiling(self.length, self.whole, self.statistics_only, crowded, self.card)

    def _launch(self, variant: Variant, blocks: int, threads: int, *, height: int = 1, **geometry: int) -> None:
        p = self.problem
        shape = (_NORMS.index(p.norm), self.samples, self.repeats, p.groups, p.inner, p.run, p.period)
        sizes = (geometry.get(name, 0) for name in ("lanes", "tiles", "extent", "columns"))
        packed = _GEOMETRY.pack(*shape, *sizes, 1 / (self.repeats * p.inner))
        self.launches.append(Launch(variant, (blocks, height), threads, variant.shared_bytes(threads), packed))

    def _over_strips(self, variant: Variant, tiling: Tiling, tiles: int, blocks: int, **settings: Any) -> None:
        variant = variant._replace(
            aligned=self.aligned and self.whole,
            weights_aligned=self.aligned,
            lanes=min(tiling.lanes, 64),
            vectors=tiling.vectors,
            cluster=tiling.cluster,
            max_threads=tiling.max_threads,
            min_blocks=tiling.min_blocks,
            prefetch=tiling.prefetch,
            staged=tiling.staged and ITEMSIZE[variant.x] * self.vector == 16,
            **settings,
        )
        extent = ceil_div(self.length, tiles) * self.vector
        self._launch(variant, blocks * tiles, tiling.threads, lanes=tiling.lanes, tiles=tiles, extent=extent)

    def _rows(self, variant: Variant, tiling: Tiling, tiles: int) -> None:
        p = self.problem
        affine = bool(p.dtypes[Slot.WEIGHT] or p.dtypes[Slot.BIAS])
        indexed = affine and (p.groups > 1 or (p.run, p.period) != (1, p.inner))
        blocks = ceil_div(self.units * p.groups, tiling.threads // tiling.lanes)
        turns = min(tiling.turns, blocks * tiles // (16 * self.card.multiprocessors))
        if tiling.staged:  # only a block's first row is waited for
            turns = ceil_div(blocks, tilings.resident_rows(tiling, tiles, self.card))
        turns = max(turns, ceil_div(blocks * tiles, 1 << 30), 1)
        self._over_strips(
            variant, tiling, tiles, ceil_div(blocks, turns), kernel="rows", indexed=indexed, early=tiling.early
        )

    def _tiled_rows(self, variant: Variant) -> None:
        tiling = tilings.tile_tiling(self.length)
        self._rows(variant, tiling, ceil_div(self.length, tiling.lanes * tiling.vectors))

    def _last_pass(self, by_columns: bool) -> None:
        if by_columns:
            self._over_columns("column_apply", tilings.APPLY_STEPS)
        else:
            self._tiled_rows(self.base._replace(given=True))

    def _gradient(self) -> None:
        tiling = tilings.gradient_tiling(self.length, self.whole, self.vector, self.card)
        given = tiling is None
        if tiling is None:
            self._statistics()
            tiling = tilings.gradient_tile_tiling()
        tiles = ceil_div(self.length, tiling.lanes * tiling.vectors) if given else tiling.cluster
        # As many blocks as run at once, or a multiple of that. The more there are, the more shares must be added.
        teams = tiling.threads // tiling.lanes
        wave = tilings.resident_rows(tiling, tiles, self.card)
        blocks = min(ceil_div(self.units, teams), wave * ceil_div(self.units, wave * teams * _MOST_TURNS))
        self._over_strips(
            self.base, tiling, tiles, blocks, kernel="gradient", given=given, shared_block=tiling.cluster == 1
        )

        if blocks == 1 and self.aligned and self.whole:
            return
        acc_bytes = ITEMSIZE[self.base.acc]
        self.partial_bytes = max(self.partial_bytes, blocks * 2 * self.length * self.vector * acc_bytes)
        lanes = max(256 // power_of_two(ceil_div(blocks, 4)), 4)
        strips = ceil_div(self.problem.inner, lanes * 16 // acc_bytes)
        height = 2 if self.problem.dtypes[Slot.SECOND] else 1
        fold = self.base._replace(kernel="fold")
        self._launch(fold, strips, 256, height=height, lanes=lanes, tiles=blocks)

    def _columns(self) -> tuple[int, int]:
        """The folded matrix of one sample, as (rows, columns)."""
        repeat = self.problem.groups * self.problem.inner
        columns = math.lcm(repeat, self.vector)
        return ceil_div(self.repeats * repeat, columns), columns

    def _over_columns(self, kernel: str, steps: int) -> int:
        """Launches a kernel in which a thread takes about `steps` vectors. Returns the tiles of a sample."""
        rows, columns = self._columns()
        width = columns // self.vector
        strips = ceil_div(width, 32 if rows >= 8 * steps else 256)
        lanes = ceil_div(width, strips)
        teams = min(256 // lanes, ceil_div(rows, 4))
        tiles = ceil_div(rows, teams * steps)
        aligned = self.aligned and self.repeats * self.problem.groups * self.problem.inner % self.vector == 0
        variant = self.base._replace(kernel=kernel, aligned=aligned, **tilings.column_settings(aligned, self.vector))
        geometry = {"lanes": lanes, "tiles": tiles, "extent": ceil_div(rows, tiles), "columns": columns}
        self._launch(variant, self.samples * tiles * strips, lanes * teams, **geometry)
        return tiles

    def _statistics(self) -> None:
        """Launches what settles statistics that do not fit in registers."""
        if self.statistics_only:
            self.base = self.base._replace(acc="float64")
        merge = self.base._replace(kernel="statistics", moments=self.statistics_only)
        rows, columns = self._columns()
        if self.repeats > 1 and rows >= 16 and (self.short_runs or not self.across_units):
            tiles = self._over_columns(
                "column_sums", tilings.column_steps(rows * columns // self.vector, self.across_units, self.card)
            )
            self.partial_bytes = self.samples * columns * tiles * 16
            self._merge(merge, columns // self.problem.groups * tiles, tiles=tiles, columns=columns)
        elif self.short_runs:
            self._merge(merge, self.repeats * self.problem.inner)
        else:
            self._over_runs(merge)

    def _over_runs(self, merge: Variant) -> None:
        length = self.repeats * self.length
        # A row's order of summing cannot depend on how many there are. A channel's may.
        tiles, lanes = tilings.run_tiling(length, self.statistics if self.across_units else 0, self.card)
        tiles = max(tiles, ceil_div(length, lanes * _MOST_TERMS))
        settings: dict[str, Any] = {
            "aligned": self.aligned and self.whole,
            "weights_aligned": self.aligned,
            "lanes": min(lanes, 64),
            **tilings.run_settings(self.base.gradient, self.whole),
        }
        geometry = {"lanes": lanes, "tiles": tiles, "extent": ceil_div(length, tiles)}
        if tiles == 1:
            threads = lanes if lanes > 32 else 128
            self._launch(
                merge._replace(fused=True, **settings), ceil_div(self.statistics, threads // lanes), threads, **geometry
            )
        else:
            self._launch(self.base._replace(kernel="run_sums", **settings), self.statistics * tiles, lanes, **geometry)
            self.partial_bytes = self.statistics * tiles * (5 if self.base.gradient else 2) * 8
            self._merge(merge, tiles, tiles=tiles)

    def _merge(self, variant: Variant, terms: int, **geometry: int) -> None:
        # Partial sums get a warp at least, in case their values must be read again.
        lanes = min(max(power_of_two(ceil_div(terms, 8)), 32 if geometry else 1), 512)
        threads = lanes if lanes > 32 else 128
        self._launch(
            variant._replace(max_threads=512),
            ceil_div(self.statistics, threads // lanes),
            threads,
            lanes=lanes,
            **geometry,
        )
