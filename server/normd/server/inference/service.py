"""`inference.GRPCInferenceService`, behind the same access control and batching as `normd.v1`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any

import grpc

from normd.server import board
from normd.server.access import Access
from normd.server.engine_client import EngineClient
from normd.server.inference import models
from normd.server.inference.models import MESSAGES
from normd.server.session import unread
from normd.server.settings import STALL_SECONDS, STREAM_BYTES, STREAMS
from normd.server.unary import abort, compute, refusals_counted
from normd.wire.errors import NormdError, OverloadedError
from normd.wire.framing import parse

NAME = f"inference.{models.SERVICE.name}"
_IN_FLIGHT = 64  # calls of one stream; a large one counts as several


class InferenceService:
    def __init__(self, engine: EngineClient, access: Access, is_ready: Callable[[], bool]) -> None:
        self._engine, self._access, self._streams = engine, access, 0
        self._descriptions: dict[str, Callable[[Any], dict[str, Any]]] = {
            "ServerLive": lambda _: {"yes": True},
            "ServerReady": lambda _: {"yes": is_ready()},
            "ModelReady": lambda model: {"yes": is_ready() and models.is_model(model.name, model.version)},
            "ServerMetadata": lambda _: {"name": "normd", "version": version("normd")},
            "ModelMetadata": lambda model: models.metadata(models.op_of(model.name, model.version)),
            "ModelConfig": lambda model: models.config(models.op_of(model.name, model.version)),
        }

    def handlers(self) -> dict[str, Any]:
        described = (method for method in models.SERVICE.method if method.name in self._descriptions)
        return {method.name: grpc.unary_unary_rpc_method_handler(self._describer(method)) for method in described} | {
            "ModelInfer": grpc.unary_unary_rpc_method_handler(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._infer_stream),
        }

    def _describer(self, method: Any) -> Callable[[bytes, Any], Any]:
        request, response = (MESSAGES[name.lstrip(".")] for name in (method.input_type, method.output_type))

        async def describe(raw: bytes, context: Any) -> Any:
            try:
                if not method.name.endswith(("Live", "Ready")):  # probes are open, as gRPC's health service is
                    self._access.check(context)
                return response(**self._descriptions[method.name](parse(request, raw))).SerializeToString()
            except NormdError as error:
                await abort(context, error)

        return describe

    def _read(self, raw: bytes, context: Any) -> Any:
        self._engine.row.cells[board.RECEIVED_BYTES] += len(raw)
        with refusals_counted(self._engine, ""):
            self._access.check(context)
            return parse(MESSAGES["inference.InferRequest"], raw)

    async def _answer(self, request: Any, context: Any) -> dict[str, Any]:
        with refusals_counted(self._engine, request.model_name):
            plan, values = models.read_request(request)
        return models.write_response(request, await compute(self._engine, plan, values, context))

    def _encoded(self, message: str, **fields: Any) -> bytes:
        raw: bytes = MESSAGES[f"inference.{message}"](**fields).SerializeToString()
        self._engine.row.cells[board.SENT_BYTES] += len(raw)
        return raw

    async def _infer(self, raw: bytes, context: Any) -> bytes:
        try:
            return self._encoded("InferResponse", **await self._answer(self._read(raw, context), context))
        except NormdError as error:
            await abort(context, error)

    async def _stream_answer(self, request: Any, context: Any) -> bytes:
        try:
            return self._encoded("StreamResponse", infer_response=await self._answer(request, context))
        except NormdError as error:
            return self._encoded("StreamResponse", error_message=str(error), infer_response={"id": request.id})

    async def _infer_stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        """Several calls are computed at once, and they are answered in order."""
        answers: asyncio.Queue[tuple[asyncio.Task[bytes], int] | NormdError | None] = asyncio.Queue()
        room = asyncio.Semaphore(_IN_FLIGHT)
        if self._streams >= STREAMS:
            await abort(context, OverloadedError(f"this front end has {STREAMS} streams, which is the limit"))

        async def receive() -> None:
            try:
                async for raw in requests:
                    for _ in range(weight := 1 + len(raw) * _IN_FLIGHT // STREAM_BYTES):
                        await room.acquire()
                    answer = asyncio.create_task(self._stream_answer(self._read(raw, context), context))
                    await answers.put((answer, weight))
                await answers.put(None)
            except NormdError as error:
                await answers.put(error)

        receiving = asyncio.create_task(receive())
        self._streams += 1
        try:
            while answer := await answers.get():
                if isinstance(answer, NormdError):
                    await abort(context, answer)
                await asyncio.wait_for(context.write(await answer[0]), STALL_SECONDS)
                for _ in range(answer[1]):
                    room.release()
        except TimeoutError:
            await abort(context, unread(STALL_SECONDS))
        finally:
            self._streams -= 1
            receiving.cancel()
