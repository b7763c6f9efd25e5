"""`normd.v1.NormService`."""

import asyncio
import math
import time
from importlib.metadata import version
from typing import Any, NoReturn

import grpc

from normd.server import board, settings
from normd.server.access import Access
from normd.server.batches import Batch, Entry
from normd.server.children import EngineReport
from normd.server.engine_client import EngineClient
from normd.server.recipes import Recipe, max_row_bytes, plan_of
from normd.server.results import last_part
from normd.server.session import Session, check_room
from normd.v1 import normd_pb2 as pb
from normd.wire import messages
from normd.wire.errors import InvalidArgumentError, NormdError, OverloadedError, UnauthenticatedError
from normd.wire.framing import MESSAGE_BYTES, Frame, parse
from normd.wire.ops import OPS
from normd.wire.pieces import whole
from normd.wire.plans import MAX_RANK
from normd.wire.totals import empty_outputs

_HEADER_BYTES = 4096  # more than the names and shapes of any op's outputs


class Service:
    def __init__(self, engine: EngineClient, report: EngineReport, access: Access) -> None:
        self._engine, self._access = engine, access
        self._info = _describe(report)
        self.sessions: dict[Session, Any] = {}  # each with its RPC's context

    def handlers(self) -> dict[str, Any]:
        """Only `Info` leaves its messages to gRPC. The others count their bytes, and a stream slices them too."""
        return {
            "Info": grpc.unary_unary_rpc_method_handler(self._get_info, None, pb.InfoResponse.SerializeToString),
            "Compute": grpc.unary_unary_rpc_method_handler(self._compute),
            "Stream": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    def inspect_streams(self) -> None:
        """Ends those that have stalled, and drains those whose token has been withdrawn."""
        self._access.refresh_tokens()
        now = time.monotonic()
        for session, context in self.sessions.items():
            session.check_progress(now)
            try:
                self._access.check(context)
            except UnauthenticatedError:
                session.drain()

    async def _get_info(self, request: bytes, context: Any) -> pb.InfoResponse:
        try:
            self._access.check(context)
        except NormdError as error:
            await _abort(context, error)
        cells = self._engine.rows.sum(0)
        *launches, pieces = cells[list(board.BATCH_REQUESTS.cells)]
        queued, computed = cells[board.QUEUE_SECONDS.cells[-1]], cells[board.COMPUTE_SECONDS.cells[-1]]
        info = pb.InfoResponse(
            usage=pb.Usage(
                launches=int(sum(launches)), pieces=int(pieces), queue_seconds=queued, compute_seconds=computed
            )
        )
        info.MergeFrom(self._info)
        return info

    async def _stream(self, requests: Any, context: Any) -> None:
        cells, session = self._engine.row.cells, Session(self._engine, context)
        crowded = len(self.sessions) > self._engine.rows[:-1, board.STREAMS].min()
        try:
            self._access.check(context)
            if len(self.sessions) >= settings.STREAMS:
                raise OverloadedError(f"this front end has {settings.STREAMS} streams, which is the limit")
            self.sessions[session] = context
            cells[board.STREAMS] = len(self.sessions)
            await context.send_initial_metadata([(messages.CROWDED, str(int(crowded)))])
            await session.run()
        except NormdError as error:
            await _abort(context, error)
        except grpc.aio.InternalError:
            pass  # the caller went away during a write
        finally:
            self.sessions.pop(session, None)
            cells[board.STREAMS] = len(self.sessions)

    async def _compute(self, raw: bytes, context: Any) -> bytes:
        row, arrived, op = self._engine.row, time.monotonic(), ""
        row.cells[board.RECEIVED_BYTES] += len(raw)
        try:
            self._access.check(context)
            operation = parse(pb.ComputeRequest, raw).operation
            op = operation.op
            recipe, payload = _unary_recipe(operation)
            check_room(self._engine)
        except NormdError as error:
            row.count_requests(op, error.status, 0.0)
            await _abort(context, error)

        answer: asyncio.Future[pb.ComputeResponse | pb.Error] = asyncio.get_running_loop().create_future()

        def answered(frames: list[Frame]) -> None:
            if not answer.done():
                answer.set_result(_unary_answer(recipe, frames[0]))

        if recipe.is_empty:
            row.count_requests(op, "OK", 0.0)
            answered([last_part(0, empty_outputs(recipe.plan))])
        else:
            left = context.time_remaining()
            batch = Batch(self._engine, arrived)
            batch.add(recipe, Entry(0, payload, math.inf if left is None else arrived + left, True))
            await batch.launch(answered)
        response = await answer
        if isinstance(response, pb.Error):
            await _abort(context, messages.read_error(response))
        encoded = response.SerializeToString()
        row.cells[board.SENT_BYTES] += len(encoded)
        return encoded


async def _abort(context: Any, error: NormdError) -> NoReturn:
    await context.abort(grpc.StatusCode[error.status], str(error))
    raise AssertionError("abort raises")


def _unary_recipe(operation: pb.Operation) -> tuple[Recipe, memoryview]:
    values = {}
    for tensor in operation.inputs:
        if tensor.handle:
            raise InvalidArgumentError("handles belong to a stream; in Compute each input has its data")
        values[tensor.name] = tensor.data
        tensor.ClearField("data")
    plan = plan_of(operation.SerializeToString())
    for operand, tensor_type in plan.inputs.items():
        if len(values[operand.name]) != tensor_type.nbytes:
            raise InvalidArgumentError(
                f"{operand.name} has {len(values[operand.name])} bytes of data; its shape and dtype make {tensor_type.nbytes}"
            )
    recipe = Recipe(plan, whole(plan), list(plan.inputs), {})
    size = sum(tensor_type.nbytes for tensor_type in plan.outputs.values())
    if size > MESSAGE_BYTES - _HEADER_BYTES or not (recipe.is_small or recipe.is_empty):
        raise InvalidArgumentError(
            f"the call is too large for Compute, whose answer is at most {MESSAGE_BYTES} bytes; use Stream"
        )
    return recipe, memoryview(b"".join(values[operand.name] for operand in plan.inputs))


def _unary_answer(recipe: Recipe, frame: Frame) -> pb.ComputeResponse | pb.Error:
    (result,) = pb.StreamResponse.FromString(frame.header).results
    if result.HasField("error"):
        return result.error
    types = {operand.name: tensor for operand, tensor in recipe.plan.outputs.items()}
    return pb.ComputeResponse(
        outputs=[
            pb.Tensor(name=output.name, data=bytes(data), **messages.type_fields(types[output.name]))
            for output, data in zip(result.outputs, frame.payload, strict=True)
        ]
    )


def _describe(report: EngineReport) -> pb.InfoResponse:
    ops = [
        pb.OpInfo(
            name=op.name,
            inputs=[operand.name for operand in op.inputs],
            outputs=[operand.name for operand in op.outputs],
            parameters=list(op.parameters),
            max_row_bytes=max_row_bytes(op),
        )
        for op in OPS.values()
    ]
    limits = pb.Limits(
        message_bytes=MESSAGE_BYTES,
        rank=MAX_RANK,
        channels=settings.MAX_CHANNELS,
        piece_bytes=settings.LEASED_ARENA_BYTES,
        handle_bytes=messages.HANDLE_BYTES,
        handles=messages.HANDLES,
        stall_seconds=settings.STALL_SECONDS,
        streams=settings.STREAMS,
        queued_bytes=settings.QUEUED_BYTES,
        shared_regions=settings.SHARED_REGIONS,
        shared_bytes=settings.shared_bytes_limit(),
    )
    return pb.InfoResponse(
        version=version("normd"), device=report.device, fingerprint=report.fingerprint, ops=ops, limits=limits
    )
