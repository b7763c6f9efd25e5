"""The cases of the kernel benchmarks, with each contender's way to compute them."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

EPS = 1e-5
GROUPS = 32
ON_CHIP_BYTES = 256 << 10  # a larger row or group is counted as one that must be read twice


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]  # in the order of memory
    dtype: str = "bfloat16"
    layout: str | None = None

    def __str__(self):
        return f"{self.op} {'x'.join(map(str, self.shape))} {self.dtype} {self.layout or ''}".strip()

    @property
    def itemsize(self):
        return getattr(torch, self.dtype).itemsize

    @property
    def input_bytes(self):
        return math.prod(self.shape) * self.itemsize

    @property
    def channels(self):
        return self.shape[1 if self.layout == "nchw" else -1]

    @property
    def is_backward(self):
        return self.op.endswith("backward")

    @property
    def reads_and_writes(self):
        """In tensors of x's size."""
        if self.op in ("moments", "channel_stats"):
            return 1, 0
        return (2, 2) if self.op == "add_rms_norm" else (2, 1) if self.is_backward else (1, 1)

    @property
    def is_read_twice(self):
        reads, writes = self.reads_and_writes
        if self.op == "group_norm":
            return self.input_bytes / self.shape[0] / (GROUPS if self.layout == "nchw" else 1) > ON_CHIP_BYTES
        return bool(writes) and not self.layout and reads * self.shape[-1] * self.itemsize > ON_CHIP_BYTES

    @property
    def is_odd(self):
        run = self.shape[-1] if not self.layout else math.prod(self.shape[2:]) if self.layout == "nchw" else 16
        return run * self.itemsize % 16 != 0

    def floor_bytes(self, twice=False):
        """What the op must move, without weights and their gradients."""
        reads, writes = self.reads_and_writes
        return self.input_bytes * (reads * (2 if twice and self.is_read_twice else 1) + writes)

    def inputs(self, device):
        def draw(*shape):
            return torch.randn(shape, device=device, dtype=getattr(torch, self.dtype))

        x = draw(*self.shape)
        tensors = {"x": x, "weight": draw(self.channels), "bias": draw(self.channels)}
        if self.reads_and_writes[0] == 2:
            tensors["other"] = draw(*self.shape)
        if self.is_backward:
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            mean = wide.mean(-1, keepdim=True) * (self.op == "layer_norm_backward")
            tensors |= {"mean": mean[:, 0], "rstd": ((wide - mean).square().mean(-1) + EPS).rsqrt()}
        if self.op == "batch_norm":
            tensors |= {"mean": draw(self.channels), "var": draw(self.channels).abs() + 1}
        return tensors


FIXED = [
    *(
        Case("layer_norm", shape)
        for shape in [
            (1048576, 64),
            (65536, 768),
            (32768, 4096),
            (16384, 4099),
            (8192, 16384),
            (1024, 131072),
            (32, 4096),
        ]
    ),
    Case("layer_norm", (16384, 4096), "float32"),
    Case("layer_norm", (8, 4194304), "float32"),
    *(
        Case("layer_norm_backward", shape)
        for shape in [(1048576, 64), (65536, 768), (32768, 4096), (16384, 4099), (8192, 16384), (1024, 131072)]
    ),
    Case("moments", (32768, 4096)),
    Case("moments", (16384, 4099)),
    Case("channel_stats", (64, 256, 56, 56), layout="nchw"),
    Case("channel_stats", (256, 2048, 7, 7), layout="nchw"),
    Case("channel_stats", (64, 512, 512, 3), "float32", "nhwc"),
    Case("group_norm", (8, 128, 256, 256), layout="nchw"),
    Case("group_norm", (8, 256, 256, 128), layout="nhwc"),
]
ROW_OPS = [
    "layer_norm",
    "rms_norm",
    "add_rms_norm",
    "l2_normalize",
    "layer_norm_backward",
    "rms_norm_backward",
    "moments",
]
CHANNEL_OPS = ["channel_stats", "group_norm", "batch_norm"]


def drawn(seed, count, least_bytes, most_bytes, dtypes=("bfloat16", "float16", "float32")):
    """Each op in turn, with sizes and widths that are uniform in their logarithms.

    A third of the widths are any number.
    """
    draw = random.Random(seed)

    def spread(low, high):
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    for index in range(count):
        op, dtype = (ROW_OPS + CHANNEL_OPS)[index % 10], draw.choice(dtypes)
        values = spread(least_bytes, most_bytes) // getattr(torch, dtype).itemsize
        if op in ROW_OPS:
            width = spread(32, min(200_000, values // 4))
            width = width if draw.random() < 1 / 3 else max(width // 64, 1) * 64
            yield Case(op, (math.ceil(values / width), width), dtype)
        else:
            channels, layout = GROUPS * spread(1, 32), draw.choice(["nchw", "nhwc"])
            side = spread(7, max(min(math.isqrt(values // channels // 2), 256), 7))
            sample = (channels, side, side) if layout == "nchw" else (side, side, channels)
            yield Case(op, (math.ceil(values / math.prod(sample)), *sample), dtype, layout)


def with_normd(case, client):
    """A function from a case's inputs to its outputs, the main one first."""
    layout = case.layout

    def stats(x):
        result = client.channel_stats(x, layout=layout)
        return result.var, result.mean

    return {
        "layer_norm": lambda x, weight, bias: [client.layer_norm(x, weight, bias)],
        "rms_norm": lambda x, weight, bias: [client.rms_norm(x, weight)],
        "add_rms_norm": lambda x, weight, bias, other: client.rms_norm_forward(x, weight, residual=other)[::2],
        "l2_normalize": lambda x, weight, bias: [client.l2_normalize(x)],
        "layer_norm_backward": lambda x, weight, bias, other, mean, rstd: client.layer_norm_backward(
            other, x, weight, mean=mean, rstd=rstd
        ),
        "rms_norm_backward": lambda x, weight, bias, other, mean, rstd: client.rms_norm_backward(
            other, x, weight, rstd=rstd
        ),
        "moments": lambda x, weight, bias: client.moments(x)[::-1],
        "channel_stats": lambda x, weight, bias: stats(x),
        "group_norm": lambda x, weight, bias: [client.group_norm(x, GROUPS, weight, bias, layout=layout)],
        "batch_norm": lambda x, weight, bias, mean, var: [client.batch_norm(x, mean, var, weight, bias, layout=layout)],
    }[case.op]


def with_torch(case):
    row, last = case.shape[-1:], case.layout == "nhwc"

    def on_channels(function, x, *arguments):
        return [function(x.movedim(-1, 1), *arguments).movedim(1, -1) if last else function(x, *arguments)]

    def add_rms_norm(x, weight, bias, other):
        total = x + other
        return F.rms_norm(total, row, weight, EPS), total

    def rms_norm_backward(x, weight, bias, other, mean, rstd):
        rstd = rstd[:, None]
        if x.is_cuda:
            return torch.ops.aten._fused_rms_norm_backward(other, x, row, rstd, weight, [True, True])
        normalized, g = x * rstd, (other * weight).to(rstd.dtype)  # the CPU has no fused one
        dx = (g - normalized * (g * normalized).mean(-1, keepdim=True)) * rstd
        return dx.to(x.dtype), (other * normalized).sum(0)

    def layer_norm_backward(x, weight, bias, other, mean, rstd):
        mean, rstd = mean[:, None], rstd[:, None]
        if not x.is_cuda:
            mean, rstd = mean.to(x.dtype), rstd.to(x.dtype)
        return torch.ops.aten.native_layer_norm_backward(other, x, row, mean, rstd, weight, bias, [True] * 3)

    return {
        "layer_norm": lambda x, weight, bias: [F.layer_norm(x, row, weight, bias, EPS)],
        "rms_norm": lambda x, weight, bias: [F.rms_norm(x, row, weight, EPS)],
        "add_rms_norm": add_rms_norm,
        "l2_normalize": lambda x, weight, bias: [F.normalize(x, dim=-1)],
        "layer_norm_backward": layer_norm_backward,
        "rms_norm_backward": rms_norm_backward,
        "moments": lambda x, weight, bias: torch.var_mean(x, -1, correction=0),
        "channel_stats": lambda x, weight, bias: torch.var_mean(x, (0, 1, 2) if last else (0, 2, 3), correction=0),
        "group_norm": lambda x, weight, bias: on_channels(F.group_norm, x, GROUPS, weight, bias, EPS),
        "batch_norm": lambda x, weight, bias, mean, var: on_channels(F.batch_norm, x, mean, var, weight, bias),
    }[case.op]


def with_liger(case):
    """None where Liger has no such op, or refuses the width."""
    from liger_kernel.ops import fused_add_rms_norm, group_norm, layer_norm, rms_norm, utils

    if case.op == "group_norm" and case.layout == "nchw":
        return lambda x, weight, bias: group_norm.group_norm_forward(x, case.channels, GROUPS, weight, bias, EPS)[:1]
    if case.layout or case.shape[-1] > 65536:
        return None
    block, warps = utils.calculate_settings(case.shape[-1])
    return {
        "layer_norm": lambda x, weight, bias: layer_norm.layer_norm_forward(x, weight, bias, EPS)[:1],
        "rms_norm": lambda x, weight, bias: rms_norm.rms_norm_forward(x, weight, EPS, 0.0, "gemma", None)[:1],
        "add_rms_norm": lambda x, weight, bias, other: fused_add_rms_norm.fused_add_rms_norm_forward(
            x, other, weight, EPS, 0.0, "gemma"
        )[:2],
        "layer_norm_backward": lambda x, weight, bias, other, mean, rstd: layer_norm.layer_norm_backward(
            other, x, weight, bias, mean, rstd
        ),
        "rms_norm_backward": lambda x, weight, bias, other, mean, rstd: rms_norm.rms_norm_backward(
            other, x, weight, rstd, 0.0, 1, block, warps, False, None
        ),
    }.get(case.op)


def check(case, function, inputs):
    """Against torch in float64, to the rounding of the case's dtype.

    The test suite holds normd to its tighter promise.
    """
    wanted = with_torch(case)(**{name: tensor.double() for name, tensor in inputs.items()})
    tolerance = max(4 * torch.finfo(getattr(torch, case.dtype)).eps, 1e-4)
    for got, want in zip(function(**inputs), wanted, strict=True):
        error = ((got.double() - want).abs().max() / want.abs().max()).item()
        assert error <= tolerance, f"{case}: the error is {error:.2g} of the largest value"
