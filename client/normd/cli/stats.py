"""`normd stats`"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from normd.cli.connecting import client_for, connects
from normd.cli.files import SUFFIXES, read_tensor
from normd.cli.progress import progress_bar
from normd.client import ChannelStats
from normd.wire.dtypes import Array
from normd.wire.errors import InvalidArgumentError

_BATCH_BYTES = 256 << 20
_FIELDS = ("sum", "sumsq", "mean", "mean_low", "var", "std")


@connects
def stats(
    connection: dict[str, Any],
    inputs: Annotated[list[str], typer.Argument(help="Files (FILE or FILE:NAME) and folders, taken as one data set.")],
    layout: Annotated[str | None, typer.Option(help="nchw or nhwc. It is needed above two axes.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, as `run batch-norm --stats` reads it.")
    ] = False,
) -> None:
    """Each channel's mean and standard deviation. Without --server it computes in this process."""
    arguments, dtypes = list(_files(inputs)), set()
    total: Any = 0
    with client_for(connection) as client, progress_bar() as progress:
        bar = progress.add_task("stats", total=len(arguments))
        for argument in arguments:
            x = read_tensor(argument)
            dtypes.add(x.dtype.name)
            try:
                for batch in _batches(x):
                    total += client.channel_stats(batch, layout=layout)  # type: ignore[arg-type]
                    progress.advance(bar, batch.size / x.size if x.size else 1)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{argument}: {error}") from None
    if as_json:
        # JSON has no NaN or infinity.
        fields = {
            name: [value if np.isfinite(value) else None for value in getattr(total, name).tolist()] for name in _FIELDS
        }
        typer.echo(json.dumps({"count": total.count, **fields}))
    else:
        _print(total, of_bytes=dtypes == {"uint8"})


def read_stats(path: Path) -> dict[str, Array]:
    try:
        fields = json.loads(path.read_bytes())
        return {name: np.array(fields[name], np.float64) for name in ("mean", "var")}
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidArgumentError(
            f"{path} must have a mean and a var, as `normd stats --json` prints them: {error!r}"
        ) from None


def _files(inputs: list[str]) -> Iterator[str]:
    for argument in inputs:
        if not Path(argument).is_dir():
            yield argument
        elif found := sorted(path for path in Path(argument).rglob("[!.]*") if path.suffix.lower() in SUFFIXES):
            yield from map(str, found)
        else:
            raise InvalidArgumentError(f"the folder {argument} has no {', '.join(SUFFIXES)} files")


def _batches(x: Array) -> list[Array]:
    return np.array_split(x, min(x.nbytes // _BATCH_BYTES + 1, len(x))) if x.ndim > 1 and x.size else [x]


def _print(total: ChannelStats, of_bytes: bool) -> None:
    table = Table(box=None, caption=f"{total.count:,} values in each channel", caption_justify="left", min_width=40)
    for heading in ("channel", "mean", "std", "var"):
        table.add_column(heading, justify="right")
    for channel, values in enumerate(zip(total.mean, total.std, total.var, strict=True)):
        table.add_row(str(channel), *(f"{value:.9g}" for value in values))
    Console().print(table)
    for label, scale in {
        "for the values as they are": 1,
        **({"for values divided by 255": 255} if of_bytes else {}),
    }.items():
        # Enough digits that the mean's rounding is lost in the spread.
        digits = 7 if (abs(total.mean) <= 100 * total.std).all() else 17
        mean, std = (", ".join(f"{value / scale:.{digits}g}" for value in values) for values in (total.mean, total.std))
        typer.echo(f"\n# {label}\nmean=[{mean}], std=[{std}]")
