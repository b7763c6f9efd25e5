"""Channel statistics, and how two of them merge."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from normd.wire.errors import InvalidArgumentError


@dataclass(frozen=True, eq=False)
class ChannelStats:
    """The moments of each channel, in float64. Two merge with `+` or `sum()`, as accurately as one pass over both.

    The arrays are of the input's kind (NumPy, torch or CuPy), on its device.
    """

    count: int  # values in each channel
    mean: Any
    mean_low: Any  # what rounding took from `mean`; merging needs it where the mean dwarfs the spread
    var: Any  # with ddof 0
    std: Any  # stays finite and exact where `var` overflows or underflows

    @property
    def sum(self) -> Any:
        return self.mean * self.count + self.mean_low * self.count if self.count else self._zeros()

    @property
    def sumsq(self) -> Any:
        return (self.var + self.mean * self.mean) * self.count if self.count else self._zeros()

    def __add__(self, other: ChannelStats) -> ChannelStats:
        if not isinstance(other, ChannelStats):
            return NotImplemented
        if len(self.mean) != len(other.mean):
            raise InvalidArgumentError(
                f"statistics of {len(self.mean)} channels cannot merge with statistics of {len(other.mean)}; "
                "every batch must have the same channels, in the same layout"
            )
        heavy, light = (self, other) if self.count >= other.count else (other, self)
        if not light.count:
            return heavy
        with np.errstate(all="ignore"):
            return heavy._absorb(light)

    def __radd__(self, other: int) -> ChannelStats:
        return self if other == 0 else NotImplemented

    @property
    def _library(self) -> Any:
        return sys.modules[type(self.mean).__module__.partition(".")[0]]

    def _zeros(self) -> Any:
        return self._library.zeros_like(self.mean)

    def _absorb(self, light: ChannelStats) -> ChannelStats:
        xp = self._library
        light_mean, light_low, light_var, light_std = map(
            xp.asarray, (light.mean, light.mean_low, light.var, light.std)
        )
        count = self.count + light.count
        mine, theirs = self.count / count, light.count / count
        # Halved, because the difference of two finite means can overflow.
        half_gap = (light_mean * 0.5 - self.mean * 0.5) + (light_low - self.mean_low) * 0.5

        step = self.mean_low + half_gap * (2 * theirs)
        mean = self.mean + step
        taken = mean - self.mean
        mean_low = (self.mean - (mean - taken)) + (step - taken)

        between = half_gap * (2 * math.sqrt(mine * theirs))
        var = self.var * mine + light_var * theirs + between * between
        std = xp.hypot(xp.hypot(self.std * math.sqrt(mine), light_std * math.sqrt(theirs)), between)
        in_range = (var > 1e-290) & (var < math.inf)
        return ChannelStats(
            count, mean, mean_low, xp.where(in_range, var, std * std), xp.where(in_range, xp.sqrt(var), std)
        )
