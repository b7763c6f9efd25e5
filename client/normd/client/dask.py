"""normd's ops over Dask arrays: each block is one call, made by the worker that has it."""

import operator
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from normd.client._api import LayerNormBackward, LayerNormForward, Methods, Moments, RmsNormBackward, RmsNormForward
from normd.client._arrays import to_numpy
from normd.client._clients import Client
from normd.client._handles import Handle
from normd.client._transport import Request
from normd.wire.dtypes import Array, name_of, numpy_dtype
from normd.wire.errors import InvalidArgumentError, UnavailableError
from normd.wire.ops import OPS, Axes, Operand, Role
from normd.wire.plans import Plan
from normd.wire.stats import ChannelStats

try:
    import dask
    import dask.array as da
except ModuleNotFoundError as error:
    raise UnavailableError(f"{error.name} is not installed; install normd with the 'dask' extra") from error

__all__ = ["DaskClient"]

_FAN_IN = 8  # of the tree in which the blocks' sums merge


class DaskClient(Methods[Any, LayerNormForward, RmsNormForward, LayerNormBackward, RmsNormBackward, Moments, Any]):
    """`Client`'s ops, lazily. They return Dask arrays, and `channel_stats` a delayed `ChannelStats`."""

    def __init__(self, client: Client) -> None:
        self._settings = pickle.dumps(client)

    def _call(self, request: Request, result: Callable[..., Any]) -> Any:
        plan, inputs = _checked(request)
        whole_axes = _whole_axes(plan, inputs["x"].ndim)
        x = _with_whole(inputs["x"], whole_axes)
        per_row = tuple((1,) if axis in whole_axes else sizes for axis, sizes in enumerate(x.chunks))
        cut = {
            operand: inputs[operand.name][(..., *[None] * (x.ndim - len(shape)))].rechunk(
                x.chunks if operand.role is Role.VALUES else per_row
            )
            for operand, (shape, _) in plan.inputs.items()
            if operand.is_cut
        }
        wholes = {operand.name: inputs[operand.name] for operand in plan.inputs if not operand.is_cut}
        answers = da.map_blocks(
            _answer,
            dask.delayed(_Task(self._settings, plan, wholes, list(cut), len(whole_axes)), traverse=False),
            *cut.values(),
            chunks=x.chunks,
            meta=np.empty((0,) * x.ndim, object),
            token=plan.op.name,
        )
        if plan.op.kind == "channel_stats":
            return _merged(answers.to_delayed().ravel())
        outputs = {}
        for operand, (shape, dtype) in plan.outputs.items():
            meta = np.empty((0,) * x.ndim, numpy_dtype(dtype))
            if operand.role is Role.VALUES:
                outputs[operand.name] = answers.map_blocks(_part, operand.name, x.ndim, meta=meta)
            elif operand.role is Role.PER_ROW:
                rows = answers.map_blocks(_part, operand.name, x.ndim, chunks=per_row, meta=meta)
                outputs[operand.name] = rows[(..., *[0] * len(whole_axes))]
            else:
                parts = [dask.delayed(_widened)(answer, operand.name) for answer in answers.to_delayed().ravel()]
                outputs[operand.name] = da.from_delayed(_merged(parts), shape, float).astype(numpy_dtype(dtype))
        return result(**outputs)

    def _sum_calls(self, requests: Iterable[Request], result: Callable[..., Any]) -> Any:
        return _merged([self._call(request, result) for request in requests])


class _Task:
    """What every block of one call has in common. It travels to the workers."""

    def __init__(
        self, settings: bytes, plan: Plan, wholes: dict[str, Array], cut: list[Operand], whole_axes: int
    ) -> None:
        self.settings, self.op, self.constants = settings, plan.op.name, {**wholes, **plan.parameters}
        # Each input that is cut, with the index that drops the axes which lined it up with x.
        self.cut: dict[str, Any] = {
            operand.name: (..., *[0] * whole_axes * (operand.role is Role.PER_ROW)) for operand in cut
        }


@lru_cache(maxsize=16)
def _client(settings: bytes) -> Client:
    """One for each worker process, so that its tasks share connections."""
    client: Client = pickle.loads(settings)
    return client


def _answer(task: _Task, *blocks: Array) -> Any:
    inputs = {name: block[index] for (name, index), block in zip(task.cut.items(), blocks, strict=True)}
    return getattr(_client(task.settings), task.op)(**inputs, **task.constants)


def _part(answer: Any, name: str, rank: int) -> Array:
    part: Array = getattr(answer, name) if isinstance(answer, tuple) else answer
    return part.reshape(part.shape + (1,) * (rank - part.ndim))


def _widened(answer: Any, name: str) -> Array:
    return np.asarray(getattr(answer, name), np.float64)


def _added(*parts: Array | ChannelStats) -> Any:
    return reduce(operator.add, parts)


def _merged(parts: Sequence[Any]) -> Any:
    """The sum of delayed values, by a tree whose shape depends on their number alone."""
    while len(parts) > 1:
        parts = [dask.delayed(_added)(*parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)]
    return parts[0]


def _checked(request: Request) -> tuple[Plan, dict[str, Any]]:
    """The plan of the whole call, and its inputs: Dask arrays if they are cut along with x, or else NumPy's."""
    if request.out is not None:
        raise InvalidArgumentError("a Dask call has no out; use dask.array.store on its result")
    inputs: dict[str, Any] = {}
    for operand in OPS[request.op].inputs:
        if (value := request.inputs.get(operand.name)) is None:
            continue
        if not (operand.is_cut and isinstance(value, da.Array)):
            value = value.array if type(value) is Handle else to_numpy(operand.name, value)
        if np.isnan(value.size):
            raise InvalidArgumentError(f"{operand.name} has chunks of unknown size; call its compute_chunk_sizes()")
        inputs[operand.name] = da.asarray(value) if operand.is_cut else value
    return request.plan(
        tuple((name, value.shape, name_of(value.dtype)) for name, value in inputs.items()), None
    ), inputs


def _whole_axes(plan: Plan, rank: int) -> range:
    """The axes of x that no block may cut."""
    if plan.op.axes is Axes.CHANNELS:
        return range(rank - 1, rank) if plan.parameters["layout"] == "nhwc" else range(1, 2)
    return range(plan.parameters.get("begin_axis", 1) % rank, rank)


def _with_whole(x: Any, axes: range) -> Any:
    """Where blocks must be joined along those axes, they get thinner along the others."""
    if all(x.numblocks[axis] == 1 for axis in axes):
        return x
    return x.rechunk({axis: -1 if axis in axes else "auto" for axis in range(x.ndim)})
