"""`Client.local`: the server's kernels, in the caller's process."""

import asyncio
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from importlib.metadata import version
from typing import Any

from normd.client._arrays import new_array
from normd.client._direct_call import run_directly
from normd.client._host_call import HostCall
from normd.client._transport import Info, Request, Transport
from normd.kernels import Backend, open_device
from normd.wire.dtypes import Array
from normd.wire.ops import OPS, Operand
from normd.wire.pieces import PIECE_BYTES, Piece, cut, row_bytes, whole
from normd.wire.plans import MAX_RANK
from normd.wire.spans import as_plain, is_plain

_LEAST_PIECE_BYTES = 2 << 20  # that are worth another thread's time
_COPIED_PIECE_BYTES = 8 << 20
_MOST_PIECES = 16  # where nothing is copied


@cache
def _backend(device: str) -> Backend:
    return open_device(device)[0]


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own pool."""
    return ThreadPoolExecutor(threads, thread_name_prefix="normd")


class Local(Transport):
    def __init__(self, device: str, threads: int | None = None) -> None:
        self._device, self._backend = device, _backend(device)
        usable = os.process_cpu_count() or 1
        self._wanted_threads = threads
        self._threads = threads or (usable if self._backend.in_host_memory else min(usable, 4))

    def __reduce__(self) -> tuple[type[Local], tuple[str, int | None]]:
        return Local, (self._device, self._wanted_threads)

    def run(self, request: Request) -> dict[str, Any]:
        return run_directly(self._backend, request) or self._run_on_host(request)

    async def run_async(self, request: Request) -> dict[str, Any]:
        # A tensor on the card belongs to this thread's stream, and its call does not block.
        if not self._backend.in_host_memory and (outputs := run_directly(self._backend, request)):
            return outputs
        call = HostCall(request)
        await asyncio.to_thread(self._compute, call)
        return call.result()

    def info(self) -> Info:
        backend = self._backend
        return Info(
            version("normd"), backend.description, backend.fingerprint, dict.fromkeys(OPS), {"rank": MAX_RANK}, {}
        )

    def close(self) -> None:
        """The device and the threads are shared by all local clients."""

    def _run_on_host(self, request: Request) -> dict[str, Any]:
        call = HostCall(request)
        self._compute(call)
        return call.result()

    def _compute(self, call: HostCall) -> None:
        plan, everything = call.plan, whole(call.plan)
        if not plan.size:
            return
        piece_bytes = self._piece_bytes(call)
        if piece_bytes is None:
            inputs = {operand: as_plain(call.arrays[operand.name]) for operand in plan.inputs}
            parts = {operand: new_array(*everything.part(operand)) for operand in plan.outputs if not operand.is_cut}
            self._backend.compute(everything, plan.scalar, inputs, call.outputs | parts)
            call.merge(everything, parts)
            return
        wholes = {
            operand: plan.spelt_out(operand, call.read(operand, everything))
            for operand in plan.inputs
            if not operand.is_cut
        }
        if self._threads == 1 or call.arrays["x"].nbytes <= piece_bytes // 2:
            for piece in cut(plan, piece_bytes):
                call.merge(piece, self._compute_piece(call, piece, wholes))
            return
        pool = _pool(os.getpid(), self._threads)
        running: deque[tuple[Piece, Future[dict[Operand, Array]]]] = deque()
        try:
            for piece in cut(plan, piece_bytes):
                running.append((piece, pool.submit(self._compute_piece, call, piece, wholes)))
                if len(running) > 2 * self._threads:
                    call.merge(running[0][0], running[0][1].result())
                    running.popleft()
            for piece, future in running:
                call.merge(piece, future.result())
        finally:
            wait([future for _, future in running if not future.cancel()])

    def _piece_bytes(self, call: HostCall) -> int | None:
        """The size of a call's pieces, or None if the back end takes it at once."""
        plan, size = call.plan, call.arrays["x"].nbytes
        direct = not plan.broadcast and all(map(is_plain, call.outputs.values()))
        if direct and size <= _LEAST_PIECE_BYTES:
            return None
        if not (direct and self._backend.in_host_memory and all(map(is_plain, call.arrays.values()))):
            return _COPIED_PIECE_BYTES
        if len(call.outputs) == len(plan.outputs):
            return None if self._threads == 1 else max(size // (4 * self._threads), _LEAST_PIECE_BYTES)
        # Sums are merged in an order that depends on no count of threads. Merging takes as long as a few rows.
        return max(size // _MOST_PIECES, 2 * PIECE_BYTES, 64 * row_bytes(plan))

    def _compute_piece(self, call: HostCall, piece: Piece, wholes: dict[Operand, Array]) -> dict[Operand, Array]:
        plan, channels = call.plan, slice(piece.first_channel, piece.first_channel + piece.problem.period)
        inputs = {
            operand: call.read(operand, piece) if operand.is_cut else wholes[operand][channels]
            for operand in plan.inputs
        }
        parts: dict[Operand, Array] = {}
        apart: list[Operand] = []
        for operand in plan.outputs:
            if operand.is_cut and is_plain(output := call.outputs[operand]):
                parts[operand] = output.reshape(-1)[slice(*piece.bounds(operand))]
            else:
                parts[operand] = new_array(*piece.part(operand))
                apart += [operand] * operand.is_cut
        self._backend.compute(piece, plan.scalar, inputs, parts)
        for operand in apart:
            call.write(operand, piece, parts[operand])
        return parts
