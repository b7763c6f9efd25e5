"""Puts load on a server from several processes, and measures it."""

import asyncio
import gc
import inspect
import itertools
import math
import multiprocessing
import random
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from normd.cli.answers import error_of
from normd.client import AsyncClient, Client
from normd.wire.dtypes import FLOATS, Array, TensorType, numpy_dtype
from normd.wire.errors import NormdError, OverloadedError
from normd.wire.ops import Axes, Role
from normd.wire.plans import Plan, op_named, plan_call

_CHECKED_BYTES = 4 << 20  # of each sampled answer of a row op
_SAMPLES = 4  # answers of each kind that one process keeps, and checks after the run
_MOST_PENDING = 20_000  # in one process of an open loop


@dataclass(frozen=True)
class Load:
    connection: dict[str, Any]  # the arguments of a `Client`
    kinds: tuple[tuple[str, tuple[int, ...], str], ...]  # op, shape and dtype, taken in turn
    concurrency: int = 1  # calls in flight, in all processes together
    rate: float | None = None  # arrivals a second; if set, calls do not wait for each other
    processes: int = 1
    duration: float = 5.0
    warm_up: float = 1.0
    plain: bool = False  # array weights and a fresh result, rather than `put`, `empty` and `out=`


@dataclass
class _Tally:
    seconds: array[float] = field(default_factory=lambda: array("d"))
    input_bytes: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    checked: int = 0
    wrong: int = 0
    last_end: float = 0.0


def plan_for(op_name: str, shape: tuple[int, ...], dtype: str) -> Plan:
    """The call that is made of an op: with its weights and the inputs that it needs, and channels on axis 1."""
    op = op_named(op_name)
    length = shape[-1 if op.axes is Axes.ROWS or len(shape) < 2 else 1]
    types = {
        Role.VALUES: TensorType(shape, dtype),
        Role.WHOLE: TensorType((length,), dtype if dtype in FLOATS else "float32"),
    }
    inputs = {
        operand.name: types[operand.role] for operand in op.inputs if operand.role is Role.WHOLE or not operand.optional
    }
    choices = {"layout": "nchw", "groups": math.gcd(length, 32)}
    return plan_call(op_name, inputs, {name: value for name, value in choices.items() if name in op.parameters})


class _Kind:
    """One kind of call, with its inputs, and a sample of its answers."""

    def __init__(self, plan: Plan, generator: np.random.Generator) -> None:
        self._plan, self._seen = plan, 0
        self._inputs: dict[str, Array] = {}
        for operand, (shape, dtype) in plan.inputs.items():
            values = generator.standard_normal(shape, np.float32)
            values = abs(values) + 1 if operand.name == "var" else values if dtype in FLOATS else abs(values) * 20
            self._inputs[operand.name] = values.astype(numpy_dtype(dtype), copy=False)
        x = self._inputs["x"]
        self.input_bytes = x.nbytes
        self._rows = (
            slice(None)
            if plan.op.kind == "channel_stats" or x.ndim < 2
            else slice(-max(_CHECKED_BYTES // (x[0].nbytes or 1), 1), None)
        )
        self._samples: list[Any] = []

    async def bind(self, client: AsyncClient, plain: bool) -> Callable[[], Any]:
        """A function that makes the call. Each has its own `out`."""
        method, plan = getattr(client, self._plan.op.name), self._plan
        arguments: dict[str, Any] = {**self._inputs, **plan.parameters}
        if not plain:
            if not hasattr(self, "_prepared"):
                self._prepared = {
                    operand.name: await self._prepare(client, operand.is_cut, self._inputs[operand.name])
                    for operand in plan.inputs
                }
            arguments |= self._prepared
            if "out" in inspect.signature(method).parameters and self.input_bytes > 1 << 20:
                shape, dtype = next(iter(plan.outputs.values()))
                arguments["out"] = await client.empty(shape, numpy_dtype(dtype))
        return partial(method, **arguments)

    async def _prepare(self, client: AsyncClient, is_cut: bool, values: Array) -> Any:
        if not is_cut:
            return await client.put(values)
        placed = await client.empty(values.shape, values.dtype)
        placed[...] = values
        return placed

    def sample(self, result: Any) -> None:
        """Keeps an even sample of all the answers."""
        self._seen += 1
        if self._seen <= _SAMPLES or random.random() * self._seen < _SAMPLES:
            if isinstance(result, np.ndarray):
                result = result[self._rows].copy()
            elif isinstance(result, tuple):
                result = result._make(part[self._rows].copy() if getattr(part, "ndim", 0) else part for part in result)  # type: ignore[attr-defined]
            if len(self._samples) == _SAMPLES:
                self._samples.pop(random.randrange(_SAMPLES))
            self._samples.append(result)

    def check(self, tally: _Tally) -> None:
        plan = self._plan
        inputs = {
            operand.name: self._inputs[operand.name][self._rows if operand.is_cut else slice(None)]
            for operand in plan.inputs
        }
        main_dtype = numpy_dtype(next(iter(plan.outputs.values())).dtype)
        tolerance = max(float(np.spacing(main_dtype.type(1))), 1e-4)
        for result in self._samples:
            tally.checked += 1
            tally.wrong += not error_of(plan.op.name, inputs, result, plan.problem.groups) <= tolerance


class _Generator:
    def __init__(self, load: Load, index: int) -> None:
        self._load, self._index, self.tally = load, index, _Tally()
        generator = np.random.default_rng(index)
        self.kinds = [_Kind(plan_for(*kind), generator) for kind in load.kinds]

    async def run(self) -> None:
        load = self._load
        async with AsyncClient(**load.connection) as client:
            count = 1 if load.rate else len(range(self._index, load.concurrency, load.processes))
            callers = [[(kind, await kind.bind(client, load.plain)) for kind in self.kinds] for _ in range(count)]
            self._start = math.inf
            for kind, call in callers[0] if callers else ():
                await self._time(kind, call, 0.0)  # compiles, connects and pins
            gc.freeze()
            await asyncio.to_thread(_barrier.wait)
            self._start = time.monotonic() + load.warm_up
            self._stop = self._start + load.duration
            if load.rate:
                await self._open_loop(itertools.cycle(callers[0]), load.rate / load.processes)
            else:
                await asyncio.gather(*(self._closed_loop(calls, index) for index, calls in enumerate(callers)))
            self.tally.last_end -= self._start

    async def _time(self, kind: _Kind, call: Callable[[], Any], due: float) -> None:
        try:
            result = await call()
        except NormdError as error:
            self.tally.errors[f"{type(error).__name__}: {error}"] += 1
            return
        if due >= self._start:
            self.tally.last_end = now = time.monotonic()
            self.tally.seconds.append(now - due)
            self.tally.input_bytes += kind.input_bytes
            kind.sample(result)

    async def _closed_loop(self, calls: list[tuple[_Kind, Callable[[], Any]]], first: int) -> None:
        for kind, call in itertools.islice(itertools.cycle(calls), first, None):
            if (now := time.monotonic()) >= self._stop:
                return
            await self._time(kind, call, now)

    async def _open_loop(self, calls: Iterator[tuple[_Kind, Callable[[], Any]]], rate: float) -> None:
        """Latency counts from when a call was due, so a generator that falls behind hides nothing."""
        pending: set[asyncio.Task[None]] = set()
        due = time.monotonic()
        while (due := due + random.expovariate(rate)) < self._stop:
            # The event loop's timers are up to a millisecond late.
            while (early := due - time.monotonic()) > 0:
                await asyncio.sleep(early - 0.001 if early > 0.002 else 0)
            if len(pending) == _MOST_PENDING:
                self.tally.errors[
                    f"{OverloadedError.__name__}: {_MOST_PENDING} calls were waiting; lower the rate"
                ] += 1
                await asyncio.sleep(0)
                continue
            pending.add(task := asyncio.create_task(self._time(*next(calls), due)))
            task.add_done_callback(pending.discard)
        await asyncio.gather(*pending)


_barrier: Any = None


def _join(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def _generate(load: Load, index: int) -> _Tally:
    try:
        generator = _Generator(load, index)
        asyncio.run(generator.run())
    except BaseException:
        _barrier.abort()
        raise
    for kind in generator.kinds:
        kind.check(generator.tally)
    return generator.tally


@contextmanager
def generators(processes: int) -> Iterator[Callable[[Load, Callable[[float], None]], dict[str, Any]]]:
    """Starts the processes, and gives a function that runs a load on them. It tells its progress as a share of 1."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(processes + 1)
    with ProcessPoolExecutor(processes, context, _join, (barrier,)) as pool:

        def run(load: Load, progress: Callable[[float], None]) -> dict[str, Any]:
            client = Client(**load.connection)
            client.info()
            futures = [pool.submit(_generate, load, index) for index in range(processes)]
            while barrier.n_waiting < processes:
                for future in wait(futures, 0.01).done:
                    future.result()
            barrier.wait()
            started = time.monotonic()
            time.sleep(load.warm_up)
            before = client.info().usage
            while wait(futures, 0.1).not_done:
                progress(min((time.monotonic() - started) / (load.warm_up + load.duration), 1))
            after = client.info().usage
            return _report(
                load, [future.result() for future in futures], {name: after[name] - before[name] for name in after}
            )

        yield run


def _report(load: Load, tallies: list[_Tally], usage: dict[str, float]) -> dict[str, Any]:
    milliseconds = np.concatenate([np.array(tally.seconds) for tally in tallies]) * 1000
    errors = sum((tally.errors for tally in tallies), Counter[str]())
    elapsed, pieces = max(load.duration, *(tally.last_end for tally in tallies)), usage["pieces"] or 1
    quantiles = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {
        **({"rate": load.rate} if load.rate else {"concurrency": load.concurrency}),
        "calls": len(milliseconds),
        "errors": errors.total(),
        "error_messages": dict(errors.most_common(5)),
        "checked": sum(tally.checked for tally in tallies),
        "wrong": sum(tally.wrong for tally in tallies),
        "calls_per_second": len(milliseconds) / elapsed,
        "input_gb_per_second": sum(tally.input_bytes for tally in tallies) / elapsed / 1e9,
        "latency_ms": {
            name: float(np.percentile(milliseconds, at)) if len(milliseconds) else None
            for name, at in quantiles.items()
        },
        "queue_ms": usage["queue_seconds"] / pieces * 1000,
        "compute_ms": usage["compute_seconds"] / pieces * 1000,
        "batch": usage["pieces"] / (usage["launches"] or 1),
    }
