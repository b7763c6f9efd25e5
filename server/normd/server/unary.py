"""A call whose inputs come in one message, and whose outputs go back in one."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NoReturn

import grpc
import numpy as np

from normd.server.batches import Batch, Entry
from normd.server.engine_client import EngineClient
from normd.server.recipes import Recipe
from normd.server.session import check_room
from normd.v1 import normd_pb2 as pb
from normd.wire.dtypes import INTEGERS, Array, numpy_dtype
from normd.wire.errors import InvalidArgumentError, NormdError
from normd.wire.framing import MESSAGE_BYTES, Frame
from normd.wire.messages import read_error
from normd.wire.pieces import whole
from normd.wire.plans import Plan
from normd.wire.totals import empty_outputs

ANSWER_BYTES = MESSAGE_BYTES - 4096  # the rest is more than the names and shapes of any op's outputs


async def abort(context: Any, error: NormdError) -> NoReturn:
    await context.abort(grpc.StatusCode[error.status], str(error))
    raise AssertionError("abort raises")


@contextmanager
def refusals_counted(engine: EngineClient, op: str) -> Iterator[None]:
    try:
        yield
    except NormdError as error:
        engine.row.count_requests(op, error.status, 0.0)
        raise


def typed_values(name: str, numbers: Array, dtype: str) -> bytes:
    """Numbers that a client listed, as the bytes of a dtype."""
    with np.errstate(all="ignore"):
        values = numbers.astype(numpy_dtype(dtype))
    if dtype in INTEGERS and (values != numbers).any():
        raise InvalidArgumentError(f"{name} has values that {dtype} cannot hold")
    return values.tobytes()


@lru_cache(maxsize=256)
def _recipe(plan: Plan) -> Recipe:
    recipe = Recipe(plan, whole(plan), list(plan.inputs), {})
    if sum(tensor.nbytes for tensor in plan.outputs.values()) > ANSWER_BYTES or not (
        recipe.is_small or recipe.is_empty
    ):
        raise InvalidArgumentError(
            f"the call is too large for one answer of {MESSAGE_BYTES} bytes; use Stream, of normd.v1"
        )
    return recipe


async def compute(engine: EngineClient, plan: Plan, values: Mapping[str, bytes], context: Any) -> dict[str, Array]:
    """The outputs by name. The call is counted, whatever its outcome."""
    arrived = time.monotonic()
    with refusals_counted(engine, plan.op.name):
        for operand, tensor in plan.inputs.items():
            if (size := len(values[operand.name])) != tensor.nbytes:
                raise InvalidArgumentError(
                    f"{operand.name} has {size} bytes of data; its shape and dtype make {tensor.nbytes}"
                )
        recipe = _recipe(plan)
        check_room(engine)
    if recipe.is_empty:
        engine.row.count_requests(plan.op.name, "OK", 0.0)
        return {operand.name: array for operand, array in empty_outputs(plan).items()}

    answer: asyncio.Future[dict[str, Array]] = asyncio.get_running_loop().create_future()

    def answered(frames: list[Frame]) -> None:
        if answer.done():
            return
        header, _, parts = frames[0]
        (result,) = pb.StreamResponse.FromString(header).results
        if result.HasField("error"):
            answer.set_exception(read_error(result.error))
        else:
            outputs = zip(plan.outputs.items(), parts, strict=True)
            answer.set_result({operand.name: tensor.view(data).copy() for (operand, tensor), data in outputs})

    left, payload = context.time_remaining(), memoryview(b"".join(values[operand.name] for operand in plan.inputs))
    batch = Batch(engine, arrived)
    batch.add(recipe, Entry(0, payload, math.inf if left is None else arrived + left, True))
    await batch.launch(answered)
    return await answer
