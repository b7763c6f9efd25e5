"""The table of ops. Validation, cutting, batching, `Info` and the metrics' labels all read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Literal

from normd.wire.dtypes import FLOATS, INTEGERS

type Kind = Literal["normalize", "gradient", "moments", "channel_stats", "batch_norm"]
type Norm = Literal["layer", "rms", "l2"]


class Slot(IntEnum):
    """Where a kernel finds an operand's address. `job.cuh` has the same order."""

    X = 0
    OTHER = 1  # the residual, or dy
    WEIGHT = 2
    BIAS = 3
    MEAN = 4
    SPREAD = 5  # rstd, or var
    Y = 6  # or dx
    FIRST = 7  # total, dweight, or the low part of the mean
    SECOND = 8  # dbias, or std


class Role(Enum):
    """How an operand's shape follows from x's, and so how it is cut and merged."""

    VALUES = auto()  # x's shape; cut along with it
    PER_ROW = auto()  # one value a row; cut along with x
    WHOLE = auto()  # an input that every piece needs
    ROW_SUM = auto()  # an output with the weight's shape; the pieces' are added
    CHANNEL_MOMENT = auto()  # an output with one value a channel; the pieces' are merged as moments


class Axes(Enum):
    """Which of x's values share a mean and a variance."""

    ROWS = auto()  # everything from `begin_axis` on
    GROUPS = auto()  # some channels of one sample
    CHANNELS = auto()  # one channel of all samples


@dataclass(frozen=True, eq=False)
class Operand:
    name: str
    role: Role
    slot: Slot
    optional: bool = False
    needs: str | None = None  # an output that exists only with this input
    over: str | None = None  # an output that may be written over this input

    @cached_property
    def is_cut(self) -> bool:
        return self.role in (Role.VALUES, Role.PER_ROW)


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    kind: Kind
    axes: Axes
    inputs: tuple[Operand, ...]  # in the order of a stream's payload: whole ones first
    outputs: tuple[Operand, ...]
    parameters: Mapping[str, object]  # with their defaults
    norm: Norm = "layer"
    dtypes: tuple[str, ...] = FLOATS


_X = Operand("x", Role.VALUES, Slot.X)
_DY = Operand("dy", Role.VALUES, Slot.OTHER)
_RESIDUAL = Operand("residual", Role.VALUES, Slot.OTHER, optional=True)
_WEIGHT = Operand("weight", Role.WHOLE, Slot.WEIGHT, optional=True)
_BIAS = Operand("bias", Role.WHOLE, Slot.BIAS, optional=True)
_MEAN = Operand("mean", Role.PER_ROW, Slot.MEAN, optional=True)
_RSTD = Operand("rstd", Role.PER_ROW, Slot.SPREAD, optional=True)
_VAR = Operand("var", Role.PER_ROW, Slot.SPREAD)
_Y = Operand("y", Role.VALUES, Slot.Y, over="x")
_TOTAL = Operand("total", Role.VALUES, Slot.FIRST, needs="residual", over="residual")
_DX = Operand("dx", Role.VALUES, Slot.Y)
_DWEIGHT = Operand("dweight", Role.ROW_SUM, Slot.FIRST)
_DBIAS = Operand("dbias", Role.ROW_SUM, Slot.SECOND)
_GIVEN_MOMENTS = (Operand("mean", Role.WHOLE, Slot.MEAN), Operand("var", Role.WHOLE, Slot.SPREAD))
_CHANNEL_MOMENTS = (
    Operand("mean", Role.CHANNEL_MOMENT, Slot.MEAN),
    Operand("mean_low", Role.CHANNEL_MOMENT, Slot.FIRST),
    Operand("var", Role.CHANNEL_MOMENT, Slot.SPREAD),
    Operand("std", Role.CHANNEL_MOMENT, Slot.SECOND),
)

_ROW = {"begin_axis": -1, "eps": 1e-5}
_CHANNEL = {"layout": None, "eps": 1e-5}
_NUMBERS = FLOATS + INTEGERS

OPS = {
    op.name: op
    for op in (
        Op("layer_norm", "normalize", Axes.ROWS, (_WEIGHT, _BIAS, _X), (_Y,), _ROW),
        Op("rms_norm", "normalize", Axes.ROWS, (_WEIGHT, _X), (_Y,), _ROW, "rms"),
        Op("l2_normalize", "normalize", Axes.ROWS, (_X,), (_Y,), {**_ROW, "eps": 1e-12}, "l2"),
        Op(
            "layer_norm_forward",
            "normalize",
            Axes.ROWS,
            (_WEIGHT, _BIAS, _X, _RESIDUAL),
            (_Y, _MEAN, _RSTD, _TOTAL),
            _ROW,
        ),
        Op("rms_norm_forward", "normalize", Axes.ROWS, (_WEIGHT, _X, _RESIDUAL), (_Y, _RSTD, _TOTAL), _ROW, "rms"),
        Op(
            "layer_norm_backward",
            "gradient",
            Axes.ROWS,
            (_WEIGHT, _X, _DY, _MEAN, _RSTD),
            (_DX, _DWEIGHT, _DBIAS),
            _ROW,
        ),
        Op("rms_norm_backward", "gradient", Axes.ROWS, (_WEIGHT, _X, _DY, _RSTD), (_DX, _DWEIGHT), _ROW, "rms"),
        Op("moments", "moments", Axes.ROWS, (_X,), (_MEAN, _VAR), {"begin_axis": -1, "ddof": 0}, dtypes=_NUMBERS),
        Op("channel_stats", "channel_stats", Axes.CHANNELS, (_X,), _CHANNEL_MOMENTS, {"layout": None}, dtypes=_NUMBERS),
        Op("group_norm", "normalize", Axes.GROUPS, (_WEIGHT, _BIAS, _X), (_Y,), {"groups": None, **_CHANNEL}),
        Op("instance_norm", "normalize", Axes.GROUPS, (_WEIGHT, _BIAS, _X), (_Y,), _CHANNEL),
        Op(
            "batch_norm",
            "batch_norm",
            Axes.CHANNELS,
            (*_GIVEN_MOMENTS, _WEIGHT, _BIAS, _X),
            (_Y,),
            _CHANNEL,
            dtypes=_NUMBERS,
        ),
    )
}
