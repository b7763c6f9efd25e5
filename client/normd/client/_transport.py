"""What the clients need of a way to compute: a server, or the caller's own process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from normd.client._arrays import Tensor
from normd.wire.dtypes import Array, TensorType, numpy_dtype
from normd.wire.ops import OPS
from normd.wire.plans import Plan, plan_call


class Request(NamedTuple):
    """A call as the caller made it."""

    op: str
    inputs: dict[str, Any]  # None where absent
    parameters: tuple[Any, ...]  # in the order of the table of ops
    out: Tensor | None = None

    def plan(self, types: tuple[tuple[str, tuple[int, ...], str], ...], output_dtype: str | None) -> Plan:
        """`types` has the name, shape and dtype of each input that is present."""
        try:
            return _plan(self.op, types, output_dtype, *self.parameters)
        except TypeError:  # a parameter that cannot be hashed, and so is not valid either
            return _plan.__wrapped__(self.op, types, output_dtype, *self.parameters)


@lru_cache(maxsize=1024, typed=True)
def _plan(
    op: str, types: tuple[tuple[str, tuple[int, ...], str], ...], output_dtype: str | None, *parameters: Any
) -> Plan:
    inputs = {name: TensorType(tuple(shape), dtype) for name, shape, dtype in types}
    return plan_call(op, inputs, dict(zip(OPS[op].parameters, parameters, strict=True)), output_dtype)


def extras_of(plan: Plan) -> dict[str, Any]:
    """What the op's result is built from, besides its outputs."""
    return {"count": plan.units * plan.problem.inner} if plan.op.kind == "channel_stats" else {}


@dataclass(frozen=True)
class Info:
    version: str
    device: str
    fingerprint: str  # equal where a row's result has the same bits
    ops: Mapping[str, int | None]  # each with the most bytes of x in one row or sample, or None if there is no limit
    limits: Mapping[str, int]
    usage: Mapping[str, float]  # a server's work since it started


class Transport(ABC):
    @abstractmethod
    def run(self, request: Request) -> dict[str, Any]:
        """The op's outputs by name."""

    @abstractmethod
    async def run_async(self, request: Request) -> dict[str, Any]: ...

    def without_secrets(self) -> Transport:
        return self

    def empty(self, shape: Any, dtype: Any) -> Array:
        return np.empty(shape, numpy_dtype(dtype) if isinstance(dtype, str) else dtype)

    @abstractmethod
    def info(self) -> Info: ...

    @abstractmethod
    def close(self) -> None:
        """Frees threads and connections. A later call makes new ones."""
