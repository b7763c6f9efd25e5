"""`normd run`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from normd.cli.connecting import client_for, connects, file_option
from normd.cli.files import check_output, names_in, read_tensor, split_name, writing
from normd.cli.progress import progress_bar
from normd.cli.stats import read_stats
from normd.client import Client
from normd.wire.dtypes import Array, TensorType, as_bytes, name_of
from normd.wire.errors import InvalidArgumentError
from normd.wire.ops import OPS, Axes, Operand, Role
from normd.wire.pieces import Piece, cut, whole
from normd.wire.plans import Plan, plan_call
from normd.wire.spans import read_span
from normd.wire.totals import Totals, empty_outputs

_PIECE_BYTES = 64 << 20
_NAMES = [name.replace("_", "-") for name in OPS if name != "channel_stats"]


def _tensor_option(description: str) -> Any:
    return typer.Option(metavar="FILE[:NAME]", help=description)


@connects
def run(
    connection: dict[str, Any],
    op: Annotated[str, typer.Argument(help=", ".join(_NAMES))],
    x: Annotated[
        str, typer.Argument(metavar="INPUT", help="An .npy, .npz or .safetensors file, as FILE or FILE:NAME.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="A file of those kinds. It may be the input.")
    ],
    weight: Annotated[str | None, _tensor_option("The weight.")] = None,
    bias: Annotated[str | None, _tensor_option("The bias.")] = None,
    residual: Annotated[str | None, _tensor_option("For the forward ops.")] = None,
    dy: Annotated[str | None, _tensor_option("For the backward ops.")] = None,
    stats: Annotated[Path | None, file_option("For batch-norm: the output of `normd stats --json`.")] = None,
    begin_axis: Annotated[int | None, typer.Option(show_default="-1", help="The first axis of a row.")] = None,
    eps: Annotated[float | None, typer.Option(show_default="the op's", help="Added inside the square root.")] = None,
    ddof: Annotated[int | None, typer.Option(show_default="0", help="For moments.")] = None,
    groups: Annotated[int | None, typer.Option(help="For group-norm.")] = None,
    layout: Annotated[str | None, typer.Option(help="nchw or nhwc, for the ops on channels.")] = None,
) -> None:
    """Run an op on a file of any size. Without --server it computes in this process."""
    if op.replace("_", "-") not in _NAMES:
        raise InvalidArgumentError(f"there is no op {op!r} to run; the ops are {', '.join(_NAMES)}")
    op = op.replace("-", "_")
    if (op == "batch_norm") != bool(stats):
        raise InvalidArgumentError("batch-norm, and only it, takes --stats: the output of `normd stats --json`")
    files = _given(x=x, weight=weight, bias=bias, residual=residual, dy=dy)
    arrays = {name: read_tensor(argument) for name, argument in files.items()} | (read_stats(stats) if stats else {})
    types = {name: TensorType(array.shape, name_of(array.dtype)) for name, array in arrays.items()}
    plan = plan_call(op, types, _given(begin_axis=begin_axis, eps=eps, ddof=ddof, groups=groups, layout=layout))
    check_output(output, len(plan.outputs))
    for path, _ in map(split_name, files.values()):
        if output.exists() and output.samefile(path) and len(names_in(path)) > 1:
            raise InvalidArgumentError(f"{output} has other tensors too, which would be lost; write to another file")

    outputs = {operand.name: tensor for operand, tensor in plan.outputs.items()}
    with client_for(connection) as client, progress_bar() as progress, writing(output, outputs) as sinks:
        bar, totals = progress.add_task(op, total=plan.size), Totals(plan, whole(plan))
        for piece in cut(plan, _PIECE_BYTES):
            parts = _compute(client, plan, piece, arrays)
            totals.add(piece, parts)
            for operand, part in parts.items():
                if operand.is_cut:
                    sinks[operand.name].write(as_bytes(part))
            progress.update(bar, completed=piece.stop)
        for operand, total in (totals.result() if plan.size else empty_outputs(plan)).items():
            sinks[operand.name].write(as_bytes(total))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _compute(client: Client, plan: Plan, piece: Piece, arrays: Mapping[str, Array]) -> dict[Operand, Array]:
    """Makes one piece a call of its own."""
    arguments, shape, problem = {**plan.parameters, **arrays}, arrays["x"].shape, piece.problem
    if plan.op.axes is Axes.CHANNELS:
        shape, channels = (
            (piece.units, problem.groups, problem.inner),
            slice(piece.first_channel, piece.first_channel + problem.groups),
        )
        arguments |= {"layout": "nchw"} | {
            operand.name: arrays[operand.name][channels] for operand in plan.inputs if not operand.is_cut
        }
    elif plan.op.axes is Axes.ROWS:
        shape, arguments["begin_axis"] = (piece.units, *shape[plan.parameters["begin_axis"] :]), 1
    else:
        shape = (piece.units, *shape[1:])
    for operand in plan.inputs:
        if operand.role is Role.VALUES:
            arguments[operand.name] = read_span(arrays[operand.name], piece.start, piece.stop).reshape(shape)
    result = getattr(client, plan.op.name)(**arguments)
    return {operand: getattr(result, operand.name) if isinstance(result, tuple) else result for operand in plan.outputs}
