"""`normd.v1.NormService`."""

import time
from importlib.metadata import version
from typing import Any

import grpc
import numpy as np

from normd.server import board, settings
from normd.server.access import Access
from normd.server.children import EngineReport
from normd.server.engine_client import EngineClient
from normd.server.recipes import max_row_bytes, plan_of
from normd.server.session import Session
from normd.server.unary import ANSWER_BYTES, abort, compute, refusals_counted, typed_values
from normd.v1 import normd_pb2 as pb
from normd.wire import messages
from normd.wire.errors import InvalidArgumentError, NormdError, OverloadedError, UnauthenticatedError
from normd.wire.framing import MESSAGE_BYTES, parse
from normd.wire.ops import OPS
from normd.wire.plans import MAX_RANK, Plan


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
            await abort(context, error)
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
            await context.send_initial_metadata(
                [(messages.CROWDED, str(int(crowded))), (messages.FINGERPRINT, self._info.fingerprint)]
            )
            await session.run()
        except NormdError as error:
            await abort(context, error)
        except grpc.aio.InternalError:
            pass  # the caller went away during a write
        finally:
            self.sessions.pop(session, None)
            cells[board.STREAMS] = len(self.sessions)

    async def _compute(self, raw: bytes, context: Any) -> bytes:
        engine = self._engine
        engine.row.cells[board.RECEIVED_BYTES] += len(raw)
        try:
            with refusals_counted(engine, ""):
                self._access.check(context)
                operation = parse(pb.ComputeRequest, raw).operation
            as_numbers = any(tensor.values for tensor in operation.inputs)
            with refusals_counted(engine, operation.op):
                plan, values = _read_unary(operation, as_numbers)
            outputs = await compute(engine, plan, values, context)
        except NormdError as error:
            await abort(context, error)
        response = pb.ComputeResponse()
        for operand, tensor in plan.outputs.items():
            array = outputs[operand.name]
            contents = (
                {"values": array.astype(np.float64).ravel().tolist()} if as_numbers else {"data": array.tobytes()}
            )
            response.outputs.add(name=operand.name, **messages.type_fields(tensor), **contents)
        encoded = response.SerializeToString()
        engine.row.cells[board.SENT_BYTES] += len(encoded)
        return encoded


def _read_unary(operation: pb.Operation, as_numbers: bool) -> tuple[Plan, dict[str, bytes]]:
    """Takes the values out of the operation, which leaves what plans are cached by."""
    given = {tensor.name: (tensor.data, np.array(tensor.values)) for tensor in operation.inputs}
    for tensor in operation.inputs:
        if tensor.handle or (tensor.data and tensor.values):
            raise InvalidArgumentError("in Compute each input has either data or values, and no handle")
        tensor.ClearField("data")
        tensor.ClearField("values")
    plan = plan_of(operation.SerializeToString())
    if as_numbers and 8 * sum(tensor.size for tensor in plan.outputs.values()) > ANSWER_BYTES:
        raise InvalidArgumentError("the answer is too large to be listed as values; send data")
    values = {}
    for operand, (_, dtype) in plan.inputs.items():
        data, numbers = given[operand.name]
        values[operand.name] = data or typed_values(operand.name, numbers, dtype)
    return plan, values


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
