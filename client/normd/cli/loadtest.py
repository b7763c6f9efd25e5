"""`normd loadtest`"""

import itertools
import json
import math
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
lazy from matplotlib.figure import Figure

from normd.cli.connecting import connects
from normd.cli.load import Load, generators, plan_for
from normd.cli.progress import progress_bar
from normd.wire.errors import InvalidArgumentError, NormdError, UnavailableError


@connects
def loadtest(
    connection: dict[str, Any],
    op: Annotated[str, typer.Option(help="An op, or several with commas, to mix.")] = "layer-norm",
    shape: Annotated[str, typer.Option(help="x's shape, or several with commas. Channels are on axis 1.")] = "1x4096",
    dtype: Annotated[str, typer.Option(help="x's dtype, or several with commas.")] = "float32",
    concurrency: Annotated[
        str | None, typer.Option(show_default="1", help="Calls in flight. Several, with commas, are a sweep.")
    ] = None,
    rate: Annotated[str | None, typer.Option(help="Poisson arrivals a second, instead. Several are a sweep.")] = None,
    processes: Annotated[int, typer.Option(min=1, help="Client processes, which share the load.")] = 1,
    duration: Annotated[float, typer.Option(min=0.01, help="Seconds measured at each step.")] = 5.0,
    warm_up: Annotated[float, typer.Option(min=0, help="Seconds before each step that are not.")] = 1.0,
    plain: Annotated[
        bool, typer.Option("--plain", help="Send weights with each call, and take a fresh result.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
    chart: Annotated[
        Path | None, typer.Option(help="Draw latency against throughput to this .svg or .png file.")
    ] = None,
) -> None:
    """Measure a server's latency and throughput. Exits non-zero on an error, or on a wrong answer."""
    if concurrency and rate:
        raise InvalidArgumentError("give --concurrency (a closed loop) or --rate (an open one), not both")
    if chart and not find_spec("matplotlib"):
        raise UnavailableError("matplotlib is not installed; for --chart, install normd with the 'chart' extra")
    if chart and (chart.suffix not in (".svg", ".png") or not chart.parent.is_dir()):
        raise InvalidArgumentError(f"--chart is {chart}; it must be an .svg or .png file in a folder that exists")
    kinds = tuple(itertools.product(_items(op.replace("-", "_")), map(_shape, _items(shape)), _items(dtype)))
    for kind in kinds:
        plan_for(*kind)
    steps: list[dict[str, Any]] = (
        [{"rate": _positive("--rate", item, float)} for item in _items(rate)]
        if rate
        else [{"concurrency": _positive("--concurrency", item, int)} for item in _items(concurrency or "1")]
    )

    reports: list[dict[str, Any]] = []
    with generators(processes) as run, progress_bar() as progress:
        bar = progress.add_task("load", total=len(steps))
        for step in steps:
            progress.update(bar, description=" ".join(f"{name} {value:g}" for name, value in step.items()))
            load = Load(connection, kinds, processes=processes, duration=duration, warm_up=warm_up, plain=plain, **step)
            reports.append(run(load, lambda share: progress.update(bar, completed=len(reports) + share)))

    if as_json:
        busiest = max(reports, key=lambda report: report["calls_per_second"])
        totals = {name: sum(report[name] for report in reports) for name in ("calls", "errors", "checked", "wrong")}
        typer.echo(json.dumps(busiest | totals | {"steps": reports}, indent=2))
    else:
        Console(width=120).print(_table(reports))
    if chart:
        _draw(reports, chart)
    _raise_on_failure(reports)


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x×][1-9]\d*)*", text):
        raise InvalidArgumentError(f"--shape is {text!r}; it must be like 1x4096 or 8x64x32x32")
    return tuple(map(int, re.split("[x×]", text)))


def _positive(option: str, text: str, kind: type[int] | type[float]) -> float:
    try:
        if 0 < kind(text) < math.inf:
            return kind(text)
    except ValueError:
        pass
    raise InvalidArgumentError(f"{option} is {text!r}; it must be a number above 0, or several with commas")


def _table(reports: list[dict[str, Any]]) -> Table:
    step = "rate" if "rate" in reports[0] else "concurrency"
    table = Table(
        box=None, caption="times in ms; queue and compute are the server's means for a piece", caption_justify="left"
    )
    for heading in (step, "calls/s", "GB/s", "p50", "p90", "p99", "max", "queue", "compute", "batch", "errors"):
        table.add_column(heading, justify="right")
    for report in reports:
        times = (*report["latency_ms"].values(), report["queue_ms"], report["compute_ms"])
        table.add_row(
            f"{report[step]:g}",
            f"{report['calls_per_second']:,.0f}",
            f"{report['input_gb_per_second']:.2f}",
            *("-" if time is None else f"{time:.2f}" for time in times),
            f"{report['batch']:.1f}",
            str(report["errors"]),
        )
    return table


def _draw(reports: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in ("p50", "p90", "p99"):
        axes.plot(
            [report["calls_per_second"] for report in reports],
            [report["latency_ms"][name] for report in reports],
            "o-",
            label=name,
        )
    axes.set(xlabel="calls a second", ylabel="latency, ms", yscale="log")
    axes.grid(which="both", alpha=0.3)
    axes.legend()
    figure.savefig(path)


def _raise_on_failure(reports: list[dict[str, Any]]) -> None:
    for report in reports:
        if report["wrong"]:
            raise NormdError(f"{report['wrong']} of {report['checked']} sampled answers were wrong")
        if report["errors"]:
            raise NormdError(f"{report['errors']} calls failed; most with {next(iter(report['error_messages']))}")
