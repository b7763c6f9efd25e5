"""Checks a server's answers against NumPy in float64, for the demo and the load test."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from normd.wire.dtypes import Array
from normd.wire.ops import OPS, Axes


def error_of(op_name: str, inputs: Mapping[str, Array], result: Any, groups: int = 1) -> float:
    """The worst error of an op's main output, as a share of 1 + its size.

    The op ran with its defaults, and in "nchw".
    """
    op = OPS[op_name]
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    x = wide["x"]
    if op.axes is not Axes.ROWS:
        wide = {name: array.reshape(-1, *[1] * (x.ndim - 2)) for name, array in wide.items() if name != "x"}
    weight, bias = wide.get("weight", 1.0), wide.get("bias", 0.0)

    if op.kind in ("moments", "channel_stats"):
        got, want = result.var, x.var(-1 if op.axes is Axes.ROWS else (0, *range(2, x.ndim)))
    elif op.kind == "batch_norm":
        got, want = result, (x - wide["mean"]) / np.sqrt(wide["var"] + 1e-5) * weight + bias
    else:
        got = result[0] if isinstance(result, tuple) else result
        rows = x if op.axes is Axes.ROWS else x.reshape(len(x), groups if "groups" in op.parameters else x.shape[1], -1)
        centred = op.norm == "layer"
        deviations = rows - centred * rows.mean(-1, keepdims=True)
        squares = np.square(deviations).mean(-1, keepdims=True)
        rstd = 1 / np.sqrt(squares * rows.shape[-1] if op.norm == "l2" else squares + 1e-5)
        normalized = (deviations * rstd).reshape(x.shape)
        want = normalized * weight + bias
        if op.kind == "gradient":
            g = wide["dy"] * weight
            want = rstd * (
                g - centred * g.mean(-1, keepdims=True) - normalized * (g * normalized).mean(-1, keepdims=True)
            )
    return float((abs(got.astype(np.float64) - want) / (1 + abs(want))).max())
